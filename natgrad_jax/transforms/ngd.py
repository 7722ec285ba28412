"""Natural-gradient descent for a model whose outputs are a likelihood's natural parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.linalg import jit_precise
from natgrad_jax._core.types import PyTree, Scalar, Vector
from natgrad_jax.families import ExponentialFamily
from natgrad_jax.transforms._arguments import (
    as_schedule,
    bind_function,
    require_arguments,
    require_leaf_type,
    select_trainable,
)
from natgrad_jax.transforms._closures import Closure, trace, trace_loss
from natgrad_jax.transforms._devices import (
    AxisName,
    average_replicas,
    concatenate_replicas,
    require_axis_name,
    synchronize,
)
from natgrad_jax.transforms._skipping import apply_or_skip, make_counter
from natgrad_jax.transforms._vectors import (
    flatten,
    flatten_fields,
    flatten_gradient,
    get_working_dtype,
    require_size,
)
from natgrad_jax.transforms.curvature.fisher import ModelFisher, Outputs
from natgrad_jax.transforms.curvature.solvers import select_solver, validate_solver
from natgrad_jax.transforms.curvature.step import (
    FIXED_BATCH_STEP_COUNT,
    NGDState,
    Problem,
    compute_damped_step,
)

# The largest matrix that solver="auto" factorizes; each row costs one product. The products of a
# linear model are one matrix multiplication, which is much cheaper in blocks.
MAX_ROW_COUNT, MAX_LINEAR_ROW_COUNT = 64, 512
MAX_OUTPUT_LEAF_COUNT = 32  # `init` does not see the model, so the state has a weight for each
CALL = (
    "optimizer.update(grads, state, params, model_fn=lambda p: model(p, x), "
    "value_fn=lambda p: loss(p, x, y))"
)
SKIP_CAUSE = "grads was not finite, or was not the gradient of value_fn"


def ngd(
    likelihood: ExponentialFamily | Callable[[Array], Array],
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    solver: str = "auto",
    damping: optax.ScalarOrSchedule | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Natural-gradient descent: the step is −(F + λI)⁻¹g, with F = Jᵀ·Hess ψ·J.

    `update` needs `params` and two functions of them, both on the batch that gave `grads`:
    `model_fn`, which returns each example's θ (logits, log-rates or means) and has the Jacobian J,
    and `value_fn`, the loss. The loss may be a mean or a sum, and any penalty belongs in it. If
    `model_fn` returns a pytree, each leaf may have a weight of its own in the loss.

    This is a Levenberg–Marquardt method for the generalized Gauss–Newton matrix. Every step
    decreases `value_fn`, up to its rounding error. Where none does, or `grads` is not finite, the
    update is zero and `state.skipped` counts it.

    Args:
        likelihood: A family, or a log-partition ψ of one example's θ, the outputs' last axis.
            A family of one parameter applies to every entry of the outputs.
        learning_rate: Multiplies the step that was found; a number or a schedule.
        solver: `"parameter"` or `"example"` factors a matrix with a row for each parameter or
            each output; `"cg"` forms none. `"auto"` chooses from the shapes.
        damping: λ, as a number or a schedule; it is increased only for a step that would not
            decrease the loss. By default λ adapts, on a full batch or on minibatches.
        axis_name: Under `pmap` or `shard_map`, the axis over which the batch is split.

    Examples:
        >>> x, y = jnp.array([1.0, 2.0]), jnp.array([3.0, 6.0])
        >>> model = lambda slope: slope * x
        >>> loss = lambda slope: jnp.mean((model(slope) - y) ** 2)
        >>> optimizer, slope = ng.ngd(ng.UnitGaussian()), jnp.array(0.0)
        >>> state = optimizer.init(slope)
        >>> for _ in range(3):
        ...     grads = jax.grad(loss)(slope)
        ...     step, state = optimizer.update(grads, state, slope, model_fn=model, value_fn=loss)
        ...     slope += step
        >>> round(float(slope), 5)
        3.0
    """
    family = _as_family(likelihood)
    schedule = as_schedule("learning_rate", learning_rate)
    damping_schedule = None if damping is None else as_schedule("damping", damping, False)
    validate_solver(solver)

    def update(
        updates: PyTree,
        state: NGDState,
        params: PyTree = None,
        *,
        model_fn: Any = None,
        value_fn: Any = None,
        **extras: Any,
    ) -> tuple[PyTree, NGDState]:
        require_arguments(CALL, grads=updates, params=params, model_fn=model_fn, value_fn=value_fn)
        require_axis_name(axis_name)
        model_fn = synchronize(
            bind_function(model_fn, params, extras), concatenate_replicas, axis_name
        )
        value_fn = synchronize(bind_function(value_fn, params, extras), average_replicas, axis_name)
        grads, params = average_replicas(updates, axis_name), select_trainable(updates, params)
        require_leaf_type(params)
        model, loss = trace("model_fn", model_fn, params), trace_loss(value_fn, params)
        return _update(
            family, solver, schedule, damping_schedule, model, loss, grads, state, params
        )

    return optax.GradientTransformationExtraArgs(_init, update)  # type: ignore[arg-type]


