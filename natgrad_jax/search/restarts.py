"""Restarts with increasing population size (IPOP; Auger and Hansen, CEC 2005).

Shapes cannot grow inside a compiled program, so a population of k times the size is evaluated as
k batches, each of which takes 1/k of that population's step.

A large population smooths over narrow basins, including one that holds the global optimum. As in
BIPOP (Hansen, GECCO 2009), small-population runs therefore alternate with the large ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.types import BoolScalar, IntScalar, Points, Scalar, Vector
from natgrad_jax.kernels.sampling import sample_uniform
from natgrad_jax.methods.base import get_invalid_value
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.confirmation import plan_refinement
from natgrad_jax.search.incumbent import is_better_solution
from natgrad_jax.search.runs import Phase, RunPlan, get_best_solution, make_plan
from natgrad_jax.search.state import SearchState
from natgrad_jax.search.termination import ValueSummary

MAX_DOUBLINGS = 9
SMALL_RUN_BUDGET_RATIO = 0.25  # batches of small-population runs, for each batch of a large run
SMALL_RUN_SCALE = 0.25  # of sigma
START_RADIUS = 2  # of sigma: how far from x0 a run may start, where a bound is missing
# A run is abandoned once, for some generations, the range of its values is this fraction of their
# distance from the best solution. Converging to a worse optimum would only waste evaluations.
DOMINATED_RANGE_RATIO = 1e-3
MAX_DOMINATED_GENERATIONS = 5
# While restarts remain, so is a run that is narrower than this fraction of sigma, and whose range
# no longer decreases.
STAGNATION_SPREAD = 1e-6
RANDOM_STREAM = 3


class RunProgress(NamedTuple):
    """Durations are in generations."""

    age: Scalar
    dominated_count: Scalar
    reference_range: Scalar  # of the values, when that last fell to a quarter
    reference_age: Scalar


class RestartState(NamedTuple):
    count: IntScalar  # type: ignore[assignment]  # without the small-population runs
    progress: RunProgress
    small_run_budget: Scalar  # in batches


def init_restarts(dtype: jnp.dtype) -> RestartState:
    zero = jnp.zeros((), dtype)
    return RestartState(
        jnp.int32(0), RunProgress(zero, zero, zero + get_invalid_value(dtype), zero), zero
    )


def has_restarts(config: SearchConfig, state: SearchState) -> BoolScalar | bool:
    return config.restarts is not None and state.restart.count < config.restarts


def update_restarts(
    config: SearchConfig, state: SearchState, points: Points, values: ValueSummary
) -> tuple[RestartState, BoolScalar]:
    """The next state, and whether to abandon the run."""
    restart, run, value_range = state.restart, state.run, values.worst - values.best
    best = run.previous_best if config.noisy else get_best_solution(state)
    # A local run has a new covariance, and crosses plateaus while it learns the curvature.
    is_dominated = value_range < DOMINATED_RANGE_RATIO * (values.best - best.value)
    is_dominated &= (best.violation == 0) & (run.phase <= Phase.INITIAL)
    count = jnp.where(is_dominated, restart.progress.dominated_count + 1 / run.batches, 0)
    progress = restart.progress._replace(dominated_count=count)
    is_abandoned = count >= MAX_DOMINATED_GENERATIONS
    if config.restarts is None:
        return restart._replace(progress=progress), is_abandoned

    age = progress.age + 1 / run.batches
    reference = optax.tree.where(
        value_range < progress.reference_range / 4, (value_range, age), progress[2:]
    )
    progress = RunProgress(age, count, *reference)
    distance = jnp.abs(points[0] - points[-1])
    sigma = jnp.minimum(config.sigma * run.sigma_ratio, 1)
    is_narrow = (distance < STAGNATION_SPREAD * sigma).all() & (distance > 0).any()
    is_stagnating = is_narrow & (age > 30 + 1.25 * progress.reference_age)
    cost = (run.phase != Phase.INITIAL).astype(age.dtype)
    budget = restart.small_run_budget + jnp.where(run.batches > 1, SMALL_RUN_BUDGET_RATIO, -cost)
    is_abandoned |= is_stagnating & has_restarts(config, state)
    return RestartState(restart.count, progress, budget), is_abandoned


def plan_restart(
    config: SearchConfig, state: SearchState, values: ValueSummary, key: Array
) -> tuple[RestartState, RunPlan]:
    restart, run = state.restart, state.run
    is_small = restart.small_run_budget > 0
    resample_mask = jnp.full(config.layout.size, config.method.starts_anywhere)
    if config.encodings.categorical is not None:
        resample_mask = resample_mask.at[config.encodings.categorical.indices].set(False)
    sigma = config.sigma * jnp.maximum(run.sigma_ratio, 1)
    mean = jnp.where(resample_mask, _sample_start(config, sigma, key), config.x0)
    scale = jnp.where(is_small & resample_mask, SMALL_RUN_SCALE * sigma, sigma)
    batches = jnp.where(is_small, 1, 1 << jnp.minimum(restart.count + 1, MAX_DOUBLINGS))
    plan = make_plan(Phase.RESTART, mean, scale, batches, run.sigma_ratio)

    # A run that found the best solution, and then converged to a worse one, is followed up first.
    eps = jnp.finfo(values.best.dtype).eps
    tolerance = 100 * (values.worst - values.best) + eps**0.5 * jnp.abs(values.best)
    has_left_best = is_better_solution(state.incumbent, run.previous_best) & (not config.noisy)
    has_left_best &= state.incumbent.value < values.best - tolerance
    restart = restart._replace(count=restart.count + ~(is_small | has_left_best))
    return restart, optax.tree.where(has_left_best, plan_refinement(config, state), plan)


def _sample_start(config: SearchConfig, sigma: Vector, key: Array) -> Vector:
    """Uniform between two bounds that set the default sigma, and otherwise near x0."""
    (low, high), radius = config.get_box(), START_RADIUS * sigma
    is_box = config.has_informative_bounds()
    low = jnp.where(is_box, low, jnp.maximum(low, config.x0 - radius))
    high = jnp.where(is_box, high, jnp.minimum(high, config.x0 + radius))
    return low + sample_uniform(key, RANDOM_STREAM, low.shape).astype(low.dtype) * (high - low)
