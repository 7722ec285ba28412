"""Conversion of the optax states of 0.2.0, whose per-parameter fields were flat vectors.

A pickle does not hold the structure of the parameters, so those fields stay flat. `update` accepts
them so.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from natgrad_jax._core.types import PyTree
from natgrad_jax.migration.search import convert_evolve_state
from natgrad_jax.transforms.curvature.step import NGDState
from natgrad_jax.transforms.elbo import VariationalState
from natgrad_jax.transforms.evolution import EvolveState
from natgrad_jax.transforms.ngd import MAX_OUTPUT_LEAF_COUNT


def convert_ngd_state(
    count: Any,
    skipped: Any,
    damping: Any,
    scale: Any,
    previous: Any,
    value: Any,
    stiffness: Any,
    radius: Any,
    squares: Any,
    same_batch: Any,
) -> NGDState:
    output_weights: Any = np.asarray(scale)[..., None] * (np.arange(MAX_OUTPUT_LEAF_COUNT) == 0)
    loss_scale: Any = np.ones_like(damping)
    return NGDState(
        count,
        skipped,
        damping,
        loss_scale,
        output_weights,
        previous,
        value,
        stiffness,
        radius,
        squares,
        same_batch,
    )


def convert_variational_state(
    count: Any, skipped: Any, key: Any, scale: Any, momentum: Any, variance: Any, noise: Any
) -> VariationalState:
    if np.ndim(scale) > np.ndim(momentum):  # a full covariance, which left the other fields at 0
        return VariationalState(count, skipped, key, scale)
    correlation = np.zeros_like(momentum)
    return VariationalState(count, skipped, key, scale, momentum, variance, correlation, noise)


def unpickle_variational_state(*fields: Any) -> VariationalState:
    """The class has the same module and name in later releases."""
    is_current = len(fields) == len(VariationalState._fields)
    return VariationalState(*fields) if is_current else convert_variational_state(*fields)


_CONVERTERS: dict[type, Callable[..., Any]] = {
    NGDState: convert_ngd_state,
    VariationalState: convert_variational_state,
    EvolveState: convert_evolve_state,
}


def restore_optax_state(target: PyTree, stored: PyTree) -> PyTree:
    """Like `flax.serialization.from_state_dict`, for a state that 0.2.0 or a later release saved.

    Args:
        target: A pytree with the expected structure and shapes, such as `optimizer.init(params)`
            or a new `TrainState`.
        stored: The same pytree as Flax or Orbax restores it without a target, or as `load_pickle`
            returns it. Fields that were flat vectors get the structure of the parameters.
    """

    def restore(path: tuple, node: Any) -> Any:
        value = _get_subtree(stored, path)
        if convert := _CONVERTERS.get(type(node)):
            if isinstance(value, Mapping) and set(value) == set(
                inspect.signature(convert).parameters
            ):
                value = convert(**value)
            if type(value) is type(node):
                value = node._make(map(_unflatten_like, value, node))
            return jax.tree.map_with_path(lambda inner, leaf: _get_leaf(value, inner, leaf), node)
        return _get_leaf(stored, path, node)

    return jax.tree.map_with_path(restore, target, is_leaf=lambda node: type(node) in _CONVERTERS)


def _get_subtree(tree: PyTree, path: tuple) -> PyTree:
    for entry in path:
        name = jax.tree_util.keystr((entry,), simple=True)
        if isinstance(tree, Mapping):
            tree = {str(key): value for key, value in tree.items()}.get(name)
        else:
            tree = tree[int(name)] if name.isdigit() else getattr(tree, name, None)
        if tree is None:
            raise ValueError(f"stored has no entry {jax.tree_util.keystr(path)}, which target has")
    return tree


def _get_leaf(tree: PyTree, path: tuple, example: Any) -> Any:
    leaf = _get_subtree(tree, path)
    if np.shape(leaf) != np.shape(example):
        raise ValueError(
            f"The entry {jax.tree_util.keystr(path)} has shape {np.shape(leaf)} in stored, but "
            f"{np.shape(example)} in target"
        )
    return leaf


def _unflatten_like(field: Any, example: PyTree) -> PyTree:
    """Split a flat vector into the leaves of `example`. Any other `field` is returned as it is."""
    leaves, structure = jax.tree.flatten(example)
    if getattr(field, "shape", None) != (sum(leaf.size for leaf in leaves),):
        return field
    parts = np.split(np.ravel(field), np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(structure, map(np.reshape, parts, map(np.shape, leaves)))
