"""The incumbent: the best solution so far, by feasibility first and then by value."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import BoolScalar, Points, Scalar, Vector
from natgrad_jax.methods.base import get_invalid_value, is_valid_value
from natgrad_jax.search.state import Evaluation


class Incumbent(NamedTuple):
    x: Vector
    value: Scalar
    violation: Scalar  # the sum of the positive parts of the constraints
    constraints: Float[Array, " m"]


def init_incumbent(x: Vector, constraint_count: int) -> Incumbent:
    invalid = jnp.full((), get_invalid_value(x.dtype), x.dtype)
    return Incumbent(x, invalid, invalid, jnp.full(constraint_count, invalid))


def compute_violations(evaluation: Evaluation) -> Array:
    """The constraint violation of each point; the largest possible where f has no value."""
    limit = get_invalid_value(evaluation.values.dtype)
    violations = jnp.minimum(jnp.maximum(evaluation.constraints, 0).sum(axis=-1), limit)
    return jnp.where(is_valid_value(evaluation.values), violations, limit)


def is_better_solution(new: Incumbent, old: Incumbent) -> BoolScalar:
    is_tied = new.violation == old.violation
    return jnp.where(is_tied, new.value < old.value, new.violation < old.violation)


def select_better(new: Incumbent, old: Incumbent) -> Incumbent:
    return optax.tree.where(is_better_solution(new, old), new, old)


def update_incumbent(incumbent: Incumbent, points: Points, evaluation: Evaluation) -> Incumbent:
    values, violations = evaluation.values, compute_violations(evaluation)
    if evaluation.constraints.size:
        values = jnp.where(violations == violations.min(), values, jnp.inf)
    index = values.argmin()
    best = Incumbent(points[index], values[index], violations[index], evaluation.constraints[index])
    return select_better(best, incumbent)
