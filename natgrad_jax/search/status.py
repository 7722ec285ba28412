"""Why a run ended."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from natgrad_jax._core.types import IntScalar, StatusCode


class Status(StatusCode):
    """The value of `Result.status`. `TARGET`, `CONVERGED` and `STEPS` count as success."""

    RUNNING = 0
    TARGET = 1
    CONVERGED = 2
    STEPS = 3
    MAX_EVALS = 4
    STALLED = 5
    FLAT = 6
    DIVERGED = 7
    NO_FINITE_VALUE = 8
    INFEASIBLE = 9
    INVALID_INPUT = 10
    UNCONFIRMED = 11
    PRECISION = 12
    NOISY = 13
    TIMEOUT = 14
    CALLBACK = 15


SUCCESS_STATUSES = (Status.TARGET, Status.CONVERGED, Status.STEPS)

MESSAGES = {
    Status.RUNNING: "The run has not ended.",
    Status.TARGET: "Reached the target.",
    Status.CONVERGED: (
        "Converged to a confirmed local optimum. To search for a better one, pass restarts."
    ),
    Status.STEPS: "Ran the number of generations given by steps.",
    Status.MAX_EVALS: (
        "Spent the budget of max_evals evaluations, which is the normal end of a noisy run. "
        "Increase max_evals. If the method is diagonal, try a full covariance (ng.cma())."
    ),
    Status.STALLED: (
        "Stalled: f stopped improving before the search had narrowed. If f is random, pass "
        "noisy=True; if it is rugged, try restarts."
    ),
    Status.FLAT: (
        "The objective is flat: it had the same value at every point. Check that f depends on x, "
        "or try a larger sigma."
    ),
    Status.DIVERGED: (
        "Diverged: the objective seems to be unbounded. Check its sign, or give bounds."
    ),
    Status.NO_FINITE_VALUE: (
        "No finite value was seen: f was NaN or infinite at every point. Start where f is "
        "defined, with a smaller sigma or with bounds."
    ),
    Status.INFEASIBLE: (
        "No feasible point was found; x violates the constraints least. Check that they can all "
        "hold, or try another x0 or restarts."
    ),
    Status.INVALID_INPUT: (
        "Invalid input: x0 must be finite and within the bounds, sigma positive, max_evals at "
        "least popsize, and state from this problem. minimize without jit or vmap names the cause."
    ),
    Status.UNCONFIRMED: (
        "Unconfirmed: runs from x converge to different values, so x may not be an optimum. Use a "
        "full covariance (ng.cma()), a larger popsize or float64; if f is random, pass noisy=True."
    ),
    Status.PRECISION: (
        "Limited by precision: the rounding errors of f hide further progress. Use float64, or "
        "subtract a large constant from f. If f is random, pass noisy=True."
    ),
    Status.NOISY: "f returned different values at the same point. Pass noisy=True.",
    Status.TIMEOUT: "Reached the timeout. Pass state=result.state to resume.",
    Status.CALLBACK: "The callback raised StopIteration.",
}


def select_status(criteria: Sequence[tuple[Any, Any]], default: Any) -> IntScalar:
    """The status of the first pair (condition, status) whose condition holds."""
    status = jnp.int32(default)
    for condition, outcome in reversed(criteria):
        status = jnp.where(condition, jnp.int32(outcome), status)
    return status
