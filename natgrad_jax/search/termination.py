"""The criteria by which a run terminates.

Their names are those of Hansen, "The CMA Evolution Strategy: A Tutorial" (arXiv:1604.00772),
appendix B.3. Durations are in generations, of which one batch may be a fraction.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import BoolScalar, IntScalar, Scalar, Values, Vector
from natgrad_jax.methods.base import Feedback, get_invalid_value, is_valid_value
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.state import SearchState
from natgrad_jax.search.status import Status, select_status

X_TOLERANCE = 1e-12  # of sigma, or of 1 if that is less: where a search for an optimum at 0 ends
ROUNDING_LIMITED_SPREAD = 1e-3  # of sigma: stagnation below this may be due to rounding errors
ULP_TOLERANCE = 8  # numbers that differ by this many units in the last place count as equal
MIN_CONVERGED_GENERATIONS = 8
MAX_FLAT_FITNESS_GENERATIONS = 30
NEGLIGIBLE_RANGE_RATIO = 1e-5
ZERO_NOISE_RATIO = 10  # a value within this multiple of its noise may be 0
EVALUATIONS_PER_NEIGHBOUR = 12  # of a point with discrete variables


class TerminationState(NamedTuple):
    status: IntScalar
    has_varied: Scalar  # 1 once two values have differed
    converged_count: Scalar  # generations for which TolX or TolFun has held
    reference_value: Scalar  # the best value of a recent generation
    equal_value_count: Scalar  # generations whose best value was `reference_value`
    records: Float[Array, " 3"]  # the lowest best value, worst value and range of any generation
    age: Scalar
    stagnation_count: Scalar  # generations since `records` last changed
    tolerance_count: Scalar  # generations within xtol and ftol of the next two
    tolerance_point: Vector
    tolerance_value: Scalar


class ValueSummary(NamedTuple):
    """Of the finite values of f in a batch."""

    best: Scalar
    worst: Scalar


class PopulationSummary(NamedTuple):
    best: Scalar
    worst: Scalar
    spread: Scalar  # the largest resolved difference between two points, in units of sigma


def init_termination(mean: Vector) -> TerminationState:
    zero, records = (
        jnp.zeros((), mean.dtype),
        jnp.full(3, get_invalid_value(mean.dtype), mean.dtype),
    )
    status, point = jnp.int32(Status.RUNNING), jnp.zeros_like(mean)
    return TerminationState(status, zero, zero, zero, zero, records, zero, zero, zero, point, zero)


def summarize_values(values: Values) -> ValueSummary:
    values = jax.lax.stop_gradient(values)
    best = values.min()
    worst = jnp.where(is_valid_value(values), values, -jnp.inf).max()
    # The range stays finite, and is 0 if no value is valid.
    limit = get_invalid_value(values.dtype)
    return ValueSummary(best, jnp.clip(worst, best, jnp.minimum(best, 0) + limit))


def get_rounding_error(value: Array) -> Array:
    return ULP_TOLERANCE * jnp.finfo(value.dtype).eps * jnp.abs(value)


def summarize_population(config: SearchConfig, run: Any, feedback: Feedback) -> PopulationSummary:
    """Two points estimate the spread well enough, since each criterion must hold repeatedly."""
    values, first, last = jax.lax.stop_gradient(
        (feedback.values, feedback.points[0], feedback.points[-1])
    )
    distance = jnp.abs(first - last)
    is_resolved = (distance > get_rounding_error(first)) & ~config.discrete_mask  # NoEffectCoord
    spread = jnp.where(is_resolved, distance / (config.sigma * run.sigma_ratio), 0).max()
    return PopulationSummary(values.min(), values.max(), spread)


def _get_value_tolerance(summary: PopulationSummary) -> Scalar:
    """While the search is wide, a difference of a few roundings still leads down a valley."""
    is_wide = summary.spread > ROUNDING_LIMITED_SPREAD
    return get_rounding_error(summary.best) * jnp.where(is_wide, 1 / ULP_TOLERANCE / 2, 1)


def is_negligible(difference: Scalar, value: Scalar, initial_range: Scalar) -> BoolScalar:
    """Beside `value` or, for an optimum of 0, beside the range of the first batch.

    A poor start inflates that range by any factor, so it counts as 1 at most.
    """
    unit = jnp.maximum(jnp.minimum(initial_range, 1), 10 * jnp.abs(value))
    return difference <= NEGLIGIBLE_RANGE_RATIO * unit


def is_zero_up_to_noise(value: Scalar, noise: Scalar, initial_range: Scalar) -> BoolScalar:
    """Whether `value` may be 0, with a `noise` that the rounding of x can explain."""
    is_rounding = noise <= ULP_TOLERANCE * get_rounding_error(initial_range)
    return is_rounding & (jnp.abs(value) <= ZERO_NOISE_RATIO * noise)


def meets_tol_fun(summary: PopulationSummary) -> BoolScalar:
    """TolFun: the values of a generation are equal up to rounding."""
    return summary.worst - summary.best <= _get_value_tolerance(summary)


def meets_tol_x(
    summary: PopulationSummary, continuous_sigma: Vector, is_range_negligible: BoolScalar
) -> BoolScalar:
    """TolX: the points are equal up to rounding or, if f no longer varies, to `X_TOLERANCE`."""
    largest = continuous_sigma.max()  # a sigma far above 1 must not reduce the accuracy
    is_small = is_range_negligible & (summary.spread * jnp.maximum(largest, 1) < X_TOLERANCE)
    return (largest > 0) & (is_small | (summary.spread == 0))


def update_tolerance_count(
    config: SearchConfig, state: TerminationState, summary: PopulationSummary, feedback: Feedback
) -> TerminationState:
    """Count the generations for which the user's `xtol` and `ftol` have both held."""
    first, last = jax.lax.stop_gradient((feedback.points[0], feedback.points[-1]))
    is_within = jnp.bool_(True)
    if config.xtol is not None:
        distance = jnp.maximum(
            jnp.abs(first - state.tolerance_point), jnp.abs(last - state.tolerance_point)
        )
        is_within &= ((distance <= config.xtol) | config.discrete_mask).all()
    if config.ftol is not None:
        # A neighbour in a discrete variable has a different value, however narrow the search is.
        worst = jnp.where(config.discrete_mask.any(), summary.best, summary.worst)
        reference = state.tolerance_value
        is_within &= (
            jnp.maximum(worst, reference) - jnp.minimum(summary.best, reference) <= config.ftol
        )
    return state._replace(
        tolerance_count=jnp.where(is_within, state.tolerance_count + feedback.share, 0),
        tolerance_point=jnp.where(is_within, state.tolerance_point, first),
        tolerance_value=jnp.where(is_within, state.tolerance_value, summary.best),
    )


