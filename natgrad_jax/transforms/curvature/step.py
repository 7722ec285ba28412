"""One step of `ngd`: solve the damped system, and increase λ until the loss decreases."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from natgrad_jax._core.types import BoolScalar, IntScalar, PyTree, Scalar, Vector
from natgrad_jax.transforms.curvature import damping as damping_rules
from natgrad_jax.transforms.curvature import solvers
from natgrad_jax.transforms.curvature.fisher import Function, ModelFisher
from natgrad_jax.transforms.curvature.weights import (
    Weights,
    apply_weights,
    measure_weights,
    normalize,
)

FIXED_BATCH_STEP_COUNT = 20  # steps on one batch after which it counts as the full data
BATCH_CHANGE_TOLERANCE = 1e-3  # relative to the last reduction of the loss
GRADIENT_AVERAGE_LENGTH = 100
MIN_RELATIVE_SQUARED_GRADIENT = 1e-8
LOSS_ROUNDING_ULPS = 8
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 are a low-discrepancy sequence
MAX_TRIAL_COUNT = 12
MAX_TOLERATED_SLOPE = 100  # in rounding errors of the loss
ARMIJO_FRACTION = 0.05
GEODESIC_THRESHOLD = 0.9  # the fraction of the predicted reduction below which a step is corrected
CG_TOLERANCE, MINIBATCH_CG_TOLERANCE = 3e-3, 0.4
MAX_DAMPING_DECREASE, MAX_EXACT_DAMPING_DECREASE = 5, 100
MINIBATCH_STEP_FRACTION = 0.7
MINIBATCH_DECAY_STEP_COUNT = 200
MAX_STEP_GROWTH = 1.5  # of a minibatch step, relative to `mean_step_norm`


class NGDState(NamedTuple):
    count: IntScalar  # type: ignore[assignment]
    skipped: IntScalar  # steps with a non-finite gradient, or for which no λ reduced the loss
    damping: Scalar
    loss_scale: Scalar  # the fields below belong to the loss divided by this
    output_weights: Weights  # for each leaf of the model's result, and padding
    previous_params: PyTree
    previous_value: Scalar
    step_curvature: Scalar  # the damped curvature along the last step
    mean_step_norm: Scalar
    mean_squared_gradient: PyTree
    same_batch_count: IntScalar  # steps since the batch changed, up to FIXED_BATCH_STEP_COUNT

    @property
    def is_minibatch(self) -> BoolScalar:
        return self.same_batch_count < FIXED_BATCH_STEP_COUNT


class Trial(NamedTuple):
    """A step along the solution d of the damped system."""

    step: Vector
    reduction: Scalar
    slope: Scalar  # −g·d
    norm: Scalar  # |d|, in the metric of the damping
    curvature: Scalar
    damping: Scalar
    tolerance: Scalar  # by how much the next trial may miss its required reduction
    is_accepted: BoolScalar
    trial_count: IntScalar


class Problem(NamedTuple):
    """The loss on one batch, as a function of flat parameters, with its derivatives."""

    loss: Function
    gradient: Vector
    fisher: ModelFisher
    output_sizes: list[int]  # of the leaves of the model's result
    is_linear: bool
    footprint: int
    loss_eps: float  # the precision of the result of `loss`
    compute_eps: float  # the lowest precision inside `loss`


def compute_damped_step(
    problem: Problem, state: NGDState, solver: str, fixed_damping: Scalar | None
) -> tuple[BoolScalar, Vector, NGDState]:
    """Whether a step was found, the step, and the next state. All vectors are flat."""
    # Dividing the loss by a power of two near its first gradient keeps every square in range.
    exponent = jnp.frexp(jnp.abs(problem.gradient).max())[1]
    scale = jnp.where(
        state.count == 0, jnp.ldexp(jnp.ones_like(state.damping), exponent), state.loss_scale
    )
    scaled = problem._replace(
        loss=lambda x: problem.loss(x) / scale, gradient=problem.gradient / scale
    )
    damping = state.damping if fixed_damping is None else fixed_damping
    state = state._replace(damping=damping / scale, loss_scale=scale)
    is_found, step, state = _search_step(scaled, state, solver, fixed_damping is None)
    return is_found, step, state._replace(damping=state.damping * scale)


def _search_step(
    problem: Problem, state: NGDState, solver: str, is_adaptive: bool
) -> tuple[BoolScalar, Vector, NGDState]:
    loss, gradient, fisher, sizes, is_linear, footprint, *_ = problem
    point, was_minibatch = fisher.point, state.is_minibatch
    value, previous_value, rounding_error = _evaluate_loss(problem, state)
    if is_adaptive:
        state = _observe_batch(state, point, value, gradient, previous_value)
    is_minibatch = state.is_minibatch & is_adaptive
    # Minibatches need strong damping, so it is scaled by each parameter's gradients, as in Adam.
    squares = state.mean_squared_gradient
    squares = squares / (squares.mean() + jnp.finfo(point.dtype).tiny)
    scaling = jax.lax.rsqrt(jnp.sqrt(squares + MIN_RELATIVE_SQUARED_GRADIENT))
    scaling = jnp.where(is_minibatch, scaling, 1)

    # A linear model's Fisher matrix is the Hessian of its loss, which includes any penalty.
    is_exact = is_linear and solver != "example"
    if is_exact:
        apply_curvature = jax.linearize(jax.grad(loss), point)[1]
    else:
        mean_weights = 1 / (jnp.array(sizes, point.dtype) * state.loss_scale)
        weights = jnp.where(state.count == 0, mean_weights, state.output_weights[: len(sizes)])
        weights = jax.lax.cond(
            state.count & (state.count - 1) == 0,  # steps 0, 1, 2, 4, 8, …
            lambda: measure_weights(problem.fisher, loss, gradient, sizes, weights),
            lambda: weights,
        )
        state = state._replace(output_weights=state.output_weights.at[: len(sizes)].set(weights))
        apply_curvature = fisher = apply_weights(fisher, weights, sizes)

    def apply_scaled(vector: Vector) -> Vector:
        return scaling * apply_curvature(scaling * vector)

    def reset_damping() -> NGDState:
        direction = normalize(scaling * gradient)
        damping = damping_rules.get_initial_damping(direction @ apply_scaled(direction))
        return state._replace(damping=damping, mean_step_norm=jnp.zeros_like(damping))

    if is_adaptive:
        is_new_regime = (state.count == 0) | (is_minibatch != was_minibatch)
        state = jax.lax.cond(is_new_regime, reset_damping, lambda: state)
    if solver == "cg":
        tolerance = jnp.where(is_minibatch, MINIBATCH_CG_TOLERANCE, CG_TOLERANCE)
        factorize = solvers.make_cg_solver(apply_scaled, tolerance)
    elif solver == "parameter":
        factorize = solvers.make_parameter_solver(apply_scaled, point, footprint)
    else:
        scaled = dataclasses.replace(
            fisher, apply_jacobian=lambda vector: fisher.apply_jacobian(scaling * vector)
        )
        factorize = solvers.make_example_solver(scaled, footprint)

    def try_step(previous: Trial) -> Trial:
        is_retry = previous.trial_count > 0
        growth = jnp.where(is_retry, 1.5 * 2.0**previous.trial_count, 1)
        damping = previous.damping * growth.astype(point.dtype)
        solve = factorize(damping)
        solution = -solve(scaling * gradient)
        direction, norm = scaling * solution, jnp.linalg.norm(solution)
        slope = -gradient @ direction
        fraction = jnp.where(is_minibatch, _get_minibatch_step_fraction(state, norm), 1)
        step = fraction * direction
        reduction = value - loss(point + step)

        def correct_step() -> tuple[Vector, Scalar]:
            corrected = step - solve(fisher.compute_geodesic_correction(step))
            new_reduction = value - loss(point + corrected)
            is_better = new_reduction > reduction
            return jnp.where(is_better, corrected, step), jnp.fmax(new_reduction, reduction)

        if is_adaptive and not is_linear:
            predicted_reduction = (slope + damping * norm**2) / 2
            is_poor = reduction < GEODESIC_THRESHOLD * predicted_reduction - rounding_error
            step, reduction = jax.lax.cond(
                is_poor & ~is_minibatch, correct_step, lambda: (step, reduction)
            )
        # With a large λ any direction would pass within the rounding error, so a retry has that
        # tolerance only if the first trial predicted no significant reduction.
        required = ARMIJO_FRACTION * fraction * slope - previous.tolerance
        is_significant = slope > MAX_TOLERATED_SLOPE * rounding_error
        tolerance = jnp.where(is_significant, 0, previous.tolerance)
        is_accepted = (reduction >= required) & (slope >= 0) & jnp.isfinite(reduction + norm)
        curvature = jnp.nan_to_num(slope / (direction @ direction))
        trial_count = previous.trial_count + 1
        return Trial(
            step, reduction, slope, norm, curvature, damping, tolerance, is_accepted, trial_count
        )

    def should_retry(trial: Trial) -> BoolScalar:
        is_finite = jnp.isfinite(value + gradient @ gradient)
        return ~trial.is_accepted & is_finite & (trial.trial_count < MAX_TRIAL_COUNT)

    zero = jnp.zeros_like(value)
    trial = Trial(
        point, zero, zero, zero, zero, state.damping, rounding_error, jnp.bool_(False), jnp.int32(0)
    )
    trial = jax.lax.while_loop(should_retry, try_step, trial)

    max_decrease = MAX_EXACT_DAMPING_DECREASE if is_exact else MAX_DAMPING_DECREASE
    damping = _get_next_damping(trial, is_minibatch, rounding_error, problem.loss_eps, max_decrease)
    mean_norm = jnp.where(state.mean_step_norm > 0, state.mean_step_norm, trial.norm)
    state = state._replace(
        count=state.count + 1,
        damping=damping if is_adaptive else trial.damping,
        previous_params=point,
        previous_value=value,
        step_curvature=trial.curvature,
        mean_step_norm=0.9 * mean_norm + 0.1 * jnp.minimum(trial.norm, MAX_STEP_GROWTH * mean_norm),
    )
    return trial.is_accepted, trial.step, state


def _observe_batch(
    state: NGDState, point: Vector, value: Scalar, gradient: Vector, previous_value: Scalar
) -> NGDState:
    """Detect a new batch from `previous_value`, the current loss at the previous parameters."""
    tolerance = jnp.finfo(value.dtype).eps ** (2 / 3) * jnp.abs(previous_value)
    tolerance += BATCH_CHANGE_TOLERANCE * jnp.abs(previous_value - value)
    is_new_batch = (jnp.abs(previous_value - state.previous_value) > tolerance) & (state.count > 0)
    step = point - state.previous_params
    curvature = 2 * (previous_value - value + gradient @ step) / (step @ step)
    damping = damping_rules.adapt_to_new_batch(state.damping, curvature, state.step_curvature)
    length = jnp.minimum(state.count + 1, GRADIENT_AVERAGE_LENGTH).astype(value.dtype)
    squares = state.mean_squared_gradient
    same_batch_count = jnp.minimum(state.same_batch_count + 1, FIXED_BATCH_STEP_COUNT)
    return state._replace(
        damping=jnp.where(is_new_batch, damping, state.damping),
        mean_squared_gradient=squares + (gradient**2 - squares) / length,
        same_batch_count=jnp.where(is_new_batch, 0, same_batch_count),
    )


def _evaluate_loss(problem: Problem, state: NGDState) -> tuple[Scalar, Scalar, Scalar]:
    """The loss, its value at the previous parameters, and an estimate of its rounding error.

    The estimate includes the effect of rounding each parameter, which dominates in bfloat16 and
    near a loss of zero.
    """
    point = problem.fisher.point
    indices = jnp.arange(point.size, dtype=point.dtype) + state.count + state.skipped
    signs = jnp.where(indices * GOLDEN_RATIO % 1 < 0.5, 1, -1)
    points = jnp.stack([point, state.previous_params, point + problem.compute_eps * signs * point])
    value, previous_value, perturbed_value = jax.lax.map(problem.loss, points)
    perturbation_error = jnp.nan_to_num(jnp.abs(perturbed_value - value), posinf=0)
    rounding_error = LOSS_ROUNDING_ULPS * problem.loss_eps * jnp.abs(value) + 2 * perturbation_error
    return value, previous_value, rounding_error


def _get_next_damping(
    trial: Trial, is_minibatch: BoolScalar, rounding_error: Scalar, eps: float, max_decrease: float
) -> Scalar:
    squared_norm = trial.norm**2
    adapted = damping_rules.adapt_to_fixed_batch(
        trial.damping, trial.slope, trial.reduction, squared_norm, rounding_error, max_decrease
    )
    is_converged = trial.slope <= eps**0.5 * rounding_error
    damping = jnp.where(is_minibatch | is_converged, trial.damping, adapted)
    minimum = damping_rules.get_min_damping(trial.slope / squared_norm, is_minibatch)
    return jnp.where(squared_norm > 0, jnp.maximum(damping, minimum), trial.damping)


def _get_minibatch_step_fraction(state: NGDState, norm: Scalar) -> Scalar:
    """A fraction that decays as 1/√count, and limits the norm relative to earlier steps."""
    max_norm = MAX_STEP_GROWTH * state.mean_step_norm
    decay = jax.lax.rsqrt(1 + state.count.astype(norm.dtype) / MINIBATCH_DECAY_STEP_COUNT)
    is_outlier = (max_norm > 0) & (norm > max_norm)
    return MINIBATCH_STEP_FRACTION * decay * jnp.where(is_outlier, max_norm / norm, 1)
