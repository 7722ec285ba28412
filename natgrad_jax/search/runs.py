"""A search is a sequence of runs. This is the state that every kind of run shares."""

import enum
from typing import NamedTuple

import jax.numpy as jnp

from natgrad_jax._core.types import BoolScalar, IntScalar, Scalar, Vector
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.incumbent import Incumbent, init_incumbent, select_better
from natgrad_jax.search.state import SearchState
from natgrad_jax.search.status import Status
from natgrad_jax.search.termination import ValueSummary


class Phase(enum.IntEnum):
    """The purpose of the current run. All but the first two start at the best solution."""

    FINISHED = 0
    RESTART = 1
    INITIAL = 2
    REFINEMENT = 3  # no run has converged at the best solution
    PROBING = 4  # steps along each coordinate test it
    CONFIRMATION = 5  # an independent run must reproduce its value


class Event(enum.IntEnum):
    """Why the next run must start. It is `NONE` again before the next generation."""

    NONE = 0
    RUN_ENDED = 1
    SIGMA_TOO_LARGE = 2
    SIGMA_TOO_SMALL = 3
    VALUE_CHANGED = 4  # at the point where the run started


class RunState(NamedTuple):
    phase: IntScalar
    status: IntScalar  # of the whole search
    start_generation: IntScalar
    batches: Scalar  # in a population
    previous_best: Incumbent  # of the earlier runs; at first x0, without a value
    sigma_ratio: Vector  # the scale that suits the problem, in units of sigma
    scale_ratio: Vector  # the scale to which the boundary transformation is fitted, likewise
    initial_range: Scalar  # of the values in the first batch of the search
    run_range: Scalar  # the same for this run
    last_values: ValueSummary
    event: IntScalar


class RunPlan(NamedTuple):
    """How the next run starts."""

    phase: IntScalar
    mean: Vector
    scale: Vector
    batches: Scalar
    sigma_ratio: Vector


def init_run(config: SearchConfig) -> RunState:
    one, ones = jnp.ones((), config.layout.dtype), jnp.ones_like(config.x0)
    x0 = jnp.where(
        config.discrete_mask, jnp.clip(jnp.round(config.x0), *config.get_box()), config.x0
    )
    start = init_incumbent(x0, config.constraint_count)
    zero = 0 * one
    phase, status = jnp.int32(Phase.INITIAL), jnp.int32(Status.RUNNING)
    return RunState(
        phase,
        status,
        jnp.int32(0),
        one,
        start,
        ones,
        ones,
        zero,
        zero,
        ValueSummary(zero, zero),
        jnp.int32(Event.NONE),
    )


def make_plan(
    phase: Phase, mean: Vector, scale: Vector, batches: Scalar | float, sigma_ratio: Vector
) -> RunPlan:
    return RunPlan(jnp.int32(phase), mean, scale, jnp.asarray(batches, mean.dtype), sigma_ratio)


def get_best_solution(state: SearchState) -> Incumbent:
    """The incumbent of all runs."""
    return select_better(state.incumbent, state.run.previous_best)


def is_first_batch(state: SearchState) -> BoolScalar:
    return state.generation == state.run.start_generation


def is_start_evaluated(state: SearchState) -> BoolScalar:
    """Whether the first point of this batch is the start of the run."""
    return is_first_batch(state) & (state.run.phase >= Phase.INITIAL)
