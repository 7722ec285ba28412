"""The map between a user's pytree and a flat vector."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.types import ArrayInput, Points, PyTree, Vector
from natgrad_jax._core.validation import get_namespace, is_traced

_LEAF = jax.tree.structure(0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure of x0, with the shape and the dtype of each leaf."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    dtype: np.dtype  # of the flat vectors

    @classmethod
    def from_tree(cls, x0: PyTree, dtype: type | None = None) -> Self:
        """A list of numbers in `x0` counts as one array. `dtype` replaces its floating types."""
        leaves, structure = jax.tree.flatten(x0, is_leaf=_is_number_list)
        arrays = [_as_array("x0", leaf) for leaf in leaves]
        if not sum(array.size for array in arrays):
            raise ValueError(f"x0 must have at least one entry, got {x0!r}")
        dtypes = [
            jax.dtypes.canonicalize_dtype(dtype if dtype and _is_float(a.dtype) else a.dtype)
            for a in arrays
        ]
        floats = list(filter(_is_float, dtypes)) or [np.dtype(float)]
        # Half precision cannot represent a search distribution.
        flat = jnp.float32 if all(np.dtype(d).itemsize < 8 for d in floats) else float
        shapes = tuple(array.shape for array in arrays)
        return cls(structure, shapes, tuple(dtypes), jax.dtypes.canonicalize_dtype(flat))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def promote_integers(
        self, discrete_mask: np.ndarray | None = None, convert_dtype: Callable = lambda d: d
    ) -> Self:
        """Make each integer leaf floating, unless `discrete_mask` covers all of it.

        `convert_dtype` is then applied to each floating type.
        """
        masks = self._split(np.zeros(self.size, bool) if discrete_mask is None else discrete_mask)
        dtypes = (
            convert_dtype(d) if _is_float(d) else d if mask.all() else convert_dtype(self.dtype)
            for d, mask in zip(self.dtypes, masks, strict=True)
        )
        return dataclasses.replace(self, dtypes=tuple(dtypes))

    def flatten_argument(
        self, name: str, value: PyTree, dtype: Any = None, default: Any = None
    ) -> Vector:
        """Flatten an argument that is like x0, in which a scalar may stand for a leaf or a subtree.

        `default`, if there is one, replaces None and the keys that a dict omits.
        """
        parts = _list_parts(name, self.structure, value, default)
        xp, flat = get_namespace(parts), []
        for part, shape in zip(parts, self.shapes, strict=True):
            if isinstance(part, list | tuple) and default is not None:
                part = [default if item is None else item for item in part]
            array = _as_array(name, part)
            if array.shape not in (shape, ()):
                raise ValueError(f"{name} has shape {array.shape} where x0 has shape {shape}")
            with np.errstate(over="ignore"):  # a bound beyond the range of the dtype is infinite
                flat.append(xp.broadcast_to(array.astype(dtype or self.dtype), shape).ravel())
        return xp.concatenate(flat)

    def flatten_batch(self, batch: PyTree) -> Points:
        """Flatten points that have one leading axis."""
        rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(batch) if leaf.size]
        return jnp.concatenate(rows, axis=1, dtype=self.dtype)

    def unflatten(self, flat: ArrayInput) -> PyTree:
        """A pytree like x0. Leading axes of `flat` become leading axes of each leaf."""
        if self.shapes == (flat.shape[-1:],) and self.dtypes == (flat.dtype,) and is_traced(flat):
            return self.structure.unflatten([flat])  # saves tracing three operations
        leaves = zip(self._split(flat), self.shapes, self.dtypes, strict=True)
        return self.structure.unflatten(
            [part.reshape(flat.shape[:-1] + shape).astype(dtype) for part, shape, dtype in leaves]
        )

    def _split(self, flat: Any) -> list:
        ends = itertools.accumulate(map(math.prod, self.shapes), initial=0)
        return [flat[..., start:end] for start, end in itertools.pairwise(ends)]


def _list_parts(name: str, structure: Any, value: PyTree, default: Any) -> list:
    """The part of `value` for each leaf of `structure`."""
    value = default if value is None else value
    is_scalar = getattr(value, "shape", None) == () or isinstance(value, numbers.Number)
    if is_scalar or structure.num_leaves == 0 or structure.node_data() is None:
        return [value] * structure.num_leaves
    children = structure.children()
    template = jax.tree_util.PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, structure.node_data(), [_LEAF] * len(children)
    )
    if structure.node_data()[0] is dict and isinstance(value, dict) and default is not None:
        value = dict.fromkeys(structure.node_data()[1]) | value
    try:
        values = template.flatten_up_to(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a scalar or like x0: {error}") from None
    pairs = zip(children, values, strict=True)
    return [part for pair in pairs for part in _list_parts(name, *pair, default)]


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_number_list(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return False
    if all(isinstance(item, numbers.Number | np.bool_) for item in node):
        return True
    return all(map(_is_number_list, node)) and len({np.shape(item) for item in node}) == 1


def _as_array(name: str, value: Any) -> Array:
    try:
        array = get_namespace(value).asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must hold arrays of real numbers: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, got {value!r}")
    return array
