"""Regression on ±1 variables: fit f on the statistics, and anneal Gibbs chains along the fit.

If f = c₀ + c·T, the natural gradient is c everywhere. Once the fit has found c, the search is
simulated annealing on the model, which costs one batch of evaluations for each temperature.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import is_all_finite, matmul, solve_positive
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import Points, Scalar, Vector
from natgrad_jax.families.types import Coordinates
from natgrad_jax.methods.base import Feedback, evaluate_rate
from natgrad_jax.methods.regression.fit_error import update_fit_error
from natgrad_jax.methods.sr.discrete import sample_spins
from natgrad_jax.methods.sr.gibbs import GibbsSR, resample_chains

SWEEP_COUNT = 10  # of each chain in a generation
STATISTICS_PER_POINT, POPSIZE_RANGE = 12, (32, 1024)  # of the default population
WINDOW_POINTS_PER_STATISTIC = 2  # sets the forgetting factor of the fit
MAX_RANGE_RATIO = 30  # batches with a larger range of values than this are discounted
MIN_RIDGE, RIDGE_PER_ERROR = 1e-4, 0.03  # for each statistic
STEP_NORM_FACTOR = 0.4
MAX_VARIANCE_REDUCTION = 100  # of the energy, from its value under the uniform distribution


class Fit(NamedTuple):
    """Exponentially weighted sums over all batches, each centered on its own mean."""

    gram: Float[Array, "dim dim"]  # ∑ TᵀT
    cross: Coordinates  # ∑ fT
    slope: Coordinates
    error: Scalar  # see `update_fit_error`
    value_range: Scalar  # of the values in the sums


class BinaryState(NamedTuple):
    theta: Coordinates
    chains: Points
    fit: Fit


class BinaryRegression(GibbsSR):
    def _get_default_popsize(self, dim: int) -> int:
        return int(np.clip(dim // STATISTICS_PER_POINT, *POPSIZE_RANGE))

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        super().check(n, dtype, features)
        dim = self.family.dim
        remedy = "Use fewer interactions, or ng.sr(family), which is linear in their number."
        require_memory(4 * dim**2 * dtype.itemsize, f"A fit of {dim:,} statistics", remedy)

    def init(self, mean: Vector, scale: Vector) -> BinaryState:
        theta, zeros, chains = super().init(mean, scale)
        fit = Fit(jnp.outer(zeros, zeros), zeros, zeros, zeros[0] + 1, zeros[0])
        return BinaryState(theta, chains, fit)

    def restart(self, state: BinaryState, mean: Vector, scale: Vector) -> BinaryState:
        return self.init(mean, scale)._replace(fit=state.fit)

    def ask(self, state: BinaryState, key: Array) -> tuple[Points, Points]:
        if self.family.interactions:
            points = self._advance_chains(state, key, SWEEP_COUNT)
        else:
            points = sample_spins(key, state.theta, len(state.chains))
        return points, points

    def tell(self, state: BinaryState, sample: Points, feedback: Feedback) -> BinaryState:
        statistics = self._center_statistics(sample)
        fit = _update_fit(state.fit, statistics, feedback)
        fit = optax.tree.where(is_all_finite(fit[1:]) & (feedback.share > 0), fit, state.fit)

        # The Fisher norm of a direction is the standard deviation of its energy in the sample.
        (popsize, dim), finfo = statistics.shape, jnp.finfo(sample.dtype)
        direction = fit.slope / jnp.maximum(jnp.abs(fit.slope).max(), finfo.tiny)
        energies = matmul(statistics, direction)
        min_variance = (direction**2).sum() / MAX_VARIANCE_REDUCTION
        norm = jnp.sqrt(jnp.maximum(energies.var(), min_variance) + finfo.eps)
        step_norm = STEP_NORM_FACTOR * (popsize / dim) ** 0.5 * (fit.error + finfo.eps) ** -0.25
        default = jnp.minimum(step_norm, 1)
        rate = feedback.share * evaluate_rate(self.learning_rate, default, feedback) / norm
        chains = resample_chains(sample, -rate * energies)
        return BinaryState(state.theta - rate * direction, chains, fit)


def _update_fit(fit: Fit, statistics: Float[Array, "popsize dim"], feedback: Feedback) -> Fit:
    """Ridge regression with exponential forgetting. The ridge grows with the prediction error."""
    (popsize, dim), values, is_valid = statistics.shape, feedback.values, feedback.is_valid
    # An invalid value is replaced by the worst valid one, so that the search avoids its point.
    worst = jnp.max(values, where=is_valid, initial=values.min())
    values = jnp.minimum(values, worst) - values.min()
    penalties = ~is_valid * jnp.where(fit.value_range > 0, fit.value_range, 1)
    values = jnp.where(values.max() > 0, values, penalties)
    values, batch_range = values - values.mean(), values.max()

    error = update_fit_error(fit.error, values, matmul(statistics, fit.slope), is_valid)
    old_range = jnp.minimum(fit.value_range, MAX_RANGE_RATIO * batch_range)
    decay = jnp.where(fit.value_range > old_range, old_range / fit.value_range, 1) ** 2
    decay *= 1 - feedback.share * min(popsize / (WINDOW_POINTS_PER_STATISTIC * dim), 0.5)
    gram = decay * fit.gram + matmul(statistics.T, statistics)
    cross = decay * fit.cross + matmul(values, statistics)
    ridge = dim * (MIN_RIDGE + RIDGE_PER_ERROR * jnp.minimum(error, 1))
    slope = solve_positive(gram + ridge * jnp.eye(dim, dtype=gram.dtype), cross)
    return Fit(gram, cross, slope, error, jnp.maximum(old_range, batch_range))
