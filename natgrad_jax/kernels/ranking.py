"""Ranks of a population's values."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from natgrad_jax._core.types import Values

MAX_PAIRWISE_SIZE = 128  # up to this size, comparing all pairs is faster than sorting


def compute_ranks(values: Values) -> Int[Array, " popsize"]:
    """0 for the lowest value. Ties are broken by index, which is random in an i.i.d. sample."""
    indices = jnp.arange(len(values), dtype=jnp.int32)
    if len(values) > MAX_PAIRWISE_SIZE:
        return jnp.zeros_like(indices).at[jnp.argsort(values)].set(indices, unique_indices=True)
    is_earlier = indices[:, None] < indices[None]
    column, row = values[:, None], values[None]
    return jnp.where(is_earlier, column <= row, column < row).sum(axis=0, dtype=jnp.int32)
