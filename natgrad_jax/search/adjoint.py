"""Derivatives of a result by the data of f, of the constraints and of the bounds.

Ranks are piecewise constant, so the search itself has a zero derivative by `args`. That of the
optimum follows from the implicit function theorem, applied to the KKT conditions. Where those do
not hold, the derivative is NaN, and outside `jit` and `vmap` an error.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import PyTree, Scalar, Vector
from natgrad_jax._core.validation import is_traced
from natgrad_jax.methods.base import Feedback, Method
from natgrad_jax.search.checkpoint.packed import PackedState, unpack_state
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.evaluators.sharded import replicate_function
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.optimality import Failure, Optimum, Problem, find_optimum, get_tolerance
from natgrad_jax.search.result import Result
from natgrad_jax.search.runs import get_best_solution

MATRIX_COUNT = 6  # of the size of the KKT matrix, in memory at once
REFINEMENT_STEPS = 2  # remove the bias of the regularization from the linear solve

FAILURE_MESSAGES = {
    Failure.SINGULAR_HESSIAN: (
        "x and mean have no derivative at this optimum: the Hessian of f is singular in this "
        "precision, so the optimum is not isolated. fun has one. Regularize f, or use float64."
    ),
    Failure.NOT_STATIONARY: (
        "The result has no derivative: the optimality conditions have no solution near x={x}. "
        "Either f or a constraint is not twice differentiable there (abs, max, where), or the run "
        "ended early: {message}"
    ),
    Failure.TOO_DISTANT: (
        "The result has no derivative: x={x} is not close to the optimum. Increase max_evals, "
        "or remove target. The run ended with: {message}"
    ),
}
RANK_MESSAGE = (
    "With steps=, x and mean have a zero derivative by args and by the values that f closes over, "
    "because this method uses only the ranks of f. Omit steps= for the derivative of the optimum, "
    'or use method=ng.sr(family, weights="smooth") for that of the steps.'
)


def attach_derivatives(
    config: SearchConfig, objective: TracedObjective, x: Vector
) -> tuple[Vector, Scalar]:
    """Zeros like x and like f(x), with the derivatives of the optimum and of its value."""
    return _make_zeros(_make_problem(config, objective, x))


def _make_problem(config: SearchConfig, objective: TracedObjective, x: Vector) -> Problem:
    return Problem(
        objective=objective,
        bounds=config.bounds,
        discrete_mask=config.discrete_mask,
        solution=jax.lax.stop_gradient(x),
        x0=jax.lax.stop_gradient(config.x0),
        sigma=jax.lax.stop_gradient(config.sigma),
        sign=config.sign,
        equality_count=config.equality_count,
    )


@jax.custom_jvp
def _make_zeros(problem: Problem) -> tuple[Vector, Scalar]:
    return jnp.zeros_like(problem.solution), jnp.zeros((), problem.solution.dtype)


@_make_zeros.defjvp
def _verify_and_differentiate(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (problem,), n = primals, len(primals[0].solution)
    size = n + len(problem.compute_constraints(problem.solution))
    require_memory(
        MATRIX_COUNT * size**2 * problem.solution.dtype.itemsize,
        f"The derivative of an optimum with {size:,} variables and constraints",
        'Differentiate a run with steps= and weights="smooth".',
    )
    optimum = find_optimum(jax.lax.stop_gradient(problem))

    def track(problem: Problem) -> tuple[Vector, Scalar]:
        shift, value_shift = _track_optimum(problem, optimum)
        return shift[:n], value_shift

    return jax.jvp(track, primals, tangents)


@jax.custom_jvp
def _track_optimum(problem: Problem, optimum: Optimum) -> tuple[Array, Scalar]:
    """Zeros, with the derivatives of (x, λ) and of the value."""
    return jnp.zeros_like(optimum.scales), jnp.zeros((), optimum.scales.dtype)


@_track_optimum.defjvp
def _differentiate_optimum(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    problem, optimum = primals
    is_active, scales, n = optimum.is_active, optimum.scales, len(optimum.x)
    zeros = _track_optimum(problem, optimum)  # so that this rule can itself be differentiated
    is_regular = optimum.failure == Failure.NONE
    x, multipliers = optimum.x + zeros[0][:n], optimum.multipliers + zeros[0][n:]

    def compute_conditions(problem: Problem) -> tuple[Array, Scalar]:
        constraints = jnp.where(is_active, problem.compute_constraints(x), 0)
        residual = jnp.append(problem.compute_stationarity(x, multipliers), constraints)
        return residual, problem.compute_lagrangian(x, multipliers)

    _, (residual_tangent, value_tangent) = jax.jvp(compute_conditions, (problem,), tangents[:1])
    matrix = problem.linearize(x, multipliers).build_matrix(scales, is_active)
    regularization = get_tolerance(x.dtype) * jnp.append(jnp.zeros_like(x), is_active)
    inverse = jnp.linalg.inv(matrix)
    tangent = first_tangent = -matmul(inverse, scales * residual_tangent)
    for _ in range(REFINEMENT_STEPS):
        tangent = first_tangent - matmul(inverse, regularization * tangent)
    has_value = is_regular | (optimum.failure == Failure.SINGULAR_HESSIAN)
    # Autodiff misses the data that only moves a discontinuity, so NaN must reach every input.
    total = _sum_tangents(tangents[0], x.dtype)
    return zeros, (
        scales * tangent + jnp.where(is_regular, 0, jnp.nan) * total,
        value_tangent + jnp.where(has_value, 0, jnp.nan) * total,
    )


def raise_on_invalid_derivative(
    config: SearchConfig, objective: TracedObjective, result: Result, jit: Callable[..., Any]
) -> Result:
    """`result`. Outside `jit` and `vmap`, it raises where its derivative would be NaN."""
    if config.steps is not None or np.ndim(result.fun):
        return result

    def find_error(objective: TracedObjective, bounds: Any, constants: tuple) -> str | None:
        if is_traced((objective, bounds, constants)):
            return None
        config, result = constants
        failure = Failure(int(jit(_find_failure)(config, objective, result.state)))
        if failure == Failure.NONE:
            return None
        message = FAILURE_MESSAGES[failure].format(x=result.x, message=result.message)
        if failure != Failure.SINGULAR_HESSIAN:
            raise ValueError(message)
        return message

    constants = jax.tree.map(_stop_tangent, (config, result))
    return _forbid_point_derivative(result, find_error, objective, config.bounds, constants)


def _stop_tangent(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def _find_failure(config: SearchConfig, objective: TracedObjective, state: PackedState) -> Array:
    def find(config: SearchConfig, objective: TracedObjective, state: PackedState) -> Array:
        x = get_best_solution(unpack_state(config, state)).x
        return find_optimum(_make_problem(config, objective, x)).failure

    return replicate_function(config.mesh, find)(config, objective, state)


def forbid_rank_derivative(
    method: Method, method_state: PyTree, objective: TracedObjective, result: Result
) -> Result:
    """`result`, whose x and mean raise when they are differentiated by f's data through ranks."""

    def find_error(objective: TracedObjective, method: Method, state: PyTree) -> str | None:
        return None if _is_smooth_in_values(method, state) else RANK_MESSAGE

    constants = jax.lax.stop_gradient((method, method_state))
    return _forbid_point_derivative(result, find_error, objective, *constants)


