"""The faces of a marginal polytope, which are the supports in the closure of the model."""

import numpy as np

from natgrad_jax.families.polytope import HULL_TOLERANCE
from natgrad_jax.toric.tables import Model, as_finite

MAX_FACES = 10_000


def faces(model: Model) -> list[tuple[int, ...]]:
    """The states on each face of the marginal polytope, from the vertices to the polytope itself.

    Examples:
        >>> from natgrad_jax import toric
        >>> toric.faces([[0], [1], [2]])
        [(0,), (2,), (0, 1, 2)]
    """
    family = as_finite(model)
    table, polytope = family.table, family.polytope()
    slacks = polytope.offsets[:, None] - polytope.normals @ table.T
    facets = [frozenset(np.flatnonzero(d < HULL_TOLERANCE * d.max()).tolist()) for d in slacks]
    face_set = {frozenset(range(len(table)))}
    for facet in facets:
        face_set |= {face & facet for face in face_set if face & facet}
        if len(face_set) > MAX_FACES:
            raise ValueError(f"the polytope of {family!r} exceeds the limit of {MAX_FACES:,} faces")
    scaled = table / np.ptp(table, axis=0)
    supports = sorted(tuple(sorted(face)) for face in face_set)
    return sorted(supports, key=lambda face: compute_affine_bases(scaled[list(face)])[0].shape[1])


def compute_affine_bases(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal bases, in columns, of the affine hull of unit-scale rows and its complement."""
    _, singular_values, axes = np.linalg.svd(np.linalg.qr(points - points[0], mode="r"))
    rank = np.count_nonzero(singular_values > HULL_TOLERANCE)
    return axes[:rank].T, axes[rank:].T
