"""The rules that adapt the damping λ of `ngd`.

On a fixed batch, λ is the curvature that the Fisher matrix missed along the last step, a variant of
Levenberg–Marquardt (Levenberg 1944, Marquardt 1963). On minibatches that rule overfits each batch
and diverges, so the curvature along the last step is measured on the next batch.
"""

import jax.numpy as jnp

from natgrad_jax._core.types import BoolScalar, Scalar

INITIAL_DAMPING_FRACTION = 0.03  # of the curvature along the gradient
MAX_DAMPING_GROWTH = 3  # in one accepted step
MIN_SIGNIFICANT_REDUCTION = 10  # in rounding errors of the loss
MIN_DAMPING_FRACTION = 1e-4  # of the damped curvature along the step
MIN_MINIBATCH_DAMPING_FRACTION = 1e-2
TARGET_CURVATURE_RATIO = 0.8  # of the curvature on the next batch to the assumed curvature
MAX_CURVATURE_RATIO = 10
MINIBATCH_ADAPTATION_RATE = 0.2


def get_initial_damping(curvature: Scalar) -> Scalar:
    return jnp.where(curvature > 0, INITIAL_DAMPING_FRACTION * curvature, 1)


def adapt_to_fixed_batch(
    damping: Scalar,
    slope: Scalar,
    reduction: Scalar,
    squared_norm: Scalar,
    rounding_error: Scalar,
    max_decrease: float,
) -> Scalar:
    """λ after a step d that reduced the loss by `reduction`, with `slope` = −g·d."""
    missed_curvature = damping + (slope - 2 * reduction) / squared_norm
    # A reduction that rounding hides may mean that λ is too large.
    is_significant = slope > MIN_SIGNIFICANT_REDUCTION * rounding_error
    target = jnp.where(is_significant, missed_curvature, 0)
    return jnp.clip(target, damping / max_decrease, MAX_DAMPING_GROWTH * damping)


def adapt_to_new_batch(damping: Scalar, observed: Scalar, assumed: Scalar) -> Scalar:
    """Move λ until the `observed` curvature along a step is just below the `assumed` curvature."""
    ratio = jnp.clip(observed / (TARGET_CURVATURE_RATIO * assumed), 0, MAX_CURVATURE_RATIO)
    return damping * jnp.where(
        jnp.isnan(ratio), 1, jnp.exp(MINIBATCH_ADAPTATION_RATE * (ratio - 1))
    )


def get_min_damping(curvature: Scalar, is_minibatch: BoolScalar) -> Scalar:
    """A λ far below the damped `curvature` along the step has no effect, and is slow to recover."""
    return jnp.where(is_minibatch, MIN_MINIBATCH_DAMPING_FRACTION, MIN_DAMPING_FRACTION) * curvature
