"""Step counters, and steps that are skipped because they failed."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from natgrad_jax._core.types import BoolScalar, IntScalar, PyTree

WARNING_COUNTS = 10 ** np.arange(1, 10, dtype=np.int32)  # the values of `skipped` that warn


def make_counter() -> IntScalar:
    """A zero in a buffer of its own, so that a caller may donate the state."""
    return jnp.zeros((), jnp.int32)


def apply_or_skip(
    is_valid: BoolScalar,
    updates: PyTree,
    new_state: Any,
    state: Any,
    cause: str = "the loss or its gradient was not finite",
) -> tuple[PyTree, Any]:
    """`(updates, new_state)` if `is_valid`; else zeros, and `state` with `skipped` incremented.

    Skipped steps 10, 100, 1,000, … issue a `RuntimeWarning` that states `cause`.
    """
    count = state.skipped + 1
    should_warn = ~is_valid & (count == WARNING_COUNTS).any()
    # Unlike a debug callback, a pure one keeps `jit` on its fast dispatch path. It runs because its
    # result is used.
    count = jax.lax.cond(
        _is_any_in_batch(should_warn),
        lambda: jax.pure_callback(
            functools.partial(_warn, cause), count, count, should_warn, vmap_method="broadcast_all"
        ),
        lambda: count,
    )
    skipped = optax.tree.zeros_like(updates), state._replace(skipped=count)
    return optax.tree.where(is_valid, (updates, new_state), skipped)


def _warn(cause: str, count: Any, should_warn: Any) -> np.ndarray:
    count = np.asarray(count)
    message = f"The optimizer has skipped {count[np.asarray(should_warn)].max()} steps: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return count


@jax.custom_batching.custom_vmap
def _is_any_in_batch(condition: BoolScalar) -> BoolScalar:
    """Reduces over the axes of `vmap`, under which a batched `cond` would run both branches."""
    return condition


_is_any_in_batch.def_vmap(lambda size, is_batched, flags: (_is_any_in_batch(flags.any()), False))
