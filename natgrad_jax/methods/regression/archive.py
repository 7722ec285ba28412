"""The latest evaluations, newest first: the fields `points` and `values` of a state."""

from typing import Any

import jax.numpy as jnp

from natgrad_jax._core.types import Points, PyTree, Values, Vector
from natgrad_jax.methods.base import get_invalid_value


def init_archive(capacity: int, mean: Vector) -> dict[str, Any]:
    points = jnp.zeros((capacity, len(mean)), mean.dtype)
    return {"points": points, "values": jnp.full_like(points[:, 0], get_invalid_value(mean.dtype))}


def extend_archive(state: PyTree, points: Points, values: Values) -> PyTree:
    return state._replace(
        points=jnp.vstack([points, state.points[: -len(points)]]),
        values=jnp.append(values, state.values[: -len(points)]),
    )
