"""Groups of variable indices: the edges of a graph, or the interactions of a model."""

import numbers
from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import ArrayInput


def as_groups(name: str, groups: ArrayInput, n: int) -> tuple[tuple[int, ...], ...]:
    """Validate and sort each group of indices, and drop the groups that repeat an earlier one."""
    if hasattr(groups, "shape"):
        groups = np.asarray(groups).tolist()
    if not isinstance(groups, Iterable):
        raise TypeError(f"{name} must be a sequence of tuples of variables, got {groups!r}")
    unique_groups: dict[tuple[int, ...], None] = {}
    for group in groups:
        members = np.asarray(group).tolist() if hasattr(group, "shape") else group
        members = list(members) if isinstance(members, Iterable) else []
        if not all(isinstance(i, numbers.Integral) and 0 <= int(i) < n for i in members):
            raise ValueError(f"{name} must hold integers from 0 to {n - 1}, got {group!r}")
        if len(set(members)) < max(len(members), 2):
            raise ValueError(
                f"each of {name} must have two or more distinct variables, or the "
                f"statistics are dependent; got {group!r}"
            )
        unique_groups[tuple(sorted(map(int, members)))] = None
    return tuple(unique_groups)


def pad_rows(rows: list, fill: int) -> Int[np.ndarray, "rows width"]:
    """Stack rows of unequal length into one integer array, padded on the right with `fill`."""
    width = max(map(len, rows), default=0)
    description = f"An index array of shape ({len(rows):,}, {width:,})"
    require_memory(8 * len(rows) * width, description, "Use interactions of lower order.")
    array = np.full((len(rows), width), fill, np.int32)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array
