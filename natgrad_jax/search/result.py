"""The status and the result of a search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from natgrad_jax._core.types import BoolScalar, IntScalar, PyTree, Record, Scalar, Vector
from natgrad_jax.methods.base import is_valid_value
from natgrad_jax.search.checkpoint.format import FORMAT
from natgrad_jax.search.checkpoint.packed import PackedState, check_format, pack_state
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.distribution import get_mean, get_scale
from natgrad_jax.search.encodings.logarithm import decode_logarithms
from natgrad_jax.search.identity import compare_fingerprints
from natgrad_jax.search.noise import is_target_supported
from natgrad_jax.search.restarts import has_restarts
from natgrad_jax.search.runs import get_best_solution
from natgrad_jax.search.state import SearchState, restore_value
from natgrad_jax.search.status import MESSAGES, SUCCESS_STATUSES, Status, select_status


class History(NamedTuple):
    """The trajectory of a search, with one row for each generation.

    Under `jit` or `vmap` there is a row for each generation that `max_evals` or `steps` allows, and
    those past the end of the run repeat its last one.
    """

    nit: Int[Array, " rows"]
    nfev: Int[Array, " rows"]
    fun: Float[Array, " rows"]  # the best value so far
    mean: Float[Array, "rows n"]  # flat, in the order of the leaves of x0
    scale: Float[Array, "rows n"]  # the standard deviation of each variable, or of its logarithm


class Result(Record):
    """The outcome of a run, and a pytree: under `vmap` each field gains a leading axis.

    Attributes:
        x: The best feasible point that was evaluated, like `x0`. Under `noisy`, the final mean.
        fun: f(x). Under `noisy`, an average of evaluations at the mean.
        nfev: The number of evaluations of f.
        nit: The number of generations.
        status: Why the run ended: a value of `ng.Status`.
        success: Whether it reached its target, converged or ran its `steps`.
        mean: The mean of the search distribution, like `x0`.
        state: Pass it to `minimize` or to `Search` to resume the run.
        history: A `History`, with `history=True`.
        constraint_values: The entries of `constraints` and then of `equalities` at `x`, or None.
    """

    x: PyTree
    fun: Scalar
    nfev: IntScalar
    nit: IntScalar
    status: IntScalar
    success: BoolScalar
    mean: PyTree
    state: PackedState
    history: History | None = None
    constraint_values: Float[Array, " m"] | None = None

    @property
    def message(self) -> str:
        """Why the run ended and what to try; for a batch, how many runs ended in each way."""
        if np.ndim(self.status) == 0:
            return MESSAGES[Status(int(self.status))]
        counts = zip(*np.unique(self.status, return_counts=True), strict=True)
        return "\n".join(f"{count} runs: {MESSAGES[Status(status)]}" for status, count in counts)

    def __str__(self) -> str:
        fields = (f"{name:>4}: {getattr(self, name)}" for name in ("x", "fun", "nfev", "nit"))
        return "\n".join([self.message, *fields])

    def __reduce__(self) -> tuple:
        history = self.history and self.history._asdict()
        return load_result, (FORMAT, jax.device_get(vars(self) | {"history": history}))


def load_result(version: int, fields: dict[str, Any]) -> Result:
    """Pickles refer to this function, so its module and its name are part of the format."""
    check_format(version)
    return Result(**fields).replace(history=fields["history"] and History(**fields["history"]))


def get_status(config: SearchConfig, state: SearchState) -> IntScalar:
    """The first criterion that ends the search, or `RUNNING`."""
    best = get_best_solution(state)
    is_feasible = best.violation == 0
    criteria: list[tuple[Any, Any]] = [(~_is_valid(config, state), Status.INVALID_INPUT)]
    if config.target is not None:
        target = config.sign * config.target
        is_reached = is_target_supported(state, target) if config.noisy else best.value <= target
        criteria.append((is_feasible & is_reached, Status.TARGET))
    if config.steps is None:
        status = state.run.status
        criteria.append((is_feasible & ~is_valid_value(-best.value), Status.DIVERGED))
        criteria.append(
            ((status != Status.RUNNING) & ~jnp.bool_(has_restarts(config, state)), status)
        )
    else:
        criteria.append((state.generation >= config.steps, Status.STEPS))
    criteria.append((state.generation >= config.max_generations, Status.MAX_EVALS))
    return select_status(criteria, Status.RUNNING)


def _is_valid(config: SearchConfig, state: SearchState) -> BoolScalar:
    return config.is_valid & compare_fingerprints(config.fingerprint, state.fingerprint).all()


def _get_constraint_values(config: SearchConfig, values: Array) -> Array | None:
    """g and h, from g, h − tolerance and −h − tolerance."""
    count, equality_count = config.constraint_count, config.equality_count
    g, above, below = jnp.split(
        restore_value(values, 1), [count - 2 * equality_count, count - equality_count]
    )
    return jnp.append(g, above / 2 - below / 2) if count else None


def is_done(config: SearchConfig, state: SearchState) -> BoolScalar:
    return get_status(config, state) != Status.RUNNING


def get_best_value(config: SearchConfig, state: SearchState) -> Scalar:
    """With the user's sign."""
    return restore_value(get_best_solution(state).value, config.sign)


def make_history_row(config: SearchConfig, state: SearchState) -> History:
    nit, fun = state.generation, get_best_value(config, state)
    mean = decode_logarithms(config.log_scale, get_mean(config, state))
    return History(nit, nit * config.popsize, fun, mean, get_scale(config, state))


def make_result(
    config: SearchConfig, state: SearchState, dx: Vector | float = 0, dfun: Scalar | float = 0
) -> Result:
    """`dx` and `dfun` are zeros that may carry the derivatives of x and of its value."""
    best, status = get_best_solution(state), get_status(config, state)
    has_diverged = (state.run.status == Status.DIVERGED) & (status == Status.STEPS)
    failures = [
        (~_is_valid(config, state) | (state.generation == 0), status),
        (~is_valid_value(best.value), Status.NO_FINITE_VALUE),
        (best.violation > 0, Status.INFEASIBLE),
        (has_diverged | ~is_valid_value(-best.value), Status.DIVERGED),
    ]
    status = select_status(failures, status)
    x, mean, fun = (
        jnp.where(_is_valid(config, state), array, jnp.nan)
        for array in (
            best.x + dx,
            get_mean(config, state) + dx,
            restore_value(best.value + dfun, config.sign),
        )
    )
    return Result(
        x=config.to_user(x),
        fun=fun,
        nfev=state.generation * config.popsize,
        nit=state.generation,
        status=status,
        success=(status == np.array(SUCCESS_STATUSES, np.int32)).any(),
        mean=config.layout.promote_integers().unflatten(decode_logarithms(config.log_scale, mean)),
        state=pack_state(state),
        constraint_values=_get_constraint_values(config, best.constraints),
    )
