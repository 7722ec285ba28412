"""A surrogate of f: generalized least squares on the Gaussian's statistics (universal kriging).

The quadratic's coefficients are the natural gradient. The residual is a Gaussian process whose
amplitude grows with the distance from the mean, so distant points inform the curvature without
biasing the slope. Points u are in units in which a sample has the expected length 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from natgrad_jax._core.types import Matrix, Scalar, Vector
from natgrad_jax.methods.base import is_valid_value

POWERS = (1.0, 0.01, 0.25, 0.5, 0.75, 1.4, 2.0)  # candidates for the warp; 0.01 acts as a logarithm
WARP_OFFSET = 0.25  # of a power's origin below the best value, in ranges of the best n + 2 values
WARP_PENALTY = 0.1  # the log-likelihood that a power other than 1 must gain for each point
AMPLITUDE_RADIUS, AMPLITUDE_EXPONENT = 2.1, 1.4
SMOOTH_LENGTH_SCALE, ROUGH_LENGTH_SCALE = 3.7, 3.0
# These three are scaled by the surrogate's recent error, so that a quadratic is fitted exactly.
ROUGH_KERNEL_WEIGHT, NUGGET, RIDGE = 0.5, 1.6e-6, 1e-3
NOISE_VARIANCE, NOISE_EXPONENT = 1e-2, 6  # times error**exponent, so only a rugged f is smoothed
ISOTROPIC_RIDGE_RATIO = 1e-3  # for the terms 1, u and |u|², which the covariance predicts
DAMPINGS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 1e9)  # Levenberg–Marquardt, relative to the slope
NEWTON_STEPS = 3

type Rows = Float[Array, "k n"]
type RowValues = Float[Array, " k"]


class Warp(NamedTuple):
    """An increasing transformation of f (Box and Cox, 1964), linear below the best value."""

    best: Scalar
    unit: Scalar
    power: Scalar

    def __call__(self, values: Array) -> Array:
        excess = (values - self.best) / self.unit
        transformed = jnp.expm1(self.power * jnp.log1p(jnp.maximum(excess, 0))) / self.power
        return jnp.where(excess > 0, transformed, excess)


class Surrogate(NamedTuple):
    warp: Warp
    constant: Scalar
    slope: Vector
    hessian: Matrix
    centers: Float[Array, "capacity n"]
    dual_coefficients: Float[Array, " capacity"]  # of the kernel at each center
    error: Scalar

    def __call__(self, u: Rows) -> RowValues:
        """The warped value at each row of `u`."""
        quadratic = self.constant + u @ self.slope + ((u @ self.hessian) * u).sum(axis=1) / 2
        return quadratic + _compute_amplitude(u) * (
            _evaluate_kernel(u, self.centers, self.error) @ self.dual_coefficients
        )

    def find_minimum(self, starts: Rows, radius: float, axes: Matrix, curvatures: Vector) -> Vector:
        """Damped Newton steps within `radius`, from the best of `starts`."""

        def select_best(u: Rows) -> Vector:
            u = clip_norms(u, radius)
            return u[self(u).argmin()]

        def take_newton_step(_: int, u: Vector) -> Vector:
            slope = jax.grad(lambda u: self(u[None])[0])(u) @ axes
            dampings = jnp.asarray(DAMPINGS, u.dtype) * jnp.linalg.norm(slope)
            divisors = dampings[:, None] + curvatures[None] + jnp.finfo(u.dtype).eps
            return select_best(u[None] - (slope[None] / divisors) @ axes.T)

        return jax.lax.fori_loop(0, NEWTON_STEPS, take_newton_step, select_best(starts))


def clip_norms(rows: Float[Array, "*k n"], radius: float) -> Float[Array, "*k n"]:
    squares = (rows**2).sum(axis=-1, keepdims=True)
    return rows * radius / jnp.sqrt(jnp.maximum(squares, radius**2))


def fit_surrogate(u: Rows, values: RowValues, error: Scalar) -> Surrogate:
    """Fit the valid values, with the maximum-likelihood power of f.

    If all values are equal or a factorization fails, the surrogate predicts NaN.
    """
    (capacity, n), dtype = u.shape, u.dtype
    eps = jnp.finfo(dtype).eps
    is_valid = is_valid_value(jnp.abs(values)) & ((u**2).sum(axis=1) < eps**-2)
    u, valid_count = jnp.where(is_valid[:, None], u, 0), is_valid.sum().astype(dtype)
    best_values = -jax.lax.top_k(jnp.where(is_valid, -values, -jnp.inf), n + 2)[0]
    best = best_values[0]
    values = jnp.where(is_valid, values, best)
    value_range = jnp.minimum(best_values[-1], values.max()) - best
    unit = WARP_OFFSET * jnp.where(value_range > 0, value_range, values.max() - best)
    powers = jnp.asarray(POWERS, dtype)
    targets = Warp(best, unit, powers[None])(values[:, None])

    # With these weights the ridge is the Hessian's Frobenius norm, which is rotation-invariant.
    rows, columns = np.triu_indices(n)
    weights = np.where(np.eye(n), 1, 2**0.5).astype(dtype)
    products = u[:, rows] * u[:, columns] * weights[None, rows, columns]
    isotropic_terms = jnp.hstack(
        [jnp.ones((capacity, 1), dtype), u, (u**2).sum(axis=1, keepdims=True)]
    )
    augmented = (
        jnp.hstack([isotropic_terms, products, targets])
        * (is_valid / _compute_amplitude(u))[:, None]
    )
    term_count = n + 2 + len(rows)

    # Whitening by the residual's covariance leaves ordinary least squares, for all powers at once.
    nugget = jnp.where(
        is_valid, NUGGET * error + NOISE_VARIANCE * error**NOISE_EXPONENT + 4 * capacity * eps, 1
    )
    covariance = jnp.where(is_valid[:, None] & is_valid[None], _evaluate_kernel(u, u, error), 0)
    root = _compute_cholesky(covariance + jnp.diag(nugget))
    augmented = solve_triangular(root, augmented, lower=True)
    design, targets = augmented[:, :term_count], augmented[:, term_count:]
    gram = design.T @ augmented
    prior = jnp.where(np.arange(term_count) < n + 2, ISOTROPIC_RIDGE_RATIO, 1).astype(dtype)
    ridge = RIDGE * error**2 * prior + capacity * eps * jnp.diag(gram)
    coefficients = cho_solve(
        (_compute_cholesky(gram[:, :term_count] + jnp.diag(ridge)), True), gram[:, term_count:]
    )
    residuals = targets - design @ coefficients

    # The negative log-likelihood per point, with the warp's Jacobian.
    costs = jnp.log((residuals**2).sum(axis=0) + ridge @ coefficients**2) / 2
    costs -= (powers - 1) * jnp.log1p((values - best) / unit).sum() / valid_count
    costs += jnp.where(
        powers == 1, 0, jnp.where(valid_count > term_count + n, WARP_PENALTY, jnp.inf)
    )
    power_index = jnp.where(jnp.isnan(costs), jnp.inf, costs).argmin()

    selected = coefficients[:, power_index]
    upper = jnp.zeros((n, n), dtype).at[rows, columns].set(selected[n + 2 :])
    hessian = (upper + upper.T) * weights + 2 * selected[n + 1] * jnp.eye(n, dtype=dtype)
    dual_coefficients = solve_triangular(root, residuals[:, power_index], lower=True, trans="T")
    warp = Warp(best, unit, powers[power_index])
    return Surrogate(warp, selected[0], selected[1 : n + 1], hessian, u, dual_coefficients, error)


def _compute_cholesky(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    return jnp.linalg.cholesky(matrix, symmetrize_input=False)


def _compute_amplitude(u: Rows) -> RowValues:
    return (1 + (u**2).sum(axis=1) / AMPLITUDE_RADIUS**2) ** AMPLITUDE_EXPONENT


def _evaluate_kernel(u: Rows, v: Float[Array, "m n"], error: Scalar) -> Float[Array, "k m"]:
    """An inverse multiquadric for the smooth part, plus a Matérn 5/2 for the rough part."""
    squares = ((u[:, None] - v[None]) ** 2).sum(axis=2)
    r = jnp.sqrt(squares + jnp.finfo(u.dtype).eps ** 2) / ROUGH_LENGTH_SCALE
    rough = (1 + r + r**2 / 3) * jnp.exp(-r)
    return 1 / jnp.sqrt(1 + squares / SMOOTH_LENGTH_SCALE**2) + ROUGH_KERNEL_WEIGHT * error * rough
