"""Finite models as algebraic varieties: invariants, the boundary, and signed probabilities."""

from natgrad_jax.toric.algebra import (
    invariants,
    loglinear,
    markov_basis,
    moment_invariants,
    monomials,
)
from natgrad_jax.toric.border import mixture_field, probabilities
from natgrad_jax.toric.chart import Chart
from natgrad_jax.toric.critical import CriticalPoint, critical_points
from natgrad_jax.toric.parametrisations import monomial_chart, ruled_chart
from natgrad_jax.toric.supports import faces

__all__ = [
    "Chart",
    "CriticalPoint",
    "critical_points",
    "faces",
    "invariants",
    "loglinear",
    "markov_basis",
    "mixture_field",
    "moment_invariants",
    "monomial_chart",
    "monomials",
    "probabilities",
    "ruled_chart",
]
