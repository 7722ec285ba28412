"""Variational inference as an optimizer: a Gaussian over the parameters."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.keys import as_key
from natgrad_jax._core.linalg import jit_precise
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import PyTree, Scalar, Vector
from natgrad_jax._core.validation import as_count, require_positive
from natgrad_jax.transforms._arguments import as_schedule, make_value_transform, require_leaf_type
from natgrad_jax.transforms._closures import Closure
from natgrad_jax.transforms._devices import AxisName
from natgrad_jax.transforms._skipping import apply_or_skip, make_counter
from natgrad_jax.transforms._vectors import flatten, flatten_fields, get_working_dtype, require_size
from natgrad_jax.transforms.elbo import (
    Energy,
    VariationalState,
    compute_diagonal_step,
    compute_full_step,
)

PARAMETER_FIELDS = ("scale", "momentum", "gradient_variance", "correlation")
MAX_BATCH_FOOTPRINT = 2**25  # array entries that one batch of samples may compute


def variational(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    data_size: float,
    covariance: str = "diagonal",
    prior_precision: float = 0.0,
    init_std: float = 0.1,
    samples: int | None = None,
    key: int | Array = 0,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Fit a Gaussian to p(w) ∝ exp(−data_size·value_fn(w) − prior_precision·|w|²/2).

    `params` is the mean, and the state holds the covariance; `ng.posterior` joins them. Both follow
    the natural gradient of the ELBO. `update` needs `params` and `value_fn`, which it
    differentiates at samples, and ignores `grads`. The covariance stays positive definite at any
    learning rate. A non-finite gradient changes nothing, and `state.skipped` counts it.

    Args:
        learning_rate: A number or a schedule; by default 0.5/(1 + step/100), and at least 0.01.
        data_size: The number of training examples if `value_fn` is a mean over a batch, and 1 if it
            is the full negative log joint density.
        covariance: `"diagonal"`, at one gradient a step, or `"full"`, for small models.
        prior_precision: The precision of a Gaussian prior about zero.
        init_std: The standard deviation at the start.
        samples: Gradients in one step. The default is 1 for `"diagonal"`, and for `"full"` two
            for each parameter, between 16 and 256.
        key: A seed or a JAX key.
        axis_name: Under `pmap` or `shard_map`, the axis over which the batch is split.

    Examples:
        >>> optimizer, mean = ng.variational(0.5, data_size=1, covariance="full"), jnp.zeros(1)
        >>> state, loss = optimizer.init(mean), lambda w: jnp.sum((w - 3) ** 2) / 8
        >>> for _ in range(60):
        ...     step, state = optimizer.update(None, state, mean, value_fn=loss)
        ...     mean += step
        >>> round(mean.item(), 3), round(ng.posterior(state, mean).std.item(), 3)
        (3.0, 2.0)
    """
    schedule = as_schedule(
        "learning_rate", _get_default_rate if learning_rate is None else learning_rate
    )
    key = as_key(key)
    if covariance not in ("diagonal", "full"):
        raise ValueError(f"covariance must be 'diagonal' or 'full', got {covariance!r}")
    require_positive("data_size", data_size)
    require_positive("prior_precision", prior_precision, allow_zero=True)
    require_positive("init_std", init_std)
    samples = None if samples is None else as_count("samples", samples)

    def init(params: PyTree) -> VariationalState:
        if covariance == "full":
            size = optax.tree.size(params)
            description = f"A full covariance over {size:,} parameters"
            require_memory(48 * size**2, description, "Use covariance='diagonal'.")
        return _init(covariance, init_std, key, params)

    return make_value_transform(
        init, functools.partial(_update, samples, schedule, data_size, prior_precision), axis_name
    )


def _get_default_rate(count: Array) -> Array:
    return jnp.maximum(0.5 / (1 + count / 100), 0.01)


@jit_precise
def _init(covariance: str, std: Scalar, key: Array, params: PyTree) -> VariationalState:
    require_leaf_type(params)
    dtype, size = get_working_dtype(params), optax.tree.size(params)
    shared = make_counter(), make_counter(), jax.random.bits(key, (2,), jnp.uint32)
    if covariance == "full":
        return VariationalState(*shared, jnp.diag(jnp.full(size, std, dtype)))
    zeros = optax.tree.zeros_like(params, dtype)
    scale = optax.tree.full_like(params, std, dtype)
    return VariationalState(*shared, scale, zeros, zeros, zeros, jnp.zeros((), dtype))


