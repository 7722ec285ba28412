"""A method for `scipy.optimize.minimize`: a translation of its arguments to `ng.minimize`."""

__lazy_modules__ = ["scipy.optimize"]

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import (
    Bounds,
    LinearConstraint,
    NonlinearConstraint,
    OptimizeResult,
    OptimizeWarning,
)

from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import as_count
from natgrad_jax.methods import Method, cma
from natgrad_jax.search import Result, Status, minimize
from natgrad_jax.search.evaluators.external import External

CALLBACK_STATUS = 99  # SciPy's own code
FORWARDED_OPTIONS = frozenset(
    "sigma key target integer categorical log_scale restarts noisy xtol ftol timeout".split()  # noqa: SIM905
)
# From Python 3.14 a signature evaluates annotations, unless it is asked for them as strings.
SIGNATURE_OPTIONS: dict[str, Any] = {"annotation_format": 4} if sys.version_info >= (3, 14) else {}


def scipy_method(
    fun: Callable[..., Any],
    x0: ArrayInput,
    args: tuple = (),
    *,
    jac: Callable[..., Any] | None = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    maxiter: float | None = None,
    maxfev: float | None = None,
    disp: bool = False,
    eq_tol: float = 1e-6,
    method: Method = cma(),  # noqa: B008
    **options: Any,
) -> Any:
    """Pass this as the `method` of `scipy.optimize.minimize`. It runs on NumPy float64.

    As with SciPy's own methods, a start outside the bounds is moved into them. `jac` serves only a
    method that uses gradients. The options are `sigma`, `method`, `key`, `target`, `integer`,
    `categorical`, `log_scale`, `restarts`, `noisy`, `xtol`, `ftol` and `timeout`, as for
    `minimize`, and:

    Args:
        tol: The default of both `xtol` and `ftol`.
        maxiter: The maximum number of generations.
        maxfev: The maximum number of evaluations.
        disp: Print why the run ended.
        eq_tol: The tolerance of the equality constraints.

    Examples:
        >>> from scipy.optimize import minimize, rosen
        >>> result = minimize(rosen, [0, 0], method=ng.scipy_method, bounds=[(0, 0.5), (0, None)])
        >>> result.x.round(5).tolist()
        [0.5, 0.25]
    """
    if unknown := sorted(options.keys() - FORWARDED_OPTIONS):
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, 3)
    options = {"xtol": tol, "ftol": tol} | {k: options[k] for k in options.keys() - unknown}
    if method.uses_gradients and jac is None:
        raise ValueError("this method needs the gradient of fun: pass jac")
    x0, box = np.array(x0, float, ndmin=1), _parse_bounds(bounds, np.size(x0))
    x0 = x0 if box is None else np.clip(x0, *box)
    ranges = _parse_constraints(constraints)
    if maxiter not in (None, np.inf):
        counts = options.get("categorical")
        numeric_count = len(x0) if counts is None else int((counts + 0 * x0 == 0).sum())
        popsize = method.population(numeric_count or len(x0)) + bool(options.get("noisy"))
        maxfev = min(as_count("maxiter", maxiter) * popsize, maxfev or np.inf)

    @functools.lru_cache(maxsize=2)
    def evaluate_constraints(point: bytes) -> _ConstraintValues:
        return _evaluate_ranges(ranges, np.frombuffer(point))

    call_count = 0

    def evaluate(x: np.ndarray, *args: Any) -> Any:
        nonlocal call_count
        if ranges and not evaluate_constraints(x.tobytes()).may_evaluate:
            return np.nan
        call_count += 1
        return fun(x, *args)

    def evaluate_gradient(x: np.ndarray, *args: Any) -> Any:
        is_skipped = jac is None or (ranges and not evaluate_constraints(x.tobytes()).may_evaluate)
        return np.nan if is_skipped else jac(x, *args)  # type: ignore[misc]

    def convert_result(result: Result) -> Any:
        status = Status(int(result.status))
        values: Any = result.constraint_values
        if values is not None:
            g, h = np.split(values, [len(evaluate_constraints(x0.tobytes()).inequalities)])
            values = np.append(g, np.abs(h))
        code = CALLBACK_STATUS if status == Status.CALLBACK else int(status)
        return OptimizeResult(
            x=np.array(result.x),
            fun=float(result.fun),
            nfev=call_count,
            nit=int(result.nit),
            status=0 if result.success else code,
            success=bool(result.success),
            message=result.message.replace("max_evals", "maxfev or maxiter"),
            maxcv=0.0 if values is None else float(np.max(values, initial=0)),
        )

    if ranges:
        options["constraints"] = lambda x, *_: evaluate_constraints(x.tobytes()).inequalities
        options["equalities"] = lambda x, *_: evaluate_constraints(x.tobytes()).equalities
    if callback is not None:
        adapted = _adapt_callback(callback)
        options["callback"] = lambda result: adapted(convert_result(result))
    objective = External(
        evaluate, map, gradient=evaluate_gradient if method.uses_gradients else None
    )
    options |= {"args": args, "max_evals": maxfev, "bounds": box, "equality_tolerance": eq_tol}
    result = convert_result(minimize(objective, x0, method=method, **options))
    if disp:
        print(result.message)
    return result


