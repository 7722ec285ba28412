"""`minimize` and `maximize`: a whole search in one call."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from natgrad_jax._core.keys import Seed, as_seeds
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.packing import PackedTree
from natgrad_jax._core.types import PyTree
from natgrad_jax._core.validation import is_traced, require_positive
from natgrad_jax.methods import Method, cma
from natgrad_jax.search.adjoint import raise_on_invalid_derivative
from natgrad_jax.search.arguments import SearchOptions
from natgrad_jax.search.callbacks import HistoryRecorder, ProgressBar, Timeout, UserCallback
from natgrad_jax.search.checkpoint.file import Checkpoint, resolve_path
from natgrad_jax.search.checkpoint.packed import PackedState, pack_state, unpack_state
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.drivers.compiled import LoopOptions, run_compiled, run_compiled_batch
from natgrad_jax.search.drivers.host import (
    MAX_SEGMENT_LENGTH,
    iterate_external,
    iterate_traced,
    run_on_host,
)
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.objective import Problem, make_problem
from natgrad_jax.search.result import History, Result, make_result
from natgrad_jax.search.resume import resume_search
from natgrad_jax.search.step import init_search

MAX_DEFAULT_HISTORY_ENTRIES = 2**24  # of a preallocated history, without an explicit max_evals


def minimize(
    f: Callable[..., Any],
    x0: PyTree,
    sigma: PyTree = None,
    *,
    method: Method = cma(),  # noqa: B008
    key: int | Array = 0,
    args: tuple = (),
    has_key: bool = False,
    max_evals: int | None = None,
    target: float | None = None,
    steps: int | None = None,
    xtol: PyTree = None,
    ftol: float | None = None,
    timeout: float | None = None,
    callback: Callable[[Result], Any] | None = None,
    bounds: Any = None,
    constraints: Callable[..., Any] | None = None,
    equalities: Callable[..., Any] | None = None,
    equality_tolerance: float | None = None,
    log_scale: PyTree = None,
    integer: PyTree = None,
    categorical: PyTree = None,
    restarts: int = 0,
    noisy: bool = False,
    history: bool = False,
    progress: bool = False,
    checkpoint: str | os.PathLike | None = None,
    state: PackedState | None = None,
    mesh: Mesh | None = None,
    maximize: bool = False,
) -> Result:
    """Find the minimum of f without its derivatives, by natural-gradient search.

    Works under `jit`, `vmap` and `grad`. Each call traces f with the data that it reads now, and
    compiles only if the program has changed. Values in `args` never change the program.

    A run that ends by itself has the derivatives of the exact optimum by `args`, by `bounds` and
    by values that f closes over. A run with `steps` is differentiated as it was computed.

    Args:
        f: `f(x, *args)`, a scalar. NaN ranks behind every number. See `external` for a function
            that JAX cannot trace.
        x0: The start: an array, a list of numbers or any pytree.
        sigma: How far from `x0` to look: a scalar, or like `x0`. By default a quarter of the
            bounds' range, or else half of `|x0|` and at least 1.
        method: `cma()`, `xnes()`, `snes()`, `sr(family)`, `regression()` or `pathwise()`.
        key: An int or a JAX key. A batch of either makes a batch of runs, as `vmap` would.
        args: More arguments for f and the constraints. New values do not recompile.
        has_key: Call `f(x, key, *args)`, with a fresh key for each evaluation.
        max_evals: The most evaluations of f. By default 2,000·(n + 5)² for each run.
        target: Stop once f is at least this good.
        steps: Run this many generations, converged or not.
        xtol: Converge once the points stay within this distance: a scalar, or like `x0`.
        ftol: Converge once the values stay within this range. With `xtol`, both must hold.
        timeout: Stop after this many seconds of wall time.
        callback: Called with the current `Result` after each generation. It may raise
            `StopIteration` to end the search.
        bounds: `(low, high)`, each a scalar or like `x0`; None and ±inf leave a side open. SciPy's
            `Bounds` and its list of pairs also work.
        constraints: `g(x, *args)`, a vector; x is feasible where all of it is ≤ 0.
        equalities: `h(x, *args)`, a vector; x is feasible where all of it is 0.
        equality_tolerance: The largest feasible |h|: by default 1e-8, or 1e-5 in float32.
        log_scale: A boolean mask like `x0`, of positive variables to search in their logarithm.
            Their `sigma` and `xtol` refer to the natural logarithm.
        integer: A boolean mask like `x0`, of the integer variables.
        categorical: Counts like `x0`: k > 0 makes a variable one of the categories 0..k−1.
        restarts: The number of restarts, each with twice the population.
        noisy: f is random: average as much as it takes, and return the final mean.
        history: Record each generation in `Result.history`.
        progress: Show a progress bar.
        checkpoint: A file to which the run is saved as it goes, and from which it resumes.
        state: The `state` of an earlier `Result`, of the same problem, to resume from.
        mesh: Devices that divide the evaluations of each population, or the runs of a batch.
        maximize: Find the maximum instead.

    Examples:
        >>> def distance(x, centre):
        ...     return jnp.sum((x - centre) ** 2)
        >>> result = ng.minimize(distance, [0.0, 0.0], args=(3.0,), bounds=(-1, [1, 5]))
        >>> [round(x, 2) for x in result.x.tolist()], bool(result.success)
        ([1.0, 3.0], True)
    """
    checkpoint = resolve_path(checkpoint)
    seeds, options = as_seeds(key), SearchOptions.from_arguments(locals())
    deadline = _get_deadline(timeout, mesh)
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function, got {callback!r}")
    problem = make_problem(f, options)
    config, packed_config, objective, executables = problem
    progress_total = _count_expected_generations(config, max_evals) if progress else None
    if seeds.ndim > 2 or (seeds.ndim == 2 and state is not None):
        raise TypeError("a batch of keys has one axis and takes no state: use jax.vmap")
    initial = None
    if seeds.ndim == 1:
        with problem.set_precision():
            initial = _start_search(packed_config, seeds)
    if initial is not None and not is_traced((packed_config, objective, initial, state)):
        file = None if checkpoint is None else Checkpoint(checkpoint, config, seeds, args)
        observers = _Observers(history, progress_total, file, callback, deadline)
        return _minimize_on_host(problem, initial, state, observers)

    host_options = {"checkpoint": checkpoint, "callback": callback, "timeout": timeout}
    host_options["ng.external"] = None if isinstance(objective, TracedObjective) else f
    for name in (name for name, value in host_options.items() if value is not None):
        raise TypeError(f"{name} runs in Python: it takes one key, and no jit, vmap or grad")
    assert isinstance(objective, TracedObjective)
    loop_options = LoopOptions(
        steps=None if config.steps is None else int(config.steps),
        may_end_early=not (target is None and max_evals is None and state is None),
        history_length=_count_history_rows(config, max_evals) if history else 0,
    )
    if state is not None:
        initial, is_valid = resume_search(problem, state, "state")
        config = config.replace(is_valid=config.is_valid & is_valid)
    run = executables.jit(run_compiled_batch if initial is None else run_compiled, "options")
    result = run(config, objective, initial or seeds, progress_total, loop_options)
    if history and not is_traced(result):
        row_count = int(result.nit.max())
        return result.replace(history=jax.tree.map(lambda a: a[:, :row_count], result.history))
    return raise_on_invalid_derivative(config, objective, result, executables.jit)


def maximize(f: Callable[..., Any], x0: PyTree, sigma: PyTree = None, **options: Any) -> Result:
    """Find the maximum of f. The arguments are those of `minimize`.

    Examples:
        >>> round(float(ng.maximize(lambda x: 5 - (x[0] - 2) ** 2, [0.0]).fun), 9)
        5.0
    """
    return minimize(f, x0, sigma, maximize=True, **options)


class _Observers(NamedTuple):
    history: bool
    progress_total: Any
    checkpoint: Checkpoint | None
    callback: Callable | None
    deadline: float


@jax.jit
def _start_search(packed_config: PackedTree, seed: Seed) -> PackedState:
    return pack_state(init_search(packed_config.unpack(), seed))


@jax.jit
def _make_result(packed_config: PackedTree, state: PackedState) -> Result:
    config = packed_config.unpack()
    return make_result(config, unpack_state(config, state)).replace(state=None)


def _minimize_on_host(
    problem: Problem, state: PackedState, saved: PackedState | None, observers: _Observers
) -> Result:
    (_, packed_config, objective, _), checkpoint = problem, observers.checkpoint
    source, saved_rows, generation = "state", None, 0
    with contextlib.ExitStack() as cleanup:
        if checkpoint is not None:
            cleanup.callback(checkpoint.close)  # releases its lock
            if saved is not None and checkpoint.path.exists():
                raise ValueError(
                    f"state was passed, and checkpoint {checkpoint.path} holds another: omit one"
                )
            with problem.set_precision():
                loaded, saved_rows = checkpoint.load()
            source, saved = (
                (source, saved) if loaded is None else (f"checkpoint {checkpoint.path}", loaded)
            )
        if saved is not None:
            state, _ = resume_search(problem, saved, source)
            generation = int(jax.device_get(state).to_arrays()["generation"])
        cleanup.pop_all()
    has_history, recorder = observers.history or saved_rows is not None, HistoryRecorder(saved_rows)

    def get_result(state: PackedState, history: History | None = None) -> Result:
        with problem.set_precision():
            result = _make_result(packed_config, state.replace(candidates=None))
        result = result.replace(state=state.replace(candidates=None), history=history)
        return result if isinstance(objective, TracedObjective) else jax.device_get(result)

    callbacks: list[Any] = [recorder, checkpoint]
    if observers.progress_total is not None:
        callbacks.append(ProgressBar(observers.progress_total))
    if observers.callback is not None:
        callbacks.append(UserCallback(observers.callback, get_result, generation))
    callbacks.append(Timeout(observers.deadline))
    if isinstance(objective, TracedObjective):
        max_length = MAX_SEGMENT_LENGTH if observers.callback is None else 1
        segments = iterate_traced(
            problem, state, generation, has_history, max_length, observers.deadline
        )
    else:
        segments = iterate_external(problem, state, has_history)
    callbacks = list(filter(None, callbacks))
    return run_on_host(segments, callbacks, lambda state: get_result(state, recorder.get_history()))


def _get_deadline(timeout: float | None, mesh: Any) -> float:
    if timeout is None or timeout == math.inf:
        return math.inf
    require_positive("timeout", timeout)
    if getattr(mesh, "is_multi_process", False):
        raise ValueError("timeout does not work with a mesh of several hosts, whose clocks differ")
    return time.monotonic() + timeout


def _count_history_rows(config: SearchConfig, max_evals: int | None) -> int:
    """Inside one compiled program, the history has a row for each possible generation."""
    if config.steps is not None:
        return int(config.steps)
    is_known = not is_traced(config.max_generations)
    size = int(config.max_generations) * (2 * config.layout.size + 3) if is_known else math.inf
    if not is_known or (max_evals is None and size > MAX_DEFAULT_HISTORY_ENTRIES):
        raise ValueError(
            "history=True under jit, vmap or a batch of keys allocates a row for each generation "
            "in advance: pass steps, or a max_evals that is not traced"
        )
    require_memory(size * config.layout.dtype.itemsize, "The history", "Decrease max_evals.")
    return int(config.max_generations)


def _count_expected_generations(config: SearchConfig, max_evals: int | None) -> Any:
    """The total of a progress bar, or 0 if it is unknown."""
    if config.steps is None:
        return 0 if max_evals is None else config.max_generations
    return jnp.minimum(config.steps, config.max_generations)
