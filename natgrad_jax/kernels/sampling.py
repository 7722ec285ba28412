"""Random draws. They are equal on every back end, up to rounding."""

import functools
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from natgrad_jax.kernels import materialize_array

QUANTILE_BITS = 12


def sample_uniform(key: Array, stream: int, shape: tuple[int, ...]) -> Array:
    """Draws that are independent of those of `key` itself and of any other `stream`.

    Distinct keys give independent numbers. A split would be hashed again for each number drawn.
    """
    words = jax.random.key_data(key).at[-1].add(stream << 16)
    key = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
    flat = jax.random.uniform(key, (math.prod(shape),), jnp.float32)
    return materialize_array(flat).reshape(shape)


def sample_normal(key: Array, row_count: int, n: int, dtype: np.dtype) -> Float[Array, "rows n"]:
    # Single precision suffices for noise, and a flat draw vectorises where short rows do not.
    uniform = jax.random.uniform(key, (row_count * n,), jnp.float32, -1 + 2**-24, 1)
    normal = materialize_array(math.sqrt(2) * jax.lax.erf_inv(materialize_array(uniform)))
    return normal.reshape(row_count, n).astype(dtype)


def sample_normal_rows(
    key: Array, row_indices: Int[Array, " rows"], n: int, dtype: np.dtype
) -> Float[Array, "rows n"]:
    """Long rows of noise, each of which depends only on `key` and on its index.

    Sampling dominates the cost of a linear-time method, so each random word selects two of 4,096
    normal quantiles. A sum over a long row cannot distinguish these from normal numbers.
    """

    def sample_words(row_index: Array) -> Array:
        seed = jax.random.bits(jax.random.fold_in(key, row_index), (4,), jnp.uint32)
        row_key = jax.random.wrap_key_data(seed, impl="threefry4x32")  # one kernel on a CPU
        return jax.random.bits(row_key, ((n + 1) // 2,), jnp.uint32) >> 32 - 2 * QUANTILE_BITS

    # With the exponent of 0.5, 24 bits form a normal float, which `materialize_array` preserves.
    words = jax.vmap(sample_words)(row_indices).ravel() | np.float32(0.5).view(np.uint32)
    words = materialize_array(words.view(jnp.float32)).view(jnp.int32)
    halves = words[:, None] >> QUANTILE_BITS * jnp.arange(2, dtype=jnp.int32)[None]
    selected = jnp.asarray(_compute_quantiles(), dtype).at[halves & 2**QUANTILE_BITS - 1]
    z = selected.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return z.reshape(len(row_indices), -1)[:, :n]


@functools.cache
def _compute_quantiles() -> np.ndarray:
    """Equally likely values, scaled so that their variance is exactly 1."""
    levels = (np.arange(2**QUANTILE_BITS) + 0.5) / 2**QUANTILE_BITS
    quantiles = np.vectorize(statistics.NormalDist().inv_cdf)(levels)
    return quantiles / quantiles.std()
