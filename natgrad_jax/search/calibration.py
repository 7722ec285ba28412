"""Correction of a `sigma` that is wrong by orders of magnitude, from the first batch."""

import jax.numpy as jnp

from natgrad_jax._core.types import BoolScalar
from natgrad_jax.methods.base import is_valid_value
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.runs import Phase, RunPlan, make_plan
from natgrad_jax.search.state import Evaluation, SearchState
from natgrad_jax.search.termination import get_rounding_error

MAX_VALUE_RATIO = 100  # sigma is too large if every sample exceeds f(x0) by this multiple of it
SCALE_FACTOR = 10
MAX_SHRINKING_GENERATIONS = 30
MAX_GROWING_GENERATIONS = 15


def is_too_wide(state: SearchState, evaluation: Evaluation) -> BoolScalar:
    """Whether f is finite, or informative, only much closer to x0 than any sample."""
    at_x0, best = evaluation.values[0], evaluation.values[1:].min()
    is_far_worse = (best / MAX_VALUE_RATIO - jnp.abs(at_x0) > 0) & (at_x0 != 0)
    # An infeasible x0 counts only if the samples reach far beyond its violation.
    g = evaluation.constraints
    is_far_worse &= (
        g[0] <= g.max(axis=0) / MAX_VALUE_RATIO - g.min(axis=0) / MAX_VALUE_RATIO
    ).all()
    has_attempts = state.generation < MAX_SHRINKING_GENERATIONS
    return is_valid_value(at_x0) & (is_far_worse | ~is_valid_value(best)) & has_attempts


def is_too_narrow(config: SearchConfig, state: SearchState, fitness: jnp.ndarray) -> BoolScalar:
    """Whether the default sigma changes f by no more than rounding."""
    is_flat = jnp.ptp(fitness) <= get_rounding_error(fitness[0])
    has_attempts = (state.generation < MAX_GROWING_GENERATIONS) & (state.run.sigma_ratio[0] >= 1)
    return is_flat & is_valid_value(fitness[0]) & has_attempts & config.has_default_sigma


def plan_calibration(config: SearchConfig, state: SearchState, must_shrink: BoolScalar) -> RunPlan:
    x0, scale = state.run.previous_best.x, config.sigma * state.run.sigma_ratio
    # A variable that is much smaller than its sigma is the likeliest cause, so it is tried first.
    relative_scale = jnp.where((x0 != 0) & ~config.discrete_mask, jnp.abs(x0) / 2, scale)
    is_suspect = relative_scale < scale / SCALE_FACTOR**2
    smaller = jnp.where(
        is_suspect, relative_scale, scale / jnp.where(is_suspect.any(), 1, SCALE_FACTOR)
    )
    smaller = jnp.maximum(smaller, jnp.minimum(scale, SCALE_FACTOR * get_rounding_error(x0)))
    low, high = config.get_box()
    larger = jnp.maximum(jnp.minimum(scale * SCALE_FACTOR, high / 4 - low / 4), scale)
    scale = jnp.where(must_shrink, smaller, larger)
    return make_plan(Phase.INITIAL, x0, scale, 1, scale / config.sigma)
