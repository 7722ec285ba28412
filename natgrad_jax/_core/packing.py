"""Many small arrays in one buffer for each dtype, since each argument slows a compiled call."""

import dataclasses
import math
import weakref
from typing import Any

import jax
from jax import Array

from natgrad_jax._core.types import PyTree, Record, static
from natgrad_jax._core.validation import get_namespace

MAX_PACKED_SIZE = 2048  # entries above which a copy costs more than a separate argument


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Slots:
    """The location of each leaf. Instances are interned, so `jit` compares them by identity."""

    structure: Any
    locations: tuple[tuple[int, int, tuple[int, ...]], ...]  # buffer index, offset, shape

    def __reduce__(self) -> tuple:
        return _intern_slots, (self.structure, self.locations)


_interned: weakref.WeakValueDictionary[tuple, _Slots] = weakref.WeakValueDictionary()


def _intern_slots(structure: Any, locations: tuple) -> _Slots:
    return _interned.setdefault((structure, locations), _Slots(structure, locations))


class PackedTree(Record):
    buffers: tuple[Array, ...]
    slots: _Slots = static()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` added."""
        index, _, shape = self.slots.locations[0]
        buffer_ndim = len(shape) if math.prod(shape) > MAX_PACKED_SIZE else 1
        return self.buffers[index].shape[:-buffer_ndim]

    def unpack(self) -> PyTree:
        def read_leaf(index: int, offset: int, shape: tuple[int, ...]) -> Array:
            buffer, size = self.buffers[index], math.prod(shape)
            if size > MAX_PACKED_SIZE:
                return buffer
            return buffer[..., offset : offset + size].reshape(buffer.shape[:-1] + shape)

        return self.slots.structure.unflatten([read_leaf(*slot) for slot in self.slots.locations])


def pack_tree(tree: PyTree, batch_shape: tuple[int, ...] = ()) -> PackedTree:
    """Concrete arrays are packed by NumPy, which compiles nothing and keeps float64."""
    leaves, structure = jax.tree.flatten(tree)
    xp = get_namespace(leaves)
    groups: dict[Any, list[Array]] = {}
    ends: dict[Any, tuple[int, int]] = {}  # the index of each buffer, and its size so far
    locations = []
    for index, leaf in enumerate(map(xp.asarray, leaves)):
        shape = leaf.shape[len(batch_shape) :]
        size = math.prod(shape)
        is_large = size > MAX_PACKED_SIZE
        name = index if is_large else (leaf.dtype,)
        buffer_index, offset = ends.get(name, (len(ends), 0))
        locations.append((buffer_index, offset, shape))
        ends[name] = buffer_index, offset + size
        groups.setdefault(name, []).append(leaf if is_large else leaf.reshape(*batch_shape, size))
    buffers = tuple(xp.concatenate(group, axis=-1) for group in groups.values())
    return PackedTree(buffers=buffers, slots=_intern_slots(structure, tuple(locations)))
