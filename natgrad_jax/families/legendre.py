"""The numerical Legendre transform: θ(η) is the maximiser of θ·η − ψ(θ)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from natgrad_jax._core.linalg import solve_positive
from natgrad_jax._core.newton import run_damped_newton
from natgrad_jax._core.types import BoolScalar, IntScalar, Scalar
from natgrad_jax.families.types import Coordinates, FisherMatrix, Function

SPLIT_COUNT = 13  # indices at which a candidate interior point changes from one value to another
QUADRATIC_PHASE_DECREMENT = 1e-2
THETA_TOLERANCE_EXPONENT = 0.3  # the relative error of a solution is at most eps to this power


def is_strictly_convex(psi: Function, theta: Coordinates) -> BoolScalar:
    """Whether ψ is finite and strictly convex at θ, as it is throughout its domain."""
    cholesky_factor = jnp.linalg.cholesky(jax.hessian(psi)(theta))
    return jnp.isfinite(psi(theta)) & jnp.isfinite(cholesky_factor).all()


def find_interior_point(contains: Function, template: Coordinates) -> Coordinates:
    """The first point of the domain among some vectors of 0, 1 and −1; NaN if there is none."""
    dim = template.size
    splits = np.unique(np.linspace(0, dim, SPLIT_COUNT).astype(int))[:, None] > np.arange(dim)
    piecewise = [np.where(splits, a, b) for a, b in [(0, -1), (-1, 0), (1, -1), (-1, 1)]]
    alternating = np.resize([[1, -1], [-1, 1]], (dim, 2)).T
    rows = np.concatenate([np.zeros((1, dim)), np.ones((1, dim)), *piecewise, alternating])
    candidates = jnp.asarray(rows, template.dtype)

    def is_rejected(index: IntScalar) -> BoolScalar:
        return (index < len(candidates)) & ~contains(candidates[index])

    index = jax.lax.while_loop(is_rejected, lambda index: index + 1, jnp.zeros((), int))
    return jnp.where(index < len(candidates), candidates[index], jnp.nan)


class _Iterate(NamedTuple):
    theta: Coordinates
    value: Scalar  # ψ(θ) − θ·η
    step: Coordinates  # the Newton step
    decrement: Scalar  # the squared Newton decrement: the step's squared Fisher norm
    cholesky_factor: FisherMatrix  # of Hess ψ
    theta_scale: Coordinates  # the inverse standard deviation of each statistic at the start


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def solve_legendre(
    psi: Function, hessian: Function, eta: Coordinates, start: Coordinates
) -> Coordinates:
    """Solve ∇ψ(θ) = η by Newton's method with backtracking; NaN if there is no solution."""
    eps = jnp.finfo(eta.dtype).eps

    def should_continue(best: _Iterate, was_accepted: BoolScalar) -> BoolScalar:
        return best.decrement > jnp.where(was_accepted, eps**2, eps)

    def try_step(best: _Iterate, step_length: Scalar) -> tuple[_Iterate, BoolScalar]:
        theta = best.theta + step_length * best.step
        value, gradient = jax.value_and_grad(psi)(theta)
        factor = jnp.linalg.cholesky(hessian(theta))
        step = cho_solve((factor, True), eta - gradient)
        is_first = jnp.isinf(best.value)
        scale = jnp.where(is_first, 1 / jnp.linalg.norm(factor, axis=1), best.theta_scale)
        new = _Iterate(theta, value - theta @ eta, step, step @ (eta - gradient), factor, scale)
        # Near the solution the change in value is below its rounding error, so use the decrement.
        is_near = best.decrement < QUADRATIC_PHASE_DECREMENT
        is_better = jnp.where(is_near, new.decrement < best.decrement, new.value < best.value)
        return new, is_better & jnp.isfinite(new.value + new.decrement)

    infinity, identity = jnp.full((), jnp.inf, eta.dtype), jnp.eye(eta.size, dtype=eta.dtype)
    zeros = jnp.zeros_like(start)
    initial = _Iterate(start, infinity, zeros, infinity, identity, zeros)
    best = run_damped_newton(try_step, should_continue, initial, eta.dtype)
    # For η on the boundary the decrement also vanishes, but either the Newton step or the
    # propagated rounding error of η stays large.
    inverse_hessian = cho_solve((best.cholesky_factor, True), identity)
    error_bound = jnp.abs(best.step) + eps * jnp.abs(inverse_hessian) @ jnp.abs(eta)
    tolerance = eps**THETA_TOLERANCE_EXPONENT * (best.theta_scale + jnp.abs(best.theta))
    is_converged = (error_bound <= tolerance).all() & (best.decrement < jnp.sqrt(eps))
    return jnp.where(is_converged, best.theta, jnp.nan)


@solve_legendre.defjvp
def _differentiate_implicitly(
    psi: Function, hessian: Function, primals: tuple, tangents: tuple
) -> tuple[Coordinates, Coordinates]:
    theta = solve_legendre(psi, hessian, *primals)
    return theta, solve_positive(hessian(theta), tangents[0])
