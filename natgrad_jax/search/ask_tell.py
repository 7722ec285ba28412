"""`Search`: the same run as `minimize`, in a loop that the user writes."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.keys import Seed, as_seed
from natgrad_jax._core.packing import PackedTree, pack_tree
from natgrad_jax._core.types import ArrayInput, PyTree, Vector
from natgrad_jax._core.validation import as_count, is_traced
from natgrad_jax.methods import Method, cma
from natgrad_jax.search.arguments import SearchOptions, make_config
from natgrad_jax.search.checkpoint.file import Checkpoint, resolve_path
from natgrad_jax.search.checkpoint.packed import (
    PackedState,
    convert_precision,
    pack_with_candidates,
    require_state,
    restore_proposal,
    unpack_state,
)
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.encodings.logarithm import decode_logarithms, encode_logarithms
from natgrad_jax.search.evaluators.outputs import (
    evaluate_constraints,
    fill_masked,
    join_constraints,
)
from natgrad_jax.search.result import Result, is_done, make_result
from natgrad_jax.search.state import Evaluation, SearchState
from natgrad_jax.search.step import (
    adapt_saved_state,
    guard_derivative,
    init_search,
    inject_solution,
    update_search,
)


class Search:
    """Ask for points, evaluate them in any way, and tell their values.

    Without a `checkpoint` the methods are pure, and work under `jit`, `vmap` and `grad`. A loop in
    Python from an `x0` of lists or NumPy float64 runs in float64, whatever JAX's precision is. The
    keywords mean what they do for `minimize`, except:

    Args:
        constraints: Their number, or the function g itself.
        equalities: Their number, or the function h itself.

    Attributes:
        popsize: The number of points that `ask` returns.

    Examples:
        >>> search = ng.Search([0.0, 0.0], 1.0, target=1e-12)
        >>> state = search.init(0)
        >>> while not search.done(state):
        ...     state = search.tell(state, [((x - 2) ** 2).sum() for x in search.ask(state)])
        >>> search.result(state).x.round(5).tolist()
        [2.0, 2.0]
    """

    def __init__(
        self,
        x0: PyTree,
        sigma: PyTree = None,
        *,
        method: Method = cma(),  # noqa: B008
        args: tuple = (),
        max_evals: int | None = None,
        target: float | None = None,
        steps: int | None = None,
        xtol: PyTree = None,
        ftol: float | None = None,
        bounds: Any = None,
        constraints: int | Callable[..., Any] | None = None,
        equalities: int | Callable[..., Any] | None = None,
        equality_tolerance: float | None = None,
        log_scale: PyTree = None,
        integer: PyTree = None,
        categorical: PyTree = None,
        restarts: int = 0,
        noisy: bool = False,
        checkpoint: str | os.PathLike | None = None,
        maximize: bool = False,
    ) -> None:
        self._options = SearchOptions.from_arguments(locals())
        self._functions = {"constraints": constraints, "equalities": equalities}
        self._checkpoint_path = resolve_path(checkpoint)
        self._checkpoints: dict[tuple, Checkpoint] = {}  # by seed and precision
        self._configs: dict[bool, tuple[SearchConfig, PackedTree]] = {}  # by `jax_enable_x64`
        self._counts: dict[str, int] = {}
        # Iterating over the rows of a JAX array would take longer than the whole generation.
        self._uses_numpy = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x0))
        self._prefers_x64 = self._uses_numpy and not is_traced(vars(self._options))
        config, _ = self._get_config(self._prefers_x64 or jax.enable_x64.value)
        self._prefers_x64 &= config.layout.dtype == np.float64
        self.popsize = config.popsize

    def init(self, key: int | Array = 0) -> PackedState:
        """The first state, or the one in `checkpoint` if that file exists."""
        seed, has_x64 = as_seed(key), jax.enable_x64.value
        is_staged = is_traced((seed, jax.device_put(0)))  # inside `jit`, a constant is traced too
        state = self._call(_init, has_x64 or (self._prefers_x64 and not is_staged), seed)
        if self._checkpoint_path is None:
            return state.replace(candidates=None) if is_traced(state) else state
        try:
            saved, _ = self._get_checkpoint(state).load()
        except ValueError as error:
            try:  # the file may be from a search in float32
                saved, _ = self._get_checkpoint(self._call(_init, has_x64, seed)).load()
            except ValueError:
                raise error from None
        return state if saved is None else self._call(_resume, self._is_x64(saved), saved)

    def ask(self, state: PackedState) -> PyTree:
        """The next points: like `x0`, with a leading axis. NumPy, unless `x0` held JAX arrays."""
        candidates = getattr(state, "candidates", None)
        if candidates is None:
            candidates = self._call(_add_candidates, self._is_x64(state), state).candidates
        if self._uses_numpy and not is_traced(candidates):
            return jax.tree.map(np.array, candidates)
        return jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), candidates)

    def tell(
        self,
        state: PackedState,
        values: ArrayInput,
        constraints: ArrayInput = None,
        *,
        equalities: ArrayInput = None,
        gradients: PyTree = None,
    ) -> PackedState:
        """The next state, given the value of each point from `ask`, in order.

        Args:
            state: The state that was passed to `ask`.
            values: One for each point; NaN where the evaluation failed.
            constraints: A row for each point. Optional if the search has the function g.
            equalities: The same for h.
            gradients: For a method that uses them: like the points.
        """
        if (gradients is not None) != self._options.method.uses_gradients:
            verb = "needs" if gradients is None else "does not use"
            raise ValueError(f"the method of this search {verb} gradients=")

        def evaluate(name: str) -> list:
            points = self.ask(state)
            rows = (jax.tree.map(lambda a, i=i: a[i], points) for i in range(self.popsize))
            return [self._evaluate_constraints(name, x) for x in rows]

        values = _as_array("values", values, (self.popsize,))
        parts = self._as_constraints((constraints, equalities), (self.popsize,), evaluate)
        inputs = (values, parts, gradients)
        return self._finish(state, self._call(_tell, self._is_x64(state), state, *inputs))

    def include(
        self,
        state: PackedState,
        x: PyTree,
        value: ArrayInput,
        constraints: ArrayInput = None,
        *,
        equalities: ArrayInput = None,
    ) -> PackedState:
        """Inject a point whose value is already known. It does not count as an evaluation.

        If it is the best so far, it becomes the result and the mean moves there. The points
        change, so call `ask` again afterwards.
        """
        is_x64 = self._is_x64(state)
        config, _ = self._get_config(is_x64)
        point: Any = config.layout.flatten_argument("x", x)
        user_point = config.layout.unflatten(point)
        if config.log_scale is not None:
            point = encode_logarithms(config.log_scale.mask, point)
        if not is_traced((config, point)):
            low, high = config.get_box()
            is_inside = (low <= point) & (point <= high) & np.isfinite(point)
            if not (is_inside & (~config.discrete_mask | (np.round(point) == point))).all():
                raise ValueError(
                    f"x must be finite, within the bounds, and an integer where the variable is "
                    f"discrete, got {x!r}"
                )
        parts = self._as_constraints(
            (constraints, equalities), (), lambda name: self._evaluate_constraints(name, user_point)
        )
        value = _as_array("value", value, ())
        return self._finish(state, self._call(_include, is_x64, state, point, value, parts))

    def done(self, state: PackedState) -> Array:
        """Whether the search has ended. It is safe to continue regardless."""
        return self._call(_is_done, self._is_x64(state), state)

    def result(self, state: PackedState) -> Result:
        """The result so far."""
        result = self._call(_make_result, self._is_x64(state), state)
        return jax.device_get(result) if self._uses_numpy and not is_traced(result) else result

    def _is_x64(self, state: PackedState) -> bool:
        """A float64 state keeps its precision, whatever JAX's own setting is."""
        require_state(state)
        if jax.enable_x64.value or not self._prefers_x64:
            return jax.enable_x64.value
        return any(b.dtype == np.float64 for b in state.arrays.buffers)

    def _get_config(self, is_x64: bool) -> tuple[SearchConfig, PackedTree]:
        if is_x64 not in self._configs:
            with jax.enable_x64(is_x64):
                config = make_config(self._options)
            for name, function in self._functions.items():
                if name in self._counts:
                    continue
                if callable(function):
                    function = (
                        self._evaluate_constraints(name, config.to_user(config.x0)).size or None
                    )
                self._counts[name] = 0 if function is None else as_count(name, function)
            config = config.with_constraint_counts(*self._counts.values())
            with jax.enable_x64(is_x64), jax.ensure_compile_time_eval():
                self._configs[is_x64] = config, jax.device_put(pack_tree(config))
        return self._configs[is_x64]

    def _call(self, function: Callable, is_x64: bool, *args: Any) -> Any:
        """A transformation cannot mix precisions, so inside one a float64 state is converted."""
        is_converted = is_x64 and not jax.enable_x64.value and is_traced(args)
        _, packed_config = self._get_config(is_x64 and not is_converted)
        if not is_converted:
            with jax.enable_x64(is_x64):
                return function(packed_config, *args)
        output = function(packed_config, *convert_precision(args, np.float32))
        # The carry of a loop must keep its type.
        return convert_precision(output, np.float64) if isinstance(output, PackedState) else output

    def _evaluate_constraints(self, name: str, x: PyTree) -> Array:
        function: Any = self._functions[name]
        return evaluate_constraints(name, function, x, self._options.args)

    def _as_constraints(self, given: tuple, shape: tuple[int, ...], evaluate: Callable) -> list:
        """The values of g and of h, or None for each that the search does not have."""
        parts = []
        for (name, count), values in zip(self._counts.items(), given, strict=True):
            if values is None and count and callable(self._functions[name]):
                values = evaluate(name)
            if (values is None) != (count == 0):
                raise ValueError(
                    f"{name} must be passed both to Search, which has {count}, and with each value"
                )
            if count and any(jnp.result_type(a) == np.bool_ for a in jax.tree.leaves(values)[:1]):
                raise TypeError(f"{name} must be signed real numbers, got booleans")
            parts.append(_as_array(name, values, (*shape, count)) if count else None)
        return parts

    def _get_checkpoint(self, state: PackedState) -> Checkpoint:
        if is_traced(state):
            raise TypeError("checkpoint runs in Python: it takes no jit, vmap or grad")
        seed = jax.device_get(state).to_arrays()["seed"].astype(np.uint32)
        key = (seed.tobytes(), self._is_x64(state))
        if key not in self._checkpoints:
            config, _ = self._get_config(key[1])
            self._checkpoints[key] = Checkpoint(
                self._checkpoint_path, config, seed, self._options.args
            )
        return self._checkpoints[key]

    def _finish(self, previous: PackedState, state: PackedState) -> PackedState:
        """Save the state. In a compiled loop it must keep the structure of `previous`."""
        if self._checkpoint_path is not None:
            self._get_checkpoint(state).save(jax.device_get(state).to_arrays())
        if previous.candidates is None and is_traced(state):
            # Within one program, `ask` and `tell` then share one draw of the noise.
            return state.replace(candidates=None)
        return state