def _adapt_callback(callback: Callable[..., Any]) -> Callable[[Any], None]:
    """Accept `callback(intermediate_result)`, `callback(xk)` and `callback(xk, state)`."""
    try:
        parameters = inspect.signature(callback, **SIGNATURE_OPTIONS).parameters
    except ValueError:  # a built-in function
        return lambda result: callback(result.x)
    if set(parameters) == {"intermediate_result"}:
        return lambda result: callback(intermediate_result=result)
    required = [
        p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    ]
    if len(required) < 2:
        return lambda result: callback(result.x)

    def call_with_state(result: Any) -> None:
        if callback(result.x.copy(), result):
            raise StopIteration

    return call_with_state


def _parse_bounds(bounds: Any, n: int) -> tuple[np.ndarray, np.ndarray] | None:
    if bounds is None:
        return None
    pairs = np.column_stack([bounds.lb, bounds.ub]) if isinstance(bounds, Bounds) else list(bounds)
    if len(pairs) not in (1, n) or any(np.shape(pair) != (2,) for pair in pairs):
        raise ValueError(
            f"bounds must be a Bounds, or a pair (low, high) for each of {n} variables: {bounds}"
        )
    low = [-np.inf if low is None else low for low, _ in pairs]
    high = [np.inf if high is None else high for _, high in pairs]
    return np.broadcast_to(low, n).astype(float), np.broadcast_to(high, n).astype(float)


class _Range(NamedTuple):
    """low ≤ function(x) ≤ high."""

    function: Callable
    low: Any
    high: Any
    keep_feasible: Any = False


class _ConstraintValues(NamedTuple):
    inequalities: np.ndarray
    equalities: np.ndarray
    may_evaluate: bool  # whether all inequalities with `keep_feasible` hold


def _evaluate_ranges(ranges: list[_Range], x: np.ndarray) -> _ConstraintValues:
    rows = [np.broadcast_arrays(np.ravel(function(x.copy())), *rest) for function, *rest in ranges]
    value, low, high, keep_feasible = map(np.concatenate, zip(*rows, strict=True))
    if any(row[0].dtype == bool for row in rows):
        raise TypeError("constraints must return signed real numbers, got booleans")
    is_equality = low == high
    has_low, has_high = np.isfinite(low) & ~is_equality, np.isfinite(high) & ~is_equality
    return _ConstraintValues(
        np.append(low[has_low] - value[has_low], value[has_high] - high[has_high]),
        value[is_equality] - low[is_equality],
        bool((((low <= value) & (value <= high)) | is_equality | ~keep_feasible).all()),
    )


def _parse_constraints(constraints: Any) -> list[_Range]:
    is_single = isinstance(constraints, dict) or not np.iterable(constraints)
    listed = [constraints] if is_single else constraints
    return [_parse_constraint(constraint) for constraint in listed if constraint is not None]


def _parse_constraint(constraint: Any) -> _Range:
    if isinstance(constraint, LinearConstraint | NonlinearConstraint):
        is_linear = isinstance(constraint, LinearConstraint)
        function = constraint.A.dot if is_linear else constraint.fun
        return _Range(
            function, constraint.lb, constraint.ub, np.asarray(constraint.keep_feasible, bool)
        )
    kind = str(constraint.get("type")).lower() if isinstance(constraint, dict) else None
    if kind not in ("eq", "ineq") or not callable(constraint.get("fun")):
        raise ValueError(
            'each of constraints must be a dict with "type" ("eq" or "ineq") and "fun", a '
            f"LinearConstraint or a NonlinearConstraint, got {constraint!r}"
        )
    args = constraint.get("args", ())
    return _Range(lambda x: constraint["fun"](x, *args), 0.0, 0.0 if kind == "eq" else np.inf)
