"""Conversion between parameter pytrees and flat vectors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from natgrad_jax._core.types import PyTree, Vector
from natgrad_jax._core.validation import as_float
from natgrad_jax.transforms._devices import replicate, shard_like


def get_working_dtype(params: PyTree) -> np.dtype:
    """The widest floating type of `params`, and at least float32."""
    return jnp.result_type(jnp.float32, *map(as_float, jax.tree.leaves(params)))


def flatten(params: PyTree) -> tuple[Vector, Callable[[Vector], PyTree]]:
    """One replicated vector, and a function that restores the shapes, dtypes and shardings."""
    params, dtype = jax.tree.map(as_float, params), get_working_dtype(params)
    flat, unravel = ravel_pytree(optax.tree.cast(jax.tree.map(replicate, params), dtype))

    def unflatten(vector: Vector) -> PyTree:
        return jax.tree.map(shard_like, optax.tree.cast_like(unravel(vector), params), params)

    return flat.astype(dtype), unflatten


def flatten_gradient(grads: PyTree, params: PyTree) -> Vector:
    require_shapes("grads", grads, params)
    return flatten(grads)[0].astype(get_working_dtype(params))


def flatten_fields(state: Any, names: tuple[str, ...]) -> tuple[Any, Callable[[Any], Any]]:
    """Flatten the fields `names` of a named tuple. Also returns the inverse function."""
    pairs = {name: flatten(getattr(state, name)) for name in names}

    def unflatten(flat: Any) -> Any:
        return flat._replace(**{name: pairs[name][1](getattr(flat, name)) for name in names})

    return state._replace(**{name: pairs[name][0] for name in names}), unflatten


def require_shapes(name: str, tree: PyTree, params: PyTree) -> None:
    shapes, expected = jax.tree.map(jnp.shape, tree), jax.tree.map(jnp.shape, params)
    if shapes != expected:
        raise ValueError(f"{name} must have the shapes of params, {expected}, got {shapes}")


def require_size(expected: int, point: Vector) -> None:
    if point.size != expected:
        raise ValueError(
            f"params has {point.size:,} entries, but state was made for {expected:,}. "
            "Call state = optimizer.init(params)"
        )
