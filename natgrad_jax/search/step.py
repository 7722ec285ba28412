"""One generation of a search, as pure functions of its state. Every interface calls these."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.keys import Seed
from natgrad_jax._core.types import Scalar, Values, Vector
from natgrad_jax.methods.base import Feedback, is_valid_value
from natgrad_jax.methods.samples import Chunk
from natgrad_jax.search import constraints, distribution, noise, probing, termination
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.confirmation import init_confirmation
from natgrad_jax.search.incumbent import (
    Incumbent,
    compute_violations,
    init_incumbent,
    is_better_solution,
    select_better,
    update_incumbent,
)
from natgrad_jax.search.restarts import init_restarts
from natgrad_jax.search.runs import Phase, get_best_solution, init_run, is_start_evaluated
from natgrad_jax.search.schedule import detect_event, handle_event
from natgrad_jax.search.state import Evaluation, Proposal, SearchState, derive_key
from natgrad_jax.search.status import Status


def init_search(config: SearchConfig, seed: Seed) -> SearchState:
    dtype, count = config.layout.dtype, config.constraint_count
    state = SearchState(
        method=None,
        encodings=None,
        constraints=constraints.init_lagrangian(count, dtype) if count else None,
        noise=noise.init_noise(dtype) if config.noisy else None,
        incumbent=init_incumbent(config.x0, count),
        termination=termination.init_termination(config.x0),
        run=init_run(config),
        restart=init_restarts(dtype),
        probes=probing.init_probes(jnp.zeros_like(config.x0)),
        confirmation=init_confirmation(dtype),
        fingerprint=jnp.asarray(config.fingerprint),
        seed=seed.astype(jnp.int32),
        generation=jnp.int32(0),
    )
    return distribution.restart_distribution(config, state, config.x0, config.sigma)


def propose_points(
    config: SearchConfig, state: SearchState, chunk: Chunk | None = None
) -> Proposal:
    """The next batch, or one chunk of it."""
    proposal = distribution.sample_distribution(config, state, chunk or derive_key(state))
    points = proposal.points
    if config.noisy:
        points = jnp.vstack([points, distribution.get_mean(config, state)])
    elif config.method.starts_anywhere:
        rows = jnp.arange(len(points), dtype=jnp.int32)
        if chunk is not None:
            rows = jnp.append(chunk.pair_indices, chunk.pair_indices + (config.popsize + 1) // 2)
        if config.is_verified:
            is_probing = state.run.phase == Phase.PROBING
            points = jnp.where(is_probing, probing.make_probes(config, state, rows), points)
        is_start = is_start_evaluated(state) & (rows == 0)
        points = jnp.where(is_start[:, None], state.run.previous_best.x[None], points)
    return proposal._replace(points=points)


def update_search(
    config: SearchConfig, state: SearchState, proposal: Proposal, evaluation: Evaluation
) -> SearchState:
    """The state after the points of `proposal` have been evaluated.

    If they end the current run, a restart or the confirmation of its result follows.
    """
    return handle_event(config, update_run(config, state, proposal, evaluation))


def update_run(
    config: SearchConfig, state: SearchState, proposal: Proposal, evaluation: Evaluation
) -> SearchState:
    """The part of `update_search` that every generation needs, and so a driver's inner loop."""
    evaluation = evaluation.normalize(config.sign, config.layout.dtype)
    previous, values = state, termination.summarize_values(_select_values(config, evaluation))
    batches = state.run.batches if config.has_several_runs else 1.0
    noise_fraction = state.noise.step_fraction if config.noisy else 1.0
    has_probes = config.is_verified and config.method.starts_anywhere
    is_probing = has_probes and state.run.phase == Phase.PROBING
    # Probes are not samples, so they cause no step.
    batch_fraction = jnp.where(is_probing, 0, 1 / batches) if has_probes else 1 / batches
    step_fraction = noise_fraction * batch_fraction

    # 1. The fitness to rank by: f, plus the penalty for the constraints.
    fitness = evaluation.values
    if config.constraint_count:
        mask = _select_for_statistics(config, state, proposal, evaluation)
        fitness, lagrangian = constraints.assign_fitness(
            config, state.constraints, evaluation, mask, batch_fraction, noise_fraction
        )
        state = state._replace(constraints=lagrangian)
    feedback = _make_feedback(config, state, proposal, evaluation, fitness)
    feedback = feedback._replace(batches=batches, share=step_fraction)

    # 2. The termination criteria of this run.
    summary = termination.summarize_population(config, state.run, feedback)
    state = state._replace(
        termination=termination.update_termination(config, state, summary, values, feedback)
    )

    # 3. The natural-gradient step. It is 0 if all values are equal or the search diverged, so
    # that the state stays finite.
    is_frozen = (summary.best == summary.worst) | termination.meets_tol_x_up(summary)
    share = jnp.where(is_frozen, 0, jnp.asarray(step_fraction, fitness.dtype))
    state = distribution.update_distribution(
        config, state, proposal, feedback._replace(share=share)
    )
    if has_probes:
        state = state._replace(probes=probing.update_probes(config, state, evaluation.values))
    if has_probes and config.method.evaluates_mean:  # its model of f must not see the probes
        state = state._replace(method=optax.tree.where(is_probing, previous.method, state.method))

    # 4. The incumbent: the best point, or under noise the mean.
    if config.noisy:
        state = _handle_noise(config, state, proposal, evaluation, fitness, step_fraction)
    else:
        incumbent = update_incumbent(state.incumbent, proposal.points, evaluation)
        state = state._replace(incumbent=incumbent)

    # 5. Whether this run has ended.
    state = detect_event(config, state, proposal.points, evaluation, fitness, values)
    return state._replace(generation=state.generation + 1)


