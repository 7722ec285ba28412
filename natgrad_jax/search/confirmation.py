"""Verification of a converged run. A small step size proves only that the search stopped moving.

1. If the run ended away from the best solution, a refinement run starts there at a smaller scale.
2. Probes along each coordinate must find no improvement.
3. If f is smooth there, and the method has learnt a full covariance, that is sufficient.
4. Otherwise a confirmation run, from a new covariance, must converge to the same value. A different
   value, higher or lower, shows that the first was not reproducible. The next attempt then has
   twice the population.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.types import BoolScalar, IntScalar, Scalar, Vector
from natgrad_jax.methods.base import is_valid_value
from natgrad_jax.search import probing
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.distribution import get_mean, get_scale
from natgrad_jax.search.runs import Phase, RunPlan, get_best_solution, make_plan
from natgrad_jax.search.state import SearchState
from natgrad_jax.search.status import Status, select_status
from natgrad_jax.search.termination import (
    NEGLIGIBLE_RANGE_RATIO,
    ValueSummary,
    get_rounding_error,
    is_negligible,
    is_zero_up_to_noise,
)

MAX_ATTEMPTS = 12
MAX_INFEASIBLE_ATTEMPTS = 3
MAX_BATCHES = 16
MAX_STAGNATION_BATCHES = 4  # a stagnating run is long, so it is not repeated beyond this population
DISCRETE_CONFIRMATION_BATCHES = 4
REFINEMENT_SCALE = 0.02  # of the scale of the previous attempt
CONFIRMATION_SCALE_FACTOR = 5  # by which the scale grows after an improvement, and else shrinks
REPRODUCTION_TOLERANCE = 1e-7  # of the range of the values in a confirmation run's first batch
MAX_CONSTRAINED_RANGE_RATIO = 1e-3  # of the range of the values in the first batch of the search
MAX_UNRESOLVED_RATIO = 1e-2  # of a variable's final scale to its magnitude
EARLY_GENERATIONS_PER_VARIABLE = 30
CLOSE_DISTANCE = 1e-3  # of sigma
MAX_SMOOTH_SCALE = 3e-3  # of sigma: a run that ends wider is limited by the rounding of f
DIVERGED_DISTANCE = 1e6  # of sigma
SLOW_GENERATIONS_PER_VARIABLE = 200
MAX_RELATIVE_NOISE = 2e-5
PRECISION_LIMITED_ROUNDINGS = 128


class ConfirmationState(NamedTuple):
    attempt_count: IntScalar
    tolerance: Scalar  # within which a value counts as equal to that of the best solution
    is_narrow: Scalar  # 1 if the converged run narrowed enough for the probes to be sufficient
    scale_factor: Scalar  # of the next confirmation run


def init_confirmation(dtype: jnp.dtype) -> ConfirmationState:
    zero = jnp.zeros((), dtype)
    return ConfirmationState(jnp.int32(0), zero, zero, zero + 1)


def is_reproduced(state: SearchState, lowest: Scalar, highest: Scalar) -> BoolScalar:
    """Whether a confirmation run has returned to the previous value, and found no lower one."""
    tolerance = state.confirmation.tolerance + REPRODUCTION_TOLERANCE * state.run.run_range
    value = state.run.previous_best.value
    is_equal = (highest <= value + tolerance) & (lowest >= value - tolerance)
    is_improved = (state.incumbent.violation == 0) & (state.incumbent.value < value - tolerance)
    return (state.run.phase == Phase.CONFIRMATION) & is_equal & ~is_improved


def is_reproduced_early(
    config: SearchConfig, state: SearchState, values: ValueSummary
) -> BoolScalar:
    """Before the run's own end. A slow run may only be passing that value, along a valley."""
    is_fast = state.termination.age < EARLY_GENERATIONS_PER_VARIABLE * (config.layout.size + 2)
    limit = NEGLIGIBLE_RANGE_RATIO * state.run.run_range + 4 * get_rounding_error(values.best)
    tolerance = state.confirmation.tolerance
    is_sharp = (tolerance <= limit) | is_zero_up_to_noise(
        values.best, tolerance, state.run.initial_range
    )
    return is_fast & is_sharp & is_reproduced(state, values.best, values.worst)


def is_value_changed(state: SearchState, saved: Scalar, value: Scalar) -> BoolScalar:
    """Whether two values of f at one point differ by more than rounding."""
    eps = jnp.finfo(value.dtype).eps
    tolerance = eps**0.5 * jnp.abs(saved) + get_rounding_error(state.run.initial_range)
    return is_valid_value(saved) & is_valid_value(value) & (jnp.abs(value - saved) > tolerance)


def plan_refinement(config: SearchConfig, state: SearchState) -> RunPlan:
    x, run = get_best_solution(state).x, state.run
    has_failed = (run.phase == Phase.REFINEMENT) & (x == run.previous_best.x).all()
    previous = config.sigma * jnp.where(has_failed, run.scale_ratio, run.sigma_ratio)
    scale = REFINEMENT_SCALE * previous
    scale = jnp.where(has_failed & (x != 0), jnp.minimum(scale, jnp.abs(x) / 10), scale)
    scale = jnp.maximum(scale, probing.SHORT_STEP * get_rounding_error(x))
    sigma_ratio = jnp.where(has_failed, previous / config.sigma, run.sigma_ratio)
    return make_plan(Phase.REFINEMENT, x, scale, _count_batches(state), sigma_ratio)


