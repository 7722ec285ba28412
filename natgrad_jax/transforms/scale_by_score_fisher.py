"""Natural gradients from the scores ∇ log p of samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad_jax._core.linalg import jit_precise
from natgrad_jax._core.types import IntScalar, PyTree, Scalar, Vector
from natgrad_jax._core.validation import require_positive
from natgrad_jax.transforms._arguments import (
    as_schedule,
    bind_function,
    require_arguments,
    require_leaf_type,
    select_trainable,
)
from natgrad_jax.transforms._closures import Closure, trace
from natgrad_jax.transforms._devices import (
    AxisName,
    average_replicas,
    concatenate_replicas,
    require_axis_name,
    synchronize,
)
from natgrad_jax.transforms._skipping import apply_or_skip, make_counter
from natgrad_jax.transforms._vectors import flatten, require_shapes
from natgrad_jax.transforms.curvature import solvers
from natgrad_jax.transforms.curvature.fisher import ModelFisher, Outputs
from natgrad_jax.transforms.curvature.weights import normalize

MAX_ROW_COUNT = 1024  # of a matrix that solver="auto" factorizes
CG_TOLERANCE = 1e-4
MIN_DAMPING_ULPS = 32  # of the largest curvature; a smaller λ is lost in rounding
CALL = "optimizer.update(grads, state, params, log_prob_fn=lambda p: log_prob(p, samples))"
SKIP_CAUSE = "grads, or the derivative of log_prob_fn, was not finite"


class ScoreFisherState(NamedTuple):
    count: IntScalar  # type: ignore[assignment]
    skipped: IntScalar  # steps with a non-finite gradient or score
    shortened: IntScalar  # steps that `max_kl` shortened


def scale_by_score_fisher(
    damping: optax.ScalarOrSchedule = 1e-3,
    max_kl: float | None = 1.0,
    *,
    solver: str = "auto",
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Turn gradients g into natural gradients (F + λI)⁻¹g, with F = Cov(∇ log p) over samples.

    This is the natural policy gradient (Kakade 2001), and the stochastic reconfiguration of
    variational Monte Carlo (Sorella 1998). Follow it with a learning rate: `optax.sgd(0.1)`.
    `update` needs `params` and `log_prob_fn`, which maps them to one log-probability for each
    sample. The samples must come from p, which need not be normalized.

    For a wave function ψ, return 2·log ψ. If that is complex, F includes the phase. For complex
    parameters pass the conjugate of `jax.grad`, as for any optax optimizer.

    Args:
        damping: λ, as a number or a schedule. It is at least the rounding error of F.
        max_kl: A limit on uᵀ(F + λI)u/2, which bounds the quadratic estimate of the KL divergence
            of the result u. A learning rate α multiplies that divergence by α². None sets no limit.
        solver: `"parameter"` or `"example"` factors a matrix with a row for each parameter or each
            sample; `"cg"` forms none. `"auto"` takes the smaller matrix, up to 1,024 rows.
        axis_name: Under `pmap` or `shard_map`, the axis over which the samples are split.

    Examples:
        >>> samples, mean = jnp.array([-2.0, 2.0]), jnp.array(0.0)  # a normal of variance 4
        >>> log_prob = lambda mean: -((samples - mean) ** 2) / 8
        >>> optimizer = ng.scale_by_score_fisher()
        >>> natural, _ = optimizer.update(0.5, optimizer.init(mean), mean, log_prob_fn=log_prob)
        >>> round(float(natural), 1)
        2.0
    """
    schedule = as_schedule("damping", damping, allow_zero=False)
    if max_kl is not None:
        require_positive("max_kl", max_kl)
    solvers.validate_solver(solver)

    def init(params: PyTree) -> ScoreFisherState:
        require_leaf_type(params, jnp.inexact)
        return ScoreFisherState(make_counter(), make_counter(), make_counter())

    def update(
        updates: PyTree,
        state: ScoreFisherState,
        params: PyTree = None,
        *,
        log_prob_fn: Any = None,
        **extras: Any,
    ) -> tuple[PyTree, ScoreFisherState]:
        require_arguments(CALL, grads=updates, params=params, log_prob_fn=log_prob_fn)
        require_axis_name(axis_name)
        log_prob_fn = bind_function(log_prob_fn, params, extras)
        log_prob_fn = synchronize(log_prob_fn, concatenate_replicas, axis_name)
        grads, params = average_replicas(updates, axis_name), select_trainable(updates, params)
        require_leaf_type(params, jnp.inexact)
        require_shapes("grads", grads, params)
        log_prob = trace("log_prob_fn", log_prob_fn, params, jnp.inexact)
        if getattr(log_prob.output_types, "size", 0) < 2:
            raise ValueError(
                "log_prob_fn must return one array with an entry for each of at least 2 samples, "
                f"got {log_prob.output_types}"
            )
        return _update(solver, schedule, max_kl, log_prob, grads, state, params)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


