"""Regression on the full Gaussian: CMA, with a surrogate of f in place of most evaluations.

A generation is a pool of candidates, evaluated in batches in the order of their predicted values.
Each value validates its prediction. The smaller the errors, the earlier the surrogate ranks the
rest of the pool, as in lq-CMA-ES (Hansen, 2019), and the further the Gaussian then moves toward the
surrogate's optimum and curvature. With large errors the whole pool is evaluated, and the step is
CMA's. A moderate error that persists indicates a rugged f, and counts as large.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import (
    BoolScalar,
    Matrix,
    Points,
    PyTree,
    Scalar,
    Values,
    Vector,
    static,
)
from natgrad_jax._core.validation import Rate
from natgrad_jax.kernels.sampling import sample_normal
from natgrad_jax.methods.base import Feedback, Method, evaluate_rate, get_default_popsize
from natgrad_jax.methods.cma import CMAState
from natgrad_jax.methods.covariance import transform_noise
from natgrad_jax.methods.regression.archive import extend_archive, init_archive
from natgrad_jax.methods.regression.surrogate import Surrogate, Warp, clip_norms, fit_surrogate
from natgrad_jax.methods.samples import InjectedSample, append_mirrors

ARCHIVE_POINTS_PER_COEFFICIENT = 2
POOL_SIZE_FACTOR = 1.5  # times CMA's default popsize
# Prediction errors are in standard deviations of the pool's predicted values.
MIN_ERROR, MAX_ERROR = 1e-6, 3.0
ERROR_RATE = 0.25  # the weight of the latest batch in their geometric moving average
LONG_TERM_ERROR_RATE = 0.025  # the weight of a whole pool in the long-term average
# A long-term error above the threshold multiplies the error by a power of their ratio.
RUGGEDNESS_THRESHOLD, RUGGEDNESS_EXPONENT, MAX_RUGGEDNESS_FACTOR = 0.64, 8, 3
# Between these errors, the evaluated part grows from one batch to the whole pool.
LOW_ERROR_THRESHOLD, HIGH_ERROR_THRESHOLD = 0.6, 1.1
# At these errors, half of the surrogate's step is taken for the mean and for the covariance.
MEAN_HALF_TRUST_ERROR, SHAPE_HALF_TRUST_ERROR, TRUST_EXPONENT = 0.15, 0.27, 2.5
MIN_CONVERGENCE_ERROR, CONVERGENCE_ULPS = 0.03, 8
# Distances are in units of the expected length of a sample.
TRUST_RADIUS = 1.2
MAX_CANDIDATE_DISTANCE = 1.5  # of the surrogate's optimum from the new mean
SHRINK_DISTANCE = 0.6  # a closer optimum reduces the step size
SHAPE_RATE, SHRINK_RATE, MIN_DISTANCE_RATIO = 0.3, 0.4, 0.4
MIN_CURVATURE_TO_SLOPE, MIN_CURVATURE_RATIO = 0.05, 1e-6  # regularize the logarithm of H

type Candidates = Float[Array, "pool n"]


class Pool(NamedTuple):
    z: Candidates  # row 0 is the surrogate's optimum, unless its error is high
    is_evaluated: Bool[Array, " pool"]
    values: Float[Array, " pool"]
    predictions: Float[Array, " pool"]  # of the warped values; 0 while there is no surrogate
    batch: Int[Array, " popsize"]  # the rows to evaluate next
    step_fraction: Scalar  # the largest `Feedback.share` of its batches


class PoolSample(NamedTuple):
    points: Points
    z: Candidates
    next_z: Candidates  # the noise for the next pool


class RegressionState(NamedTuple):
    cma: CMAState
    points: Float[Array, "capacity n"]
    values: Float[Array, " capacity"]
    pool: Pool
    warp: Warp
    error: Scalar
    long_term_error: Scalar
    is_started: BoolScalar
    is_stationary: BoolScalar  # false under constraints, whose penalties change the values


class Regression(Method):
    popsize: int = static()
    n: int | None = static()  # of the family, if one was given
    cma: Method
    learning_rate: Rate

    # The fit uses eigenvectors and discards NaN, so its derivative is undefined.
    differentiable = False

    evaluates_mean = True

    @property
    def learns_correlations(self) -> bool:
        return True

    def population(self, n: int) -> int:
        return self.popsize

    def _get_pool_size(self, n: int) -> int:
        batch_count = round(POOL_SIZE_FACTOR * get_default_popsize(n) / self.popsize)
        return self.popsize * max(batch_count, 2)

    def _get_capacity(self, n: int) -> int:
        return max(ARCHIVE_POINTS_PER_COEFFICIENT * math.comb(n + 2, 2), 2 * self._get_pool_size(n))

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        if self.n not in (None, n):
            raise ValueError(f"family has {self.n} variables, but x0 has {n}")
        capacity = self._get_capacity(n)
        require_memory(
            6 * capacity**2 * dtype.itemsize,
            f"Fitting an archive of {capacity:,} points, for n={n:,} and popsize={self.popsize:,},",
            "Use ng.cma(), or ng.regression(ng.Gaussian(n, edges)) if few variables interact.",
        )

    def init(self, mean: Vector, scale: Vector) -> RegressionState:
        n, one, false = len(mean), jnp.ones((), mean.dtype), jnp.zeros((), bool)
        z = jnp.zeros((self._get_pool_size(n), n), mean.dtype)
        zeros, batch = z[:, 0], jnp.arange(self.popsize, dtype=jnp.int32)
        return RegressionState(
            cma=self.cma.init(mean, scale),
            **init_archive(self._get_capacity(n), mean),
            pool=Pool(z, zeros > 0, zeros, zeros, batch, 0 * one),
            warp=Warp(one, one, one),
            error=one,
            long_term_error=one / 2,
            is_started=false,
            is_stationary=false,
        )

    def restart(self, state: RegressionState, mean: Vector, scale: Vector) -> RegressionState:
        return self.init(mean, scale)._replace(points=state.points, values=state.values)

    def ask(self, state: RegressionState, key: Array) -> tuple[Points, PoolSample]:
        mean, pool = state.cma.mean, state.pool
        noise = sample_normal(key, 1 + len(pool.z) // 2, len(mean), mean.dtype)
        next_z = jnp.vstack([noise[0], append_mirrors(noise[1:], len(pool.z) - 1)])
        z = jnp.where(state.is_started, pool.z, next_z.at[0].set(0))
        points = mean[None] + transform_noise(z[pool.batch], state.cma.factor)
        return points, PoolSample(points, z, next_z)

    def tell(
        self, state: RegressionState, sample: PoolSample, feedback: Feedback
    ) -> RegressionState:
        (points, z, next_z), pool = sample, state.pool
        pool = pool._replace(
            z=z,
            is_evaluated=pool.is_evaluated.at[pool.batch].set(True),
            values=pool.values.at[pool.batch].set(feedback.values),
            step_fraction=jnp.maximum(pool.step_fraction, feedback.share).astype(z.dtype),
        )
        has_model = pool.predictions.std() > 0
        error = jnp.where(has_model, _update_error(state, feedback.values), state.error)
        rate = jnp.where(has_model, LONG_TERM_ERROR_RATE * self.popsize / len(z), 0).astype(z.dtype)
        state = extend_archive(state, points, feedback.values)._replace(
            pool=pool,
            error=error,
            long_term_error=state.long_term_error * (error / state.long_term_error) ** rate,
            is_started=jnp.ones((), bool),
            is_stationary=jnp.array(feedback.constraints.size == 0),
        )
        required_fraction = jnp.log(_inflate_error(state, feedback) / LOW_ERROR_THRESHOLD)
        required_fraction /= math.log(HIGH_ERROR_THRESHOLD / LOW_ERROR_THRESHOLD)
        is_complete = has_model & (pool.is_evaluated.mean(dtype=z.dtype) >= required_fraction)
        with jax.default_matmul_precision("highest"):
            state = jax.lax.cond(
                is_complete | pool.is_evaluated.all(),
                lambda: self._finish_generation(state, next_z, feedback),
                lambda: state,
            )
        return state._replace(pool=_select_next_batch(state.pool))

    def _finish_generation(
        self, state: RegressionState, next_z: Candidates, feedback: Feedback
    ) -> RegressionState:
        """Fit the surrogate, take one step, and start a new pool."""
        old, pool, sqrt_n = state.cma, state.pool, math.sqrt(next_z.shape[1])
        model = fit_surrogate(_whiten_points(old, state.points), state.values, state.error)
        merged = jnp.where(pool.is_evaluated, model.warp(pool.values), model(pool.z / sqrt_n))
        # A partly evaluated pool gives no step if the fit failed.
        share = jnp.where(pool.is_evaluated.all() | ~jnp.isnan(merged).any(), pool.step_fraction, 0)
        values = jnp.where(pool.is_evaluated.all(), pool.values, jnp.nan_to_num(merged))
        z = pool.z.at[0].add(jnp.finfo(values.dtype).eps)  # CMA divides by each norm
        sample = InjectedSample(z, transform_noise(z, old.factor))
        ranked = self.cma.tell(old, sample, feedback._replace(values=values, share=share))

        rate = evaluate_rate(self.learning_rate, SHAPE_RATE, feedback)
        optimum, factor_update = _compute_model_step(model, z / sqrt_n, share, rate)
        target = old.mean + sqrt_n * optimum @ old.factor
        mean_rate = _compute_trust(model, MEAN_HALF_TRUST_ERROR, share)
        mean = ranked.mean + mean_rate * (target - ranked.mean)
        guided = ranked._replace(mean=mean, factor=factor_update @ ranked.factor)
        optimum_z = jnp.linalg.solve(guided.factor.T, target - mean)
        optimum_z = clip_norms(optimum_z, MAX_CANDIDATE_DISTANCE * sqrt_n)
        is_finite = jnp.isfinite(optimum_z).all()
        new = optax.tree.where(is_finite, guided, ranked)
        is_trusted = is_finite & (_inflate_error(state, feedback) < HIGH_ERROR_THRESHOLD)
        z = jnp.where(is_trusted, next_z.at[0].set(optimum_z), next_z)

        predictions = model(_whiten_points(old, new.mean[None] + z @ new.factor))
        predictions = jnp.where(jnp.isfinite(predictions.std()), predictions, 0)
        pool = Pool(
            z, jnp.zeros_like(pool.is_evaluated), values, predictions, pool.batch, 0 * share
        )
        return state._replace(cma=new, pool=pool, warp=jax.tree.map(jnp.nan_to_num, model.warp))

    def converged(self, state: RegressionState) -> BoolScalar:
        """Whether the predicted decrease and its uncertainty are below the rounding error of f."""
        predictions, (best, unit, _) = state.pool.predictions, state.warp
        uncertainty = predictions.std() * jnp.maximum(state.error, MIN_CONVERGENCE_ERROR) ** 2
        tolerance = CONVERGENCE_ULPS * jnp.finfo(best.dtype).eps * jnp.abs(best) / unit
        is_below = (uncertainty > 0) & (jnp.maximum(uncertainty, -predictions.min()) < tolerance)
        return state.is_stationary & (state.error < MEAN_HALF_TRUST_ERROR) & is_below

    def mean(self, state: RegressionState) -> Vector:
        return self.cma.mean(state.cma)

    def scale(self, state: RegressionState) -> Vector:
        return self.cma.scale(state.cma)

    def recenter(self, state: RegressionState, mean: Vector) -> RegressionState:
        return state._replace(cma=self.cma.recenter(state.cma, mean))

    def rescale(self, state: RegressionState, factors: Vector) -> RegressionState:
        return state._replace(cma=self.cma.rescale(state.cma, factors))

    def include(
        self, state: RegressionState, point: Vector, value: Scalar, is_best: BoolScalar
    ) -> RegressionState:
        # The pool moves with the mean, which invalidates its values.
        pool = state.pool._replace(is_evaluated=state.pool.is_evaluated & ~is_best)
        state = super().include(state._replace(pool=pool), point, value, is_best)
        return extend_archive(state, point[None], value[None])


def _update_error(state: RegressionState, values: Values) -> Scalar:
    pool = state.pool
    errors = jnp.abs(state.warp(values) - pool.predictions[pool.batch]) / pool.predictions.std()
    batch_error = jnp.where(errors < MAX_ERROR, errors, MAX_ERROR).mean() + MIN_ERROR
    return state.error * (batch_error / state.error) ** ERROR_RATE


def _inflate_error(state: RegressionState, feedback: Feedback) -> Scalar:
    """The error, increased for a rugged f and for a restart's large, exploratory population."""
    ruggedness = (state.long_term_error / RUGGEDNESS_THRESHOLD) ** RUGGEDNESS_EXPONENT
    return state.error * jnp.clip(ruggedness, 1, MAX_RUGGEDNESS_FACTOR) * feedback.batches


