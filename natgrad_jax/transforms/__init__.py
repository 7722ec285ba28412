"""Natural gradients as optax transforms."""

from natgrad_jax.transforms.evolution import evolve
from natgrad_jax.transforms.kronecker import kronecker, scale_by_kronecker
from natgrad_jax.transforms.ngd import ngd
from natgrad_jax.transforms.scale_by_fisher import scale_by_fisher
from natgrad_jax.transforms.scale_by_score_fisher import scale_by_score_fisher
from natgrad_jax.transforms.variational import posterior, variational

__all__ = [
    "evolve",
    "kronecker",
    "ngd",
    "posterior",
    "scale_by_fisher",
    "scale_by_kronecker",
    "scale_by_score_fisher",
    "variational",
]
