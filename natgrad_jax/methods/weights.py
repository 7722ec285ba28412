"""Rank-based weights, which make a search invariant to increasing transformations of f."""

import jax.numpy as jnp
import numpy as np

from natgrad_jax._core.types import Values
from natgrad_jax.kernels.ranking import compute_ranks


def assign_by_rank(table: np.ndarray, values: Values, dtype: np.dtype) -> Values:
    """Give each value the entry of `table` at its rank."""
    return jnp.asarray(table, dtype).at[compute_ranks(values)].get(mode="promise_in_bounds")


def compute_log_weights(popsize: int) -> np.ndarray:
    """CMA's recombination weights: they sum to 1 over the better half and −1 over the worse."""
    raw = np.log((popsize + 1) / 2) - np.log(np.arange(1, popsize + 1))
    return np.where(raw > 0, raw / raw[raw > 0].sum(), raw / -raw[raw < 0].sum())


def compute_utilities(popsize: int) -> np.ndarray:
    """NES's utilities: they favour the better half and sum to 0."""
    return np.maximum(compute_log_weights(popsize), 0) - 1 / popsize


def compute_mu_eff(weights: np.ndarray) -> float:
    """μ_eff, the variance-effective selection mass of the positive `weights`."""
    positive = weights[weights > 0]
    return float(positive.sum() ** 2 / (positive**2).sum())
