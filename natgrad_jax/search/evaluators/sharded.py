"""Work divided over a mesh. Each device holds the whole state; they exchange values and sums."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from natgrad_jax._core.types import BoolScalar, PyTree


def replicate_function(mesh: Mesh | None, function: Callable) -> Callable:
    """Run the same program on each device. Inside it, the functions below divide the work."""
    if mesh is None:
        return function
    spec = PartitionSpec()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return lambda *args: mapped(*jax.reshard(args, NamedSharding(mesh, spec)))


def is_first_device() -> BoolScalar | bool:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.axis_index(axes) == 0 if axes else True


def _get_local_indices(mesh: Mesh | None, count: int) -> Array:
    """This device's shard of range(count). The last shards may extend past the end."""
    if mesh is None:
        return jnp.arange(count)
    shard_size = -(-count // mesh.size)
    return jax.lax.axis_index(mesh.axis_names) * shard_size + jnp.arange(shard_size)


def map_sharded(mesh: Mesh | None, function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """`function(rows)`, for a function that treats the rows independently."""
    if mesh is None:
        return function(rows)
    count = len(jax.tree.leaves(rows)[0])
    indices = jnp.minimum(_get_local_indices(mesh, count), count - 1)

    def gather_rows(shard: Array) -> Array:
        if not shard.size:
            return jnp.zeros((count, *shard.shape[1:]), shard.dtype)
        return jax.lax.all_gather(shard, mesh.axis_names, tiled=True)[:count]

    return jax.tree.map(gather_rows, function(jax.tree.map(lambda array: array[indices], rows)))


def sum_sharded(mesh: Mesh | None, count: int, compute_term: Callable[[Array], PyTree]) -> PyTree:
    """∑ compute_term(i) over range(count), a multiple of the devices, one term at a time."""

    def add_term(total: PyTree, index: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, compute_term(index)), None

    indices = _get_local_indices(mesh, count)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_term, indices[0]))
    total = jax.lax.scan(add_term, zeros, indices)[0]
    return total if mesh is None else jax.lax.psum(total, mesh.axis_names)
