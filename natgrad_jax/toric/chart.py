"""Charts that extend a model across its boundary, to signed probabilities."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from natgrad_jax._core.linalg import jit_precise, nan_unless
from natgrad_jax._core.newton import run_damped_newton
from natgrad_jax._core.types import ArrayInput, BoolScalar, Scalar
from natgrad_jax._core.validation import require_finite
from natgrad_jax.families import ExponentialFamily
from natgrad_jax.families.types import Coordinates, FisherMatrix, Function, StateValues
from natgrad_jax.flows import Flow, flow
from natgrad_jax.toric.border import compute_covariance
from natgrad_jax.toric.tables import Model, Objective, as_finite

MAX_NEWTON_STEPS = 64
MAX_RELATIVE_STEP = 0.25  # a Newton step is at most this times 1 + ‖point‖
RESIDUAL_EXPONENT = 0.66  # `coordinates` accepts a relative residual below eps to this power
MODEL_RESIDUAL_EXPONENT = 0.25  # likewise for log|p| in the validation of a parametrisation
POLE_MESSAGE = "point is not finite, or is a pole of the parametrisation"
SINGULAR_MESSAGE = "point is a pole of the chart, or ∂η/∂point is singular there"


@jax.tree_util.register_static
class Chart:
    """A parametrisation of a finite model that is also defined on its boundary and beyond it.

    Cov(T, T) and Cov(f, T) are polynomials in p, so they hold for signed p too. With J = ∂η/∂ξ,
    the natural gradient is Cov(f, T) in η and J⁻¹·Cov(f, T) in the chart's own coordinates ξ. A
    point where a result does not exist raises `ValueError`, or gives NaN under `jit` or `vmap`.

    Args:
        model: A finite family or its table, with d statistics.
        parametrisation: A JAX function from d coordinates to a weight for each state, of any sign.
            The weights are divided by their sum.
        from_theta: The coordinates of the distribution with parameter θ, for `coordinates`.

    Examples:
        >>> from natgrad_jax import toric
        >>> chart = toric.Chart([0, 1, 2], lambda u: [1, u[0], u[0] ** 2])
        >>> chart.eta([-1.0]).tolist(), chart.covariance([-1.0]).tolist()
        ([1.0], [[2.0]])
    """

    def __init__(
        self, model: Model, parametrisation: Function, from_theta: Function | None = None
    ) -> None:
        if not callable(parametrisation):
            raise TypeError(f"parametrisation must be a function, got {parametrisation!r}")
        self.family = as_finite(model)
        self._parametrisation, self._from_theta = parametrisation, from_theta
        with jax.ensure_compile_time_eval():  # the chart may be made inside `jit`
            self._require_on_model()

    def probabilities(self, point: ArrayInput) -> StateValues:
        """The signed probability of each state."""
        return self._evaluate_checked(self._probabilities, POLE_MESSAGE, point)

    def eta(self, point: ArrayInput) -> Coordinates:
        """η = E[T]."""
        return self._evaluate_checked(self._eta, POLE_MESSAGE, point)

    def jacobian(self, point: ArrayInput) -> FisherMatrix:
        """J = ∂η/∂ξ. The chart is singular where its determinant is zero."""
        return self._evaluate_checked(self._jacobian, POLE_MESSAGE, point)

    def covariance(self, point: ArrayInput) -> FisherMatrix:
        """Cov(T, T), the inverse Fisher matrix in η."""
        return self._evaluate_checked(self._covariance, POLE_MESSAGE, point)

    def inverse_fisher(self, point: ArrayInput) -> FisherMatrix:
        """J⁻¹·Cov(T, T)·J⁻ᵀ, the inverse Fisher matrix in ξ. It loses rank on the boundary."""
        return self._evaluate_checked(self._inverse_fisher, SINGULAR_MESSAGE, point)

    def coordinates(self, eta: ArrayInput, near: ArrayInput | None = None) -> Coordinates:
        """The point with mean η: that of the model or, by Newton's method, one `near` a guess.

        Several signed probabilities can share one η. So on the boundary and outside, or without
        `from_theta`, `near` must select one.
        """
        eta = self.family.as_point(eta, "eta")
        if near is not None:
            point = self._invert_near(eta, self.family.as_point(near, "near").astype(eta.dtype))
            return require_finite(point, f"no point near={near} has this eta", eta)
        if self._from_theta is None:
            raise ValueError("this chart has no from_theta, so coordinates needs near=")
        message = "eta is not strictly inside the marginal polytope, so coordinates needs near="
        return require_finite(self._invert(eta), message, eta)

    def relax(self, f: Objective) -> Function:
        """F(point) = E[f], for f given by state or as a function of an outcome."""
        value = functools.partial(self._expectation, self.family.tabulate(f))
        return functools.partial(self._evaluate_checked, value, POLE_MESSAGE)

    def gradient(self, f: Objective, *, natural: bool = True, mixture: bool = False) -> Function:
        """The gradient of E[f] as a function of a point. Descent follows its negative.

        Args:
            f: The objective, by state or as a function of an outcome.
            natural: False for the vanilla gradient.
            mixture: True for the gradient in η, False for that in the chart's own coordinates.
        """
        gradient = functools.partial(self._gradient, natural, mixture, self.family.tabulate(f))
        return functools.partial(
            self._evaluate_checked,
            gradient,
            POLE_MESSAGE if natural == mixture else SINGULAR_MESSAGE,
        )

    def flow(
        self,
        f: Objective,
        start: ArrayInput,
        times: ArrayInput,
        *,
        natural: bool = True,
        **options: Any,
    ) -> Flow:
        """The flow of E[f] in this chart, with the `options` and the result of `ng.flow`.

        A natural flow stays on its face of the boundary, or on its side of it. At a singular
        point of the chart, which can be a vertex, it stops with the status `BORDER`.
        """
        start, values = self.family.as_point(start, "start"), self.family.tabulate(f)
        F = (
            Partial(_evaluate_within_sheet, self, values, start)
            if natural
            else Partial(Chart._expectation, self, values)
        )
        return flow(F, _ChartFamily(self), start, times, chart="point", natural=natural, **options)

    def _evaluate_checked(self, function: Function, message: str, point: ArrayInput) -> Array:
        point = self.family.as_point(point, "point")
        return require_finite(function(point), message, point)

    def _require_on_model(self) -> None:
        """Validate at a few points that log|p| is a combination of 1 and T."""
        table = self.family.table
        test_points = np.random.default_rng(0).uniform(0.2, 0.8, (2, self.family.dim))
        design = np.column_stack([np.ones(len(table)), (table - table[0]) / np.ptp(table, axis=0)])
        for test_point in np.vstack([test_points, -test_points]):
            p = np.abs(np.asarray(self._probabilities(test_point)))
            if np.isfinite(p).all() and p.min() > 0:
                residual = design @ np.linalg.lstsq(design, np.log(p))[0] - np.log(p)
                if np.abs(residual).max() > np.finfo(p.dtype).eps ** MODEL_RESIDUAL_EXPONENT:
                    raise ValueError(
                        f"parametrisation leaves the model, as at {test_point.tolist()}"
                    )

    @jit_precise
    def _probabilities(self, point: Coordinates) -> StateValues:
        weights = jnp.asarray(self._parametrisation(point), point.dtype)
        if weights.shape != (states := len(self.family.table),):
            raise ValueError(f"parametrisation must return {states} weights, got {weights.shape}")
        return nan_unless(jnp.isfinite(1 / weights.sum()), weights / weights.sum())

    @jit_precise
    def _expectation(self, values: StateValues, point: Coordinates) -> Array:
        return self._probabilities(point) @ values.astype(point.dtype)

    @jit_precise
    def _eta(self, point: Coordinates) -> Coordinates:
        return self._expectation(self.family.table, point)

    @jit_precise
    def _jacobian(self, point: Coordinates) -> FisherMatrix:
        return jax.jacfwd(self._eta)(point)

    @jit_precise
    def _covariance(self, point: Coordinates) -> FisherMatrix:
        return compute_covariance(self._probabilities(point), self.family.table, self.family.table)

    @jit_precise
    def _inverse_fisher(self, point: Coordinates) -> FisherMatrix:
        jacobian = self._jacobian(point)
        return _solve_or_nan(jacobian, _solve_or_nan(jacobian, self._covariance(point)).T)

    @functools.partial(jit_precise, static=(0, 1, 2))
    def _gradient(
        self, natural: bool, mixture: bool, values: StateValues, point: Coordinates
    ) -> Coordinates:
        if natural:
            eta_gradient = compute_covariance(self._probabilities(point), values, self.family.table)
            return eta_gradient if mixture else _solve_or_nan(self._jacobian(point), eta_gradient)
        chart_gradient = jax.grad(functools.partial(self._expectation, values))(point)
        return _solve_or_nan(self._jacobian(point).T, chart_gradient) if mixture else chart_gradient

    @jit_precise
    def _invert(self, eta: Coordinates) -> Coordinates:
        assert self._from_theta is not None
        return self._from_theta(self.family.to_theta(eta))

    @jit_precise
    def _invert_near(self, eta: Coordinates, near: Coordinates) -> Coordinates:
        def compute_residual(point: Coordinates) -> Coordinates:
            return (self._eta(point) - eta) / np.ptp(self.family.table, axis=0).astype(eta.dtype)

        point = jax.lax.custom_root(compute_residual, near, _find_root, _solve_tangent)
        tolerance = jnp.finfo(eta.dtype).eps ** RESIDUAL_EXPONENT
        return nan_unless(jnp.abs(compute_residual(point)).max() < tolerance, point)


class _ChartFamily(ExponentialFamily):
    """What `ng.flow` needs of a family, for the signed probabilities of a chart."""

    charts = ("point",)
    _domain_error = "is not finite, or is a pole of the parametrisation"

    def __init__(self, chart: Chart) -> None:
        family = chart.family
        super().__init__(family.statistics, family.log_partition, dim=family.dim)
        self._equality_key = self._chart = chart

    def _from_chart(self, chart: str, point: Coordinates) -> Array:
        # There is no θ outside the model. The flow only tests this for finiteness.
        return self._chart._probabilities(point)

    def _fisher_solve(self, chart: str, point: Coordinates, vector: Array) -> Coordinates:
        return self._chart._inverse_fisher(point) @ vector


def _evaluate_within_sheet(
    chart: Chart, values: StateValues, start: Coordinates, point: Coordinates
) -> Scalar:
    """F, or NaN if det J has another sign than at `start`, so that no step crosses det J = 0."""
    jacobians = (jax.lax.stop_gradient(chart._jacobian(x)) for x in (start, point))
    start_sign, sign = (jnp.sign(jnp.linalg.det(jacobian)) for jacobian in jacobians)
    return nan_unless(sign == start_sign, chart._expectation(values, point))


def _find_root(function: Function, start: Coordinates) -> Coordinates:
    """Newton's method with a bounded step. The state is the point and the last relative step."""

    def try_step(state: tuple[Coordinates, Scalar], _: Scalar) -> tuple[tuple, BoolScalar]:
        point = state[0]
        step = -_solve_or_nan(jax.jacfwd(function)(point), function(point))
        length = jnp.abs(step).max() / (1 + jnp.abs(point).max())
        return (point + step / jnp.maximum(length / MAX_RELATIVE_STEP, 1), length), jnp.array(True)

    def should_continue(state: tuple[Coordinates, Scalar], _: BoolScalar) -> BoolScalar:
        return state[1] > jnp.finfo(start.dtype).eps

    initial = (start, jnp.ones((), start.dtype))
    return run_damped_newton(
        try_step, should_continue, initial, start.dtype, max_iterations=MAX_NEWTON_STEPS
    )[0]


def _solve_tangent(linear_map: Function, vector: Coordinates) -> Coordinates:
    return jnp.linalg.solve(jax.jacfwd(linear_map)(vector), vector)


def _solve_or_nan(matrix: Array, vector: Array) -> Array:
    solution = jnp.linalg.solve(matrix, vector)
    return nan_unless(jnp.isfinite(solution).all(), solution)
