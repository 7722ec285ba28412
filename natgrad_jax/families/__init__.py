"""Exponential families: potentials, charts and samplers."""

from natgrad_jax.families.binary import Binary
from natgrad_jax.families.continuous import Beta, Dirichlet, Gamma
from natgrad_jax.families.exponential import ExponentialFamily
from natgrad_jax.families.finite import Finite
from natgrad_jax.families.gaussian import Gaussian
from natgrad_jax.families.hadamard import walsh
from natgrad_jax.families.likelihoods import Bernoulli, Categorical, Poisson, UnitGaussian
from natgrad_jax.families.product import Product
from natgrad_jax.families.von_mises import VonMises

__all__ = [
    "Bernoulli",
    "Beta",
    "Binary",
    "Categorical",
    "Dirichlet",
    "ExponentialFamily",
    "Finite",
    "Gamma",
    "Gaussian",
    "Poisson",
    "Product",
    "UnitGaussian",
    "VonMises",
    "walsh",
]
