"""Natural-gradient steps on the ELBO of a Gaussian N(μ, AAᵀ), from gradients at μ + Az.

In z the Fisher matrix is a multiple of the identity. With u the gradient in z of the negative log
joint, the natural gradient is E[u] for the mean and R = E[z(u − z)ᵀ] for the precision, which has
no noise when the posterior is Gaussian and has been found. A step β multiplies the precision by
1 + βR + (βR)²/2, whose eigenvalues are at least ½ for any βR: Lin, Schmidt and Khan,
"Handling the positive-definite constraint in the Bayesian learning rule", 2020.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from natgrad_jax._core.keys import Seed
from natgrad_jax._core.linalg import divide_or_zero, is_all_finite
from natgrad_jax._core.types import BoolScalar, IntScalar, Points, PyTree, Scalar, Values, Vector

AVERAGE_LENGTH = 10  # steps in a moving average
CORRELATION_LENGTH = 50
CORRELATION_THRESHOLD = 0.25  # three standard deviations of the average of pure noise
STEADY_GRADIENT_TOLERANCE = 0.5  # relative to the momentum
MAX_PRECISION_CHANGE = 2  # the Frobenius norm of βR
BACKTRACKING_FACTOR = 0.25
# Coefficients of x, x³ and x⁵ that give a centered sum of four uniform bytes normal moments.
NORMAL_POLYNOMIAL = (1.68271493, 0.00457663, 0.03634886)


class VariationalState(NamedTuple):
    count: IntScalar  # type: ignore[assignment]
    skipped: IntScalar  # steps with a non-finite gradient
    key: Seed
    scale: PyTree  # the standard deviations, shaped like the parameters, or the matrix A
    # The remaining fields are None for a full covariance.
    momentum: PyTree = None  # the moving average of the gradient
    gradient_variance: PyTree = None  # the variance of u about that average
    correlation: PyTree = None  # between u and z, as a moving average
    mean_squared_residual: Any = None  # the moving average of |R|²

    @property
    def is_full(self) -> bool:
        return self.mean_squared_residual is None


class Step(NamedTuple):
    is_finite: BoolScalar
    mean_update: Vector
    state: VariationalState


class Energy(NamedTuple):
    """The negative log joint density, evaluated at `batch_size` points at a time."""

    function: Callable[[Vector], Scalar]
    batch_size: int

    def compute_values(self, points: Points) -> Values:
        return jax.lax.map(self.function, points, batch_size=self.batch_size)

    def compute_gradients(self, points: Points) -> Points:
        if len(points) == 1:  # a batch axis of length 1 would slow the model's products
            return jax.grad(self.function)(points[0])[None]
        return jax.lax.map(jax.grad(self.function), points, batch_size=self.batch_size)


def compute_full_step(
    energy: Energy, mean: Vector, state: VariationalState, rate: Scalar, sample_count: int
) -> Step:
    """One step for a full covariance, with a smaller `rate` where R is large."""
    z, factor = sample_noise(state, sample_count, mean), state.scale
    offsets = z @ factor.T
    u = energy.compute_gradients(mean[None] + offsets) @ factor
    residual = z.T @ (u - z) / sample_count
    residual = (residual + residual.T) / 2
    largest = jnp.abs(residual).max() + jnp.finfo(mean.dtype).tiny
    max_rate = MAX_PRECISION_CHANGE / largest / jnp.linalg.norm(residual / largest)
    rate = jnp.minimum(jnp.minimum(rate, 1), max_rate)
    change = rate * residual
    root = jnp.linalg.cholesky(jnp.eye(mean.size, dtype=mean.dtype) + change + change @ change / 2)
    solved = solve_triangular(root, jnp.column_stack([factor.T, u.mean(0)]), lower=True)
    factor, whitened_step = solved[:, :-1].T, -rate * solved[:, -1]
    step = factor @ whitened_step
    is_finite = is_all_finite((factor, step))

    def compute_mean_energy(fraction: Scalar) -> Scalar:
        return energy.compute_values((mean + fraction * step)[None] + offsets).mean()

    def should_backtrack(fraction: Scalar) -> BoolScalar:
        def is_increase() -> BoolScalar:
            before, after = jax.lax.map(compute_mean_energy, jnp.stack([0 * fraction, fraction]))
            return ~(after <= before)

        # The samples cover one standard deviation. A longer step must decrease the energy.
        is_long = fraction * jnp.linalg.norm(whitened_step) > 1
        return jax.lax.cond(is_finite & is_long, is_increase, lambda: False)

    fraction = jax.lax.while_loop(
        should_backtrack, lambda fraction: BACKTRACKING_FACTOR * fraction, jnp.ones_like(rate)
    )
    return Step(is_finite, fraction * step, state._replace(scale=factor))


def compute_diagonal_step(
    energy: Energy, mean: Vector, state: VariationalState, rate: Scalar, sample_count: int
) -> Step:
    """One step for a diagonal covariance. The per-parameter fields of `state` are flat."""
    z, std = sample_noise(state, sample_count, mean), state.scale
    gradients = energy.compute_gradients(mean[None] + std[None] * z)
    # The momentum is independent of z, so it is an unbiased control variate.
    u = std[None] * (gradients - state.momentum[None])
    residual = jnp.mean(z * (u - z), axis=0)
    innovation, variance = gradients.mean(0) - state.momentum, state.gradient_variance
    momentum = state.momentum + innovation / AVERAGE_LENGTH
    # While a gradient is steady the variance decays, so a distant mean accelerates geometrically.
    is_steady = jnp.abs(innovation) < STEADY_GRADIENT_TOLERANCE * jnp.abs(state.momentum)
    squares = jnp.mean(u**2, axis=0)
    variance += (
        jnp.where(is_steady, -variance, (std * innovation) ** 2) - variance
    ) / AVERAGE_LENGTH
    new_std = _get_next_std(state, residual, jnp.minimum(rate, 1))
    # Where the gradient is noisy or oscillates, a coordinate's step shrinks to about rate·std.
    step = -rate * new_std**2 * momentum * jax.lax.rsqrt(1 + variance)

    deviation = jnp.sqrt(jnp.maximum(state.gradient_variance, squares))
    correlation = divide_or_zero(jnp.mean(z * u, axis=0), deviation)
    squared_norm = jnp.sum(residual**2)
    length = jnp.where(state.count == 0, 1, AVERAGE_LENGTH)
    mean_square = state.mean_squared_residual
    state = state._replace(
        scale=new_std,
        momentum=momentum,
        gradient_variance=variance,
        correlation=state.correlation + (correlation - state.correlation) / CORRELATION_LENGTH,
        mean_squared_residual=mean_square + (squared_norm - mean_square) / length,
    )
    return Step(jnp.isfinite(squared_norm + rate), step, state)


def _get_next_std(state: VariationalState, residual: Vector, rate: Scalar) -> Vector:
    """Take a step of about `rate` in the Fisher norm of all coordinates together.

    A coordinate whose u correlates with its own z has a precise R, and takes a step of its own. The
    step sizes depend on earlier samples only, so they do not bias the fixed point.
    """
    mean_square = jnp.where(state.count == 0, jnp.sum(residual**2), state.mean_squared_residual)
    significance = jnp.maximum(state.correlation - CORRELATION_THRESHOLD, 0)
    step_size = jnp.maximum(
        jax.lax.rsqrt(1 + mean_square), significance * jax.lax.rsqrt(1 + state.gradient_variance)
    )
    change = jnp.clip(rate * step_size * residual, -1, 1)
    # The power −½ of the precision's factor, to second order.
    return state.scale * (1 - change / 2 + change**2 / 8)


def sample_noise(state: VariationalState, sample_count: int, mean: Vector) -> Points:
    """Rows of standard normal numbers, in antithetic pairs. A skipped step changes them too.

    `jax.random.normal` would cost as much as a small network's gradient. These are the sum of a
    hashed counter's four bytes, mapped by a polynomial so that the first seven moments are normal.
    """
    shape = (-(-sample_count // 2), mean.size)
    start, stride = _hash_words(
        state.key + _hash_words((state.count + state.skipped).astype(jnp.uint32))
    )
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = _hash_words(start + (stride | 1) * counter)
    pairs = (bits & 0x00FF00FF) + (bits >> 8 & 0x00FF00FF)
    x = (((pairs & 0xFFFF) + (pairs >> 16)).astype(jnp.int32) - 510).astype(mean.dtype) / 256
    linear, cubic, quintic = NORMAL_POLYNOMIAL
    z = x * (linear + x**2 * (cubic + x**2 * quintic))
    return jnp.concatenate([z, -z])[:sample_count]


def _hash_words(x: Array) -> Array:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
