"""The records that a generation passes on: its state, its proposal and its evaluation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from natgrad_jax._core.types import ArrayInput, IntScalar, Points, PyTree, Values
from natgrad_jax.methods.base import get_invalid_value, is_valid_value


class SearchState(NamedTuple):
    """Everything that changes in a search. The field of an unused feature is None."""

    method: PyTree
    encodings: Any  # the `Probabilities` of the categorical variables
    constraints: Any  # a `Lagrangian`
    noise: Any  # a `NoiseState`
    incumbent: Any  # the `Incumbent` of the current run
    termination: Any  # a `TerminationState`
    run: Any  # a `RunState`
    restart: Any  # a `RestartState`
    probes: Any  # a `ProbeState`
    confirmation: Any  # a `ConfirmationState`
    fingerprint: Int[Array, " 5"]  # of the problem
    seed: Int[Array, " 2"]
    generation: IntScalar


class Proposal(NamedTuple):
    """The points of one generation, and the data about them that the update needs."""

    points: Points
    sample: PyTree  # the method's own
    encoded_points: Any = None  # before the boundary transformation
    mutations: Any = None  # the `MutationMask` of the integer variables
    categories: Any = None


class Evaluation(NamedTuple):
    """The values of f and of the constraints at a batch of points."""

    values: Values | ArrayInput
    constraints: Float[Array, "popsize m"] | ArrayInput = None
    gradients: Points | None = None

    def normalize(self, sign: int, dtype: Any) -> "Evaluation":
        """Finite values to minimise, in which NaN ranks behind every number."""
        values, constraints, gradients = self
        if constraints is None:
            constraints = jnp.zeros((*values.shape, 0))
        limit = get_invalid_value(dtype)

        def make_finite(array: Array) -> Array:
            return jnp.where(array < limit, jnp.maximum(array, -limit), limit)

        return Evaluation(
            make_finite(sign * values.astype(dtype)),
            make_finite(constraints.astype(dtype)),
            None if gradients is None else sign * gradients,
        )

    @property
    def is_valid(self) -> Array:
        """After `normalize`: where f is finite, and no constraint is NaN or +∞."""
        return is_valid_value(jnp.abs(self.values)) & is_valid_value(self.constraints).all(axis=-1)


def restore_value(value: Array, sign: int) -> Array:
    """Invert `Evaluation.normalize` for values of f."""
    is_finite = is_valid_value(jnp.abs(value))
    return sign * jnp.where(is_finite, value, jnp.copysign(jnp.inf, value))


def derive_key(state: SearchState) -> Array:
    """The key of this generation. This generator is one kernel on a CPU; the default is a loop."""
    words = jnp.concatenate([state.seed, state.generation[None], jnp.zeros(1, jnp.int32)])
    return jax.random.wrap_key_data(words.astype(jnp.uint32), impl="threefry4x32")
