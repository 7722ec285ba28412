"""Regression on a Gaussian whose precision P is zero off a graph.

The natural gradient in θ is a quadratic (g, H) on that graph. A step of 1/μ along it gives the
precision P + H/μ and moves the mean by −(H + μP)⁻¹g: the Levenberg–Marquardt step.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import is_all_finite
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import Points, Scalar, Values, Vector, static
from natgrad_jax._core.validation import Rate
from natgrad_jax.families import Gaussian
from natgrad_jax.methods.base import (
    Feedback,
    evaluate_rate,
    get_default_popsize,
    is_valid_value,
)
from natgrad_jax.methods.cma import CMAState
from natgrad_jax.methods.regression.archive import extend_archive, init_archive
from natgrad_jax.methods.regression.fit_error import update_fit_error
from natgrad_jax.methods.regression.graph_cholesky import (
    EdgeValues,
    Elimination,
    SparseFactor,
    Symmetric,
)
from natgrad_jax.methods.regression.graph_fit import Quadratic, update_quadratic
from natgrad_jax.methods.samples import Sample
from natgrad_jax.methods.trials import TRIAL_COUNT, TrialMethod, Trials, compute_norm

ARCHIVE_POINTS_PER_STATISTIC, MAX_CAPACITY = 3, 640
STATISTICS_PER_POINT, MAX_RANDOM_POINTS = 10, 124  # of the default population
MAX_TRUSTED_ERROR = 0.6  # see `update_fit_error`
SHAPE_RATE = 0.3  # the weight of the fitted Hessian in a step, where the precision has 1
DAMPINGS = 4.0 ** np.arange(2, -10, -1)  # the candidates for μ
MAX_SLOPE_TO_CURVATURE = 100  # bounds the unit of μ where f is nearly linear
FULL_RATE_STATISTICS_PER_POINT = 12  # with more, the learning rates decrease in proportion
TARGET_LENGTH_RANGE = 0.15, 0.5  # of a step in z, over the square root of the random point count
STEP_SIZE_RATE = 0.2
LENGTH_RATIO_RANGE = 0.45, 2.5  # of the accepted to the target step length
TOLERATED_FAILURES, MAX_RATE_MULTIPLIER = 2, 8  # further failed line searches increase that rate


class Shape(NamedTuple):
    """A Gaussian with unit standard deviations."""

    precision: Symmetric
    factor: SparseFactor
    correlations: EdgeValues


class GraphState(NamedTuple):
    cma: CMAState
    trials: Trials
    scale: Vector  # the standard deviations, and the units of `shape` and `model`
    shape: Shape
    model: Quadratic  # about the mean
    error: Scalar
    poor_fit_count: Scalar  # consecutive batches with `error` above `MAX_TRUSTED_ERROR`
    failure_count: Scalar  # consecutive batches in which no trial was better than the mean
    points: Float[Array, "capacity n"]
    values: Float[Array, " capacity"]


@functools.lru_cache(maxsize=16)
def _make_elimination(family: Gaussian) -> Elimination:
    return Elimination(family.n, np.array(family.edges, np.int32).reshape(-1, 2))


class GraphRegression(TrialMethod):
    family: Gaussian = static()
    learning_rate: Rate

    @property
    def graph(self) -> Elimination:
        return _make_elimination(self.family)

    @property
    def capacity(self) -> int:
        capacity = min(ARCHIVE_POINTS_PER_STATISTIC * self.family.dim, MAX_CAPACITY)
        return max(capacity, 2 * self.population(self.family.n))

    def population(self, n: int) -> int:
        random_count = min(self.family.dim // STATISTICS_PER_POINT, MAX_RANDOM_POINTS)
        return self.popsize or TRIAL_COUNT + max(get_default_popsize(n), random_count)

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        if n != self.family.n:
            raise ValueError(f"x0 has {n} continuous entries, but the family has {self.family.n}")
        capacity, dim = self.capacity, self.family.dim
        require_memory(
            capacity * (8 * dim + n * self.graph.width + 3 * capacity) * dtype.itemsize,
            f"An archive of {capacity:,} points, with {dim:,} statistics each,",
            'Decrease popsize, use fewer edges, or use ng.cma(covariance="diagonal").',
        )

    def init(self, mean: Vector, scale: Vector) -> GraphState:
        n, dtype = len(mean), mean.dtype
        zeros, edges = jnp.zeros(n, dtype), jnp.zeros(len(self.graph.endpoints[0]), dtype)
        factor = jnp.zeros((n, self.graph.width), dtype).at[:, 0].set(1)
        return GraphState(
            cma=self._make_fallback(n).init(mean, scale),
            trials=Trials.from_sigma(scale),
            scale=scale,
            shape=Shape(Symmetric(zeros + 1, edges), factor, edges),
            model=Quadratic(zeros, Symmetric(zeros, edges)),
            error=jnp.ones((), dtype),
            poor_fit_count=jnp.zeros((), dtype),
            failure_count=jnp.zeros((), dtype),
            **init_archive(self.capacity, mean),
        )

    def ask(self, state: GraphState, key: Array) -> tuple[Points, tuple[Sample, Points]]:
        _, sample = self._make_fallback(self.family.n).ask(state.cma, key)
        y = jax.vmap(self.graph.transform_noise, (None, 0))(state.shape.factor, sample.z)
        steps = jnp.where(state.trials.is_active, state.scale[None] * y, sample.steps)
        points = state.cma.mean[None] + state.trials.assemble_steps(steps)
        return points, (sample, points)

    def tell(self, state: GraphState, sample: tuple, feedback: Feedback) -> GraphState:
        (cma_sample, points), popsize, dim = sample, len(feedback.values), self.family.dim
        # An archive that underdetermines the model needs many batches to converge. The search then
        # adapts more slowly, takes shorter steps, and tolerates a poor fit for longer.
        rate_factor = min(FULL_RATE_STATISTICS_PER_POINT * popsize / dim, 1)
        length_factor = float(np.clip(self.capacity / (4 * dim), *TARGET_LENGTH_RANGE))
        target_length = (popsize - TRIAL_COUNT) ** 0.5 * length_factor
        max_poor_fits = 2 * dim / popsize if dim > self.capacity else 0

        state = self._update_model(extend_archive(state, points, feedback.values), feedback.values)
        state = self._update_gaussians(state, cma_sample, feedback, target_length, rate_factor)
        rate = evaluate_rate(self.learning_rate, SHAPE_RATE * rate_factor, feedback)
        guided = self._take_model_step(state, 2 * target_length, rate)
        is_finite = is_all_finite((guided.trials, guided.scale, guided.shape, guided.model))
        is_trusted = (state.poor_fit_count <= max_poor_fits) & (feedback.share > 0) & is_finite
        return optax.tree.where(is_trusted, guided, state)

    def _update_model(self, state: GraphState, values: Values) -> GraphState:
        """Validate the model on the newest `values` of the archive, then refit it."""
        graph, (_, factor, correlations) = self.graph, state.shape
        y = (state.points - state.cma.mean[None]) / state.scale[None]
        is_valid = is_valid_value(state.values)
        differences = jnp.where(is_valid, state.values - values[values.argmin()], 0)

        rows = slice(TRIAL_COUNT, len(values))
        predictions = state.model.predict(graph, y[rows])
        error = update_fit_error(state.error, differences[rows], predictions, is_valid[rows])
        differences -= differences[0]  # row 0 is the mean
        model = update_quadratic(graph, state.model, factor, correlations, y, differences, is_valid)
        model = jax.tree.map(lambda leaf: jnp.where(is_all_finite(model), leaf, 0), model)
        poor_fit_count = jnp.where(error < MAX_TRUSTED_ERROR, 0, state.poor_fit_count + 1)
        return state._replace(model=model, error=error, poor_fit_count=poor_fit_count)

    def _update_gaussians(
        self,
        state: GraphState,
        sample: Sample,
        feedback: Feedback,
        target_length: float,
        rate_factor: float,
    ) -> GraphState:
        """Update the Gaussian that sampled the batch, and shift and scale the other likewise."""
        trials, (_, multiple) = state.trials, state.trials.select_best(feedback.values)
        # A step size that is far too large must shrink before the fixed mean counts as converged.
        failure_count = jnp.where(trials.is_active & (multiple == 0), state.failure_count + 1, 0)
        rate_multiplier = jnp.clip(failure_count - TOLERATED_FAILURES, 1, MAX_RATE_MULTIPLIER)
        length_ratio = jnp.clip(multiple * trials.length / target_length, *LENGTH_RATIO_RANGE)
        growth = length_ratio ** (STEP_SIZE_RATE * rate_factor * rate_multiplier)
        growth = jnp.where(trials.is_active & (feedback.share > 0), growth, 1)
        ranked = self._update_fallback(state, sample, feedback)
        mean = jnp.where(trials.is_active, state.cma.mean + multiple * trials.step, ranked.mean)
        old_scale, new_scale = self.cma.scale(state.cma), self.cma.scale(ranked)
        factors = jnp.where(jnp.minimum(old_scale, new_scale) > 0, new_scale / old_scale, 1)
        factors = jnp.where(trials.is_active, growth, factors)
        state = self.rescale(self.recenter(state, mean), factors)
        return state._replace(
            cma=optax.tree.where(trials.is_active, state.cma, ranked),
            trials=trials._replace(step_size=growth * trials.step_size).clear_step(),
            failure_count=failure_count,
        )

    def _take_model_step(
        self, state: GraphState, max_length: float, rate: Scalar | float
    ) -> GraphState:
        """The natural-gradient step: a new shape, and a trial step of at most `max_length` in z."""
        graph, (precision, factor, correlations) = self.graph, state.shape
        gradient, hessian = state.model
        trace = hessian.diagonal.sum() + 2 * (correlations * hessian.edges).sum()  # of ΣH
        max_slope = jnp.abs(gradient[jnp.abs(gradient).argmax()])
        unit = jnp.maximum(jnp.abs(trace) / graph.n, max_slope / MAX_SLOPE_TO_CURVATURE)
        gradient, hessian = jax.tree.map(lambda leaf: leaf / unit, state.model)

        def add_damping(matrix: Symmetric, damping: Scalar) -> Symmetric:
            return jax.tree.map(lambda h, p: h + damping * p, matrix, precision)

        def solve_damped(damping: Scalar) -> tuple[Vector, Scalar]:
            step = -graph.solve(graph.factorize(add_damping(hessian, damping)), gradient)
            return step, compute_norm(graph.whiten(factor, step))

        dampings = jnp.asarray(DAMPINGS, unit.dtype)
        lengths = jax.lax.stop_gradient(jax.vmap(solve_damped)(dampings)[1])  # NaN if indefinite
        # Clip the first step that is too long, unless its matrix is nearly indefinite.
        definite_count, short_count = jnp.isfinite(lengths).sum(), (lengths < max_length).sum()
        index = jnp.maximum(short_count - (short_count + 1 >= definite_count), 0)
        step, length = solve_damped(dampings[index])
        clip_factor = max_length / jnp.maximum(length, max_length)

        # With twice a damping that is positive definite, the new precision is at least P/2.
        eps = jnp.finfo(unit.dtype).eps
        damping = jnp.maximum(1 / (rate + eps), 2 * dampings[definite_count - 1])
        min_curvature = (state.scale / state.trials.max_scale) ** 2
        target = add_damping(hessian._replace(diagonal=hessian.diagonal + min_curvature), damping)
        root = graph.factorize(target)
        cov = graph.invert_on_graph(root)
        deviations = jnp.sqrt(cov.diagonal)
        shape = Shape(
            graph.scale_matrix(target, deviations),
            root * graph.gather_cliques(deviations),
            graph.scale_matrix(cov, 1 / deviations).edges,
        )
        factors = deviations * jnp.exp(jnp.log(root[:, 0] / factor[:, 0]).mean())  # keeps det Σ
        step, length = clip_factor * step * state.scale, jnp.maximum(clip_factor * length, eps)
        return state._replace(
            trials=state.trials._replace(step=step, length=length),
            scale=factors * state.scale,
            shape=shape,
            model=state.model.rescale(graph, factors),
        )

    def scale(self, state: GraphState) -> Vector:
        return jnp.where(state.trials.is_active, state.scale, self.cma.scale(state.cma))

    def recenter(self, state: GraphState, mean: Vector) -> GraphState:
        model = state.model.recenter(self.graph, (mean - state.cma.mean) / state.scale)
        return state._replace(cma=self.cma.recenter(state.cma, mean), model=model)

    def rescale(self, state: GraphState, factors: Vector) -> GraphState:
        return state._replace(
            cma=self.cma.rescale(state.cma, factors),
            scale=factors * state.scale,
            model=state.model.rescale(self.graph, factors),
        )
