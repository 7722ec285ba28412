"""Positive variables that are searched in their logarithm.

Everything inside a search, from x0 and the bounds to the incumbent, holds the logarithm.
"""

from typing import NamedTuple

from jax import Array
from jaxtyping import Bool

from natgrad_jax._core.types import ArrayInput, Vector
from natgrad_jax._core.validation import get_namespace


class LogScale(NamedTuple):
    mask: Bool[Array, " n"]
    low: Vector  # the user's bounds, which exp(log(bound)) may exceed by rounding
    high: Vector


def encode_logarithms(mask: ArrayInput, x: ArrayInput) -> ArrayInput:
    """A value that is not positive becomes −∞."""
    xp = get_namespace(mask, x)
    logarithms = xp.where(x <= 0, -xp.inf, xp.log(xp.where(x > 0, x, 1)))
    return xp.where(mask & (x == x), logarithms, x)


def decode_logarithms(log_scale: LogScale | None, points: ArrayInput) -> ArrayInput:
    if log_scale is None:
        return points
    xp = get_namespace(log_scale, points)
    mask, low, high = (xp.broadcast_to(array, points.shape) for array in log_scale)
    return xp.where(mask, xp.clip(xp.exp(xp.where(mask, points, 0)), low, high), points)
