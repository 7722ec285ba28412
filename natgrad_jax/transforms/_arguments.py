"""The arguments that the transforms share: parameters, functions of them, and schedules."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.types import PyTree
from natgrad_jax._core.validation import require_positive
from natgrad_jax.transforms._closures import trace_loss
from natgrad_jax.transforms._devices import (
    AxisName,
    average_replicas,
    require_axis_name,
    synchronize,
)


def require_arguments(call: str, **arguments: Any) -> None:
    """Raise if `update` lacks `params` or a function. The message shows the expected `call`."""
    for name, argument in arguments.items():
        if argument is None:
            raise ValueError(f"{name} is missing. Call {call}")
        if name.endswith("_fn") and not callable(argument):
            raise TypeError(f"{name} must be a function of the parameters. Call {call}")


def require_leaf_type(params: PyTree, kind: type = jnp.floating) -> None:
    """Raise unless the dtype of every leaf is `kind`: `jnp.floating` or `jnp.inexact`."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(dtype := jnp.result_type(leaf), kind):
            expected = "real floating-point" if kind is jnp.floating else "floating-point"
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} has dtype {dtype}, but must be {expected}. "
                "Convert the leaf, or replace it with None to freeze it"
            )


def select_trainable(grads: PyTree, params: PyTree) -> PyTree:
    """`params`, with None in place of each subtree whose gradient is None."""
    if grads is None or len(jax.tree.leaves(grads)) == len(jax.tree.leaves(params)):
        return params
    return jax.tree.map(lambda g, p: None if g is None else p, grads, params, is_leaf=_is_none)


def bind_function(function: Callable, params: PyTree, extras: dict[str, Any]) -> Callable:
    """A function of the trainable leaves of `params`. It gets the `extras` that it accepts."""
    try:
        accepted = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # a built-in function without a signature
        accepted = []
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted):
        extras = {p.name: extras[p.name] for p in accepted if p.name in extras}

    def merge(trainable: PyTree, frozen: PyTree) -> PyTree:
        return frozen if trainable is None else trainable

    return lambda tree: function(jax.tree.map(merge, tree, params, is_leaf=_is_none), **extras)


def make_value_transform(
    init: Callable, step: Callable, axis_name: AxisName
) -> optax.GradientTransformationExtraArgs:
    """A transform that ignores the values of `grads`, from `step(loss, state, params)`."""

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, value_fn: Any = None, **extras: Any
    ) -> tuple[PyTree, Any]:
        call = "optimizer.update(None, state, params, value_fn=lambda p: loss(p, batch))"
        require_arguments(call, params=params, value_fn=value_fn)
        require_axis_name(axis_name)
        loss = synchronize(bind_function(value_fn, params, extras), average_replicas, axis_name)
        params = select_trainable(updates, params)
        return step(trace_loss(loss, params), state, params)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def as_schedule(name: str, value: optax.ScalarOrSchedule, allow_zero: bool = True) -> Callable:
    """A schedule that can be an argument of a compiled function; a number stays traced."""
    if callable(value):
        return jax.tree_util.Partial(value)
    require_positive(name, value, allow_zero=allow_zero)
    return jax.tree_util.Partial(_get_constant, value)


def _get_constant(value: Array, count: Array) -> Array:
    return value


def _is_none(node: Any) -> bool:
    return node is None