def review_run(
    config: SearchConfig, state: SearchState, values: ValueSummary
) -> tuple[SearchState, RunPlan, IntScalar]:
    """After a run, or its probes: the state, the next run, and the status of the search."""
    run, previous, best = state.run, state.confirmation, get_best_solution(state)
    has_probed = run.phase == Phase.PROBING
    ending = jnp.where(has_probed, jnp.int32(Status.RUNNING), state.termination.status)
    is_at_best, tolerance, scale = _measure_run(config, state, values)
    is_converged = (ending == Status.CONVERGED) & is_at_best
    is_confirmation = run.phase == Phase.CONFIRMATION
    is_improved = best.value < run.previous_best.value - previous.tolerance
    # The confirmation run did not return, so the previous solution is still the one to confirm.
    is_retry = is_confirmation & ~is_improved & ~is_converged

    probes = optax.tree.where(is_converged, probing.init_probes(scale), state.probes)
    unit = _get_unit(config, state, probes.scale)
    is_narrow = (probes.scale <= MAX_SMOOTH_SCALE * unit).all() | config.method.converged(
        state.method
    )
    change = jnp.where(is_retry, 1 / CONFIRMATION_SCALE_FACTOR, CONFIRMATION_SCALE_FACTOR)
    confirmation = ConfirmationState(
        attempt_count=previous.attempt_count + ~has_probed,
        tolerance=jnp.where(is_converged, tolerance, previous.tolerance),
        is_narrow=jnp.where(is_converged, is_narrow, previous.is_narrow),
        scale_factor=previous.scale_factor
        * jnp.where(is_confirmation, change, 1).astype(unit.dtype),
    )
    is_probed_minimum = has_probed & ~is_improved & (previous.is_narrow > 0)
    is_probed_minimum &= probing.is_smooth(state.probes)
    # Where the rounding of x stopped the run, a valley may be narrower than the spacing of floats.
    is_resolved = (state.probes.scale > get_rounding_error(best.x)).all(
        where=_is_interior(config, state)
    )
    is_probed_minimum &= is_resolved | (jnp.abs(best.value) <= state.probes.rises[0] / 8)
    is_probed_minimum &= config.method.learns_correlations and not config.constraint_count
    is_confirmed = is_reproduced_early(config, state, values)
    is_confirmed |= (ending == Status.CONVERGED) & is_reproduced(state, values.best, values.best)
    if config.constraint_count:
        # With a duality gap no run converges at the optimum, so failing to improve it must suffice.
        is_repeated = (run.phase > Phase.INITIAL) & (run.batches >= DISCRETE_CONFIRMATION_BATCHES)
        is_unchanged = (best.x == run.previous_best.x).all() & (best.violation == 0)
        is_confirmed |= config.discrete_mask.all() & is_repeated & is_unchanged & ~has_probed
    disagreement = jnp.abs(values.best - run.previous_best.value)
    is_precision_limited = disagreement < PRECISION_LIMITED_ROUNDINGS * get_rounding_error(
        best.value
    )
    is_exhausted = (previous.attempt_count >= MAX_ATTEMPTS) & ~has_probed
    is_local = run.phase > Phase.INITIAL
    # Under constraints the multipliers can diverge while the feasible solutions do not.
    is_far = (jnp.abs(best.x - config.x0) > DIVERGED_DISTANCE * config.sigma).any()
    is_unbounded = is_far | (config.constraint_count == 0)
    has_stagnated = (ending == Status.STALLED) | (ending == Status.PRECISION)
    criteria = [
        (is_probed_minimum | is_confirmed, _get_confirmed_status(config, state)),
        ((ending == Status.DIVERGED) & is_unbounded, ending),
        (~is_valid_value(best.value) | (ending == Status.FLAT) & ~is_local & is_at_best, ending),
        (
            (best.violation > 0) & (previous.attempt_count >= MAX_INFEASIBLE_ATTEMPTS),
            Status.INFEASIBLE,
        ),
        (has_stagnated & is_local & (run.batches >= MAX_STAGNATION_BATCHES), ending),
        (is_exhausted, jnp.where(is_precision_limited, Status.PRECISION, Status.UNCONFIRMED)),
    ]
    status = select_status(criteria, Status.RUNNING)

    state = state._replace(probes=probes, confirmation=confirmation)
    plan = _plan_confirmation(config, state, unit)
    if config.method.starts_anywhere:
        plan = plan._replace(phase=jnp.where(is_converged, jnp.int32(Phase.PROBING), plan.phase))
    plan = optax.tree.where(
        is_converged | has_probed | is_retry, plan, plan_refinement(config, state)
    )
    return state, plan, status


