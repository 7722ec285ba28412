"""The marginal polytope: the convex hull of a finite family's statistics."""

__lazy_modules__ = ["scipy.spatial"]

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import ArrayInput
from natgrad_jax.families.types import StatisticsTable

HULL_TOLERANCE = 1e-9  # for a hull scaled to the unit cube


class Polytope(NamedTuple):
    """The set of η with `normals @ η <= offsets`.

    Attributes:
        vertices: One row for each vertex; counterclockwise in the plane.
        normals: The unit outward normal of each facet.
        offsets: The signed distance from the origin to each facet.
    """

    vertices: Float[np.ndarray, "vertices dim"]
    normals: Float[np.ndarray, "facets dim"]
    offsets: Float[np.ndarray, " facets"]

    def margin(self, eta: ArrayInput) -> np.ndarray:
        """The distance from each η to the boundary; negative outside the polytope."""
        return (self.offsets - eta @ self.normals.T).min(axis=-1)


def require_hull_memory(point_count: int, dim: int) -> None:
    """Raise if the facets may exceed the memory limit, by McMullen's upper bound theorem."""
    max_facet_count = 2 * math.comb(point_count - (dim + 1) // 2, dim // 2)
    description = f"At worst, the hull of {point_count:,} points in {dim} dimensions"
    require_memory(
        min(32 * dim * max_facet_count, 2**60), description, "Test a single η with to_theta."
    )


def compute_convex_hull(points: StatisticsTable) -> Polytope:
    """The convex hull of rows whose affine hull is the whole space."""
    points = np.unique(points, axis=0)
    (point_count, dim), low, width = points.shape, points.min(axis=0), np.ptp(points, axis=0)
    if dim == 1:
        endpoints = points[[0, -1]]
        return Polytope(endpoints, np.array([[-1.0], [1.0]]), endpoints[:, 0] * [-1, 1])
    require_hull_memory(point_count, dim)
    hull = ConvexHull((points - low) / width)
    # Qhull triangulates each facet, so keep one simplex for each hyperplane.
    _, facet_indices = np.unique(
        np.round(hull.equations / HULL_TOLERANCE), axis=0, return_index=True
    )
    normals = hull.equations[facet_indices, :-1] / width
    offsets = normals @ low - hull.equations[facet_indices, -1]
    length = np.linalg.norm(normals, axis=1)
    return Polytope(points[hull.vertices], normals / length[:, None], offsets / length)
