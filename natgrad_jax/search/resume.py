"""The check that a saved state, from `state=` or from a checkpoint, belongs to this problem."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad_jax._core.types import BoolScalar
from natgrad_jax._core.validation import is_traced
from natgrad_jax.methods.base import is_valid_value
from natgrad_jax.search.checkpoint.packed import (
    PackedState,
    convert_precision,
    pack_state,
    require_state,
    unpack_state,
)
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.confirmation import is_value_changed
from natgrad_jax.search.evaluators.sharded import replicate_function
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.identity import FINGERPRINT_NAMES, compare_fingerprints
from natgrad_jax.search.objective import Problem
from natgrad_jax.search.runs import get_best_solution
from natgrad_jax.search.state import Evaluation, restore_value
from natgrad_jax.search.step import adapt_saved_state

CONSTRAINT_ROUNDINGS = 64  # of the magnitude of a constraint, by which it may differ


def resume_search(
    problem: Problem, state: PackedState, source: str
) -> tuple[PackedState, BoolScalar | bool]:
    """The state to continue from, and whether it is valid. A concrete one raises if it is not.

    f and the constraints are evaluated again at the best solution. `source` names the state.
    """
    config, _, objective, executables = problem
    require_state(state)
    state = state if is_traced(state) else jax.device_get(state)  # it may be on another mesh
    if config.layout.dtype == np.float32 and not jax.enable_x64.value:
        state = convert_precision(state, np.float32)  # that of a `Search` may be float64
    with problem.set_precision():
        resumed, best, matches = _inspect_state(config, state)
    if state.has_pending_values() and not isinstance(objective, TracedObjective):
        resumed = state  # with the evaluations that completed before an exception
    if not is_traced(matches):
        for name, is_match in zip(FINGERPRINT_NAMES, np.asarray(matches), strict=True):
            if not is_match:
                raise ValueError(f"{source} is from a search with another value of {name}")
    if objective.has_key or config.noisy:  # `matches` covers the args of a random objective
        return resumed, matches.all() if is_traced(matches) else True

    if isinstance(objective, TracedObjective):
        evaluation, at_x0 = executables.jit(_evaluate_traced)(config, objective, best.x)
    elif is_valid_value(jax.device_get(best.value)):
        points = config.to_user(np.asarray(best.x)[None])
        evaluation, at_x0 = objective.evaluate(points, None), objective.constraints_at_x0
    else:
        return resumed, True
    with problem.set_precision():
        is_same_f, is_same_g = _compare_values(config, resumed, evaluation, at_x0)
    if is_traced((is_same_f, matches)):
        return resumed, matches.all() & is_same_f & is_same_g.all()
    with problem.set_precision():
        saved = restore_value(best.value, config.sign)
    if not is_same_f:
        raise ValueError(
            f"{source} is from another f or other args: f was {saved} at its best point, and is "
            f"now {evaluation.values[0]}"
        )
    if not (is_same_g := np.asarray(is_same_g)).all():
        index = int(is_same_g.argmin())
        raise ValueError(
            f"{source} is from other constraints: entry {index} was "
            f"{np.asarray(best.constraints)[index]} at its best point, and is now "
            f"{evaluation.constraints[0, index]}"
        )
    return resumed, True


@jax.jit
def _inspect_state(config: SearchConfig, packed: PackedState) -> tuple[PackedState, Any, Any]:
    state = unpack_state(config, packed)
    best, matches = (
        get_best_solution(state),
        compare_fingerprints(config.fingerprint, state.fingerprint),
    )
    return pack_state(adapt_saved_state(config, state)), best, matches


def _evaluate_traced(config: SearchConfig, objective: TracedObjective, x: Any) -> tuple:
    def evaluate(config: SearchConfig, objective: TracedObjective, x: Any) -> tuple:
        return objective.evaluate(x[None], None, False), objective.compute_constraints(config.x0)

    return jax.lax.stop_gradient(replicate_function(config.mesh, evaluate)(config, objective, x))


@jax.jit
def _compare_values(
    config: SearchConfig, packed: PackedState, evaluation: Evaluation, at_x0: Any
) -> tuple[BoolScalar, Any]:
    """Another program may round differently, so each tolerance follows the function's scale."""
    state, dtype = unpack_state(config, packed), config.layout.dtype
    best, (values, constraints, _) = (
        get_best_solution(state),
        evaluation.normalize(config.sign, dtype),
    )
    is_unknown = ~is_valid_value(best.value)
    is_same_f = is_valid_value(values[0]) & ~is_value_changed(state, best.value, values[0])
    magnitude = jnp.abs(0 if at_x0 is None else jnp.nan_to_num(at_x0, posinf=0, neginf=0))
    tolerance = CONSTRAINT_ROUNDINGS * jnp.finfo(dtype).eps * magnitude
    tolerance += jnp.finfo(dtype).eps ** 0.5 * jnp.abs(constraints[0])
    is_same_g = jnp.where(
        jnp.isnan(best.constraints),  # formats 1 and 2 stored only the violation
        constraints[0] <= best.violation + tolerance,
        jnp.abs(constraints[0] - best.constraints) <= tolerance,
    )
    return is_same_f | is_unknown, is_same_g | is_unknown
