"""The Karush–Kuhn–Tucker (KKT) conditions at the result of a search, and whether they hold.

A search locates x to about √eps and gives no multipliers. Newton's method refines both, with the
primal-dual active set rule (Hintermüller, Ito and Kunisch, 2002) and the dual regularization of
stabilized SQP (Wright, 1998), which admits linearly dependent constraints. At a kink or a
discontinuity of f it does not converge. Every test is invariant to the units of x, f and g.
"""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from natgrad_jax._core.linalg import divide_or_zero, matmul
from natgrad_jax._core.types import BoolScalar, IntScalar, Record, Scalar, Vector, static
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.status import select_status

KEY_COUNT = 256  # over which a random objective is averaged
MIN_NEWTON_STEPS, MAX_NEWTON_STEPS = 2, 60  # at a degenerate minimum, convergence is linear
REWEIGHTING_STEPS = 4
ROUNDING_FACTOR = 4  # times eps: the error of a few operations
VALUE_ROUNDING_FACTOR = 64  # times eps: a search cannot resolve a smaller change of f
# These are relative to the length scale of each variable.
MAX_STEP = 0.25
MAX_DISTANCE, MAX_NOISY_DISTANCE = 0.01, 0.25  # of the result from the optimum

type Multipliers = Float[Array, " m"]
type ConstraintMask = Bool[Array, " m"]


class Failure(enum.IntEnum):
    NONE = 0
    SINGULAR_HESSIAN = 1  # the value still has a derivative
    NOT_STATIONARY = 2
    TOO_DISTANT = 3


class Problem(Record):
    """A minimization problem, with the result of its search."""

    objective: TracedObjective
    bounds: tuple[Vector, Vector] | None
    discrete_mask: Any
    solution: Vector
    x0: Vector
    sigma: Vector
    sign: int = static()
    equality_count: int = static()

    def fix_variables(self, x: Vector) -> tuple[Vector, Array]:
        """x with its discrete variables and those with equal bounds fixed, and their mask."""
        x, is_fixed = jnp.where(self.discrete_mask, self.solution, x), self.discrete_mask
        if self.bounds is None:
            return x, is_fixed
        low, high = self.bounds
        return jnp.where(low == high, low, x), is_fixed | (low == high)

    def clip_point(self, x: Vector) -> Vector:
        return x if self.bounds is None else jnp.clip(x, *self.bounds)

    def compute_constraints(self, x: Vector) -> Multipliers:
        """The excess over the nearer bound of each variable, then g."""
        x, is_fixed = self.fix_variables(x)
        parts = [jnp.zeros(0, x.dtype)]
        if self.bounds is not None:
            low, high = self.bounds
            excess = jnp.where(self.solution - low < high - self.solution, low - x, x - high)
            parts.append(jnp.where(jnp.isfinite(excess) & ~is_fixed, excess, -1))
        if (values := self.objective.compute_constraints(x)) is not None:
            parts.append(values)
        return jnp.concatenate(parts, dtype=x.dtype)

    def compute_lagrangian(self, x: Vector, multipliers: Multipliers) -> Scalar:
        key_count = KEY_COUNT if self.objective.has_key else 1
        keys = jax.random.bits(jax.random.key(0), (key_count, 2), "uint32")
        f = functools.partial(self.objective.compute_value, self.fix_variables(x)[0])
        value = self.sign * jax.vmap(f)(keys).astype(x.dtype).mean()
        return value + matmul(multipliers, self.compute_constraints(x))

    def compute_stationarity(self, x: Vector, multipliers: Multipliers) -> Vector:
        fixed_x, is_fixed = self.fix_variables(x)
        return jnp.where(is_fixed, x - fixed_x, jax.grad(self.compute_lagrangian)(x, multipliers))

    def linearize(self, x: Vector, multipliers: Multipliers) -> "Linearization":
        hessian, gradient = jax.jacfwd(
            lambda x: (self.compute_stationarity(x, multipliers),) * 2, has_aux=True
        )(x)
        jacobian, constraints = jax.jacfwd(
            lambda x: (self.compute_constraints(x),) * 2, has_aux=True
        )(x)
        return Linearization(gradient, hessian, constraints, jacobian)


class Linearization(NamedTuple):
    gradient: Vector  # of the Lagrangian
    hessian: Float[Array, "n n"]
    constraints: Multipliers
    jacobian: Float[Array, "m n"]

    def build_matrix(self, scales: Array, is_active: ConstraintMask) -> Float[Array, "n+m n+m"]:
        """The KKT matrix, multiplied on both sides by `scales`."""
        x_scales, row_scales = jnp.split(scales, [len(self.gradient)])
        rows = jnp.where(
            is_active[:, None], row_scales[:, None] * self.jacobian * x_scales[None], 0
        )
        diagonal = jnp.where(is_active, get_tolerance(scales.dtype), 1).astype(scales.dtype)
        hessian = x_scales[:, None] * self.hessian * x_scales[None]
        return jnp.block([[hessian, rows.T], [rows, -jnp.diag(diagonal)]])


