"""Integration of an autonomous ODE whose field is NaN outside an open domain, with diffrax."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import BoolScalar, PyTree, Scalar, Vector

# A step that leaves the domain is rejected and retried shorter, which bisects for the boundary.
MAX_DOMAIN_EXITS = 64
MIN_STEP_ULPS = 4  # the shortest step, in units of the rounding error of the time


class StepStatistics(NamedTuple):
    exit_count: Scalar  # of the steps that left the domain
    step_size: Scalar  # of the last accepted step
    speed: Scalar  # of the last accepted step, in the maximum norm


class Trajectory(NamedTuple):
    points: Float[Array, "times n"]  # undefined after `end_time`
    end_time: Scalar  # relative to the first time
    end_point: Vector
    is_valid: BoolScalar  # the field is finite at the start, and the times are finite and sorted
    has_reached_max_steps: BoolScalar
    statistics: StepStatistics


def integrate_in_domain(
    field: Callable[[Vector], Vector],
    start: Vector,
    times: Float[Array, " times"],
    rtol: Scalar,
    atol: Scalar,
    max_steps: int,
    forward_mode: bool,
) -> Trajectory:
    """Integrate with Tsitouras' 5(4) method until `times[-1]`, or until no step can be taken."""
    # `custom_jvp` needs the arrays that `field` closes over as explicit arguments.
    closure = equinox.filter_closure_convert(field, start)
    arrays, static_part = equinox.partition(closure, equinox.is_array)

    def evaluate_field(point: Vector, arrays: PyTree) -> Vector:
        return equinox.combine(arrays, static_part)(point)

    is_valid = jnp.isfinite(evaluate_field(start, arrays)).all()
    is_valid &= (jnp.diff(times) >= 0).all() & jnp.isfinite(times).all()
    elapsed = jnp.where(is_valid, times - times[0], 0)
    outputs = [diffrax.SubSaveAt(ts=elapsed), diffrax.SubSaveAt(t1=True)]
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _, point, args: _evaluate_guarded(evaluate_field, point, *args)),
        diffrax.Tsit5(),
        jnp.zeros_like(elapsed[0]),
        elapsed[-1],
        None,
        start,
        (arrays, start),
        saveat=diffrax.SaveAt(subs=outputs, controller_state=True),
        stepsize_controller=_Controller(
            jnp.asarray(rtol, start.dtype), jnp.asarray(atol, start.dtype)
        ),
        adjoint=diffrax.ForwardMode() if forward_mode else diffrax.RecursiveCheckpointAdjoint(),
        max_steps=max_steps,
        throw=False,
    )
    return Trajectory(
        points=solution.ys[0],
        end_time=solution.ts[1][0],
        end_point=solution.ys[1][0],
        is_valid=is_valid,
        has_reached_max_steps=solution.result == diffrax.RESULTS.max_steps_reached,
        statistics=solution.controller_state[1],
    )


def _get_sentinel_speed(template: Array) -> float:
    """A speed so high that the solver rejects the step. NaN would propagate into derivatives."""
    return float(jnp.finfo(template.dtype).max) ** 0.75


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate_guarded(field: Callable, point: Vector, arrays: PyTree, start: Vector) -> Vector:
    """The field, or the sentinel speed with a zero derivative where the field is not finite."""
    velocity, sentinel = field(point, arrays), _get_sentinel_speed(point)
    return jnp.where((jnp.abs(velocity) < sentinel).all(), velocity, sentinel)


@_evaluate_guarded.defjvp
def _differentiate_guarded(field: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    point, arrays, start = primals
    velocity = _evaluate_guarded(field, *primals)
    is_in_domain = velocity[0] < _get_sentinel_speed(point)
    _, tangent = jax.jvp(field, (jnp.where(is_in_domain, point, start), arrays), tangents[:2])
    return velocity, jnp.where(is_in_domain, tangent, 0)


class _Controller(diffrax.AbstractAdaptiveStepSizeController):
    """diffrax's PID controller, which also ends the integration at the boundary of the domain."""

    rtol: Scalar
    atol: Scalar
    norm: Callable = lambda error: jnp.abs(error).max()

    @property
    def pid(self) -> Any:
        return diffrax.PIDController(self.rtol, self.atol, norm=self.norm)

    def wrap(self, direction: Any) -> "_Controller":
        return self

    def init(self, *args: Any) -> tuple:
        first_time, state = self.pid.init(*args)
        zero = jnp.zeros_like(first_time)
        return first_time, (state, StepStatistics(zero, zero, zero))

    def adapt_step_size(self, *args: Any) -> tuple:  # type: ignore[override]
        *step, error, order, (state, statistics) = args
        t0, t1, y0, y1 = jax.lax.stop_gradient(step[:4])
        is_accepted, next_t0, next_t1, made_jump, state, result = self.pid.adapt_step_size(
            *step, error, order, state
        )
        has_left_domain = self.norm(error) > _get_sentinel_speed(error) ** 0.75
        statistics = StepStatistics(
            exit_count=statistics.exit_count + has_left_domain,
            step_size=jnp.where(is_accepted, t1 - t0, statistics.step_size),
            speed=jnp.where(is_accepted, self.norm(y1 - y0) / (t1 - t0), statistics.speed),
        )
        min_step = MIN_STEP_ULPS * jnp.finfo(next_t0.dtype).eps * next_t0
        should_stop = (statistics.exit_count >= MAX_DOMAIN_EXITS) | (next_t1 - next_t0 <= min_step)
        result = diffrax.RESULTS.where(should_stop, diffrax.RESULTS.dt_min_reached, result)
        return is_accepted, next_t0, next_t1, made_jump, (state, statistics), result
