"""The parser of `key` arguments."""

import jax
import numpy as np
from jax import Array
from jaxtyping import UInt32

from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import get_namespace

type Seed = UInt32[Array, " 2"]

RAW_KEY_SIZES = (2, 4)  # in words: threefry, and rbg or philox


def as_seeds(key: ArrayInput) -> ArrayInput:
    """Two `uint32` words for each key in `key`; `3` and `jax.random.key(3)` give the same.

    Integers are seeds, except that a `uint32` array whose last axis has the size of a raw key holds
    raw keys. Raise for a vector that could be either one key or a batch of seeds.
    """
    if _is_raw_key(key) and key.ndim == 1 and not _is_default_raw_key(key):
        raise TypeError(
            f"key={key!r} is ambiguous. For one key pass jax.random.wrap_key_data(key), with its "
            f"impl; for {len(key)} seeds pass list(key)."
        )
    return _parse_keys(key)


def _is_raw_key(key: ArrayInput) -> bool:
    is_unsigned = getattr(key, "dtype", None) == np.uint32
    return is_unsigned and key.ndim > 0 and key.shape[-1] in RAW_KEY_SIZES


def _is_default_raw_key(key: ArrayInput) -> bool:
    """Whether `jax.random.PRNGKey` returns such an array."""
    return isinstance(key, jax.Array) and key.shape == jax.random.PRNGKey(0).shape


def _parse_keys(key: ArrayInput) -> ArrayInput:
    if isinstance(key, int) and not isinstance(key, bool):
        return np.array([key >> 32 & 0xFFFFFFFF, key & 0xFFFFFFFF], np.uint32)
    if isinstance(key, list | tuple | range) and key:
        return get_namespace(key).stack([as_seed(item) for item in key])
    dtype = getattr(key, "dtype", np.dtype(object))
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    elif not np.issubdtype(dtype, np.integer):
        raise TypeError(f"key must be an int or a JAX key, got {key!r}")
    if not key.size:
        raise ValueError(f"key must hold at least one key, got shape {key.shape}")
    if _is_raw_key(key) or dtype != key.dtype:
        return get_namespace(key).asarray(key)[..., [0, -1]]
    high = key >> 32 if dtype.itemsize > 4 else 0 * key
    return get_namespace(key).stack([high, key], axis=-1).astype(np.uint32)


def as_seed(key: int | Array) -> Seed:
    """The two words of exactly one key."""
    seeds = _parse_keys(key)
    if seeds.ndim > 1:
        raise TypeError(f"key must be one key, got a batch of shape {seeds.shape[:-1]}")
    return seeds


def as_key(key: int | Array) -> Array:
    """A typed key. One that is typed already keeps its generator."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    return jax.random.wrap_key_data(as_seed(key), impl="threefry2x32")