@jit_precise
def _update(
    samples: int | None,
    schedule: optax.Schedule,
    data_size: Array,
    prior_precision: Array,
    loss: Closure,
    state: VariationalState,
    params: PyTree,
) -> tuple[PyTree, VariationalState]:
    require_leaf_type(params)
    mean, unflatten = flatten(params)
    flat_state, unflatten_state = flatten_fields(state, () if state.is_full else PARAMETER_FIELDS)
    require_size(len(flat_state.scale), mean)
    if not mean.size:
        return unflatten(mean), state
    weight, prior, rate = (
        jnp.asarray(x, mean.dtype) for x in (data_size, prior_precision, schedule(state.count))
    )

    def compute_energy(point: Vector) -> Scalar:
        return weight * loss(unflatten(point)).astype(mean.dtype) + prior * jnp.sum(point**2) / 2

    samples = samples or (min(max(2 * mean.size, 16), 256) if state.is_full else 1)
    require_memory(32 * samples * mean.size, f"samples={samples:,}", "Use fewer samples.")
    energy = Energy(
        compute_energy,
        batch_size=min(samples, 1 + MAX_BATCH_FOOTPRINT // (loss.footprint + mean.size)),
    )
    compute_step = compute_full_step if state.is_full else compute_diagonal_step
    is_finite, step, flat_state = compute_step(energy, mean, flat_state, rate, samples)
    new_state = unflatten_state(flat_state)._replace(count=state.count + 1)
    return apply_or_skip(is_finite, unflatten(step), new_state, state)


class Posterior(NamedTuple):
    """A Gaussian over parameters. `scale` is the flat standard deviations, or A with Σ = AAᵀ."""

    mean: PyTree
    scale: Array

    @property
    def std(self) -> PyTree:
        """Each parameter's standard deviation, shaped like the parameters."""
        return _compute_std(self)

    @property
    def covariance(self) -> Array:
        """The covariance matrix of the parameters' leaves, flattened and concatenated in order."""
        size = len(self.scale)
        require_memory(8 * size**2, f"A covariance matrix of {size:,} rows", "Use std or sample.")
        return _compute_covariance(self.scale)

    def sample(self, key: int | Array, count: int | None = None) -> PyTree:
        """One draw of the parameters, or `count` of them along a new first axis."""
        if count is not None:
            count = as_count("count", count)
            require_memory(16 * count * len(self.scale), f"count={count:,}", "Draw fewer at once.")
        return _draw_samples(count, as_key(key), self)


def posterior(state: optax.OptState, params: PyTree) -> Posterior:
    """The Gaussian that `ng.variational` has fitted, with `mean`, `std`, `covariance` and `sample`.

    Args:
        state: The state of `ng.variational`, or of a chain or wrapper that holds it.
        params: The current parameters.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, VariationalState))
    states = [node for node in nodes if isinstance(node, VariationalState)]
    if len(states) != 1:
        raise ValueError(
            f"state must hold the state of one ng.variational, but holds {len(states)}. "
            "Call ng.posterior(state, params)"
        )
    size = optax.tree.size(params)
    scale = states[0].scale if states[0].is_full else flatten(states[0].scale)[0]
    if scale.shape not in [(size,), (size, size)]:
        raise ValueError(
            f"params has {size} entries, but the state covers {scale.shape[-1]}. Under "
            "optax.masked, put None in place of the frozen leaves; map over a batch with jax.vmap"
        )
    return Posterior(params, scale)


@jax.jit
def _compute_std(gaussian: Posterior) -> PyTree:
    return flatten(gaussian.mean)[1](
        gaussian.scale if gaussian.scale.ndim == 1 else jnp.linalg.norm(gaussian.scale, axis=1)
    )


_compute_covariance = jit_precise(lambda a: jnp.diag(a**2) if a.ndim == 1 else a @ a.T, static=())


@jit_precise
def _draw_samples(count: int | None, key: Array, gaussian: Posterior) -> PyTree:
    mean, unflatten = flatten(gaussian.mean)
    z = jax.random.normal(key, (count or 1, mean.size), mean.dtype)
    draws = mean + (z * gaussian.scale if gaussian.scale.ndim == 1 else z @ gaussian.scale.T)
    return unflatten(draws[0]) if count is None else jax.vmap(unflatten)(draws)
