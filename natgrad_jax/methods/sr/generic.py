"""Stochastic relaxation on any exponential family with a sampler, by autodiff of ψ."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import Points, Scalar, Vector
from natgrad_jax.families.types import Coordinates, Outcomes
from natgrad_jax.methods.base import Feedback
from natgrad_jax.methods.sr.base import SR, derive_default_key

MOMENT_SAMPLE_COUNT = 512  # points that estimate the mean, the standard deviations or η
SHRINK_STEPS = 20  # the factors 1, ½, ¼, … of sigma that are tested against the support

type GenericState = tuple[Coordinates, Vector]  # θ, and the initial mean


class GenericSR(SR):
    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        self._require_support(features)
        self._require_size(n, self._get_outcome_type(n, dtype).size)
        self._require_fisher_memory(n, dtype)
        self._require_population_memory(n, dtype)

    def init(self, mean: Vector, scale: Vector) -> GenericState:
        """Match the moments of a normal sample about `mean`, shrunk to lie within the support."""
        outcome = self._get_outcome_type(len(mean), mean.dtype)
        half = np.random.default_rng(0).standard_normal((MOMENT_SAMPLE_COUNT // 2, len(mean)))
        steps = jnp.asarray(np.vstack([half, -half]) / half.std(axis=0), mean.dtype) * scale[None]

        def estimate_eta(factor: Scalar) -> Coordinates:
            points = (mean[None] + factor * steps).reshape(MOMENT_SAMPLE_COUNT, *outcome.shape)
            if jnp.issubdtype(outcome.dtype, jnp.integer):
                points = jnp.round(points).astype(outcome.dtype)
            return jax.vmap(self.family.statistics)(points).mean(axis=0).astype(mean.dtype)

        etas = jax.vmap(estimate_eta)(0.5 ** jnp.arange(SHRINK_STEPS, dtype=mean.dtype))
        theta = self.family.to_theta(etas[jnp.isfinite(etas).all(axis=1).argmax()])
        # No member matches a mean on the boundary of the support, or a sample of categories.
        is_member = jnp.isfinite(theta).all() & jnp.isfinite(self.family._log_partition(theta))
        return jnp.where(is_member, theta, self.family._find_interior_point(theta)), mean

    def ask(self, state: GenericState, key: Array) -> tuple[Points, Outcomes]:
        theta, mean = state
        popsize = self.population(len(mean))
        outcomes = self.family._sample((popsize,), derive_default_key(key), theta)
        return outcomes.reshape(popsize, -1).astype(mean.dtype), outcomes

    def tell(self, state: GenericState, sample: Outcomes, feedback: Feedback) -> GenericState:
        theta, mean = state
        return self._update_theta(theta, sample, feedback), mean

    def mean(self, state: GenericState) -> Vector:
        return self._sample_for_moments(state).mean(axis=0)

    def scale(self, state: GenericState) -> Vector:
        return self._sample_for_moments(state).std(axis=0)

    def _sample_for_moments(self, state: GenericState) -> Float[Array, "count n"]:
        theta, mean = state
        outcomes = self.family._sample((MOMENT_SAMPLE_COUNT,), jax.random.key(0), theta)
        return outcomes.reshape(MOMENT_SAMPLE_COUNT, -1).astype(mean.dtype)
