"""An objective that is called from Python, on NumPy float64."""

import builtins
import dataclasses
import os
import traceback
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import numpy as np

from natgrad_jax._core.types import PyTree
from natgrad_jax.search.evaluators.outputs import (
    Keys,
    as_value,
    evaluate_constraints,
    join_constraints,
)
from natgrad_jax.search.state import Evaluation


@dataclasses.dataclass(frozen=True)
class External:
    f: Callable[..., Any]
    map: Callable[..., Iterable]
    on_error: str = "raise"
    gradient: Callable[..., Any] | None = None  # for SciPy's `jac`

    def __call__(self, *args: Any) -> Any:
        return self.f(*args)


def external(
    f: Callable[..., Any],
    map: Callable[..., Iterable] = builtins.map,
    *,
    on_error: Literal["raise", "nan"] = "raise",
) -> External:
    """Mark an objective that JAX cannot trace, such as a simulator or a NumPy function.

    `minimize` then calls f and the constraints from Python, on NumPy float64 whatever JAX's
    precision is, and returns NumPy. With `has_key`, the key is two `uint32` words, which both
    `numpy.random.default_rng` and `jax.random` accept.

    Args:
        f: The objective.
        map: Evaluates one population; pass an executor's `map` to do so in parallel.
        on_error: `"raise"` ends the search at an exception, and keeps the completed evaluations.
            `"nan"` ranks that point last and continues.

    Examples:
        >>> import math
        >>> result = ng.minimize(ng.external(lambda x: math.hypot(x[0] - 3, x[1])), [0.0, 0.0])
        >>> float(result.x[0].round(6))
        3.0
    """
    for name, function in [("f", f), ("map", map)]:
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {function!r}")
    if on_error not in ("raise", "nan"):
        raise ValueError(f'on_error must be "raise" or "nan", got {on_error!r}')
    return External(f, map, on_error)


@dataclasses.dataclass(frozen=True)
class Task:
    """The evaluation of one point. A process pool can pickle it."""

    f: Callable
    gradient: Callable | None
    g: Callable | None
    h: Callable | None
    equality_tolerance: Any
    args: tuple
    on_error: str
    parent_process: int = dataclasses.field(default_factory=os.getpid)

    def evaluate_constraint_parts(self, x: PyTree) -> list:
        # Each function receives its own copy of x, which it may modify.
        return [
            evaluate_constraints(name, function, function and jax.tree.map(np.copy, x), self.args)
            for name, function in [("constraints", self.g), ("equalities", self.h)]
        ]

    def __call__(self, inputs: tuple) -> tuple | Exception:
        """An exception is returned, so that it does not discard the values of other workers."""
        x, *key = inputs
        constraints = gradient = None
        try:
            if self.g is not None or self.h is not None:
                g, h = self.evaluate_constraint_parts(x)
                constraints = join_constraints(g, h, self.equality_tolerance)
            value = self.f(x if self.gradient is None else x.copy(), *key, *self.args)
            if self.gradient is not None:
                gradient = self.gradient(x, *self.args)
        except Exception as error:
            if os.getpid() != self.parent_process:  # a traceback cannot be pickled
                error.add_note(traceback.format_exc())
            return error
        return as_value(value, np), constraints, gradient


@dataclasses.dataclass(frozen=True)
class ExternalObjective:
    task: Task
    map: Callable[..., Iterable]
    has_key: bool
    constraints_at_x0: Any

    def allocate_rows(self, row_count: int) -> dict[str, np.ndarray]:
        """Storage for the evaluations of a batch, with NaN for those that fail."""
        return {
            "is_complete": np.zeros(row_count, bool),
            "values": np.full(row_count, np.nan),
            "constraints": np.full((row_count, len(self.constraints_at_x0)), np.nan),
        }

    def evaluate(
        self, points: PyTree, keys: Keys | None, rows: dict[str, np.ndarray] | None = None
    ) -> Evaluation:
        """`points` is like x0, with a leading axis. `rows` receives each value as it completes."""
        leaves, structure = jax.tree.flatten(points)
        xs = [jax.tree.unflatten(structure, x) for x in zip(*map(np.array, leaves), strict=True)]
        inputs = list(zip(xs) if keys is None else zip(xs, np.array(keys), strict=True))
        rows = rows or self.allocate_rows(len(xs))
        gradients: Any = self.task.gradient and np.full(np.shape(points), np.nan)
        indices, errors = np.flatnonzero(~rows["is_complete"]).tolist(), []
        outputs = self.map(self.task, [inputs[index] for index in indices])
        for index, output in zip(indices, outputs, strict=True):
            if isinstance(output, Exception) and self.task.on_error == "raise":
                errors.append(output)
                if self.map is builtins.map:  # any other has started the remaining evaluations
                    break
                continue
            if not isinstance(output, Exception):
                rows["values"][index] = output[0]
                if output[1] is not None:
                    self._require_length(output[1])
                    rows["constraints"][index] = output[1]
                if gradients is not None:
                    gradients[index] = output[2]
            rows["is_complete"][index] = True
        if errors:
            errors[0].add_note('To rank such a point last, pass ng.external(f, on_error="nan").')
            raise errors[0]
        constraints = rows["constraints"] if len(self.constraints_at_x0) else None
        return Evaluation(rows["values"], constraints, gradients)

    def _require_length(self, constraints: np.ndarray) -> None:
        if len(constraints) != len(self.constraints_at_x0):
            raise ValueError(
                f"constraints must return the same number of values at each point, got "
                f"{len(self.constraints_at_x0)} at x0 and then {len(constraints)}"
            )
