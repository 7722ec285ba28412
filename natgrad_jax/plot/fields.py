"""Functions, vector fields and flows in a plane."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import as_count
from natgrad_jax.plot.axes import Axes, as_axes, draw_lines, merge_style
from natgrad_jax.toric import CriticalPoint

type Function = Callable[[Array], ArrayInput]
type Limits = tuple[float, float]

ARROW_LENGTH = 0.7  # in grid cells
MARKERS = {
    "attractor": ("o", "black"),
    "repeller": ("o", "white"),
    "saddle": ("X", "black"),
    "degenerate": ("s", "grey"),
}


def contours(
    function: Function,
    xlim: Limits,
    ylim: Limits,
    *,
    levels: int | ArrayInput = 14,
    resolution: int = 101,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the level lines of a JAX function of a point (x, y), wherever it is finite.

    A number of `levels` is placed at quantiles of the values, so that the lines cover the plot
    even if the function is steep in one corner. `style` goes to `Axes.contour`.

    Examples:
        >>> from natgrad_jax import plot
        >>> plot.contours(lambda x: x @ x, (-1, 1), (0, 2)).get_ylim() == (0, 2)
        True
    """
    x, y, values = _evaluate_on_grid("function", function, xlim, ylim, resolution, ())
    if np.ndim(levels) == 0:
        fractions = (np.arange(as_count("levels", levels)) + 0.5) / levels
        levels = np.unique(np.quantile(values.compressed(), fractions))
    if "cmap" not in style:
        style = {"colors": style.pop("color", "0.7"), "linestyles": "solid"} | style
    ax = as_axes(ax)
    ax.contour(x, y, values, levels=levels, **{"linewidths": 0.7, "zorder": 1} | style)
    return ax


def vector_field(
    field: Function,
    xlim: Limits,
    ylim: Limits,
    *,
    normalize: bool = True,
    resolution: int = 21,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw a JAX function from points (x, y) to vectors as arrows, wherever it is finite.

    With `normalize` all arrows have one length. `style` goes to `Axes.quiver`.

    Examples:
        >>> from natgrad_jax import plot
        >>> ax = plot.vector_field(lambda x: -x, (-1, 1), (-1, 1), resolution=4)
        >>> ax.collections[0].N
        16
    """
    x, y, vectors = _evaluate_on_grid("field", field, xlim, ylim, resolution, (2,))
    cell_size = np.array([np.ptp(xlim), np.ptp(ylim)]) / (resolution - 1)
    lengths = np.linalg.norm(vectors.filled(0) / cell_size, axis=-1)
    median_length = np.median(lengths[lengths > 0].tolist() or 0)
    is_nonzero = lengths > np.sqrt(np.finfo(vectors.dtype).eps) * median_length
    divisor = lengths[is_nonzero, None] if normalize else lengths.max()
    arrows = ARROW_LENGTH * vectors[is_nonzero] / divisor
    units = {"angles": "xy", "scale_units": "xy", "scale": 1, "pivot": "middle"}
    ax = as_axes(ax)
    ax.quiver(
        x[is_nonzero], y[is_nonzero], *arrows.T, **units | {"color": "C0", "width": 0.003} | style
    )
    return ax


def flows(paths: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw paths in two or three coordinates, with a dot at each start.

    Args:
        paths: The result of a flow, or points of shape (..., times, 2 or 3). Points that are not
            finite, as after a flow has stopped, are left out.
        ax: The axes to draw on; by default, those of a new figure.
        **style: For `Axes.plot`.

    Examples:
        >>> from natgrad_jax import plot
        >>> plot.flows([[0, 0], [1, 2], [jnp.nan, jnp.nan]]).dataLim.max.tolist()
        [1.0, 2.0]
    """
    points = np.asarray(getattr(paths, "points", paths), float)
    if points.ndim < 2 or points.shape[-1] not in (2, 3) or not points.size:
        raise ValueError(
            f"paths must have shape (..., times, 2 or 3), got {points.shape}: choose coordinates, "
            "as in paths.points[..., :2]"
        )
    ax = as_axes(ax, points.shape[-1])
    style = merge_style(style, marker="o", markersize=3.5, markevery=[0])
    return draw_lines(points, ax, style)


def critical_points(
    points: Sequence[CriticalPoint],
    positions: ArrayInput | None = None,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Mark the result of `toric.critical_points`, with one labelled marker for each kind.

    The markers are at η, or at `positions`, one row for each point. `style` goes to `Axes.plot`.

    Examples:
        >>> from natgrad_jax import plot, toric
        >>> points = toric.critical_points([0, 1, 2], [[0, 0], [0, 1], [1, 0]])
        >>> plot.critical_points(points).get_legend_handles_labels()[1]
        ['attractor', 'repeller', 'saddle']
    """
    positions = np.asarray(
        [point.eta for point in points] if positions is None else positions, float
    )
    if positions.shape not in [(len(points), 2), (len(points), 3)]:
        raise ValueError(
            f"positions must have shape ({len(points)}, 2 or 3), got {positions.shape}"
        )
    ax = as_axes(ax, positions.shape[1])
    style = merge_style(style, color="black", linestyle="", markersize=8, zorder=5)
    for kind, (marker, face_colour) in MARKERS.items():
        if any(is_of_kind := [point.kind == kind for point in points]):
            marker_style = {"marker": marker, "markerfacecolor": face_colour, "label": kind}
            ax.plot(*positions[is_of_kind].T, **marker_style | style)
    return ax


def _evaluate_on_grid(
    name: str, function: Function, xlim: Limits, ylim: Limits, resolution: int, shape: tuple
) -> tuple[np.ndarray, np.ndarray, np.ma.MaskedArray]:
    for label, limits in [("xlim", xlim), ("ylim", ylim)]:
        if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
            raise ValueError(f"{label} must be finite (low, high), got {limits!r}")
    resolution = as_count("resolution", resolution, 2)
    x, y = np.meshgrid(np.linspace(*xlim, resolution), np.linspace(*ylim, resolution))
    points = jnp.asarray(np.column_stack([x.ravel(), y.ravel()]))
    # Not jitted: `function` is often a new closure over functions that are compiled already.
    values = np.array(jax.vmap(lambda point: jnp.asarray(function(point), point.dtype))(points))
    if values.shape[1:] != shape:
        raise ValueError(f"{name} must return shape {shape}, got {values.shape[1:]}")
    is_finite = np.isfinite(values).reshape(x.size, -1).all(axis=1)
    if not is_finite.any():
        raise ValueError(f"{name} is finite nowhere within xlim={xlim} and ylim={ylim}")
    values[~is_finite] = np.nan
    return x, y, np.ma.masked_invalid(values.reshape(x.shape + shape))
