"""The loop on the host. It runs one segment at a time, so it can be observed and interrupted."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.packing import PackedTree, pack_tree
from natgrad_jax._core.types import IntScalar
from natgrad_jax.search.callbacks import Callback, Segment
from natgrad_jax.search.checkpoint.format import PENDING_PREFIX
from natgrad_jax.search.checkpoint.packed import (
    PackedState,
    pack_state,
    pack_with_candidates,
    restore_proposal,
    unpack_state,
)
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.drivers.compiled import run_until_event, run_with_history
from natgrad_jax.search.evaluators.external import ExternalObjective
from natgrad_jax.search.evaluators.outputs import derive_objective_keys
from natgrad_jax.search.evaluators.sharded import replicate_function
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.objective import Problem
from natgrad_jax.search.result import Result, get_best_value, is_done, make_history_row
from natgrad_jax.search.schedule import handle_event, has_event
from natgrad_jax.search.state import Evaluation, SearchState
from natgrad_jax.search.step import update_search

SEGMENT_SECONDS = 0.5  # the latency of Ctrl-C
MAX_SEGMENT_LENGTH = 2**20  # generations
MULTI_HOST_SEGMENT_LENGTH = 16  # all hosts must run the same segments, whatever their clocks show
MAX_SEGMENT_HISTORY_ENTRIES = 2**16
MAX_SEGMENT_HISTORY_ROWS = 256


def run_on_host(
    segments: Iterator[Segment],
    callbacks: Sequence[Callback],
    get_result: Callable[[PackedState], Result],
) -> Result:
    """Pass each segment to the callbacks, until the search is done or one of them ends it."""
    segment = status = None
    try:
        for segment in segments:
            statuses = [callback.update(segment) for callback in callbacks]
            status = next(filter(None, statuses), None)
            if segment.is_done or (status and not segment.state.has_pending_values()):
                break
    except BaseException as error:
        if segment is not None:
            error.__dict__["result"] = get_result(segment.state)
            error.add_note(
                "The completed evaluations are in this exception's `result`. To resume, repeat "
                "the call with state=error.result.state."
            )
        raise
    finally:
        for callback in callbacks:
            callback.close()
    assert segment is not None
    result = get_result(segment.state)
    return (
        result
        if segment.is_done
        else result.replace(status=np.int32(status or 0), success=np.False_)
    )


def iterate_traced(
    problem: Problem,
    state: PackedState,
    generation: int,
    has_history: bool,
    max_length: int,
    deadline: float,
) -> Iterator[Segment]:
    """Compiled segments, whose length is adapted to take about `SEGMENT_SECONDS`."""
    config, packed_config, objective, executables = problem
    max_row_count = min(MAX_SEGMENT_HISTORY_ENTRIES // config.layout.size, MAX_SEGMENT_HISTORY_ROWS)
    row_count = max(min(max_row_count, max_length), 1) if has_history else 0
    run_segment, length = executables.jit(_run_segment, "row_count"), 1
    is_first = True
    while True:
        start_time = time.monotonic()
        outputs = run_segment(
            packed_config, objective, state, np.int32(length), row_count=row_count
        )
        # All objectives share this second program. The first call compiles it, needed or not.
        if np.asarray(outputs[1])[-1] or (is_first and config.has_several_runs):
            outputs = *_handle_event(packed_config, outputs[0]), outputs[2]
        segment = _make_segment(outputs[0], outputs[1], outputs[2], generation)
        rate = (segment.generation - generation) / max(time.monotonic() - start_time, 1e-6)
        yield segment
        state, generation, is_first = segment.state, segment.generation, False
        length = int(rate * min(SEGMENT_SECONDS, deadline - time.monotonic()))
        if config.mesh is not None and config.mesh.is_multi_process:
            length = MULTI_HOST_SEGMENT_LENGTH
        length = max(min(length, max_length), 1)


def _run_segment(*args: Any, row_count: int) -> tuple:
    def run(
        config: SearchConfig, objective: TracedObjective, packed: PackedState, length: IntScalar
    ) -> tuple:
        state = unpack_state(config, packed)
        if row_count:
            offsets = jnp.minimum(jnp.arange(1, row_count + 1, dtype=jnp.int32), length)
            state, rows = run_with_history(
                config, objective, state, state.generation + offsets, run=run_until_event
            )
        else:
            state, rows = run_until_event(config, objective, state, state.generation + length), None
        return pack_state(state), _summarize_state(config, state), rows

    config = args[0].unpack()
    return replicate_function(config.mesh, run)(config, *args[1:])


@jax.jit
def _handle_event(packed_config: PackedTree, packed: PackedState) -> tuple[PackedState, Array]:
    def start(config: SearchConfig, packed: PackedState) -> tuple[PackedState, Array]:
        state = handle_event(config, unpack_state(config, packed))
        return pack_state(state), _summarize_state(config, state)

    config = packed_config.unpack()
    return replicate_function(config.mesh, start)(config, packed)


def _summarize_state(config: SearchConfig, state: SearchState) -> Array:
    """In one array, since each transfer to the host takes time. Any float holds 16 bits exactly."""
    parts = [
        *jnp.divmod(state.generation, 2**16),
        is_done(config, state),
        get_best_value(config, state),
        has_event(state),
    ]
    return jnp.stack([part.astype(config.layout.dtype) for part in parts])


def _make_segment(state: PackedState, summary: Array, rows: Any, start_generation: int) -> Segment:
    high, low, is_done, best_value, _ = np.asarray(summary).tolist()
    generation = int(high) << 16 | int(low)
    rows = jax.tree.map(lambda array: np.asarray(array)[: generation - start_generation], rows)
    return Segment(state, generation, bool(is_done), best_value, rows)


def iterate_external(problem: Problem, state: PackedState, has_history: bool) -> Iterator[Segment]:
    """One generation in each segment. f runs outside `enable_x64`, with the user's own setting."""
    config, packed_config, objective, _ = problem
    assert isinstance(objective, ExternalObjective)
    arrays, rows = jax.device_get(state).to_arrays(), objective.allocate_rows(config.popsize)
    rows = {name: np.array(arrays.get(PENDING_PREFIX + name, rows[name])) for name in rows}
    options = {"has_key": objective.has_key, "has_history": has_history}
    with jax.enable_x64(True):
        packed_config = jax.device_put(packed_config)
        new_state, summary, _, keys = _tell_and_ask(packed_config, state, None, **options)
    segment = _make_segment(state, summary, None, 0)
    while True:
        yield segment
        try:
            evaluation = objective.evaluate(new_state.candidates, keys, rows)
        except BaseException:
            pending = {PENDING_PREFIX + name: array for name, array in rows.items()}
            if not config.method.uses_gradients:
                arrays = jax.device_get(new_state).to_arrays() | pending
                yield segment._replace(state=PackedState(arrays=pack_tree(arrays)), rows=None)
            raise
        with jax.enable_x64(True):
            new_state, *outputs, keys = _tell_and_ask(
                packed_config, new_state, evaluation, **options
            )
        segment = _make_segment(new_state, outputs[0], outputs[1], segment.generation)
        rows = objective.allocate_rows(config.popsize)


@functools.partial(jax.jit, static_argnames=("has_key", "has_history"))
def _tell_and_ask(
    packed_config: PackedTree,
    packed: PackedState,
    evaluation: Evaluation | None,
    has_key: bool,
    has_history: bool,
) -> tuple:
    config = packed_config.unpack()
    state = unpack_state(config, packed)
    if evaluation is not None:
        state = update_search(config, state, restore_proposal(config, state, packed), evaluation)
    rows = jax.tree.map(lambda a: a[None], make_history_row(config, state)) if has_history else None
    keys = derive_objective_keys(config, state) if has_key else None
    return pack_with_candidates(config, state), _summarize_state(config, state), rows, keys
