"""Search methods: sample, weigh, follow the natural gradient."""

from natgrad_jax.methods.base import Method
from natgrad_jax.methods.cma import cma
from natgrad_jax.methods.nes import snes, xnes
from natgrad_jax.methods.pathwise import pathwise
from natgrad_jax.methods.regression import regression
from natgrad_jax.methods.sr import sr

__all__ = ["Method", "cma", "pathwise", "regression", "snes", "sr", "xnes"]
