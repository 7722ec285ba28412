"""Integer variables, by rounding and by mutation to a neighbouring integer.

Once a standard deviation is far below 1, rounding hides the variable from selection. A few points
therefore move one such variable by ±1, and the mean follows if that point is the best. The idea is
from Hansen, "A CMA-ES for Mixed-Integer Nonlinear Optimization" (INRIA RR-7751, 2011).
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from natgrad_jax._core.types import Points, Record, Scalar, Vector
from natgrad_jax.kernels.sampling import sample_uniform
from natgrad_jax.methods.base import Feedback

MIN_INITIAL_SCALE = 0.5
MUTATION_SCALE = 0.25  # a variable mutates while its standard deviation is below this
RANDOM_STREAM = 1

type MutationMask = Bool[Array, "popsize n"]


class IntegerEncoding(Record):
    mask: Bool[Array, " n"]
    low: Vector  # an integer where `mask` is set
    high: Vector
    mutation_probability: Scalar  # for each neighbour

    def round_points(self, x: Array) -> Array:
        mask, low, high = (jnp.broadcast_to(a, x.shape) for a in (self.mask, self.low, self.high))
        return jnp.where(mask, jnp.clip(jnp.round(x), low, high), x)

    def encode_scale(self, scale: Vector) -> Vector:
        return jnp.where(self.mask, jnp.maximum(scale, MIN_INITIAL_SCALE), scale)

    def mutate_points(
        self, points: Points, scale: Vector, key: Array
    ) -> tuple[Points, MutationMask]:
        points = self.round_points(points)
        event, variable, side = sample_uniform(key, RANDOM_STREAM, (3, len(points), 1))
        ordinals = jnp.cumsum(self.mask, dtype=jnp.float32)[None]
        count = ordinals[:, -1:]
        is_selected = ordinals == 1 + jnp.floor(variable * count)
        is_selected &= event < 2 * count * self.mutation_probability
        is_selected &= (self.mask & (scale < MUTATION_SCALE))[None]
        is_upward = (points <= self.low[None]) | (side < 0.5) & (points < self.high[None])
        mutated = self.round_points(jnp.where(is_selected, points + 2 * is_upward - 1, points))
        return mutated, mutated != points

    def update_mean(self, mean: Vector, mutations: MutationMask, feedback: Feedback) -> Vector:
        values, best_index = feedback.values, feedback.values.argmin()
        best_unmutated = jnp.min(values, where=~mutations.any(axis=1), initial=jnp.inf)
        is_success = mutations[best_index] & (values[best_index] < best_unmutated)
        # A failure moves the mean back, so that with fractional steps it reaches only a neighbour
        # that is the best more often than by chance.
        correction = mutations.any(axis=0) * (self.round_points(mean) - mean) / len(values)
        step = jnp.where(is_success, feedback.points[best_index] - mean, correction)
        return mean + feedback.share * step
