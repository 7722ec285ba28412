"""The out-of-sample error of a fitted model."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from natgrad_jax._core.types import Scalar, Values

MAX_ERROR = 2


def update_fit_error(
    error: Scalar, values: Values, predictions: Values, is_valid: Bool[Array, " popsize"]
) -> Scalar:
    """Update the moving average of the fraction of variance unexplained, 1 − R², with a batch."""
    unit = jnp.max(jnp.abs(values), where=is_valid, initial=0)
    residual_variance = jnp.var((values - predictions) / unit, where=is_valid)
    batch_error = residual_variance / jnp.var(values / unit, where=is_valid)
    return (error + jnp.where(batch_error < MAX_ERROR, batch_error, MAX_ERROR)) / 2
