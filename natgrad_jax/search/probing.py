"""Steps along each coordinate from a converged solution, as in the poll of a compass search.

Each coordinate is stepped in both directions by four lengths. Two are multiples of the final
standard deviation, and show whether f grows quadratically, as it does at a smooth minimum. The
other two follow the magnitude of the variable and its sigma, and find a variable that the search
has not resolved.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from natgrad_jax._core.types import BoolScalar, Points, Values, Vector
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.runs import Phase
from natgrad_jax.search.state import SearchState

PROBES_PER_VARIABLE = 8
SHORT_STEP, LONG_STEP = 16, 128  # in final standard deviations
RELATIVE_STEP, SIGMA_STEP = 0.01, 0.1  # as fractions of |x| and of sigma
# From the short step to the long one, f rises by a factor of 64 if it is smooth, and 8 at a kink.
MIN_SMOOTH_RISE_RATIO = 32


class ProbeState(NamedTuple):
    scale: Vector  # the final standard deviations; 0 for a discrete variable
    rises: Float[Array, " 2"]  # of f, summed over the short steps and over the long ones


def init_probes(scale: Vector) -> ProbeState:
    return ProbeState(scale, jnp.zeros(2, scale.dtype))


def _locate_probes(config: SearchConfig, state: SearchState, rows: Int[Array, " k"]) -> tuple:
    """The variable, the length (0 to 3) and the sign of each row. Row 0 of the run is no probe."""
    index = (state.generation - state.run.start_generation) * config.popsize + rows - 1
    return index >> 3, index >> 1 & 3, 1 - 2 * (index & 1)


def make_probes(config: SearchConfig, state: SearchState, rows: Int[Array, " k"]) -> Points:
    x, scale = state.run.previous_best.x[None], state.probes.scale[None]
    variables, lengths, signs = (a[:, None] for a in _locate_probes(config, state, rows))
    near = jnp.where(lengths == 0, SHORT_STEP, LONG_STEP).astype(x.dtype) * scale
    far = jnp.where(lengths == 2, RELATIVE_STEP * x, SIGMA_STEP * config.sigma[None])
    is_moved = (variables == jnp.arange(x.size, dtype=jnp.int32)[None]) & ~config.discrete_mask[
        None
    ]
    points = jnp.where(is_moved, x + signs.astype(x.dtype) * jnp.where(lengths < 2, near, far), x)
    return points if config.bounds is None else jnp.clip(points, *(b[None] for b in config.bounds))


def update_probes(config: SearchConfig, state: SearchState, values: Values) -> ProbeState:
    variables, lengths, _ = _locate_probes(config, state, jnp.arange(len(values), dtype=jnp.int32))
    x, value, *_ = state.run.previous_best
    is_counted = (state.run.phase == Phase.PROBING) & (variables >= 0) & (variables < len(x))
    if config.bounds is not None:  # f rises linearly from an active bound
        margin = jnp.minimum(x - config.bounds[0], config.bounds[1] - x)
        is_counted &= (margin > LONG_STEP * state.probes.scale).at[variables].get(mode="clip")
    rises = jnp.where(is_counted, jnp.minimum(values - value, _get_max_rise(values)), 0)
    is_summed = lengths[None] == jnp.arange(2, dtype=jnp.int32)[:, None]
    return state.probes._replace(
        rises=state.probes.rises + jnp.where(is_summed, rises[None], 0).sum(1)
    )


def _get_max_rise(values: Array) -> float:
    """An invalid value counts as this, so that the sums stay finite."""
    return float(jnp.finfo(values.dtype).max) / 2**32


def is_last_probe_batch(config: SearchConfig, state: SearchState) -> BoolScalar:
    count = (state.generation + 1 - state.run.start_generation) * config.popsize
    return count > PROBES_PER_VARIABLE * config.layout.size


def is_smooth(state: ProbeState) -> BoolScalar:
    short, long = state.rises
    return (long >= MIN_SMOOTH_RISE_RATIO * jnp.abs(short)) & (long < _get_max_rise(long))
