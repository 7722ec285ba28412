"""Linear algebra at full precision, and guarded elementwise operations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from natgrad_jax._core.types import BoolScalar, Matrix, PyTree

# By default a GPU rounds the inputs of a float32 product to ten bits (TF32).
matmul = functools.partial(jnp.matmul, precision="highest")


def jit_precise(function: Callable[..., Any], static: tuple[int, ...] = (0,)) -> Callable[..., Any]:
    """`jax.jit` with every matrix product at full precision. `static` is its `static_argnums`."""

    @functools.wraps(function)
    def call_precise(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args)

    return jax.jit(call_precise, static_argnums=static)


def solve_positive(matrix: Matrix, vector: Array) -> Array:
    """Solve against a positive-definite `matrix` by Cholesky; NaN for any other."""
    return cho_solve((jnp.linalg.cholesky(matrix), True), vector)


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 with a finite derivative where `denominator` is not positive."""
    is_positive = denominator > 0
    return jnp.where(is_positive, numerator, 0) / jnp.where(is_positive, denominator, 1)


def nan_unless(is_valid: Array, value: Array) -> Array:
    """NaN where `is_valid` is false. It multiplies, so that derivatives are NaN there too."""
    return value * jnp.where(is_valid, 1, jnp.nan).astype(value.dtype)


def is_all_finite(tree: PyTree) -> BoolScalar:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
