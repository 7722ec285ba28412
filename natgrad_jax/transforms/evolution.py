"""Any search method as an optimizer, for losses with no useful gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.keys import as_seed
from natgrad_jax._core.layout import Layout
from natgrad_jax._core.types import PyTree
from natgrad_jax.methods import Method
from natgrad_jax.search.arguments import SearchOptions, make_config
from natgrad_jax.search.checkpoint.format import flatten_state, unflatten_state
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.distribution import get_mean, move_mean
from natgrad_jax.search.evaluators.traced import evaluate_batch
from natgrad_jax.search.runs import Phase
from natgrad_jax.search.step import guard_derivative, init_search, propose_points, update_search
from natgrad_jax.transforms._arguments import make_value_transform
from natgrad_jax.transforms._closures import Closure
from natgrad_jax.transforms._devices import AxisName
from natgrad_jax.transforms._skipping import apply_or_skip, make_counter
from natgrad_jax.transforms._vectors import flatten, require_size


class EvolveState(NamedTuple):
    count: Array  # type: ignore[assignment]
    skipped: Array  # generations in which no value was finite
    value: Array  # the lowest value of the last generation
    expected: PyTree  # the parameters, if the last update was applied unchanged
    search: dict[str, Array]  # the method's state, by the keys of the checkpoint format
    seed: Array


def evolve(
    method: Method, sigma: PyTree, key: int | Array = 0, *, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Run one generation of a search method in each `update`, with `params` as its mean.

    `update` needs `params` and `value_fn`, which it maps over a population, and ignores `grads`.
    When other transforms change the update, or the caller changes `params`, the search moves
    along. Points whose value is NaN rank last; if no value is finite, nothing changes and
    `state.skipped` counts it. `state.value` is the generation's lowest value.

    Args:
        method: Such as `ng.cma()`, or `ng.snes()` for many parameters.
        sigma: The standard deviations at the start: a scalar, or like `params`.
        key: A seed or a JAX key.
        axis_name: Under `pmap` or `shard_map`, the axis over which the batch is split.

    Examples:
        >>> optimizer, x = ng.evolve(ng.snes(), 1.0), jnp.zeros(2)
        >>> state, loss = optimizer.init(x), lambda x: jnp.abs(x - 2).sum()
        >>> for _ in range(150):
        ...     step, state = optimizer.update(None, state, x, value_fn=loss)
        ...     x += step
        >>> x.round(3).tolist()
        [2.0, 2.0]
    """
    if not isinstance(method, Method):
        raise TypeError(f"method must be a method, as in ng.evolve(ng.cma(), 0.1), got {method!r}")
    seed = as_seed(key)

    def init(params: PyTree) -> EvolveState:
        if optax.tree.size(params):
            _make_config(method, sigma, params)  # validates the values before they are traced
        return _init(method, sigma, seed, params)

    return make_value_transform(init, functools.partial(_step, method, sigma), axis_name)


def _make_config(method: Method, sigma: PyTree, params: PyTree) -> SearchConfig:
    point = flatten(params)[0]
    sigma = Layout.from_tree(params).flatten_argument("sigma", sigma, point.dtype)
    return make_config(SearchOptions(point, sigma, method, steps=1))


@jax.jit
def _init(method: Method, sigma: PyTree, seed: Array, params: PyTree) -> EvolveState:
    point = flatten(params)[0]
    search: Any = point  # for the placeholder of `optax.tree.map_params`, a prefix of any dict
    if point.size:
        search = flatten_state(init_search(_make_config(method, sigma, params), seed).method)
    expected = jax.tree.map(lambda leaf: jnp.array(leaf, point.dtype), params)
    count, skipped = make_counter(), make_counter()
    return EvolveState(count, skipped, jnp.full((), jnp.inf, point.dtype), expected, search, seed)


@jax.jit
def _step(
    method: Method, sigma: PyTree, loss: Closure, state: EvolveState, params: PyTree
) -> tuple[PyTree, EvolveState]:
    point, unflatten = flatten(params)
    expected, unflatten_expected = flatten(state.expected)
    require_size(expected.size, point)
    if not point.size:
        return unflatten(point), state
    config = _make_config(method, sigma, params)
    search = init_search(config, state.seed)
    search = search._replace(
        method=unflatten_state(state.search, search.method),
        run=search.run._replace(phase=jnp.int32(Phase.RESTART)),  # which evaluates only samples
        generation=state.count,
    )
    # The mean may be more precise than half-precision parameters, so rounding must not move it.
    shift = point - expected
    has_moved = ~(jnp.abs(shift) <= jnp.finfo(point.dtype).eps * jnp.abs(point)).all()
    search = jax.lax.cond(
        has_moved,
        lambda: move_mean(config, search, get_mean(config, search) + shift),
        lambda: search,
    )

    # Skipped generations count for the key, so that the next one draws a new sample.
    proposal = propose_points(config, search._replace(generation=state.count + state.skipped))
    evaluation = evaluate_batch(
        lambda x: loss(unflatten(x)), method.uses_gradients, proposal.points
    )
    search = guard_derivative(config, update_search(config, search, proposal, evaluation))

    updates = unflatten(get_mean(config, search) - point)
    expected = flatten(optax.apply_updates(unflatten(point), updates))[0]
    is_valid = (
        jnp.isfinite(evaluation.values).any() & jnp.isfinite(expected).all() & config.is_valid
    )
    lowest = jnp.nanmin(evaluation.values).astype(point.dtype)
    arrays = flatten_state(search.method)
    new_state = EvolveState(
        state.count + 1, state.skipped, lowest, unflatten_expected(expected), arrays, state.seed
    )
    return apply_or_skip(is_valid, updates, new_state, state)