@jit_precise
def _update(
    solver: str,
    damping_schedule: optax.Schedule,
    max_kl: Scalar | None,
    log_prob: Closure,
    grads: PyTree,
    state: ScoreFisherState,
    params: PyTree,
) -> tuple[PyTree, ScoreFisherState]:
    point, unflatten = _flatten_complex(params)
    if not point.size:
        return grads, state
    gradient = _flatten_complex(optax.tree.cast_like(grads, params))[0]

    def sum_variances(outputs: Outputs) -> Scalar:
        """Its Hessian centers the real parts and the imaginary parts, and divides by N."""
        return outputs.reshape(-1, log_prob.output_types.size).var(axis=1).sum() / 2

    fisher = ModelFisher.linearize(
        point, lambda x: _flatten_complex(log_prob(unflatten(x)))[0].astype(x.dtype), sum_variances
    )
    solver = solvers.select_solver(solver, point.size, fisher.outputs.size, MAX_ROW_COUNT)
    footprint = log_prob.footprint + point.size
    if solver == "cg":
        factorize = solvers.make_cg_solver(fisher, CG_TOLERANCE)
    elif solver == "parameter":
        factorize = solvers.make_parameter_solver(fisher, point, footprint)
    else:
        factorize = solvers.make_example_solver(fisher, footprint)

    # Two power iterations estimate the largest curvature. The estimate is NaN if g or Fg is zero.
    curvature = jnp.linalg.norm(fisher(normalize(fisher(normalize(gradient)))))
    min_damping = MIN_DAMPING_ULPS * jnp.finfo(point.dtype).eps * curvature
    damping = jnp.fmax(jnp.asarray(damping_schedule(state.count), point.dtype), min_damping)
    # The system is solved for a gradient of order 1, so that no square overflows.
    magnitude = jnp.maximum(jnp.abs(gradient).max(), jnp.finfo(point.dtype).tiny)
    direction, length = factorize(damping)(gradient / magnitude), magnitude
    if max_kl is not None:
        kl = direction @ (fisher(direction) + damping * direction) / 2
        length = jnp.minimum(magnitude, jnp.sqrt(max_kl / jnp.abs(kl))).astype(point.dtype)
    natural = length * direction
    new_state = state._replace(
        count=state.count + 1, shortened=state.shortened + (length < magnitude)
    )
    is_finite = jnp.isfinite(natural).all()
    return apply_or_skip(is_finite, unflatten(natural), new_state, state, SKIP_CAUSE)


def _flatten_complex(tree: PyTree) -> tuple[Vector, Callable[[Vector], PyTree]]:
    """`flatten`, with the imaginary parts of the complex leaves after all real parts."""
    imaginary = jax.tree.map(lambda x: jnp.imag(x) if jnp.iscomplexobj(x) else None, tree)
    vector, unflatten = flatten((optax.tree.real(tree), imaginary))

    def combine(real: Array, imaginary: Array | None) -> Array:
        return real if imaginary is None else jax.lax.complex(real, imaginary)

    return vector, lambda vector: jax.tree.map(combine, *unflatten(vector))
