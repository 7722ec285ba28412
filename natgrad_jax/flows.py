"""Gradient flows of a relaxed objective, integrated by diffrax."""

__lazy_modules__ = ["natgrad_jax._core.ode"]

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import jit_precise, nan_unless
from natgrad_jax._core.ode import integrate_in_domain
from natgrad_jax._core.types import ArrayInput, IntScalar, Scalar, StatusCode
from natgrad_jax._core.validation import (
    as_count,
    get_namespace,
    is_traced,
    require_finite,
    require_positive,
)
from natgrad_jax.families import ExponentialFamily
from natgrad_jax.families.types import Coordinates
from natgrad_jax.gradients.natural import compute_natural_gradient
from natgrad_jax.gradients.relaxation import as_relaxed

__all__ = ["Flow", "FlowStatus", "flow"]

DEFAULT_RTOL_FLOAT64, DEFAULT_RTOL_FLOAT32 = 2e-9, 1e-5
DEFAULT_ATOL_RATIO = 0.01  # of rtol
# A flow has stalled if its step size is below this fraction of the elapsed time.
STALLED_STEP_FRACTION = 1e-5
# A stalled flow has blown up if its norm has grown by the factor, and would double within the
# fraction of the elapsed time.
BLOW_UP_GROWTH_FACTOR, BLOW_UP_TIME_FRACTION = 10, 1e-2


class FlowStatus(StatusCode):
    """Why a flow ended."""

    COMPLETE = 0  # it reached the last time
    BORDER = 1  # it reached the boundary of the family, or a point where F has no gradient
    BLOW_UP = 2  # its coordinates grew without bound
    MAX_STEPS = 3
    BAD_INPUT = 4  # under `jit` or `vmap`: the start is outside, or the times are not sorted


class Flow(NamedTuple):
    """A trajectory.

    Attributes:
        points: The point at each time; NaN after `end_time`.
        values: F at each of the points.
        status: A `FlowStatus`, as an integer.
        end_time: The last time that the flow reached.
        end_point: The point at `end_time`.
    """

    points: Float[Array, "times dim"]
    values: Float[Array, " times"]
    status: IntScalar
    end_time: Scalar
    end_point: Coordinates


def flow(
    F: Callable[[Coordinates], Scalar],
    family: ExponentialFamily,
    start: ArrayInput,
    times: ArrayInput,
    *,
    chart: str = "theta",
    natural: bool = True,
    maximize: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 4096,
    forward_mode: bool = False,
) -> Flow:
    """Follow dξ/ds = −Fisher⁻¹·∇F from `start`, until the last time, a boundary or a blow-up.

    The natural flow passes through the same distributions in every chart; the vanilla flow does
    not. The result can be differentiated, and `jax.vmap` runs many starts at once.

    Args:
        F: A scalar function of a point of `chart`, from `relax` or of your own.
        family: The family that the points belong to.
        start: The point at `times[0]`.
        times: Increasing times at which to report the flow.
        chart: The coordinates of `start` and of the result.
        natural: False for the vanilla flow, dξ/ds = −∇F.
        maximize: True to ascend.
        rtol: The relative error of a step: by default 2e-9 in float64 and 1e-5 in float32.
        atol: The absolute error of a step: by default `rtol / 100`, and less for a tiny start.
        max_steps: The maximum number of solver steps, rejected ones included.
        forward_mode: True to differentiate with `jax.jvp` or `jax.jacfwd`, in place of `jax.grad`.

    Examples:
        >>> family = ng.Gaussian(1)
        >>> F = ng.relax(ng.Polynomial([2], [1]), family, "mean_cov")
        >>> ng.flow(F, family, [1.0, 1.0], [0, 0.5], chart="mean_cov").points.round(4).tolist()
        [[1.0, 1.0], [0.5, 0.5]]
    """
    F = as_relaxed(F, family, chart)
    start = family.as_point(start, "start")
    times = get_namespace(times).asarray(times, start.dtype)
    if times.ndim != 1 or times.size < 2:
        raise ValueError(f"times must list the start time and later ones, got shape {times.shape}")
    if not is_traced(times) and not (np.isfinite(times).all() and (np.diff(times) >= 0).all()):
        raise ValueError(f"times must be finite and increasing, got {times}")
    for name, tolerance in [("rtol", rtol), ("atol", atol)]:
        if tolerance is not None:
            require_positive(name, tolerance)
    if rtol is None:
        rtol = DEFAULT_RTOL_FLOAT64 if start.dtype == jnp.float64 else DEFAULT_RTOL_FLOAT32
    settings = (family, chart, bool(natural), as_count("max_steps", max_steps), bool(forward_mode))
    result = _integrate(*settings, F, start, times, 1 if maximize else -1, rtol, atol)
    if not is_traced(result) and int(result.status) == FlowStatus.BAD_INPUT:
        require_finite(family._from_chart(chart, start), f"start {family._domain_error}", start)
        raise ValueError(f"the gradient of F is not finite at start={start}")
    return result


@functools.partial(jit_precise, static=(0, 1, 2, 3, 4))
def _integrate(
    family: ExponentialFamily,
    chart: str,
    natural: bool,
    max_steps: int,
    forward_mode: bool,
    F: Callable[[Coordinates], Scalar],
    start: Coordinates,
    times: Float[Array, " times"],
    sign: IntScalar,
    rtol: Scalar,
    atol: Scalar | None,
) -> Flow:
    def compute_velocity(point: Coordinates) -> Coordinates:
        if natural:
            return sign * compute_natural_gradient(family, chart, F, point)
        theta = family._from_chart(chart, jax.lax.stop_gradient(point))
        return sign * nan_unless(jnp.isfinite(theta).all(), jax.grad(F)(point))

    start_norm = jax.lax.stop_gradient(jnp.abs(start).max())
    if atol is None:
        atol = rtol * DEFAULT_ATOL_RATIO * jnp.where(start_norm > 0, jnp.minimum(start_norm, 1), 1)
    points, end_time, end_point, is_valid, has_reached_max_steps, statistics = integrate_in_domain(
        compute_velocity, start, times, rtol, atol, max_steps, forward_mode
    )
    elapsed, end_norm = times - times[0], jnp.abs(end_point).max()
    is_truncated = has_reached_max_steps & (statistics.step_size > STALLED_STEP_FRACTION * end_time)
    has_blown_up = end_norm > BLOW_UP_GROWTH_FACTOR * start_norm
    has_blown_up &= end_norm < BLOW_UP_TIME_FRACTION * end_time * statistics.speed
    status = jnp.select(
        [~is_valid, end_time >= elapsed[-1], is_truncated, has_blown_up],
        [FlowStatus.BAD_INPUT, FlowStatus.COMPLETE, FlowStatus.MAX_STEPS, FlowStatus.BLOW_UP],
        FlowStatus.BORDER,
    )
    is_reached = is_valid & (elapsed <= end_time)
    # Replace the points that were not reached, so that their NaN stays out of the derivatives.
    points = jnp.where((is_reached & (elapsed > 0))[:, None], points, start[None])
    return Flow(
        points=jnp.where(is_reached[:, None], points, jnp.nan),
        values=jnp.where(is_reached, jax.vmap(F)(points), jnp.nan),
        status=status.astype(jnp.int32),
        end_time=times[0] + end_time,
        end_point=jnp.where(is_valid, end_point, jnp.nan),
    )