@jax.jit
def _init(params: PyTree) -> NGDState:
    require_leaf_type(params)
    dtype = get_working_dtype(params)
    zero = jnp.zeros((), dtype)
    return NGDState(
        count=make_counter(),
        skipped=make_counter(),
        damping=zero,
        loss_scale=zero + 1,
        output_weights=jnp.zeros(MAX_OUTPUT_LEAF_COUNT, dtype),
        previous_params=jax.tree.map(lambda leaf: jnp.array(leaf, dtype), params),
        previous_value=zero,
        step_curvature=zero,
        mean_step_norm=zero,
        mean_squared_gradient=optax.tree.zeros_like(params, dtype),
        same_batch_count=make_counter() + FIXED_BATCH_STEP_COUNT,
    )


def _compute_update(
    likelihood: ExponentialFamily,
    solver: str,
    schedule: optax.Schedule,
    damping_schedule: optax.Schedule | None,
    model: Closure,
    loss: Closure,
    grads: PyTree,
    state: NGDState,
    params: PyTree,
) -> tuple[PyTree, NGDState]:
    point, unflatten = flatten(params)
    flat_state, unflatten_state = flatten_fields(
        state, ("previous_params", "mean_squared_gradient")
    )
    require_size(flat_state.previous_params.size, point)
    if not point.size:
        return grads, state
    problem = Problem(
        loss=lambda x: loss(unflatten(x)).astype(x.dtype),
        gradient=flatten_gradient(grads, params),
        fisher=_linearize_model(likelihood, model, point, unflatten),
        output_sizes=[leaf.size for leaf in jax.tree.leaves(model.output_types)],
        is_linear=model.is_linear(params),
        footprint=model.footprint + point.size,
        loss_eps=float(max(jnp.finfo(loss.output_types.dtype).eps, jnp.finfo(point.dtype).eps)),
        compute_eps=loss.coarsest_eps,
    )
    if problem.is_linear and solver == "auto":  # the example solver would omit a penalty
        solver = "parameter" if point.size <= MAX_LINEAR_ROW_COUNT else "cg"
    solver = select_solver(solver, point.size, sum(problem.output_sizes), MAX_ROW_COUNT)
    damping = damping_schedule and jnp.asarray(damping_schedule(state.count), point.dtype)
    is_found, step, flat_state = compute_damped_step(problem, flat_state, solver, damping)
    step *= schedule(state.count)
    is_valid = is_found & jnp.isfinite(step).all()
    return apply_or_skip(is_valid, unflatten(step), unflatten_state(flat_state), state, SKIP_CAUSE)


_update = jit_precise(_compute_update, static=(0, 1))


def _linearize_model(
    likelihood: ExponentialFamily, model: Closure, point: Vector, unflatten: Callable
) -> ModelFisher:
    leaves = jax.tree.leaves(model.output_types)
    if len(leaves) > MAX_OUTPUT_LEAF_COUNT:
        raise ValueError(
            f"model_fn returned {len(leaves)} arrays, but at most {MAX_OUTPUT_LEAF_COUNT} are "
            "supported. Concatenate those that have the same weight in the loss"
        )

    def sum_log_partitions(outputs: Outputs) -> Scalar:
        parts = jax.lax.split(outputs, [leaf.size for leaf in leaves])
        thetas = (
            part.reshape(-1, _get_theta_size(likelihood, leaf.shape))
            for part, leaf in zip(parts, leaves, strict=True)
        )
        return optax.tree.sum([jax.vmap(likelihood.log_partition)(theta) for theta in thetas])

    return ModelFisher.linearize(
        point, lambda x: flatten(model(unflatten(x)))[0].astype(x.dtype), sum_log_partitions
    )


def _get_theta_size(likelihood: ExponentialFamily, shape: tuple[int, ...]) -> int:
    """The length of one example's θ in outputs of this `shape`."""
    size = getattr(likelihood, "dim", shape[-1] if len(shape) > 1 else 1)
    if 0 in shape or (size > 1 and shape[-1:] != (size,)):
        raise ValueError(
            f"model_fn returned shape {shape}, but the likelihood needs (examples, {size}): "
            f"the natural parameters, such as logits, of each example. Call {CALL}"
        )
    return size


def _as_family(likelihood: Any) -> ExponentialFamily:
    if isinstance(likelihood, ExponentialFamily):
        return likelihood
    if isinstance(likelihood, type) or not callable(likelihood):
        raise TypeError(
            "likelihood must be a family, as in ng.ngd(ng.Categorical(10)), or a function ψ(θ); "
            f"got {likelihood!r}"
        )
    return ExponentialFamily(jnp.asarray, _SummedLogPartition(likelihood))


@dataclasses.dataclass(frozen=True)
class _SummedLogPartition:
    """Sums an elementwise ψ, such as `jnp.exp`. It is equal for equal ψ, so it compiles once."""

    psi: Callable[[Array], Array]

    def __call__(self, theta: Array) -> Array:
        return jnp.sum(self.psi(theta))
