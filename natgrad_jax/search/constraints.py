"""Inequality constraints, by an augmented Lagrangian with coefficients from the population.

The fitness is f + ∑ᵢ(λᵢhᵢ + ρᵢhᵢ²/2), with hᵢ = max(gᵢ, −λᵢ/ρᵢ). At a solution f + λ·g is
stationary, so each λᵢ follows the regression of −f on gᵢ. Each ρᵢ is adapted so that its term has a
fixed fraction of the variance of the fitness. Neither rule depends on the units of f or of g.
"""

from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import divide_or_zero, matmul
from natgrad_jax._core.types import Scalar, Values
from natgrad_jax.methods.base import get_invalid_value, is_valid_value
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.state import Evaluation

# Distances from the boundary of a constraint, in standard deviations of g over the population.
MIN_FEASIBILITY_MARGIN = 0.2  # the mean is kept at least this far inside
PENALTY_GROWTH_DISTANCE = 1.2  # outside of this, ρ increases
MAX_ASCENT_DISTANCE = 8  # a larger violation does not increase the step of λ

FEASIBLE_FRACTION = 0.05  # of the points, if the active constraints are independent
REGRESSION_RATE = 0.3
ASCENT_RATE = 0.09
MIN_RELIABLE_POPSIZE = 6  # below this, both rates are lowered
OVERFLOW_MARGIN = 1e4

type PerConstraint = Float[Array, " m"]


class Lagrangian(NamedTuple):
    multipliers: PerConstraint  # λ
    penalties: PerConstraint  # ρ; 0 until a population has shown the scale of g


class Statistics(NamedTuple):
    """Weighted statistics along the population axis."""

    weights: Values

    def compute_mean(self, array: Array) -> Array:
        return matmul(self.weights, array)

    def subtract_mean(self, array: Array) -> Array:
        array = array - array[self.weights.argmax()][None]  # equal values give exactly 0
        centred = array - self.compute_mean(array)[None]
        return (centred.T * jnp.broadcast_to(self.weights > 0, array.T.shape)).T

    def compute_std(self, array: Array) -> Array:
        """The standard deviation, scaled so that no square overflows."""
        array = self.subtract_mean(array)
        largest = jax.lax.stop_gradient(jnp.abs(array).max(axis=0))
        return largest * jnp.sqrt(self.compute_mean(divide_or_zero(array, largest[None]) ** 2))


def init_lagrangian(constraint_count: int, dtype: jnp.dtype) -> Lagrangian:
    return Lagrangian(*jnp.zeros((2, constraint_count), dtype))