def inject_solution(
    config: SearchConfig, state: SearchState, point: Vector, evaluation: Evaluation
) -> SearchState:
    """Add one point that was evaluated elsewhere."""
    evaluation = evaluation.normalize(config.sign, config.layout.dtype)
    violation = compute_violations(evaluation)
    solution = Incumbent(point, evaluation.values, violation, evaluation.constraints)
    is_best = is_better_solution(solution, state.incumbent)
    state = distribution.inject_point(config, state, point, solution.value, is_best)
    if config.noisy:
        return state
    if config.method.evaluates_mean:  # the start of the first run takes the row of the mean
        start = state.run.previous_best
        start = start._replace(x=jnp.where(is_best & ~is_valid_value(start.value), point, start.x))
        state = state._replace(run=state.run._replace(previous_best=start))
    # No run has converged at a new best solution, so a search that has finished resumes.
    is_unconfirmed = is_better_solution(solution, get_best_solution(state))
    is_unconfirmed &= (state.run.phase == Phase.FINISHED) | (state.run.phase >= Phase.PROBING)
    state = state._replace(incumbent=select_better(solution, state.incumbent))
    return optax.tree.where(is_unconfirmed, _reopen_search(config, state), state)


def adapt_saved_state(config: SearchConfig, state: SearchState) -> SearchState:
    """Withdraw the final status of a saved search where it does not apply to this call."""
    has_ended, initial = state.run.status != Status.RUNNING, init_search(config, state.seed)
    has_other_criteria = state.fingerprint[-1] != initial.fingerprint[-1]
    is_reopened = has_other_criteria & (has_ended | (state.run.phase >= Phase.PROBING))
    state = optax.tree.where(is_reopened, _reopen_search(config, state), state)
    # A search that found no finite value has learnt nothing, and f may have been repaired since.
    run = initial.run._replace(start_generation=state.generation)
    initial = initial._replace(run=run, generation=state.generation)
    is_empty = has_ended & ~is_valid_value(get_best_solution(state).value)
    return optax.tree.where(is_empty, initial, state._replace(fingerprint=initial.fingerprint))


def _reopen_search(config: SearchConfig, state: SearchState) -> SearchState:
    """Continue the current distribution as an ordinary run, whatever had ended it."""
    return state._replace(
        run=state.run._replace(phase=jnp.int32(Phase.RESTART), status=jnp.int32(Status.RUNNING)),
        termination=termination.init_termination(config.x0),
        confirmation=init_confirmation(config.layout.dtype),
    )


def guard_derivative(config: SearchConfig, state: SearchState) -> SearchState:
    """`state`, which raises when it is differentiated if the method's steps have no derivative."""
    return state if config.method.differentiable else _forbid_derivative(state)


@jax.custom_jvp
def _forbid_derivative(state: SearchState) -> SearchState:
    return state


@_forbid_derivative.defjvp
def _raise_for_derivative(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "The steps of this method have no derivative. Use another, such as ng.cma(), or call "
        "minimize without steps= for the derivative of the optimum."
    )


def _make_feedback(
    config: SearchConfig,
    state: SearchState,
    proposal: Proposal,
    evaluation: Evaluation,
    fitness: Values,
) -> Feedback:
    """Remove the values of the points that the method did not sample."""
    rows = (fitness, proposal.points, evaluation.constraints, evaluation.gradients)
    if config.noisy:  # the last point is the mean
        return Feedback._make((*jax.tree.map(lambda a: a[:-1], rows), state.generation, 1.0, 1.0))
    if config.method.starts_anywhere and not config.method.evaluates_mean:
        # The start of the run replaced the first sample, which takes the rank of another.
        is_start = is_start_evaluated(state) & (jnp.arange(len(fitness)) == 0)
        fitness = jnp.where(is_start, fitness[1], fitness)
    return Feedback(fitness, *rows[1:], state.generation)


def _select_values(config: SearchConfig, evaluation: Evaluation) -> Values:
    """The values that show where a run is. An infeasible discrete neighbour can be far better."""
    if not config.constraint_count:
        return evaluation.values
    is_infeasible = compute_violations(evaluation) > 0
    is_excluded = is_infeasible & config.discrete_mask.any() & ~is_infeasible.all()
    return jnp.where(is_excluded, evaluation.values.max(), evaluation.values)


def _select_for_statistics(
    config: SearchConfig, state: SearchState, proposal: Proposal, evaluation: Evaluation
) -> Array:
    if config.encodings.integer is None and config.encodings.categorical is None:
        return evaluation.is_valid
    differs = proposal.points != distribution.get_mean(config, state)[None]
    is_mutated = (config.discrete_mask[None] & differs).any(axis=1) & ~config.discrete_mask.all()
    return constraints.select_unmutated(evaluation.is_valid, is_mutated)


def _handle_noise(
    config: SearchConfig,
    state: SearchState,
    proposal: Proposal,
    evaluation: Evaluation,
    fitness: Values,
    rate: Scalar | Any,
) -> SearchState:
    relative_scale = distribution.get_scale(config, state) / config.sigma
    noise_state, factors = noise.update_noise(state.noise, fitness, rate, relative_scale)
    state = distribution.multiply_scale(config, state, factors)
    # Only a point that was evaluated is known to be feasible.
    x = proposal.points[-1] if config.constraint_count else distribution.get_mean(config, state)
    at_mean = jax.tree.map(lambda array: array[-1], evaluation)
    return noise.update_estimate(state._replace(noise=noise_state), x, at_mean, rate)
