"""The Gaussian's natural gradient, estimated from ∇f at the points of a sample.

In θ it is (g − Hμ, H/2), with g = E[∇f] and H = E[Hess f] (Bonnet's and Price's theorems). A step
along it moves the precision toward H and the mean toward the Newton point. Each gradient in a
batch gives the product of H with one step.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.types import BoolScalar, Points, Scalar, Values, Vector
from natgrad_jax._core.validation import Rate, as_rate
from natgrad_jax.methods.base import Feedback, Method, evaluate_rate, get_default_popsize
from natgrad_jax.methods.cma import CMAState, cma
from natgrad_jax.methods.samples import Sample
from natgrad_jax.methods.trials import (
    STEP_MULTIPLES,
    TRIAL_COUNT,
    TrialMethod,
    Trials,
    as_trial_popsize,
    compute_norm,
)

MAX_GRADIENT_ERROR = 0.3  # of `_check_gradients`, below which the gradients are used
MIN_PRECISION_RATIO = 0.3  # that a direction keeps in one update: Powell's damping
LENGTH_RATIO_RANGE = 0.1, 4  # of the accepted to the target step length, in step-size adaptation


class PathwiseState(NamedTuple):
    cma: CMAState
    trials: Trials
    z: Vector  # the trial step in z


class Pathwise(TrialMethod):
    shape_rate: Rate

    uses_gradients = True

    def population(self, n: int) -> int:
        return self.popsize or TRIAL_COUNT + get_default_popsize(n)

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        self._make_fallback(n).check(n, dtype, features)

    def init(self, mean: Vector, scale: Vector) -> PathwiseState:
        gaussian = self._make_fallback(len(mean)).init(mean, scale)
        return PathwiseState(gaussian, Trials.from_sigma(scale), jnp.zeros_like(mean))

    def ask(self, state: PathwiseState, key: Array) -> tuple[Points, Sample]:
        _, sample = self._make_fallback(len(state.z)).ask(state.cma, key)
        return state.cma.mean[None] + state.trials.assemble_steps(sample.steps), sample

    def tell(self, state: PathwiseState, sample: Sample, feedback: Feedback) -> PathwiseState:
        gaussian, trials, _ = state
        _, multiple = trials.select_best(feedback.values)
        moved = gaussian._replace(mean=gaussian.mean + multiple * trials.step)
        newton, is_trusted = self._take_newton_step(state._replace(cma=moved), sample, feedback)
        ranked = self._update_fallback(state, sample, feedback)
        gaussian = optax.tree.where(trials.is_active, moved, ranked)
        fallback = state._replace(cma=gaussian, trials=trials.clear_step())
        return optax.tree.where(is_trusted, newton, fallback)

    def _take_newton_step(
        self, state: PathwiseState, sample: Sample, feedback: Feedback
    ) -> tuple[PathwiseState, BoolScalar]:
        """The state after a quasi-Newton update, and whether the gradients can be trusted."""
        assert feedback.gradients is not None
        gaussian, trials, factor = state.cma, state.trials, state.cma.factor
        assert isinstance(factor, Array)
        best_row, multiple = trials.select_best(feedback.values)
        z, steps = (field[TRIAL_COUNT - 1 :] for field in sample)
        is_valid = feedback.is_valid & jnp.isfinite(feedback.gradients).all(axis=1)
        gradients = jnp.where(is_valid[:, None], feedback.gradients, 0).astype(z.dtype)
        error, curvature = _check_gradients(feedback.values, gradients, is_valid, steps)

        # The best trial, or else the shortest, gives one more secant pair.
        rows = jnp.append(jnp.arange(TRIAL_COUNT, len(gradients)), jnp.maximum(best_row, 1))
        secant_multiple = jnp.maximum(multiple, STEP_MULTIPLES[1])
        z = jnp.vstack([z, jnp.where(trials.is_active, secant_multiple * state.z, z[0])])
        steps = jnp.vstack([steps, secant_multiple * trials.step])
        rate = jnp.minimum(evaluate_rate(self.shape_rate, 1.0, feedback), 1)
        rates = rate * jnp.maximum(1 - error / MAX_GRADIENT_ERROR, 0) * is_valid[rows]
        rates = rates.at[-1].multiply(trials.is_active)

        # In units of the mean curvature, ∇f(z) − ∇f(0) = z if Σ is the inverse Hessian.
        changes = (gradients[rows] - gradients[0][None]) / curvature
        changes += steps / trials.max_scale[None] / trials.max_scale[None]
        changes, slope = matmul(changes, factor.T), matmul(factor, gradients[best_row] / curvature)
        directions, slope = _apply_bfgs_updates(z, changes, slope, rates)
        factor += matmul(directions.T, steps)

        target_length = 2 * len(slope) ** 0.5  # in z, of a step at the optimal step size
        ratio = jnp.where(trials.is_active, multiple * trials.length / target_length, 1)
        growth = jnp.sqrt(jnp.clip(ratio, *LENGTH_RATIO_RANGE))
        newton_length, max_length = compute_norm(slope) / growth, 2 * target_length
        z = -slope / growth * (max_length / jnp.maximum(newton_length, max_length))
        step = matmul(z, growth * factor)
        # At a stationary point the step is 0, and the next line search only reduces the step size.
        length = jnp.maximum(compute_norm(z), jnp.finfo(z.dtype).eps)
        trials = trials._replace(step=step, length=length, step_size=growth * trials.step_size)
        is_trusted = (error < MAX_GRADIENT_ERROR) & is_valid[0] & is_valid[best_row]
        is_trusted &= (feedback.share > 0) & jnp.isfinite(step).all()
        return PathwiseState(gaussian._replace(factor=growth * factor), trials, z), is_trusted

    def scale(self, state: PathwiseState) -> Vector:
        return self.cma.scale(state.cma)

    def recenter(self, state: PathwiseState, mean: Vector) -> PathwiseState:
        return state._replace(cma=self.cma.recenter(state.cma, mean))

    def rescale(self, state: PathwiseState, factors: Vector) -> PathwiseState:
        trials = state.trials._replace(step=factors * state.trials.step)
        return state._replace(cma=self.cma.rescale(state.cma, factors), trials=trials)


def _check_gradients(
    values: Values,
    gradients: Points,
    is_valid: Bool[Array, " popsize"],
    steps: Float[Array, "random n"],
) -> tuple[Scalar, Scalar]:
    """The relative error of a quadratic with these gradients, and its mean curvature in z.

    For a quadratic, the trapezoid rule gives each difference f(x) − f(mean) exactly. Its error is
    relative to the second-order term of that difference.
    """
    is_valid, start, ends = is_valid[TRIAL_COUNT:], gradients[0][None], gradients[TRIAL_COUNT:]
    differences = jnp.where(is_valid, values[TRIAL_COUNT:] - values[0], 0)
    error = jnp.abs(differences - ((start + ends) * steps).sum(axis=1) / 2).sum(where=is_valid)
    curvature = jnp.abs(((ends - start) * steps).sum(axis=1)).sum(where=is_valid)
    is_resolved = (curvature > 0) & (error < curvature)
    curvature = jnp.where(is_resolved, curvature, 1)
    term_count = (jnp.maximum(is_valid.sum(), 1) * steps.shape[1]).astype(curvature.dtype)
    return jnp.where(is_resolved, 2 * error / curvature, 1), curvature / term_count


def _apply_bfgs_updates(
    z: Float[Array, "k n"], changes: Float[Array, "k n"], slope: Vector, rates: Float[Array, " k"]
) -> tuple[Float[Array, "k n"], Vector]:
    """BFGS in product form (Brodlie, Gourlay and Greenstadt, 1973), with Powell's damping (1978).

    For each secant pair in turn, A ← (I + uᵀz)A makes the change of the gradient equal to z.
    Returns each u, and the slope in the new z. A itself is not needed until the end.
    """

    def apply_update(carry: tuple, pair: tuple) -> tuple[tuple, Vector]:
        (z, changes, slope), (index, rate) = carry, pair
        step, change = z[index], changes[index]
        square = matmul(step, step)
        decrease, max_decrease = 1 - matmul(step, change) / square, 1 - MIN_PRECISION_RATIO
        rate = jnp.minimum(rate, max_decrease / jnp.maximum(decrease, max_decrease))
        change = step + rate * (change - step)
        product = matmul(step, change)
        u = step * jax.lax.rsqrt(product * square) - change / product
        z -= jnp.outer(matmul(z, u), step) * jnp.sqrt(product / square)
        changes += jnp.outer(matmul(changes, step), u)
        return (z, changes, slope + matmul(slope, step) * u), u

    carry, directions = jax.lax.scan(apply_update, (z, changes, slope), (jnp.arange(len(z)), rates))
    return directions, carry[2]


def pathwise(*, popsize: int | None = None, shape_rate: Rate = None) -> Method:
    """A Gaussian search that uses ∇f, for a differentiable f.

    The gradients at the sampled points move the covariance toward the inverse Hessian, and the mean
    takes Newton's step. Each batch checks the gradients against the values. Where they disagree,
    as they do when f is rugged or noisy at the scale of the search, the method is `cma`.

    Args:
        popsize: Points in a generation, at least 6; by default 8 + ⌊3 ln n⌋.
        shape_rate: The learning rate of the precision toward a measured curvature: a number or
            an optax schedule, by default 1.

    Examples:
        >>> def rosenbrock(x):
        ...     return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
        >>> ng.minimize(rosenbrock, [-1.0, 1.0], method=ng.pathwise()).x.round(4).tolist()
        [1.0, 1.0]
    """
    rate = as_rate("shape_rate", shape_rate)
    return Pathwise(cma=cma(), popsize=as_trial_popsize(popsize), shape_rate=rate)
