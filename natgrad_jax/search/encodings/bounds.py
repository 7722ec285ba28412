"""Bounds, by a boundary transformation of the real line onto the box.

It is the identity inside the box, a parabola within a margin of each bound, and a reflection
beyond, as in pycma's `BoundTransform`. An optimum on a bound thereby becomes a smooth minimum, so
no penalty or resampling is needed.
"""

import jax
import jax.numpy as jnp
from jax import Array

from natgrad_jax._core.types import Points, PyTree, Record, Vector
from natgrad_jax.methods.base import Method

MARGIN_FRACTION = 0.25  # of sigma, at most
MAX_SCALE_FRACTION = 1 / 3  # of the box: a wider distribution would mostly sample reflections
SCALE_DECAY = 0.9  # in each generation, while a standard deviation exceeds that


class BoxEncoding(Record):
    low: Vector
    high: Vector
    sigma: Vector

    @property
    def width(self) -> Vector:
        """f does not depend on a variable with equal bounds, which only has to stay finite."""
        return jnp.where(self.high > self.low, self.high - self.low, self.sigma)

    def _compute_margin(self, bound: Vector) -> Vector:
        # A wide margin would lose the digits of a point that is close to its bound.
        limit = jnp.minimum(self.width, 1 + jnp.abs(bound))
        return MARGIN_FRACTION * jnp.minimum(self.sigma, limit)

    def decode_point(self, y: Vector) -> Vector:
        low, high = self.low, self.high
        below, above = self._compute_margin(low), self._compute_margin(high)
        period = 2 * (self.width + below + above)
        is_periodic = jnp.isfinite(period)
        centre = jnp.where(is_periodic, (low - below + high + above) / 2, y)
        period = jnp.where(is_periodic, period, 1)
        y -= period * jnp.round((y - centre) / period)
        y = jnp.maximum(y, 2 * (low - below) - y)
        y = jnp.minimum(y, 2 * (high + above) - y)
        from_low = jnp.minimum(y - low + below, 2 * below)
        from_high = jnp.minimum(high + above - y, 2 * above)
        x = jnp.where(from_low < 2 * below, low + from_low * (from_low / (4 * below)), y)
        x = jnp.where(from_high < 2 * above, high - from_high * (from_high / (4 * above)), x)
        return jnp.clip(x, low, high)

    def encode_point(self, x: Vector) -> Vector:
        def compute_offset(distance: Array, margin: Array) -> Array:
            is_in_margin = (distance > 0) & (distance < margin)
            root = jnp.sqrt(jnp.where(is_in_margin, distance, margin) / margin)
            return margin * (1 - jnp.where(distance > 0, root, 0)) ** 2

        x = jnp.clip(x, self.low, self.high)
        low_offset = compute_offset(x - self.low, self._compute_margin(self.low))
        return x - low_offset + compute_offset(self.high - x, self._compute_margin(self.high))

    def encode_scale(self, scale: Vector) -> Vector:
        return jnp.minimum(scale, MAX_SCALE_FRACTION * self.width)

    def encode_gradients(self, encoded_points: Points, gradients: Points) -> Points:
        """The chain rule. The Jacobian is diagonal, so it equals its transpose."""
        return jax.jvp(jax.vmap(self.decode_point), (encoded_points,), (gradients,))[1]

    def limit_scale(self, method: Method, state: PyTree, encoded_points: Points) -> PyTree:
        max_scale = MAX_SCALE_FRACTION * self.width

        def shrink(state: PyTree) -> PyTree:
            factors = jnp.where(method.scale(state) > max_scale, SCALE_DECAY, 1)
            return method.rescale(state, factors.astype(max_scale.dtype))

        # This takes two passes over a full covariance. Two points show when it can be skipped.
        may_exceed = (jnp.abs(encoded_points[0] - encoded_points[-1]) > max_scale / 10).any()
        return jax.lax.cond(may_exceed, shrink, lambda state: state, state)
