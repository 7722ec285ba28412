"""Observers of a running search."""

__lazy_modules__ = ["tqdm"]

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from natgrad_jax._core.types import IntScalar
from natgrad_jax.search.checkpoint.packed import PackedState
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.evaluators.sharded import is_first_device
from natgrad_jax.search.result import History, Result, get_best_value, is_done
from natgrad_jax.search.state import SearchState
from natgrad_jax.search.status import Status


class Segment(NamedTuple):
    """The outcome of one or more generations."""

    state: PackedState
    generation: int
    is_done: bool
    best_value: float
    rows: History | None


class Callback:
    """The host driver calls `update` after each segment, and `close` however the run ends."""

    def update(self, segment: Segment) -> Status | None:
        """A status ends the search."""

    def close(self) -> None:
        pass


class HistoryRecorder(Callback):
    def __init__(self, saved_rows: History | None) -> None:
        self._parts = [] if saved_rows is None else [saved_rows]

    def update(self, segment: Segment) -> None:
        if segment.rows is not None:
            self._parts.append(jax.device_get(segment.rows))

    def get_history(self) -> History | None:
        if len(self._parts) > 1:
            self._parts = [jax.tree.map(lambda *parts: np.concatenate(parts), *self._parts)]
        return self._parts[0] if self._parts else None


class Timeout(Callback):
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline  # by `time.monotonic`

    def update(self, segment: Segment) -> Status | None:
        return Status.TIMEOUT if time.monotonic() >= self._deadline else None


class UserCallback(Callback):
    """Calls `function` once for each generation after `generation`."""

    def __init__(
        self, function: Callable, get_result: Callable[[PackedState], Result], generation: int
    ) -> None:
        self._function, self._get_result, self._generation = function, get_result, generation

    def update(self, segment: Segment) -> Status | None:
        if segment.generation > self._generation:
            self._generation = segment.generation
            try:
                self._function(self._get_result(segment.state))
            except StopIteration:
                return Status.CALLBACK
        return None


class ProgressBar(Callback):
    """Opens at its first update. A `total` of 0 stands for a run of unknown length."""

    def __init__(self, total: int = 0) -> None:
        self._total = total
        self._bar: Any = None

    def update(self, segment: Segment) -> None:
        self.show(segment.generation, self._total, segment.best_value, segment.is_done)

    def show(self, generation: Any, total: Any, best_value: Any, is_done: Any) -> None:
        if self._bar is None:
            self._bar = tqdm.tqdm(total=int(total) or None, unit=" generations")
        self._bar.set_postfix_str(f"best={float(best_value):.8g}", refresh=False)
        self._bar.update(int(generation) - self._bar.n)
        if is_done:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


# A compiled program outlives any one run, so it cannot own its bar.
_compiled_bar = ProgressBar()


@jax.custom_batching.custom_vmap
def _max_over_batch(values: tuple) -> tuple:
    return values


@_max_over_batch.def_vmap
def _reduce_batch_axis(size: int, is_batched: list, values: tuple) -> tuple[tuple, tuple]:
    reduced = (v.max(axis=0) if axis else v for v, axis in zip(values, is_batched[0], strict=True))
    return _max_over_batch(tuple(reduced)), (False,) * len(values)


def report_progress(
    config: SearchConfig, previous: SearchState, state: SearchState, total: IntScalar | None
) -> None:
    """Inside a compiled loop, show the whole batch in one bar, unless `total` is None."""
    if total is None:
        return
    score = -config.sign * jax.lax.stop_gradient(get_best_value(config, state))
    has_advanced, is_running = state.generation > previous.generation, ~is_done(config, state)
    has_advanced, generation, total, score, is_running = _max_over_batch(
        (has_advanced, state.generation, jnp.asarray(total), score, is_running)
    )
    arguments = (generation, total, -config.sign * score, ~is_running)
    jax.lax.cond(
        has_advanced & is_first_device(),
        lambda: jax.debug.callback(_compiled_bar.show, *arguments),
        lambda: None,
    )
