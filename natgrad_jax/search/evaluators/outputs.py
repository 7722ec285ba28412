"""The inputs and outputs of the user's functions, whichever evaluator calls them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt32

from natgrad_jax._core.types import ArrayInput, PyTree, Scalar
from natgrad_jax._core.validation import get_namespace
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.state import SearchState, derive_key

type Keys = UInt32[Array, "popsize 2"]


def as_value(value: Any, xp: Any) -> Scalar:
    """Validate the return value of f. `xp` is NumPy or `jax.numpy`."""
    if (
        isinstance(value, jax.core.Tracer | np.floating)
        and not value.shape
        and value.dtype.kind == "f"
    ):
        return value  # type: ignore[return-value]
    array = None if isinstance(value, tuple | dict | None) else xp.asarray(fill_masked(value))
    if array is None or array.dtype.kind not in "biufV":
        raise TypeError(f"f must return one real number, got {value!r}")
    if array.size != 1:
        raise ValueError(f"f must return one real number, got an array of shape {array.shape}")
    return array.reshape(())


def evaluate_constraints(
    name: str, function: Callable | None, x: PyTree, args: tuple
) -> ArrayInput:
    """function(x, *args) as one vector, whether it returns a number, a list or any pytree."""
    parts = [] if function is None else jax.tree.leaves(function(x, *args))
    parts = [get_namespace(part).ravel(fill_masked(part)) for part in parts]
    if any(part.dtype.kind not in "iufV" for part in parts):
        raise TypeError(
            f"{name} must return signed real numbers, such as x - limit for x ≤ limit, got dtype "
            f"{[str(part.dtype) for part in parts]}"
        )
    return get_namespace(parts).concatenate(parts) if parts else np.zeros(0, np.float32)


def join_constraints(g: Array, h: Array, tolerance: Any) -> Float[Array, "*batch m"]:
    """All constraints as inequalities: each equality becomes two, on either side of it."""
    return get_namespace(g, h, tolerance).concatenate([g, h - tolerance, -h - tolerance], axis=-1)


def fill_masked(value: Any) -> Any:
    """NaN in place of the masked entries of a `numpy.ma` array."""
    is_masked = type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray)
    return value.astype(float).filled(np.nan) if is_masked else value


def derive_objective_keys(config: SearchConfig, state: SearchState) -> Keys:
    """Key data for each evaluation, independent of the noise that sampled its point."""
    key = jax.random.fold_in(derive_key(state), np.uint32(2**32 - 1))
    return jax.random.bits(key, (config.popsize, 2), jnp.uint32)