def _select_next_batch(pool: Pool) -> Pool:
    acquisition_score = jnp.where(
        pool.is_evaluated, -jnp.inf, -pool.predictions.at[0].set(-jnp.inf)
    )
    return pool._replace(batch=jax.lax.top_k(acquisition_score, len(pool.batch))[1])


def _whiten_points(gaussian: PyTree, points: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """The surrogate's coordinates, z/√n."""
    steps = points - gaussian.mean[None]
    return steps @ (jnp.linalg.inv(gaussian.factor) / math.sqrt(len(gaussian.mean)))


def _compute_trust(model: Surrogate, half_trust_error: float, share: Scalar) -> Scalar:
    """The fraction of the surrogate's step to take."""
    return jnp.sqrt(share) / (1 + (model.error / half_trust_error) ** TRUST_EXPONENT)


def _compute_model_step(
    model: Surrogate, candidates: Candidates, share: Scalar, rate: Scalar | float
) -> tuple[Vector, Matrix]:
    """The surrogate's optimum, and the multiplier of A that moves Σ toward the inverse Hessian."""
    curvatures, axes = jnp.linalg.eigh(model.hessian)
    curvatures = jnp.abs(curvatures)
    starts = jnp.vstack([model.centers[: len(candidates)], candidates])
    optimum = model.find_minimum(starts, TRUST_RADIUS, axes, curvatures)

    # A step along the geodesic keeps Σ positive definite for any fit.
    regularized = curvatures + MIN_CURVATURE_TO_SLOPE * jnp.linalg.norm(model.slope)
    logs = jnp.log(regularized + MIN_CURVATURE_RATIO * curvatures.max())
    log_shape = (
        rate * _compute_trust(model, SHAPE_HALF_TRUST_ERROR, share) * (logs.mean() - logs) / 2
    )
    distance_ratio = jnp.clip(jnp.linalg.norm(optimum) / SHRINK_DISTANCE, MIN_DISTANCE_RATIO, 1)
    shrink_rate = SHRINK_RATE * _compute_trust(model, MEAN_HALF_TRUST_ERROR, share)
    log_factors = jnp.clip(log_shape, -1, 1) + shrink_rate * jnp.log(distance_ratio)
    return optimum, (axes * jnp.exp(log_factors)[None]) @ axes.T
