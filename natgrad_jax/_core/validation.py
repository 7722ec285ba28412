"""Conversion and validation of arguments."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.types import ArrayInput, PyTree

type Rate = Any  # a number, an optax schedule, or None for the default


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf of `tree` is a tracer of a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def get_namespace(*values: PyTree) -> Any:
    """NumPy for concrete `values`: it compiles nothing, and keeps them concrete under `jit`."""
    return jnp if is_traced(values) else np


def as_float(value: ArrayInput) -> Array:
    """Convert to a strongly typed floating array; integers get the default float type."""
    array = jnp.asarray(value)
    return array.astype(array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else float)


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """Validate a size or a count that fixes the shape of a compiled program."""
    if not isinstance(value, numbers.Real) or not float(value).is_integer() or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(float(value))


def require_positive(name: str, value: Any, *, allow_zero: bool = False) -> None:
    """Validate a finite positive scalar. A tracer is accepted, since its value is unknown."""
    if is_traced(value):
        return
    number = np.asarray(value)
    is_real = any(jnp.issubdtype(number.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if number.shape or not is_real or not 0 <= number < np.inf or not (allow_zero or number > 0):
        kind = "non-negative" if allow_zero else "positive"
        raise ValueError(f"{name} must be a finite {kind} number, got {value!r}")


def as_rate(name: str, rate: Rate | Callable[[Array], Array]) -> Rate:
    """Validate a learning rate or a schedule, and convert it to a pytree."""
    if rate is None or is_traced(rate):
        return rate
    if callable(rate):
        return jax.tree_util.Partial(rate)
    require_positive(name, rate, allow_zero=True)
    return float(rate)


def require_finite(result: PyTree, message: str, argument: ArrayInput = None) -> PyTree:
    """Raise `ValueError(message)` for a concrete NaN or infinity; a traced one passes through.

    The value of the offending `argument`, if one is given, is appended to the message.
    """
    if not is_traced(result) and not all(np.isfinite(x).all() for x in jax.tree.leaves(result)):
        if argument is not None and not is_traced(argument):
            message += f"; got {np.array2string(np.asarray(argument), threshold=20)}"
        raise ValueError(message)
    return result