def _as_array(name: str, value: ArrayInput, shape: tuple[int, ...]) -> Array:
    """An array of `shape`. A last axis of length 1 may be added or omitted."""
    value = fill_masked(value)
    if not isinstance(value, np.ndarray | jax.Array):
        try:
            if isinstance(value, list | tuple):
                value = [np.nan if item is np.ma.masked else item for item in value]
            value = jnp.asarray(value) if is_traced(value) else np.asarray(value, float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be numbers of shape {shape}: {error}") from None
    if value.shape == shape:
        return value
    if (*value.shape, 1) != shape and value.shape != (*shape, 1):
        raise ValueError(f"{name} must have shape {shape}, got {value.shape}")
    return value.reshape(shape)


def _make_evaluation(config: SearchConfig, values: Array, parts: list) -> Evaluation:
    g, h = (jnp.zeros((*values.shape, 0), config.layout.dtype) if a is None else a for a in parts)
    return Evaluation(values, join_constraints(g, h, config.equality_tolerance))


def _jit_packed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of a config and a state, to be called on their packed forms."""

    @functools.wraps(function)
    def call_unpacked(packed_config: PackedTree, state: PackedState, *args: Any) -> Any:
        config = packed_config.unpack()
        return function(config, unpack_state(config, state), *args)

    return jax.jit(call_unpacked)


_add_candidates = _jit_packed(pack_with_candidates)
_is_done = _jit_packed(is_done)
_make_result = _jit_packed(make_result)


@_jit_packed
def _resume(config: SearchConfig, state: SearchState) -> PackedState:
    return pack_with_candidates(config, adapt_saved_state(config, state))


@_jit_packed
def _include(
    config: SearchConfig, state: SearchState, point: Vector, value: Array, parts: list
) -> PackedState:
    evaluation = _make_evaluation(config, value, parts)
    return pack_with_candidates(config, inject_solution(config, state, point, evaluation))


@jax.jit
def _init(packed_config: PackedTree, seed: Seed) -> PackedState:
    config = packed_config.unpack()
    return pack_with_candidates(config, init_search(config, seed))


@jax.jit
def _tell(
    packed_config: PackedTree,
    packed_state: PackedState,
    values: Array,
    parts: list,
    gradients: PyTree,
) -> PackedState:
    config = packed_config.unpack()
    state = unpack_state(config, packed_state)
    proposal = restore_proposal(config, state, packed_state)
    if gradients is not None:
        gradients = config.layout.flatten_batch(gradients)
        if gradients.shape != proposal.points.shape:
            raise ValueError(
                f"gradients must be like the points from ask, of size {proposal.points.shape}, "
                f"got {gradients.shape}"
            )
        decode = functools.partial(decode_logarithms, config.log_scale)
        _, gradients = jax.jvp(decode, (proposal.points,), (gradients,))  # the Jacobian is diagonal
    evaluation = _make_evaluation(config, values, parts)._replace(gradients=gradients)
    state = update_search(config, state, proposal, evaluation)
    return pack_with_candidates(config, guard_derivative(config, state))
