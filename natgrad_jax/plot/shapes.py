"""Plots of a finite model: its marginal polytope, its surface and its rulings."""

__lazy_modules__ = ["scipy.spatial"]

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull, Delaunay

from natgrad_jax import toric
from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import as_count
from natgrad_jax.families.types import StatisticsTable
from natgrad_jax.plot.axes import Axes, as_axes, merge_style
from natgrad_jax.plot.fields import flows
from natgrad_jax.toric.tables import Model, as_finite


def simplex_corners(states: int) -> Float[np.ndarray, "states coordinates"]:
    """The vertices of the simplex of 3 or 4 states: `p @ corners` is the position of p.

    Examples:
        >>> from natgrad_jax import plot
        >>> plot.simplex_corners(3).round(3).tolist()
        [[0.0, 0.0], [1.0, 0.0], [0.5, 0.866]]
    """
    if states not in (3, 4):
        raise ValueError(f"the simplex of {states} states cannot be drawn: pass statistics=")
    edges = np.linalg.cholesky((1 + np.eye(states - 1)) / 2)  # unit length, 60° apart
    return np.vstack([np.zeros(states - 1), edges])


def polytope(
    model: Model, *, labels: Sequence[str] | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw the edges of the marginal polytope of two or three statistics, and a dot for each state.

    Args:
        model: A finite family or its table.
        labels: A text for each state.
        ax: The axes to draw on; by default, those of a new figure.
        **style: For the edges, to `Axes.plot`.

    Examples:
        >>> from natgrad_jax import plot
        >>> plot.polytope(ng.Binary(3)).name
        '3d'
    """
    family = as_finite(model)
    table = family.table
    if family.dim not in (2, 3):
        raise ValueError(f"model must have 2 or 3 statistics to be drawn, got {family.dim}")
    if labels is not None and len(labels) != len(table):
        raise ValueError(f"labels must have {len(table)} entries, got {len(labels)}")
    ax = as_axes(ax, family.dim)
    style = merge_style(style, color="black", linewidth=1)
    for face in toric.faces(family):
        corners = np.unique(table[list(face)], axis=0)
        if np.linalg.matrix_rank(corners - corners[0]) == 1:
            ax.plot(*corners.T, **style)
            style["label"] = None
    ax.plot(*table.T, "o", color=style["color"], markersize=3)
    label_positions = table + 0.1 * (table - table.mean(axis=0))
    for position, label in zip(label_positions, () if labels is None else labels, strict=False):
        ax.text(*position, label, ha="center", va="center", zorder=10)
    if labels is not None and family.dim == 2:
        ax.update_datalim(label_positions)
        ax.autoscale_view()
    ax.locator_params(nbins=5)
    ax.set(**{f"{axis}label": rf"$\eta_{j + 1}$" for j, axis in enumerate("xyz"[: family.dim])})
    return ax


def surface(
    model: Model,
    statistics: ArrayInput | None = None,
    *,
    resolution: int = 12,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw a model of two statistics as a surface, or of one as a curve, boundary included.

    Args:
        model: A finite family or its table.
        statistics: A table with two or three columns, whose means are the coordinates. By default
            the model is drawn in the probability simplex, which needs three or four states.
        resolution: The number of mesh cells along an edge of the marginal polytope.
        ax: The axes to draw on; by default, those of a new figure.
        **style: For `Axes3D.plot_trisurf`, or `Axes.plot` for a curve.

    Examples:
        >>> from natgrad_jax import plot
        >>> len(plot.surface(ng.Binary(2)).collections)
        1
    """
    family = as_finite(model)
    table, resolution = family.table, as_count("resolution", resolution)
    ax, corners = _prepare_axes(len(table), statistics, ax)
    if family.dim >= corners.shape[1]:
        raise ValueError(
            f"model must have fewer statistics than the plot's {corners.shape[1]} "
            f"coordinates, got {family.dim}"
        )
    if family.dim == 1:
        etas = np.linspace(table.min(axis=0), table.max(axis=0), 8 * resolution + 1)
    else:
        etas, triangles = _triangulate_polygon(table, resolution)
    points = np.asarray(_compute_probabilities(family, etas)) @ corners
    if family.dim == 1:
        ax.plot(*points.T, **style)
    else:
        surface_style = {"alpha": 0.6, "edgecolor": "0.3", "linewidth": 0.2}
        ax.plot_trisurf(*points.T, triangles=triangles, **surface_style | style)
    return ax


def rulings(
    chart: toric.Chart,
    alpha: ArrayInput,
    t: ArrayInput = (0.0, 1.0),
    statistics: ArrayInput | None = None,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the curves along which only the last coordinate of a chart varies.

    In `toric.ruled_chart` they are straight, so the two ends of `t` are enough.

    Args:
        chart: A chart of a finite model.
        alpha: The other coordinates: one number, or one row, for each curve.
        t: The values of the last coordinate.
        statistics: As in `surface`.
        ax: The axes to draw on; by default, those of a new figure.
        **style: For `Axes.plot`.

    Examples:
        >>> from natgrad_jax import plot, toric
        >>> square = [[0, 0], [0, 1], [1, 0], [1, 1]]
        >>> ax = plot.rulings(toric.ruled_chart(square), [-0.25], statistics=square)
        >>> ax.lines[-1].get_xydata().tolist()
        [[0.25, 1.0], [0.25, 0.0]]
    """
    alpha, alpha_count = np.atleast_1d(np.asarray(alpha, float)), chart.family.dim - 1
    alpha = alpha[:, None] if alpha.ndim == 1 and alpha_count == 1 else np.atleast_2d(alpha)
    if alpha.shape[1:] != (alpha_count,):
        raise ValueError(f"alpha must have shape (curves, {alpha_count}), got {alpha.shape}")
    grid = np.array([[*row, last] for row in alpha for last in np.ravel(t)])
    p = np.asarray(jax.vmap(chart.probabilities)(grid))
    ax, corners = _prepare_axes(p.shape[1], statistics, ax)
    style = merge_style(style, marker="", linewidth=0.8, color="C3")
    return flows(p.reshape(len(alpha), np.size(t), -1) @ corners, ax=ax, **style)


def _prepare_axes(
    states: int, statistics: ArrayInput | None, ax: Axes | None
) -> tuple[Axes, np.ndarray]:
    """The axes, and the position of each state. The simplex is outlined once for each `ax`."""
    if statistics is not None:
        corners = np.asarray(statistics, float)
        if corners.shape not in [(states, 2), (states, 3)]:
            raise ValueError(f"statistics must have shape ({states}, 2 or 3), got {corners.shape}")
        return as_axes(ax, corners.shape[1]), corners
    corners = simplex_corners(states)
    ax = as_axes(ax, states - 1)
    if not any(line.get_gid() == "simplex" for line in ax.lines):
        labels = [rf"$\delta_{state + 1}$" for state in range(states)]
        polytope(corners, labels=labels, ax=ax, gid="simplex").set_axis_off()
        ax.set_aspect("equal")
    return ax, corners


def _triangulate_polygon(table: StatisticsTable, resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and triangles of a polygon's uniformly subdivided fan triangulation."""
    corners = table[ConvexHull(table).vertices]
    index_pairs = itertools.product(range(resolution + 1), repeat=2)
    weights = np.array([(resolution - i - j, i, j) for i, j in index_pairs if i + j <= resolution])
    cells = Delaunay(weights[:, 1:] @ simplex_corners(3)[1:]).simplices
    cells = cells[np.ptp(weights[cells], axis=1).min(axis=1) > 0]  # drop degenerate triangles
    sides = zip(corners, np.roll(corners, 1, axis=0), strict=True)
    points = [weights @ [corners.mean(axis=0), *side] / resolution for side in sides]
    return np.vstack(points), np.vstack([cells + k * len(weights) for k in range(len(corners))])


_compute_probabilities = jax.jit(jax.vmap(toric.probabilities, (None, 0)), static_argnums=0)
