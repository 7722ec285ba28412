"""Noise handling: shorter steps of a wider distribution, while noise hides the curvature of f.

The last point of each batch is the mean. Near an optimum most other points are worse than it, and
under pure noise half are. While too few are worse, each batch takes a smaller fraction of a step,
so that more batches are averaged. No selection acts on the values at the mean, so their average is
an unbiased estimate of f there.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from natgrad_jax._core.types import BoolScalar, Scalar, Values, Vector
from natgrad_jax.methods.base import get_invalid_value, is_valid_value
from natgrad_jax.search.incumbent import Incumbent, compute_violations
from natgrad_jax.search.state import Evaluation, SearchState
from natgrad_jax.search.termination import get_rounding_error

# The fraction of points worse than the mean, minus the fraction that are better. The target falls
# slowly with the step fraction, so that the search narrows and an asymmetric f leaves no bias.
TARGET_CONTRAST = 0.7
MAX_SCALE_RATIO = 3  # to sigma
MAX_VARIANCE_RATE = 0.1
# The estimate is compared with the target in every generation, so the margin must be wide.
TARGET_STANDARD_ERRORS = 4
MIN_TARGET_GENERATIONS = 10


class NoiseState(NamedTuple):
    step_fraction: Scalar
    variance: Scalar  # of one value at the mean
    squared_weight: Scalar  # the variance of the estimate, as a fraction of that


def init_noise(dtype: jnp.dtype) -> NoiseState:
    return NoiseState(jnp.ones((), dtype), jnp.zeros((), dtype), jnp.ones((), dtype))


def update_noise(
    state: NoiseState, fitness: Values, rate: Scalar, relative_scale: Vector
) -> tuple[NoiseState, Vector]:
    """The next state, and factors for the standard deviations, `relative_scale` times sigma."""
    differences = fitness[:-1] - fitness[-1]
    signs = jnp.sign(differences) * (jnp.abs(differences) > get_rounding_error(fitness[-1]))
    excess = (signs - TARGET_CONTRAST * state.step_fraction**0.1 * jnp.abs(signs)).mean()
    change = jnp.minimum(rate * excess / len(relative_scale) ** 0.5, -jnp.log(state.step_fraction))
    factors = jnp.exp(-2 * jnp.where(relative_scale < MAX_SCALE_RATIO, change, change.clip(0)))
    return state._replace(step_fraction=state.step_fraction * jnp.exp(change)), factors


def update_estimate(
    state: SearchState, x: Vector, at_mean: Evaluation, rate: Scalar
) -> SearchState:
    """Move the incumbent to x, with an exponential moving average of the values at the mean."""
    incumbent, noise = state.incumbent, state.noise
    has_estimate = is_valid_value(incumbent.value)
    weight = jnp.where(has_estimate, rate / 2, 1)
    value = (1 - weight) * incumbent.value + weight * at_mean.values
    limit = get_invalid_value(value.dtype) ** 0.5 / 2
    residual = jnp.where(has_estimate, jnp.clip(at_mean.values - incumbent.value, -limit, limit), 0)
    variance_rate = jnp.minimum(weight, MAX_VARIANCE_RATE)
    new_noise = noise._replace(
        variance=noise.variance + variance_rate * (residual**2 - noise.variance),
        squared_weight=(1 - weight) ** 2 * noise.squared_weight + weight**2,
    )
    new = Incumbent(x, value, compute_violations(at_mean), at_mean.constraints)
    incumbent, noise = optax.tree.where(
        new.violation <= incumbent.violation, (new, new_noise), (incumbent, noise)
    )
    return state._replace(incumbent=incumbent, noise=noise)


def is_target_supported(state: SearchState, target: Scalar) -> BoolScalar:
    """Whether the estimate is below `target` by more than its uncertainty."""
    standard_error = jnp.sqrt(state.noise.variance * state.noise.squared_weight)
    is_below = state.incumbent.value + TARGET_STANDARD_ERRORS * standard_error <= target
    return is_below & (state.generation >= state.run.start_generation + MIN_TARGET_GENERATIONS)
