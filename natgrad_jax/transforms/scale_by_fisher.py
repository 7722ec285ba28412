"""Natural gradients for parameters that are themselves a point of a family."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from natgrad_jax._core.linalg import jit_precise
from natgrad_jax._core.types import BoolScalar, IntScalar, PyTree, Scalar
from natgrad_jax._core.validation import require_positive
from natgrad_jax.families import ExponentialFamily
from natgrad_jax.transforms._arguments import require_arguments, require_leaf_type, select_trainable
from natgrad_jax.transforms._skipping import apply_or_skip, make_counter
from natgrad_jax.transforms._vectors import flatten, flatten_gradient

SKIP_CAUSE = "grads was not finite, or params was outside the family"


class FisherState(NamedTuple):
    shortened: IntScalar  # steps that were shortened to stay inside the family
    skipped: IntScalar  # steps with a non-finite gradient, or with parameters outside the family


def scale_by_fisher(
    family: ExponentialFamily, chart: str = "theta", *, max_learning_rate: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Turn gradients g into natural gradients F⁻¹g, where `params` is a point of `family`.

    Follow it with a learning rate, as in `optax.chain(ng.scale_by_fisher(…), optax.sgd(0.1))`.
    Where a descent step at `max_learning_rate` would leave the family, the natural gradient is
    shortened until the step goes at most halfway to the boundary, and `state.shortened` counts it.

    Args:
        family: The family. The leaves of `params`, concatenated, are one of its points.
        chart: The coordinates of that point: one of `family.charts`.
        max_learning_rate: The largest learning rate that will follow. 0 never shortens.

    Examples:
        >>> optimizer, logit = ng.scale_by_fisher(ng.Bernoulli()), jnp.zeros(1)
        >>> optimizer.update(jnp.ones(1), optimizer.init(logit), logit)[0].tolist()
        [4.0]
    """
    if not isinstance(family, ExponentialFamily):
        raise TypeError(f"family must be a family, such as ng.Gaussian(2), got {family!r}")
    family.as_chart(chart)
    require_positive("max_learning_rate", max_learning_rate, allow_zero=True)

    def init(params: PyTree) -> FisherState:
        require_leaf_type(params)
        if optax.tree.size(params):  # optax.tree.map_params passes a placeholder
            family.from_chart(family.as_point(flatten(params)[0], "params"), chart)
        return FisherState(make_counter(), make_counter())

    def update(
        updates: PyTree, state: FisherState, params: PyTree = None, **unused: Any
    ) -> tuple[PyTree, FisherState]:
        require_arguments("optimizer.update(grads, state, params)", params=params)
        params = select_trainable(updates, params)
        return _update(family, chart, max_learning_rate, updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _compute_natural_gradient(
    family: ExponentialFamily,
    chart: str,
    rate: Scalar,
    grads: PyTree,
    state: FisherState,
    params: PyTree,
) -> tuple[PyTree, FisherState]:
    point, unflatten = flatten(params)
    point = family.as_point(point, "params")
    natural = family.fisher_solve(point, flatten_gradient(grads, params), chart)

    def is_outside(fraction: Scalar) -> BoolScalar:
        # Rounded to the parameters' own dtypes, as `apply_updates` will.
        trial = flatten(unflatten(point - fraction * rate * natural))[0]
        return ~jnp.isfinite(family.from_chart(trial, chart)).all() & (fraction > 0) & is_solved

    is_solved = jnp.isfinite(natural).all()
    fraction = jax.lax.while_loop(is_outside, lambda t: t / 2, jnp.ones((), point.dtype))
    updates = unflatten(jnp.where(fraction < 1, fraction / 2, 1) * natural)
    is_valid = jnp.isfinite(flatten(updates)[0]).all() & (fraction > 0)
    new_state = state._replace(shortened=state.shortened + (fraction < 1))
    return apply_or_skip(is_valid, updates, new_state, state, SKIP_CAUSE)


_update = jit_precise(_compute_natural_gradient, static=(0, 1))