class Optimum(NamedTuple):
    x: Vector
    multipliers: Multipliers
    is_active: ConstraintMask
    scales: Float[Array, " n+m"]  # that equilibrate the KKT matrix
    failure: IntScalar


class _Iterate(NamedTuple):
    """The next point, and what the last Newton step computed at the point before it."""

    next_x: Vector
    next_multipliers: Multipliers
    optimum: Optimum
    model: Linearization
    step_count: IntScalar


def get_tolerance(dtype: np.dtype) -> float:
    """The relative residual that counts as zero, and the regularization of the KKT matrix."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def find_optimum(problem: Problem) -> Optimum:
    """Refine the solution, and verify the first- and second-order conditions for a minimum."""
    solution, n = problem.solution, len(problem.solution)
    eps, tolerance = jnp.finfo(solution.dtype).eps, get_tolerance(solution.dtype)
    zeros = jnp.zeros_like(problem.compute_constraints(solution))
    model, value = problem.linearize(solution, zeros), problem.compute_lagrangian(solution, zeros)
    is_free = ~problem.fix_variables(solution)[1]
    lengths = _estimate_lengths(problem, is_free * jnp.abs(jnp.diag(model.hessian)), value)

    # Exactly at a kink, autodiff may return a zero gradient, so start beside the solution.
    start = problem.clip_point(solution + is_free * ROUNDING_FACTOR * eps * lengths)
    optimum = Optimum(start, zeros, zeros > 0, jnp.append(start, zeros), jnp.int32(0))

    def should_continue(iterate: _Iterate) -> BoolScalar:
        is_running = (iterate.optimum.failure > 0) & (iterate.step_count < MAX_NEWTON_STEPS)
        return is_running | (iterate.step_count < MIN_NEWTON_STEPS)

    *_, optimum, model, _ = jax.lax.while_loop(
        should_continue,
        functools.partial(_take_newton_step, problem, lengths),
        _Iterate(start, _estimate_multipliers(model, lengths), optimum, model, jnp.int32(0)),
    )

    # The change of the Lagrangian must fit its Hessian, or the steps crossed a discontinuity.
    distances, curvatures = jnp.abs(optimum.x - solution), is_free[None] * jnp.abs(model.hessian)
    values = jax.vmap(problem.compute_lagrangian, (0, None))(
        jnp.stack([solution, optimum.x]), optimum.multipliers
    )
    force = matmul(optimum.multipliers, jnp.abs(model.jacobian))
    magnitude = jnp.abs(value) + matmul(lengths, force + jnp.diag(curvatures) * lengths)
    max_change = 2 * matmul(distances, matmul(curvatures, distances)) + tolerance * magnitude
    is_continuous = jnp.abs(values[0] - values[1]) <= max_change

    max_distance = MAX_NOISY_DISTANCE if problem.objective.has_key else MAX_DISTANCE
    is_near = (distances <= max_distance * jnp.maximum(lengths, eps**0.5 * problem.sigma)).all()
    is_near |= jnp.abs(value - values[1]) <= VALUE_ROUNDING_FACTOR * eps * magnitude

    # At a strict minimum the KKT matrix has n positive eigenvalues.
    is_active = _activate_equalities(optimum.is_active, problem.equality_count)
    eigenvalue = jnp.linalg.eigvalsh(model.build_matrix(optimum.scales, is_active))[-n]
    failures = [
        ((optimum.failure > 0) | ~(eigenvalue > -tolerance / 2), Failure.NOT_STATIONARY),
        (~is_near, Failure.TOO_DISTANT),
        (~is_continuous, Failure.NOT_STATIONARY),
        (eigenvalue < tolerance, Failure.SINGULAR_HESSIAN),
    ]
    return optimum._replace(is_active=is_active, failure=select_status(failures, Failure.NONE))


def _estimate_lengths(problem: Problem, curvatures: Vector, value: Scalar) -> Vector:
    """A length scale for each variable: |x|, or up to sigma where x is small for its curvature."""
    size = jnp.abs(problem.solution)
    extent = jnp.maximum(size, jnp.abs(problem.solution - problem.x0))
    energy = jnp.maximum(jnp.abs(value), (curvatures * extent**2).max())
    lengths = jnp.sqrt(divide_or_zero(energy, curvatures))
    lengths = jnp.where(lengths > 0, jnp.minimum(lengths, problem.sigma), problem.sigma)
    return jnp.where(jnp.maximum(size, lengths) > 0, jnp.maximum(size, lengths), 1)


def _normalize_constraints(model: Linearization, lengths: Vector) -> tuple[Array, Array, Array]:
    """In units of `lengths`: unit normals, slacks (1 for a constant) and the inverse norms."""
    rows = model.jacobian * lengths[None]
    inverse_norms = _invert_norms(rows)
    slacks = jnp.where(inverse_norms > 0, jnp.abs(model.constraints) * inverse_norms, 1)
    return rows * inverse_norms[:, None], jnp.minimum(slacks, 1), inverse_norms


def _invert_norms(rows: Array) -> Array:
    """0 for a zero row. The rows are scaled first, since their squares may overflow."""
    largest = jnp.abs(rows).max(axis=1)
    norms = largest * jnp.linalg.norm(divide_or_zero(rows, largest[:, None]), axis=1)
    return divide_or_zero(jnp.ones_like(norms), norms)


def _estimate_multipliers(model: Linearization, lengths: Vector) -> Multipliers:
    """Least squares for ∇f + λ·∇g = 0, reweighted by slack/λ as in an interior-point method."""
    normals, slacks, inverse_norms = _normalize_constraints(model, lengths)
    normals = jnp.where(slacks[:, None] < MAX_NOISY_DISTANCE, normals, 0)
    gradient, tolerance = model.gradient * lengths, get_tolerance(slacks.dtype)
    size = jnp.abs(gradient).max()
    gram, target = matmul(normals, normals.T), -matmul(normals, divide_or_zero(gradient, size))

    def reweight(_: int, multipliers: Multipliers) -> Multipliers:
        penalties = tolerance + (slacks + tolerance) / jnp.maximum(multipliers, tolerance)
        return jnp.linalg.solve(gram + jnp.diag(penalties), target)

    multipliers = jax.lax.fori_loop(0, REWEIGHTING_STEPS, reweight, jnp.ones_like(slacks))
    return jnp.where(multipliers > slacks, size * inverse_norms * multipliers, 0)


def _activate_equalities(is_active: ConstraintMask, count: int) -> ConstraintMask:
    """The last rows are h − tol and −h − tol. Where λ = 0 neither is active, but h = 0 holds."""
    others, upper, lower = jnp.split(is_active, len(is_active) - count * np.array([2, 1]))
    return jnp.concatenate([others, upper | ~lower, lower])


def _take_newton_step(problem: Problem, lengths: Vector, iterate: _Iterate) -> _Iterate:
    x, n, dtype = iterate.next_x, len(lengths), lengths.dtype
    multipliers, tolerance = jnp.maximum(iterate.next_multipliers, 0), get_tolerance(dtype)
    model = problem.linearize(x, multipliers)

    # Jacobi scaling. A slope stands in for the curvature of a variable in which f is linear.
    force = matmul(multipliers, jnp.abs(model.jacobian))
    curvatures = jnp.abs(jnp.diag(model.hessian)) + (jnp.abs(model.gradient) + force) / lengths
    energy = (~problem.fix_variables(x)[1] * curvatures * lengths**2).max()
    fallback = lengths / jnp.sqrt(jnp.where(energy > 0, energy, 1))
    x_scales = jnp.where(curvatures > 0, jax.lax.rsqrt(curvatures), fallback)
    row_scales = _invert_norms(model.jacobian * x_scales[None])
    row_scales = jnp.where(row_scales > 0, row_scales, 1)
    scales = jnp.append(x_scales, row_scales)

    row_sizes = matmul(jnp.abs(model.jacobian), lengths)
    excess = model.constraints - ROUNDING_FACTOR * jnp.finfo(dtype).eps * row_sizes
    is_active = iterate.next_multipliers / row_scales + excess * row_scales > 0
    gradient = model.gradient - matmul(~is_active * multipliers, model.jacobian)
    multipliers = is_active * multipliers
    residual = jnp.append(gradient, jnp.where(is_active, model.constraints, 0))

    # The componentwise backward error of the conditions.
    sizes = jnp.append(matmul(jnp.abs(model.hessian), lengths) + force, row_sizes)
    is_converged = (jnp.abs(residual) <= tolerance * sizes).all()
    is_converged &= (model.constraints <= tolerance * row_sizes).all()
    failure = jnp.where(is_converged, Failure.NONE, Failure.NOT_STATIONARY).astype(jnp.int32)

    damping = jnp.diag(tolerance * (np.arange(len(scales)) < n)).astype(dtype)
    matrix = model.build_matrix(scales, is_active) + damping
    x_step, multiplier_step = jnp.split(-scales * jnp.linalg.solve(matrix, scales * residual), [n])

    # The ratio test: stop at the first inactive constraint, which then becomes active.
    slopes = ~is_active * matmul(model.jacobian, x_step)
    ratios = jnp.where(slopes > 0, jnp.maximum(-model.constraints, 0) / slopes, jnp.inf)
    fraction = jnp.minimum(ratios.min(initial=1), MAX_STEP / jnp.abs(x_step / lengths).max())
    small_multipliers = tolerance * row_sizes * row_scales * row_scales
    next_multipliers = jnp.where(
        ratios <= fraction, small_multipliers, multipliers + multiplier_step
    )
    next_x = problem.clip_point(x + fraction * x_step)
    optimum = Optimum(x, multipliers, is_active, scales, failure)
    return _Iterate(next_x, next_multipliers, optimum, model, iterate.step_count + 1)
