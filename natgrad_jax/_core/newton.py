"""The loop of a damped Newton method."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from natgrad_jax._core.types import BoolScalar, Scalar

STEP_GROWTH_FACTOR = 4.0


def run_damped_newton[State](
    try_step: Callable[[State, Scalar], tuple[State, BoolScalar]],
    should_continue: Callable[[State, BoolScalar], BoolScalar],
    state: State,
    dtype: np.dtype,
    *,
    max_step_scale: float = 1.0,
    backtracking_factor: float = 0.5,
    max_iterations: int = 500,
) -> State:
    """Iterate `try_step` with a step scale that grows on acceptance and shrinks on rejection.

    The scale starts at 1. It is the step length of a line search, or the inverse damping of
    Levenberg–Marquardt. The loop also ends when the scale falls to the machine epsilon of `dtype`.

    Args:
        try_step: Maps the state and the step scale to a candidate state and whether to accept it.
        should_continue: Takes the state and whether the last candidate was accepted.
        state: The initial state.
        dtype: The floating type of the step scale.
        max_step_scale: The upper bound of the step scale.
        backtracking_factor: Multiplies the step scale after a rejected step.
        max_iterations: The maximum number of calls of `try_step`.

    Returns:
        The last accepted state. The caller tests it for convergence.
    """

    def is_running(carry: tuple) -> BoolScalar:
        state, scale, was_accepted, iteration = carry
        has_budget = (scale > jnp.finfo(dtype).eps) & (iteration < max_iterations)
        return has_budget & should_continue(state, was_accepted)

    def update_state(carry: tuple) -> tuple:
        state, scale, _, iteration = carry
        candidate, is_accepted = try_step(state, scale)
        larger_scale = jnp.minimum(STEP_GROWTH_FACTOR * scale, max_step_scale)
        scale = jnp.where(is_accepted, larger_scale, backtracking_factor * scale)
        return optax.tree.where(is_accepted, candidate, state), scale, is_accepted, iteration + 1

    carry = (state, jnp.ones((), dtype), jnp.array(True), 0)
    return jax.lax.while_loop(is_running, update_state, carry)[0]
