"""The view of a parameter pytree as a few stacks of equal matrices."""

import math
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import PyTree
from natgrad_jax.transforms._devices import replicate, shard_like

type Stack = Float[Array, "count rows columns"]

MIN_ROW_COUNT = 32  # leading axes are merged into the rows until there are this many


class MatrixShape(NamedTuple):
    matrix_count: int
    row_count: int
    column_count: int

    @property
    def key(self) -> str:
        """The name of the stack, in which the longer side of each matrix is its rows."""
        return f"{max(self[1:])}x{min(self[1:])}"

    def orient(self, stack: Stack) -> Stack:
        return stack.mT if self.row_count < self.column_count else stack


def get_matrix_shape(shape: tuple[int, ...]) -> MatrixShape:
    """Split the axes of a leaf into a stack, rows and columns.

    The longest axis is a feature axis. It ends the rows, or it is the columns if it is last. So
    (d, heads, k) is a d × heads·k matrix, and (layers, m, n) is a stack of m × n matrices.
    """
    if len(shape) < 2:
        return MatrixShape(1, math.prod(shape), 1)
    longest_axis = max(range(len(shape)), key=lambda axis: (shape[axis], axis))
    stop = min(longest_axis + 1, len(shape) - 1)
    start = stop - 1
    while start > 0 and math.prod(shape[start:stop]) < MIN_ROW_COUNT:
        start -= 1
    return MatrixShape(*map(math.prod, (shape[:start], shape[start:stop], shape[stop:])))


def stack_matrices(tree: PyTree, dtype: np.dtype) -> dict[str, Stack]:
    """Concatenate the matrices of equal shape, so that each shape is compiled once."""
    groups = defaultdict(list)
    for leaf in filter(jnp.size, jax.tree.leaves(tree)):
        shape = get_matrix_shape(leaf.shape)
        groups[shape.key].append(shape.orient(replicate(leaf).astype(dtype).reshape(shape)))
    return {key: jnp.concatenate(stacks) for key, stacks in groups.items()}


def unstack_matrices(stacks: dict[str, Stack], example: PyTree) -> PyTree:
    """The inverse of `stack_matrices`, with the shapes, dtypes and shardings of `example`."""
    offsets = dict.fromkeys(stacks, 0)

    def take_leaf(leaf: Array) -> Array:
        if not leaf.size:
            return leaf
        shape = get_matrix_shape(leaf.shape)
        # XLA compiles one kernel for each constant offset, but shares it among opaque offsets.
        start = jax.lax.optimization_barrier(np.uint32(offsets[shape.key]))
        offsets[shape.key] += shape.matrix_count
        matrices = shape.orient(
            jax.lax.dynamic_slice_in_dim(stacks[shape.key], start, shape.matrix_count)
        )
        return shard_like(matrices.reshape(leaf.shape).astype(leaf.dtype), leaf)

    return jax.tree.map(take_leaf, example)