def _get_confirmed_status(config: SearchConfig, state: SearchState) -> IntScalar:
    """In a valley that is narrower than the spacing of floats, even two runs stop at one value.

    Such a search is slow, and f varies between neighbouring floats far more than by its rounding.
    """
    if config.constraint_count or config.xtol is not None or config.ftol is not None:
        return jnp.int32(Status.CONVERGED)
    noise, value = state.confirmation.tolerance, get_best_solution(state).value
    run_count = (1 + state.restart.count).astype(noise.dtype)
    is_slow = state.generation > SLOW_GENERATIONS_PER_VARIABLE * config.layout.size * run_count**2
    is_noisy = noise > MAX_RELATIVE_NOISE * jnp.abs(value)
    is_noisy &= ~is_negligible(jnp.abs(value), 0 * value, state.run.initial_range)
    is_noisy &= ~is_zero_up_to_noise(value, noise, state.run.initial_range)
    return select_status([(is_slow & is_noisy, Status.PRECISION)], Status.CONVERGED)


def _measure_run(
    config: SearchConfig, state: SearchState, values: ValueSummary
) -> tuple[BoolScalar, Scalar, Vector]:
    """Whether the run ended at the best solution, its resolution in f, and its resolution in x."""
    best, run, termination = get_best_solution(state), state.run, state.termination
    # On a plateau, or among discrete neighbours, the range of the values is not an uncertainty.
    is_plateau = (termination.equal_value_count > 8) | config.discrete_mask.any()
    value_range = jnp.where(is_plateau, 0, values.worst - values.best)
    gap, distance = jnp.abs(values.best - best.value), jnp.abs(get_mean(config, state) - best.x)
    is_close = (distance <= CLOSE_DISTANCE * config.sigma * run.sigma_ratio).all()
    is_small = is_negligible(gap, best.value, run.initial_range)
    is_close &= is_small | is_zero_up_to_noise(best.value, gap, run.initial_range)
    is_equal = gap <= 100 * value_range + 16 * get_rounding_error(best.value)
    tolerance = 4 * value_range + 2 * gap + get_rounding_error(best.value) / 2
    if config.ftol is not None:
        tolerance = jnp.maximum(tolerance, config.ftol)
    scale = jnp.maximum(get_scale(config, state), jnp.where(is_close, distance / 4, 0))
    scale = jnp.maximum(scale, get_rounding_error(best.x) / 4)
    is_at_best = (is_equal | is_close) & (best.violation == 0)
    if config.constraint_count and config.xtol is None and config.ftol is None:
        # Diverging multipliers make the fitness of all points equal, while f still varies.
        limit = MAX_CONSTRAINED_RANGE_RATIO * run.initial_range + 16 * get_rounding_error(
            best.value
        )
        is_at_best &= value_range + gap <= limit
        # A poor start inflates that limit, and also the penalty, whose rounding then hides f.
        is_wide = (scale > MAX_UNRESOLVED_RATIO * jnp.maximum(jnp.abs(best.x), 1)).any(
            where=~config.discrete_mask
        )
        unit = jnp.maximum(10 * jnp.abs(best.value), 1)
        is_at_best &= ~is_wide | (value_range + gap <= MAX_CONSTRAINED_RANGE_RATIO * unit)
    return is_at_best, tolerance, jnp.where(config.discrete_mask, 0, scale)


def _is_interior(config: SearchConfig, state: SearchState) -> Array:
    (low, high), x = config.get_box(), state.run.previous_best.x
    return (jnp.minimum(x - low, high - x) > get_rounding_error(x)) & ~config.discrete_mask


def _get_unit(config: SearchConfig, state: SearchState, final_scale: Vector) -> Vector:
    """The scale of the problem in each variable."""
    distance = jnp.abs(get_best_solution(state).x - config.x0)
    unit = jnp.maximum(config.sigma * state.run.sigma_ratio, distance / 10)
    return jnp.maximum(unit, 4 * final_scale) if config.method.starts_anywhere else unit


def _plan_confirmation(config: SearchConfig, state: SearchState, unit: Vector) -> RunPlan:
    """On a logarithmic scale, it starts a third of the way from `unit` to the final scale."""
    final = jnp.maximum(state.probes.scale, unit * jnp.finfo(unit.dtype).eps ** 3)
    is_continuous = ~config.discrete_mask
    log_ratio = jnp.where(is_continuous, jnp.log(unit / final), 0).sum() / jnp.maximum(
        is_continuous.sum(dtype=unit.dtype), 1
    )
    factor = state.confirmation.scale_factor * jnp.exp(2 / 3 * log_ratio)
    scale = jnp.minimum(final * jnp.maximum(factor, probing.SHORT_STEP), unit)
    x = get_best_solution(state).x
    return make_plan(Phase.CONFIRMATION, x, scale, _count_batches(state), state.run.sigma_ratio)


def _count_batches(state: SearchState) -> Scalar:
    doublings = jnp.maximum(state.confirmation.attempt_count - 1, 0)
    return jnp.minimum(1 << doublings, MAX_BATCHES).astype(state.run.batches.dtype)
