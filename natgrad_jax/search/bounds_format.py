"""The forms of `bounds`: `(low, high)`, and SciPy's `Bounds` and list of pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from natgrad_jax._core.layout import Layout
from natgrad_jax._core.types import Vector
from natgrad_jax._core.validation import is_traced


def parse_box(layout: Layout, bounds: Any, x0: Vector) -> tuple[Vector, Vector]:
    """The flat lower and upper bounds. None, and a leaf that is omitted, stand for no bound."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        limits = (side[0] if np.shape(side) == (1,) else side for side in (bounds.lb, bounds.ub))
        return _flatten_sides(layout, *limits)
    is_vector = layout.structure.num_nodes == 1 and len(layout.shapes[0]) == 1
    is_pairs = is_vector and _has_length(bounds, layout.size) and all(map(_is_pair, bounds))
    if not is_pairs:
        if not _has_length(bounds, 2):
            raise ValueError(
                "bounds must be a pair (low, high), each a scalar or like x0, or a pair for each "
                f"of the {layout.size} variables, got {bounds!r}"
            )
        return _flatten_sides(layout, *bounds)
    as_pairs = _flatten_sides(layout, *map(list, zip(*bounds, strict=True)))
    if layout.size != 2:
        return as_pairs

    as_sides = _flatten_sides(layout, *bounds)
    if type(bounds) is tuple and not any(isinstance(side, tuple) for side in bounds):
        return as_sides
    is_concrete = not is_traced((as_sides, x0))
    readings = [box for box in (as_sides, as_pairs) if not is_concrete or _contains(box, x0)]
    if len(readings) < 2 or (is_concrete and np.array_equal(as_sides, as_pairs)):
        return (readings or [as_sides])[0]
    sides, pairs = (
        tuple(np.asarray(side).tolist() if is_concrete else side for side in box)
        for box in readings
    )
    raise ValueError(
        f"bounds={bounds!r} is ambiguous for two variables. Pass bounds={sides} if it means "
        f"(low, high), or bounds={pairs} if it is a pair for each variable"
    )


def _flatten_sides(layout: Layout, low: Any, high: Any) -> tuple[Vector, Vector]:
    return (
        layout.flatten_argument("bounds[0]", low, default=-np.inf),
        layout.flatten_argument("bounds[1]", high, default=np.inf),
    )


def _has_length(value: Any, length: int) -> bool:
    return (isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0) and len(value) == length


def _is_pair(value: Any) -> bool:
    return _has_length(value, 2) and all(np.ndim(item) == 0 for item in value)


def _contains(box: tuple[Vector, Vector], x0: Vector) -> bool:
    return bool(((box[0] <= x0) & (x0 <= box[1])).all())