def select_unmutated(is_valid: Array, is_mutated: Array) -> Array:
    """Omit the few points with other discrete values, which would dominate the statistics."""
    is_unmutated = is_valid & ~is_mutated
    return jnp.where(is_unmutated.sum() > is_valid.sum() // 4, is_unmutated, is_valid)


def assign_fitness(
    config: SearchConfig,
    previous: Lagrangian,
    evaluation: Evaluation,
    statistics_mask: Array,
    batch_fraction: Scalar | float,
    noise_fraction: Scalar | float,
) -> tuple[Values, Lagrangian]:
    """The fitness of each point, and the next coefficients.

    The coefficients follow the points in `statistics_mask`. The two fractions shorten the step.
    """
    f, g, is_valid = evaluation.values, evaluation.constraints, evaluation.is_valid
    n, limit = config.layout.size, get_invalid_value(f.dtype)
    lowest = jax.lax.stop_gradient(g).min(axis=0, where=g > -limit, initial=0, keepdims=True)
    g = jnp.where(g > -limit, g, lowest)  # replaces −∞
    f, g = jnp.where(is_valid, f, 0), jnp.where(is_valid[:, None], g, 0)
    weights = statistics_mask.astype(f.dtype)
    statistics = Statistics(divide_or_zero(weights, weights.sum()))

    f_std, g_std, g_mean = jax.lax.stop_gradient(
        (statistics.compute_std(f), statistics.compute_std(g), statistics.compute_mean(g))
    )
    g_unit = jnp.where(g_std > 0, g_std, g_mean)
    initial = divide_or_zero(divide_or_zero(jnp.where(f_std > 0, f_std, 1), g_unit), 2 * g_unit)
    multipliers = previous.multipliers
    penalties = jnp.where(previous.penalties > 0, previous.penalties, initial)

    # Noise widens the search, so the margin shrinks with the step.
    margin = _compute_margin(config, multipliers, (noise_fraction * batch_fraction) ** 0.5 * g_std)
    floor = -divide_or_zero(multipliers, penalties)
    h = jnp.maximum(g + margin[None], floor[None])
    fitness = f + (h * (multipliers[None] + penalties[None] * h / 2)).sum(axis=1)

    rate = noise_fraction * batch_fraction * min(len(f) / MIN_RELIABLE_POPSIZE, 1)
    h_mean, h_centred = jnp.maximum(g_mean + margin, floor), statistics.subtract_mean(h)
    linear = statistics.subtract_mean(f) + matmul(h_centred, multipliers)
    step = _compute_regression_step(multipliers, statistics, linear, h_centred, g_std)
    step = noise_fraction**0.5 * step
    step += ASCENT_RATE * penalties * jnp.minimum(h_mean, MAX_ASCENT_DISTANCE * g_std)
    quadratic = (penalties[None] * h_centred * h_centred).sum(axis=1) / 2
    target_std = noise_fraction**0.25 * 7 / (n + 2) * statistics.compute_std(linear + quadratic)
    growth = _compute_penalty_growth(multipliers, penalties, target_std, h_mean, g_std) / n**0.5
    new = Lagrangian(jnp.maximum(multipliers + rate * step, 0), penalties * jnp.exp(rate * growth))

    # Contradictory constraints would otherwise increase the coefficients until they overflow.
    terms = jnp.r_[jnp.abs(new.multipliers * g_unit) + new.penalties * g_unit * g_unit, fitness]
    is_bounded = (jnp.abs(terms) < limit / OVERFLOW_MARGIN).all()
    fitness = jnp.where(is_valid & is_valid_value(fitness), fitness, limit)
    return fitness, optax.tree.where(is_bounded, jax.lax.stop_gradient(new), previous)


def _compute_margin(config: SearchConfig, multipliers: PerConstraint, unit: Array) -> PerConstraint:
    """The more constraints are active, the further inside each one the mean must be."""
    is_inequality = np.arange(len(unit)) < len(unit) - 2 * config.equality_count
    active_count = jnp.clip((multipliers > 0).sum(where=is_inequality), 1, config.layout.size)
    counts = np.arange(1, min(len(unit), config.layout.size) + 1)
    quantiles = [NormalDist().inv_cdf(FEASIBLE_FRACTION ** (1 / count)) for count in counts]
    margins = jnp.asarray(np.maximum(quantiles, MIN_FEASIBILITY_MARGIN), unit.dtype)
    margin = margins[active_count - 1] * unit
    return jnp.where(is_inequality, margin, jnp.minimum(margin, config.equality_tolerance))


def _compute_regression_step(
    multipliers: PerConstraint, statistics: Statistics, linear: Values, h: Array, g_std: Array
) -> PerConstraint:
    """A step of λ that reduces the variance of `linear` = f + λ·h, with an exact line search."""
    covariances = statistics.compute_mean(linear[:, None] * divide_or_zero(h, g_std[None]))
    step = -jnp.minimum(divide_or_zero(covariances, g_std), multipliers)
    change = matmul(h, step)
    std = statistics.compute_std(change)
    length = -divide_or_zero(statistics.compute_mean(linear * divide_or_zero(change, std)), std)
    return step * jnp.clip(REGRESSION_RATE * length, 0, 1)


def _compute_penalty_growth(
    multipliers: Array, penalties: Array, target_std: Scalar, h_mean: Array, g_std: Array
) -> PerConstraint:
    """The change of log ρ that moves ρ·Var(g) towards `target_std`."""
    slope = penalties * g_std
    # The covariance adapts to any ρ, so `target_std` alone would let ρ drift. It is coupled to λ.
    coupling = jnp.clip(divide_or_zero(multipliers / 100, slope) ** 0.05, 0.5, 1.3)
    ratio = divide_or_zero(coupling * target_std, slope * g_std)
    log_ratio = jnp.where(ratio > 0, jnp.clip(jnp.log(ratio), -1, 1), 0)
    is_active = multipliers + penalties * h_mean > slope / 100
    is_violated = h_mean > PENALTY_GROWTH_DISTANCE * g_std
    return (jnp.where(is_active, log_ratio, log_ratio / 4) + is_violated / 2) / 2