def meets_tol_x_up(summary: PopulationSummary) -> BoolScalar:
    """TolXUp: the distribution has grown so much that f seems to be unbounded."""
    return summary.spread > jnp.finfo(summary.spread.dtype).eps ** -2


def meets_equal_fun_values(state: TerminationState, window: Scalar | float) -> BoolScalar:
    """EqualFunValues: the best value of each generation has been the same for `window`."""
    return state.equal_value_count >= window


def meets_stagnation(state: TerminationState, window: Scalar | float, n: int) -> BoolScalar:
    """Stagnation: neither the best value, the worst value nor their range improves any more."""
    return state.stagnation_count > 100 + n**0.5 * window + state.age / 5


def meets_flat_fitness(state: TerminationState, summary: PopulationSummary) -> BoolScalar:
    """Flat fitness: f has been constant, or has had no finite value."""
    is_informative = (state.has_varied > 0) & is_valid_value(summary.best)
    return ~is_informative & (state.converged_count >= MAX_FLAT_FITNESS_GENERATIONS)


def update_termination(
    config: SearchConfig,
    search: SearchState,
    summary: PopulationSummary,
    values: ValueSummary,
    feedback: Feedback,
) -> TerminationState:
    state, run = search.termination, search.run
    is_range_negligible = is_negligible(values.worst - values.best, values.best, run.initial_range)
    continuous_sigma = jnp.where(config.discrete_mask, 0, config.sigma * run.sigma_ratio)
    (best, worst, spread), fraction = summary, feedback.share
    # Under noise, equal values may be chance, as they are for a reward of 0 or 1.
    trusts_values = spread < ROUNDING_LIMITED_SPREAD if config.noisy else True
    is_narrow = meets_tol_fun(summary) & (trusts_values | (state.has_varied == 0))
    is_narrow |= meets_tol_x(
        summary, continuous_sigma, is_range_negligible | config.discrete_mask.any()
    )
    is_equal = jnp.abs(best - state.reference_value) <= _get_value_tolerance(summary)
    halved_range = jnp.where(worst - best < state.records[2] / 2, worst - best, state.records[2])
    records = jnp.minimum(state.records, jnp.stack([best, worst, halved_range]))
    has_record = (records < state.records).any()
    state = state._replace(
        has_varied=jnp.maximum(state.has_varied, ~meets_tol_fun(summary)),
        converged_count=jnp.where(is_narrow, state.converged_count + fraction, 0),
        reference_value=jnp.where(is_equal, state.reference_value, best),
        equal_value_count=jnp.where(is_equal, state.equal_value_count + fraction, 0),
        records=records,
        age=state.age + fraction,
        stagnation_count=jnp.where(has_record, 0, state.stagnation_count + fraction),
    )

    n, popsize = config.layout.size, len(feedback.values) * feedback.batches
    # With discrete variables, each neighbour must have been sampled with high probability.
    neighbour_window = EVALUATIONS_PER_NEIGHBOUR * config.neighbour_count / popsize
    window = 10 + 30 * n / popsize + neighbour_window
    is_converged = state.converged_count >= MIN_CONVERGED_GENERATIONS + neighbour_window
    is_converged |= meets_equal_fun_values(state, window) & trusts_values
    is_converged |= config.method.converged(search.method) & ~config.discrete_mask.any()
    if config.xtol is not None or config.ftol is not None:
        state = update_tolerance_count(config, state, summary, feedback)
        is_converged |= state.tolerance_count >= window / 3 + neighbour_window
    flat_status = jnp.where(state.has_varied > 0, Status.STALLED, Status.FLAT)
    # A narrow run stagnates at the rounding errors of f. Near an optimum of 0 they are all of f.
    value_range = values.worst - values.best
    is_zero = is_zero_up_to_noise(values.best, value_range, run.initial_range)
    narrow_status = jnp.where(is_range_negligible | is_zero, Status.CONVERGED, Status.PRECISION)
    stalled_status = jnp.where(spread < ROUNDING_LIMITED_SPREAD, narrow_status, Status.STALLED)
    criteria = [
        (meets_tol_x_up(summary), Status.DIVERGED),
        (meets_flat_fitness(state, summary), flat_status),
        (is_converged & (state.has_varied > 0) & is_valid_value(best), Status.CONVERGED),
        (meets_stagnation(state, window, n) & (not config.noisy), stalled_status),
    ]
    return state._replace(status=select_status(criteria, Status.RUNNING))
