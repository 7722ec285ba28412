"""The order of the runs: calibration, the first run, restarts, and then confirmation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from natgrad_jax._core.types import BoolScalar, Points, Values
from natgrad_jax.search import calibration, confirmation, constraints, probing, restarts
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.distribution import restart_distribution
from natgrad_jax.search.incumbent import init_incumbent
from natgrad_jax.search.noise import init_noise
from natgrad_jax.search.runs import (
    Event,
    Phase,
    RunPlan,
    get_best_solution,
    is_first_batch,
    is_start_evaluated,
)
from natgrad_jax.search.state import Evaluation, SearchState, derive_key
from natgrad_jax.search.status import Status, select_status
from natgrad_jax.search.termination import ValueSummary, init_termination

MAX_MARGIN_RATIO = 1e4


def detect_event(
    config: SearchConfig,
    state: SearchState,
    points: Points,
    evaluation: Evaluation,
    fitness: Values,
    values: ValueSummary,
) -> SearchState:
    """Set `run.event` if the current run ends with this batch."""
    run, is_first = state.run, is_first_batch(state)
    is_initial, value_range = is_first & (run.phase == Phase.INITIAL), values.worst - values.best
    run = run._replace(
        initial_range=jnp.where(is_initial, value_range, run.initial_range),
        run_range=jnp.where(is_first, value_range, run.run_range),
    )
    if not config.has_several_runs:
        return state._replace(run=run._replace(status=state.termination.status))

    state = state._replace(run=run)
    restart, is_abandoned = restarts.update_restarts(config, state, points, values)
    has_ended = (state.termination.status != Status.RUNNING) | is_abandoned
    criteria = []
    if config.is_verified:
        has_ended |= confirmation.is_reproduced_early(config, state, values)
    if config.is_verified and config.method.starts_anywhere:
        has_probed = probing.is_last_probe_batch(config, state)
        has_ended = jnp.where(run.phase == Phase.PROBING, has_probed, has_ended)
        is_changed = confirmation.is_value_changed(
            state, run.previous_best.value, evaluation.values[0]
        )
        criteria = [
            (is_initial & calibration.is_too_wide(state, evaluation), Event.SIGMA_TOO_LARGE),
            (is_initial & calibration.is_too_narrow(config, state, fitness), Event.SIGMA_TOO_SMALL),
            (is_start_evaluated(state) & is_changed, Event.VALUE_CHANGED),
        ]
    # A finished search resumes if the number of restarts has been increased.
    has_ended = jnp.where(
        run.phase == Phase.FINISHED, restarts.has_restarts(config, state), has_ended
    )
    event = select_status([*criteria, (has_ended, Event.RUN_ENDED)], Event.NONE)
    return state._replace(restart=restart, run=run._replace(last_values=values, event=event))


def has_event(state: SearchState) -> BoolScalar:
    return state.run.event != Event.NONE


def handle_event(config: SearchConfig, state: SearchState) -> SearchState:
    """If the current run has ended, start the next one or finish the search."""
    if not config.has_several_runs:
        return state
    return jax.lax.cond(has_event(state), lambda: _start_next_run(config, state), lambda: state)


def _start_next_run(config: SearchConfig, state: SearchState) -> SearchState:
    """Select among the plans for the next run, in increasing order of priority."""
    constant, (*_, values, event) = jax.lax.stop_gradient(state), state.run
    is_calibration = (event == Event.SIGMA_TOO_LARGE) | (event == Event.SIGMA_TOO_SMALL)
    is_restart = restarts.has_restarts(config, state) & ~is_calibration
    plan: Any = None
    if config.is_verified:
        reviewed, plan, status = confirmation.review_run(config, constant, values)
        initial = confirmation.init_confirmation(config.layout.dtype)
        attempt = optax.tree.where(is_calibration | is_restart, initial, reviewed.confirmation)
        state = state._replace(probes=reviewed.probes, confirmation=attempt)
        calibrated = calibration.plan_calibration(config, constant, event == Event.SIGMA_TOO_LARGE)
        plan = optax.tree.where(is_calibration, calibrated, plan)
    else:  # an abandoned run has no status of its own
        status = state.termination.status
        status = jnp.where(status == Status.RUNNING, jnp.int32(Status.STALLED), status)
    if config.restarts is not None:
        key = derive_key(state._replace(generation=state.generation - 1))
        restart, restart_plan = restarts.plan_restart(config, constant, values, key)
        plan = restart_plan if plan is None else optax.tree.where(is_restart, restart_plan, plan)
        state = state._replace(restart=optax.tree.where(is_restart, restart, state.restart))

    criteria = [
        (is_calibration | is_restart, Status.RUNNING),
        (event == Event.VALUE_CHANGED, Status.NOISY),
    ]
    status = select_status(criteria, status)
    is_finished = status != Status.RUNNING
    run = state.run._replace(
        phase=jnp.where(is_finished, jnp.int32(Phase.FINISHED), plan.phase),
        status=status,
        start_generation=state.generation,
        previous_best=get_best_solution(state),
        event=jnp.int32(Event.NONE),
    )
    keeps_distribution = is_finished | (plan.phase == Phase.PROBING)
    state = state._replace(run=run)
    return jax.lax.cond(keeps_distribution, lambda: state, lambda: _start_run(config, state, plan))


def _start_run(config: SearchConfig, state: SearchState, plan: RunPlan) -> SearchState:
    dtype, count, is_local = (
        config.layout.dtype,
        config.constraint_count,
        plan.phase > Phase.INITIAL,
    )
    scale = plan.scale
    if config.bounds is not None:  # a later attempt resolves an optimum that is close to a bound
        distance = jnp.minimum(plan.mean - config.bounds[0], config.bounds[1] - plan.mean)
        fitted = jnp.clip(MAX_MARGIN_RATIO * distance, scale / MAX_MARGIN_RATIO, scale)
        scale = jnp.where(is_local & (plan.batches > 1), fitted, scale)
    scale_ratio = jnp.where(plan.phase == Phase.RESTART, 1, scale / config.sigma)
    run = state.run._replace(
        batches=plan.batches,
        sigma_ratio=jnp.where(config.discrete_mask, 1, plan.sigma_ratio),
        scale_ratio=jnp.where(config.discrete_mask, 1, scale_ratio),
    )
    lagrangian = None
    if count:  # a confirmation run starts at a solution, where the multipliers are known
        multipliers = jnp.where(plan.phase == Phase.CONFIRMATION, state.constraints.multipliers, 0)
        lagrangian = constraints.init_lagrangian(count, dtype)._replace(multipliers=multipliers)
    state = state._replace(
        constraints=lagrangian,
        noise=init_noise(dtype) if config.noisy else None,
        incumbent=init_incumbent(plan.mean, count),
        termination=init_termination(plan.mean),
        run=run,
        restart=state.restart._replace(progress=restarts.init_restarts(dtype).progress),
    )
    return restart_distribution(config, state, plan.mean, plan.scale, is_local)
