"""Parameters that are sharded over explicit mesh axes, or replicated under `pmap`."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from natgrad_jax._core.types import PyTree

type AxisName = Hashable  # a name, a tuple of names, or None


def replicate(array: Array) -> Array:
    """Gather an array that is sharded over explicit mesh axes."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def shard_like(array: Array, example: Array) -> Array:
    sharding = jax.typeof(example).sharding
    return jax.sharding.reshard(array, sharding) if any(sharding.spec) else array


def require_axis_name(axis_name: AxisName) -> None:
    """Without `axis_name`, each replica would precondition with its own batch, and diverge."""
    if axis_name is None and (axes := jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(
            f"update runs under pmap or shard_map over the axes {axes}, but axis_name is None. "
            "Pass the name of the batch axis, or axis_name=() for independent models"
        )


def average_replicas(tree: PyTree, axis_name: AxisName) -> PyTree:
    return tree if axis_name in (None, ()) else jax.lax.pmean(tree, axis_name)


def concatenate_replicas(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Concatenate along the first axis. Unlike with `all_gather`, the result is typed invariant."""
    is_local = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)

    def pad(leaf: Array) -> Array:
        stacked = jax.vmap(jnp.where, (0, None, None))(is_local, leaf, 0)
        return stacked.reshape(-1, *leaf.shape[1:])

    return jax.lax.psum(jax.tree.map(pad, tree), axis_name)


def synchronize(function: Callable, combine: Callable, axis_name: AxisName) -> Callable:
    """Make `function`, and its derivatives, cover the batches of all replicas."""
    if axis_name in (None, ()):
        return function
    # The parameters are equal already. The transpose of their mean averages the cotangents.
    return lambda params: combine(function(average_replicas(params, axis_name)), axis_name)
