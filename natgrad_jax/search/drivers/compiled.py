"""The compiled loop over generations, for `jit`, `vmap`, `grad` and batches of keys."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import IntScalar
from natgrad_jax.search.adjoint import attach_derivatives, forbid_rank_derivative
from natgrad_jax.search.callbacks import report_progress
from natgrad_jax.search.checkpoint.packed import PackedState, get_state_template, unpack_state
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.evaluators.chunked import evaluate_in_chunks
from natgrad_jax.search.evaluators.outputs import derive_objective_keys
from natgrad_jax.search.evaluators.sharded import map_sharded, replicate_function
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.result import History, Result, is_done, make_history_row, make_result
from natgrad_jax.search.runs import get_best_solution
from natgrad_jax.search.schedule import handle_event, has_event
from natgrad_jax.search.state import SearchState
from natgrad_jax.search.step import guard_derivative, init_search, propose_points, update_run

# The generations at which a compiled run of unknown length updates its progress bar.
PROGRESS_GENERATIONS = np.r_[8:512:8, np.geomspace(512, 2**30, 65)].round().astype(np.int32)
# Under `vmap`, a run that has ended waits for at most this many generations of the others.
EVENT_INTERVAL = 16


class LoopOptions(NamedTuple):
    """The static options of a compiled run."""

    steps: int | None
    may_end_early: bool  # than `steps`
    history_length: int  # in generations; 0 for no history


def run_generation(
    config: SearchConfig, objective: TracedObjective, state: SearchState
) -> SearchState:
    keys = derive_objective_keys(config, state) if objective.has_key else None
    if config.chunk_count > 1:
        return update_run(config, state, *evaluate_in_chunks(config, objective, state, keys))
    proposal, uses_gradients = propose_points(config, state), config.method.uses_gradients
    evaluation = map_sharded(
        config.mesh,
        lambda rows: objective.evaluate(rows[0], rows[1], uses_gradients),
        (proposal.points, keys),
    )
    return update_run(config, state, proposal, evaluation)


def run_until_event(
    config: SearchConfig, objective: TracedObjective, state: SearchState, stop: IntScalar
) -> SearchState:
    """The inner loop: to the end of the search or of its current run, or to generation `stop`."""

    def should_continue(state: SearchState) -> Array:
        return ~is_done(config, state) & ~has_event(state) & (state.generation < stop)

    body = functools.partial(run_generation, config, objective)
    return jax.lax.while_loop(should_continue, body, state)


def run_until_done(
    config: SearchConfig, objective: TracedObjective, state: SearchState, stop: IntScalar
) -> SearchState:
    """Run to the end of the search, or to generation `stop` if that comes first."""

    def run_block(state: SearchState) -> SearchState:
        block_stop = jnp.minimum(state.generation + EVENT_INTERVAL, stop)
        return handle_event(config, run_until_event(config, objective, state, block_stop))

    return jax.lax.while_loop(
        lambda state: ~is_done(config, state) & (state.generation < stop), run_block, state
    )


def run_with_history(
    config: SearchConfig,
    objective: TracedObjective,
    state: SearchState,
    stops: Array,
    progress_total: IntScalar | None = None,
    run: Callable[..., SearchState] = run_until_done,
) -> tuple[SearchState, History]:
    """Run to each generation in `stops`, and record a row there."""

    def run_segment(previous: SearchState, stop: Array) -> tuple[SearchState, History]:
        state = run(config, objective, previous, stop)
        report_progress(config, previous, state, progress_total)
        return state, make_history_row(config, state)

    return jax.lax.scan(run_segment, state, stops)


def _run_fixed_steps(
    config: SearchConfig,
    objective: TracedObjective,
    state: SearchState,
    progress_total: IntScalar | None,
    steps: int,
    may_end_early: bool,
) -> tuple[SearchState, History]:
    """A scan, rematerialized in blocks of √steps so that a gradient stores 2√steps states."""

    def run_step(state: SearchState, _: None) -> tuple[SearchState, History]:
        new = handle_event(config, run_generation(config, objective, state))
        state = optax.tree.where(is_done(config, state), state, new) if may_end_early else new
        return state, make_history_row(config, state)

    def run_block(
        length: int, previous: SearchState, _: None = None
    ) -> tuple[SearchState, History]:
        scan = functools.partial(jax.lax.scan, run_step, length=length)
        state, rows = jax.checkpoint(scan, prevent_cse=False)(previous)
        report_progress(config, previous, state, progress_total)
        return state, rows

    # A remainder would compile the generation a second time, so prefer a divisor of `steps`.
    root = math.isqrt(steps)
    length = min(range(root, 4 * root + 1), key=lambda length: steps % length > 0)
    state, rows = jax.lax.scan(functools.partial(run_block, length), state, length=steps // length)
    rows = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), rows)
    if steps % length:
        state, last_rows = run_block(steps % length, state)
        rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), rows, last_rows)
    return state, rows


def _run_search(
    options: LoopOptions,
    config: SearchConfig,
    objective: TracedObjective,
    state: SearchState,
    progress_total: IntScalar | None,
) -> Result:
    steps, may_end_early, history_length = options
    rows, has_history = None, history_length > 0
    if steps is not None:
        state, rows = _run_fixed_steps(
            config, objective, state, progress_total, steps, may_end_early
        )
        result = make_result(config, guard_derivative(config, state))
        result = forbid_rank_derivative(config.method, state.method, objective, result)
        return result.replace(history=rows if has_history else None)
    if has_history:
        stops = state.generation + jnp.arange(1, history_length + 1, dtype=jnp.int32)
        state, rows = run_with_history(config, objective, state, stops, progress_total)
    elif progress_total is not None:
        stops = jnp.asarray(PROGRESS_GENERATIONS)
        state, _ = run_with_history(config, objective, state, stops, progress_total)
    else:
        state = run_until_done(config, objective, state, config.max_generations)
    state, rows = jax.lax.stop_gradient((state, rows if has_history else None))
    zeros = attach_derivatives(config, objective, get_best_solution(state).x)
    return make_result(config, state, *zeros).replace(history=rows)


def run_compiled(
    config: SearchConfig,
    objective: TracedObjective,
    state: PackedState,
    progress_total: IntScalar | None,
    options: LoopOptions,
) -> Result:
    """One search, with each population divided over the mesh."""
    run = replicate_function(config.mesh, functools.partial(_run_search, options))
    return run(config, objective, unpack_state(config, state), progress_total)


def run_compiled_batch(
    config: SearchConfig,
    objective: TracedObjective,
    seeds: Array,
    progress_total: IntScalar | None,
    options: LoopOptions,
) -> Result:
    """One search for each seed, with the searches divided over the mesh."""
    _check_batch_memory(config, seeds, options.history_length)

    def run_all(
        config: SearchConfig, objective: TracedObjective, seeds: Array, total: Array
    ) -> Result:
        local = config.replace(mesh=None)

        def run_one(seed: Array) -> Result:
            return _run_search(options, local, objective, init_search(local, seed), total)

        return map_sharded(config.mesh, jax.vmap(run_one), seeds)

    return replicate_function(config.mesh, run_all)(config, objective, seeds, progress_total)


def _check_batch_memory(config: SearchConfig, seeds: Array, history_row_count: int) -> None:
    """Each device runs its shard of the searches, and receives the results of all."""
    n, device_count = config.layout.size, 1 if config.mesh is None else config.mesh.size
    state_size = sum(leaf.size for leaf in jax.tree.leaves(get_state_template(config)))
    workspace_size = 3 * state_size + 4 * config.popsize * n / config.chunk_count
    size = state_size + 2 * n * history_row_count + workspace_size / device_count
    require_memory(
        len(seeds) * size * config.layout.dtype.itemsize,
        f"A batch of {len(seeds):,} runs for n={n:,}",
        'Pass fewer keys at a time, or use ng.cma("diagonal") or ng.cma("low_rank").',
    )
