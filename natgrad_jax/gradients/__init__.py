"""Relaxations of an objective and their natural gradients."""

from natgrad_jax.gradients.gibbs import gibbs_family
from natgrad_jax.gradients.natural import fit_natural_grad, natural_grad
from natgrad_jax.gradients.polynomial import Polynomial
from natgrad_jax.gradients.relaxation import relax

__all__ = ["Polynomial", "fit_natural_grad", "gibbs_family", "natural_grad", "relax"]
