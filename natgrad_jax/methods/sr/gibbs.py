"""Stochastic relaxation on many interacting binary variables, sampled by persistent Gibbs chains.

The natural gradient is the least-squares slope of the scores on T, which needs more points than a
generation has. Each generation therefore makes the minimum-norm change to the previous slope that
fits its own points, by a solve of size popsize: a block step of Kaczmarz's method (1937).
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import matmul, solve_positive
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import Points, PyTree, Values, Vector, static
from natgrad_jax.families import Binary
from natgrad_jax.families.gibbs_sampler import run_chains
from natgrad_jax.families.types import Coordinates
from natgrad_jax.methods.base import Feedback
from natgrad_jax.methods.sr.base import derive_default_key
from natgrad_jax.methods.sr.discrete import DiscreteSR, sample_spins

SWEEP_COUNT = 2  # of each chain in a generation
RELATIVE_RIDGE = 0.02  # of the sample's Gram matrix, relative to its mean diagonal entry
SLOPE_FACTOR_RANGE = 0.5, 1.1


class GibbsState(NamedTuple):
    theta: Coordinates
    slope: Coordinates  # the running estimate of the natural gradient
    chains: Points


class GibbsSR(DiscreteSR):
    family: Binary = static()

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        super().check(n, dtype, features)
        popsize = self.population(n)
        description = f"The Gram matrix of {popsize:,} points"
        require_memory(4 * popsize**2 * dtype.itemsize, description, "Decrease popsize.")

    def init(self, mean: Vector, scale: Vector) -> PyTree:
        theta = self._init_binary_theta(mean, scale)
        chains = sample_spins(jax.random.key(0), theta[: len(mean)], self.population(len(mean)))
        return GibbsState(theta, jnp.zeros_like(theta), chains)

    def ask(self, state: PyTree, key: Array) -> tuple[Points, Points]:
        points = self._advance_chains(state, key, SWEEP_COUNT)
        return points, points

    def tell(self, state: PyTree, sample: Points, feedback: Feedback) -> PyTree:
        popsize, statistics = len(sample), self._center_statistics(sample)
        scores = popsize * self._compute_scores(feedback)
        predictions = matmul(statistics, state.slope)
        # Scores are dimensionless, so the previous slope is first rescaled by least squares.
        factor = (matmul(scores, predictions) + 1) / (matmul(predictions, predictions) + 1)
        factor = jnp.clip(factor, *SLOPE_FACTOR_RANGE)
        gram = matmul(statistics, statistics.T)
        gram += (1 + RELATIVE_RIDGE * jnp.diag(gram).mean()) * jnp.eye(popsize, dtype=gram.dtype)
        correction = matmul(solve_positive(gram, scores - factor * predictions), statistics)
        slope = factor * state.slope + correction
        step = self._compute_rate(feedback) * slope
        chains = resample_chains(sample, matmul(statistics, step))
        return GibbsState(state.theta + step, slope, chains)

    def _advance_chains(self, state: PyTree, key: Array, sweep_count: int) -> Points:
        key, betas = derive_default_key(key), jnp.ones(sweep_count, state.theta.dtype)
        return run_chains(self.family._schedule, key, state.theta, state.chains, betas)

    def _center_statistics(self, points: Points) -> Float[Array, "popsize dim"]:
        statistics = self.family.statistics(points)
        return statistics - statistics.mean(axis=0, keepdims=True)

    def _compute_moments(self, state: PyTree) -> tuple[Vector, Vector]:
        return state.chains.mean(axis=0), state.chains.var(axis=0)


def resample_chains(chains: Points, log_weights: Values) -> Points:
    """Systematic resampling (Kitagawa, 1996), so that the chains track θ when they mix slowly."""
    levels = (jnp.arange(len(chains), dtype=log_weights.dtype) + 0.5) / len(chains)
    return chains[jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights)), levels)]
