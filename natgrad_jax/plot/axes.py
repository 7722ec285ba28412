"""The axes and the line styles that all plots share."""

__lazy_modules__ = ["matplotlib.cbook", "matplotlib.lines", "matplotlib.pyplot"]

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from matplotlib.pyplot import figure

from natgrad_jax._core.extras import require_extra

type Axes = Any  # matplotlib's Axes or Axes3D


def as_axes(ax: Axes | None, dimensions: int = 2) -> Axes:
    """`ax`, or the axes of a new figure, for a plot in two or three dimensions."""
    if ax is None:
        require_extra("matplotlib", "plot")
        return figure(layout="constrained").add_subplot(
            projection="3d" if dimensions == 3 else None
        )
    if (ax.name == "3d") != (dimensions == 3):
        expected = "3d" if dimensions == 3 else "rectilinear"
        raise ValueError(
            f"ax must have projection={expected!r} for {dimensions} coordinates, got {ax.name!r}"
        )
    return ax


def merge_style(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Merge `style` over `defaults`, with aliases such as `lw` resolved to their full names."""
    require_extra("matplotlib", "plot")
    return defaults | normalize_kwargs(style, Line2D)


def draw_lines(
    points: Float[np.ndarray, "*paths length coordinates"], ax: Axes, style: dict[str, Any]
) -> Axes:
    """Draw paths as lines of one colour, with one legend entry."""
    style = merge_style(style)
    for path in points.reshape(-1, *points.shape[-2:]):
        (line,) = ax.plot(*np.where(np.isfinite(path), path, np.nan).T, **style)
        style |= {"color": line.get_color(), "label": None}
    return ax