def _is_smooth_in_values(method: Method, state: PyTree) -> bool:
    """Whether a tangent of the values of f reaches the next state. It only traces the method."""
    if method.uses_gradients:
        return True
    is_perturbed = []

    @jax.custom_jvp
    def observe(state: PyTree) -> Array:
        return jnp.zeros(())

    @functools.partial(observe.defjvp, symbolic_zeros=True)
    def record_tangents(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        is_perturbed.append(bool(_list_nonzero(tangents)))
        return jnp.zeros(()), jnp.zeros(())

    def differentiate_step() -> None:
        points, sample = method.ask(state, jax.random.key(0))
        values = jnp.zeros(len(points), method.mean(state).dtype)
        feedback = Feedback(values, points, values[:, None][:, :0], None, jnp.int32(0))

        def take_step(values: Array) -> Array:
            return observe(method.tell(state, sample, feedback._replace(values=values)))

        jax.jvp(take_step, (values,), (values,))

    jax.eval_shape(differentiate_step)
    return any(is_perturbed)


def _list_nonzero(tangents: PyTree) -> list[Array]:
    leaves = [leaf for leaf in jax.tree.leaves(tangents) if not isinstance(leaf, SymbolicZero)]
    return [leaf for leaf in leaves if leaf.dtype != jax.dtypes.float0]


def _sum_tangents(tangents: PyTree, dtype: Any) -> Any:
    return sum(jnp.sum(leaf).real.astype(dtype) for leaf in _list_nonzero(tangents))


def _forbid_point_derivative(
    result: Result, find_error: Callable[..., str | None], *data: PyTree
) -> Result:
    """If `data` is differentiated and `find_error(*data)` gives a message, x and mean raise it."""

    @jax.custom_jvp
    def make_zero(*data: PyTree) -> Scalar:
        return np.zeros((), np.float32)  # type: ignore[return-value]

    @functools.partial(make_zero.defjvp, symbolic_zeros=True)
    def make_tangent(primals: tuple, tangents: tuple) -> tuple[Scalar, Any]:
        zero = make_zero(*primals)
        if not _list_nonzero(tangents) or (message := find_error(*primals)) is None:
            return zero, jnp.zeros_like(zero)
        return zero, _raise_p.bind(_sum_tangents(tangents, np.float32), message=message)

    def add_zero(leaf: Array) -> Array:
        return leaf + zero.astype(leaf.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    zero = make_zero(*data)
    x, mean = jax.tree.map(add_zero, (result.x, result.mean))
    return result.replace(x=x, mean=mean)


def _raise_error(*args: Any, message: str) -> NoReturn:
    raise ValueError(message)


def _transpose_raise(cotangent: Any, operand: Any, *, message: str) -> list:
    return [None] if isinstance(cotangent, ad.Zero) else _raise_error(message=message)


# A linear operation that raises only if its output is used, so `fun` keeps its derivative.
_raise_p = Primitive("raise_if_used")
_raise_p.def_impl(_raise_error)
_raise_p.def_abstract_eval(lambda operand, message: operand)
mlir.register_lowering(_raise_p, _raise_error)
ad.deflinear2(_raise_p, _transpose_raise)
batching.defvectorized(_raise_p)
