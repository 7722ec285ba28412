"""The zeros of the natural gradient in θ of a finite family, by multi-start Newton on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from natgrad_jax.families.types import StatisticsTable

type HostStateValues = Float[np.ndarray, " states"]

MAX_NEWTON_STEPS = 80
MAX_RELATIVE_STEP = 0.5  # a Newton step is at most this times 1 + ‖θ‖
START_RADIUS = 3  # the largest standard deviation of the starts, for whitened statistics
# Tolerances, for f and T scaled to unit size.
ZERO_TOLERANCE = 1e-10
STEP_TOLERANCE = 1e-7  # a double zero is accurate to about the square root of eps
EIGENVALUE_TOLERANCE = 1e-6  # a smaller eigenvalue counts as zero
DUPLICATE_TOLERANCE = 1e-4  # of θ, relative and absolute


class Zero(NamedTuple):
    theta: Float[np.ndarray, " dim"]
    rates: Float[np.ndarray, " dim"]  # the eigenvalues of the linearised flow
    value: float  # the mean fitness
    hit_count: int = 1  # the number of starts that converged to it


class _Linearization(NamedTuple):
    gradient_norm: Float[np.ndarray, " starts"]
    step: Float[np.ndarray, "starts dim"]  # Newton's, in θ
    jacobian: Float[np.ndarray, "starts dim dim"]
    value: Float[np.ndarray, " starts"]
    is_asymptotic: Bool[np.ndarray, " starts"]  # the gradient may vanish only in the limit
    has_diverged: Bool[np.ndarray, " starts"]  # to where the gradient is constant in a direction


def find_zeros(table: StatisticsTable, fitness: HostStateValues, starts: int) -> list[Zero]:
    """The distinct zeros, by increasing value, from `starts` starts for each dimension."""
    dim = table.shape[1]
    if dim == 0 or np.ptp(fitness) < ZERO_TOLERANCE:
        return [Zero(np.zeros(dim), np.zeros(dim), fitness[0], starts)]
    centred = table - table.mean(axis=0)
    _, residual, *_ = np.linalg.lstsq(np.column_stack([np.ones(len(fitness)), centred]), fitness)
    if residual.sum() < ZERO_TOLERANCE**2:  # f = c₀ + c·T, whose natural gradient is c everywhere
        return []
    whitening = np.linalg.inv(np.linalg.cholesky(centred.T @ centred / len(centred))).T
    whitened = centred @ whitening
    thetas = _run_newton(whitened, fitness, _sample_starts(whitened, starts * dim))

    final = _linearize(whitened, fitness, thetas)
    all_rates = np.sort(np.linalg.eigvals(final.jacobian).real)
    all_rates[np.abs(all_rates) < EIGENVALUE_TOLERANCE] = 0
    zeros: list[Zero] = []
    for i in np.flatnonzero(all_rates.all(axis=1) | ~final.is_asymptotic):
        zero = Zero(thetas[i], all_rates[i], final.value[i])
        index = next((j for j, other in enumerate(zeros) if _is_duplicate(zero, other)), None)
        if index is None:
            zeros.append(zero)
        else:
            zeros[index] = zeros[index]._replace(hit_count=zeros[index].hit_count + 1)
    zeros.sort(key=lambda zero: zero.value)
    return [zero._replace(theta=whitening @ zero.theta) for zero in zeros]


def _sample_starts(table: StatisticsTable, count: int) -> Float[np.ndarray, "starts dim"]:
    """Normal starts of increasing scale. Every second one extends to the inverse smallest gap."""
    gaps = np.diff(np.sort(table, axis=0), axis=0)
    scales = np.linspace(0, START_RADIUS, count)
    scales[1::2] *= np.geomspace(1, max(1, 1 / gaps[gaps > STEP_TOLERANCE].min()), count)[1::2]
    return np.random.default_rng(0).normal(size=(count, table.shape[1])) * scales[:, None]


def _run_newton(table: StatisticsTable, fitness: HostStateValues, thetas: np.ndarray) -> np.ndarray:
    """The limits of the rows of `thetas` that converge."""
    limits = []
    for _ in range(MAX_NEWTON_STEPS):
        gradient_norm, step, *_, has_diverged = _linearize(table, fitness, thetas)
        length = np.linalg.norm(step, axis=1) / (1 + np.linalg.norm(thetas, axis=1))
        thetas = thetas + step / np.maximum(length / MAX_RELATIVE_STEP, 1)[:, None]
        is_converged = (gradient_norm < ZERO_TOLERANCE) & (length < STEP_TOLERANCE)
        limits.append(thetas[is_converged])
        if not len(thetas := thetas[~is_converged & ~has_diverged]):
            break
    return np.vstack(limits)


def _linearize(
    table: StatisticsTable, fitness: HostStateValues, thetas: Float[np.ndarray, "starts dim"]
) -> _Linearization:
    """The natural gradient and its Jacobian, accurate however near the boundary each θ is.

    Cov(T, T) is numerically singular there. In the coordinates of the most probable affine basis
    of states, with each row divided by the probability of its basis state, it is well conditioned.
    """
    logits = thetas @ table.T
    logits -= logits.max(axis=1, keepdims=True)
    p = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    offsets = table - table[logits.argmax(axis=1), None]
    basis = _select_basis(offsets, logits)
    inverse_basis = np.linalg.inv(np.take_along_axis(offsets, basis[..., None], axis=1))
    basis_logits = np.take_along_axis(logits, basis, axis=1)
    log_ratios = logits[..., None] - basis_logits[:, None]
    # A state that is more probable than a basis state is in the span of the earlier ones.
    coordinates = np.where(log_ratios > 0, 0, offsets @ inverse_basis)
    ratios = np.exp(np.minimum(log_ratios, 0))

    centred = coordinates - p[:, None] @ coordinates
    weights = ratios * coordinates
    weights -= p[..., None] * weights.sum(axis=1, keepdims=True)  # p·centred / p[basis]
    projection = np.linalg.solve(weights.mT @ centred, weights.mT)
    gradient = projection @ fitness[:, None]
    residual = fitness[:, None] - (p @ fitness)[:, None, None] - centred @ gradient
    jacobian = projection @ (residual * centred)
    u, singular_values, vt = np.linalg.svd(jacobian)
    inverse = singular_values / (singular_values**2 + ZERO_TOLERANCE**2)
    step = -inverse_basis @ vt.mT @ (inverse[..., None] * (u.mT @ gradient))

    # The states that make f nonlinear in a coordinate must have a representable weight.
    is_nonlinear = np.abs(residual * coordinates) > ZERO_TOLERANCE
    is_flat = is_nonlinear.any(axis=1) & ((ratios * is_nonlinear).max(axis=1) < ZERO_TOLERANCE)
    is_asymptotic = (is_flat | (basis_logits < np.log(ZERO_TOLERANCE))).any(axis=1)
    gradient_norm = np.abs(gradient).max(axis=(1, 2))
    has_diverged = is_asymptotic & (singular_values[:, -1] < ZERO_TOLERANCE)
    return _Linearization(
        gradient_norm, step[..., 0], jacobian, p @ fitness, is_asymptotic, has_diverged
    )


def _select_basis(
    offsets: Float[np.ndarray, "starts states dim"], logits: np.ndarray
) -> np.ndarray:
    """For each start, greedily the most probable states whose offsets are linearly independent."""
    rows, basis = np.arange(len(logits)), []
    for _ in range(offsets.shape[-1]):  # Gram–Schmidt
        norms = np.linalg.norm(offsets, axis=-1)
        basis.append(np.where(norms > STEP_TOLERANCE, logits, -np.inf).argmax(axis=1))
        direction = offsets[rows, basis[-1], None] / norms[rows, basis[-1], None, None]
        offsets = offsets - (offsets @ direction.mT) * direction
    return np.column_stack(basis)


def _is_duplicate(first: Zero, second: Zero) -> bool:
    """Degenerate zeros of equal value count as one continuum."""
    if not first.rates.all() and not second.rates.all():
        return abs(first.value - second.value) < ZERO_TOLERANCE
    return np.allclose(first.theta, second.theta, DUPLICATE_TOLERANCE, DUPLICATE_TOLERANCE)
