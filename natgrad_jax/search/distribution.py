"""The search distribution over the user's variables: the method's, decoded by the encodings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad_jax._core.types import BoolScalar, Scalar, Vector
from natgrad_jax.methods.base import Feedback
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.encodings import Encodings
from natgrad_jax.search.encodings.categorical import INJECTION_WEIGHT
from natgrad_jax.search.state import Proposal, SearchState

LOCAL_INTEGER_SCALE = 0.1
LOCAL_CATEGORY_WEIGHT = 0.95


def _get_encodings(config: SearchConfig, state: SearchState) -> Encodings:
    """The margins of the boundary transformation limit its precision, so they follow the run."""
    encodings, box = config.encodings, config.encodings.box
    if box is None:
        return encodings
    sigma = box.sigma * encodings.select_numeric(state.run.scale_ratio)
    return encodings._replace(box=box.replace(sigma=sigma))


def restart_distribution(
    config: SearchConfig,
    state: SearchState,
    mean: Vector,
    scale: Vector,
    is_local: BoolScalar | bool = False,
) -> SearchState:
    """A new distribution. A local one keeps the values of the discrete variables in `mean`."""
    encodings, method = _get_encodings(config, state), config.method
    is_kept = is_local & config.discrete_mask
    local_scale = encodings.select_numeric(jnp.where(is_kept, LOCAL_INTEGER_SCALE, np.inf))
    arguments = (
        encodings.encode_point(mean),
        jnp.minimum(
            encodings.encode_scale(jnp.where(is_kept, 1, scale)), local_scale.astype(scale.dtype)
        ),
    )
    is_new = state.method is None
    state = state._replace(
        method=method.init(*arguments) if is_new else method.restart(state.method, *arguments)
    )
    if encodings.categorical is None:
        return state
    state = state._replace(encodings=encodings.categorical.init_probabilities(mean, scale))
    return _move_probabilities(
        config, state, mean, LOCAL_CATEGORY_WEIGHT * jnp.asarray(is_local, mean.dtype)
    )


def sample_distribution(config: SearchConfig, state: SearchState, key: Any) -> Proposal:
    """`key` is a JAX key, or a `Chunk` if no variable is discrete."""
    box, integer, categorical = _get_encodings(config, state)
    points, sample = config.method.ask(state.method, key)
    encoded_points = mutations = categories = None
    if box is not None:
        encoded_points, points = points, jax.vmap(box.decode_point)(points)
    if integer is not None:
        points, mutations = integer.mutate_points(points, config.method.scale(state.method), key)
    if categorical is not None:
        categories = categorical.sample_categories(state.encodings, len(points), key)
        points = categorical.merge_variables(points, categories)
    return Proposal(points, sample, encoded_points, mutations, categories)


def update_distribution(
    config: SearchConfig, state: SearchState, proposal: Proposal, feedback: Feedback
) -> SearchState:
    """The natural-gradient step of the method, and that of the categorical variables."""
    method, (box, integer, categorical) = config.method, _get_encodings(config, state)
    if categorical is not None:
        eta = categorical.update_probabilities(state.encodings, proposal.categories, feedback)
        points, gradients = jax.tree.map(
            config.encodings.select_numeric, (feedback.points, feedback.gradients)
        )
        state, feedback = (
            state._replace(encodings=eta),
            feedback._replace(points=points, gradients=gradients),
        )
    if box is not None and feedback.gradients is not None:
        gradients = box.encode_gradients(proposal.encoded_points, feedback.gradients)
        feedback = feedback._replace(gradients=gradients)

    method_state = method.tell(state.method, proposal.sample, feedback)

    if box is not None:
        method_state = box.limit_scale(method, method_state, proposal.encoded_points)
    state = state._replace(method=method_state)
    if integer is not None:
        mean = _get_encodings(config, state).decode_box(method.mean(method_state))
        state = _move_numeric_mean(
            config, state, integer.update_mean(mean, proposal.mutations, feedback)
        )
    return state


def get_mean(config: SearchConfig, state: SearchState) -> Vector:
    """The mean, with integers rounded and with the most probable categories."""
    _, integer, categorical = config.encodings
    mean = _get_encodings(config, state).decode_box(config.method.mean(state.method))
    mean = mean if integer is None else integer.round_points(mean)
    if categorical is None:
        return mean
    return categorical.merge_variables(mean, state.encodings.argmax(axis=1))


def get_scale(config: SearchConfig, state: SearchState) -> Vector:
    """The standard deviations; for a categorical variable, the probability of a non-modal value."""
    scale, categorical = config.method.scale(state.method), config.encodings.categorical
    if categorical is None:
        return scale
    return categorical.merge_variables(scale, 1 - state.encodings.max(axis=1))


def move_mean(config: SearchConfig, state: SearchState, mean: Vector) -> SearchState:
    state = _move_probabilities(config, state, mean, INJECTION_WEIGHT)
    return _move_numeric_mean(config, state, config.encodings.select_numeric(mean))


def multiply_scale(config: SearchConfig, state: SearchState, factors: Vector) -> SearchState:
    factors = config.encodings.select_numeric(factors)
    return state._replace(method=config.method.rescale(state.method, factors))


def inject_point(
    config: SearchConfig, state: SearchState, point: Vector, value: Scalar, is_best: BoolScalar
) -> SearchState:
    """Pass the method a point that it did not sample. The mean moves there if it `is_best`."""
    weight = INJECTION_WEIGHT * is_best.astype(point.dtype)
    state = _move_probabilities(config, state, point, weight)
    encoded_point = _get_encodings(config, state).encode_point(point)
    return state._replace(method=config.method.include(state.method, encoded_point, value, is_best))


def _move_probabilities(
    config: SearchConfig, state: SearchState, point: Vector, weight: Scalar | float
) -> SearchState:
    categorical = config.encodings.categorical
    if categorical is None:
        return state
    return state._replace(encodings=categorical.move_probabilities(state.encodings, point, weight))


def _move_numeric_mean(config: SearchConfig, state: SearchState, mean: Vector) -> SearchState:
    if (box := _get_encodings(config, state).box) is not None:
        # An unchanged coordinate stays in its reflection of the box, which keeps its correlations.
        previous = config.method.mean(state.method)
        mean = jnp.where(mean == box.decode_point(previous), previous, box.encode_point(mean))
    return state._replace(method=config.method.recenter(state.method, mean))
