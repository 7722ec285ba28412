"""The stochastic relaxation F = E[f] of an objective."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.keys import as_key
from natgrad_jax._core.linalg import jit_precise, nan_unless
from natgrad_jax._core.types import ArrayInput, Scalar
from natgrad_jax._core.validation import as_count, as_float, is_traced
from natgrad_jax.families import Binary, ExponentialFamily, Gaussian
from natgrad_jax.families.discrete import Discrete
from natgrad_jax.families.exponential import as_family, require_statistics_memory
from natgrad_jax.families.types import Coordinates, Outcomes
from natgrad_jax.gradients.polynomial import Polynomial

type Objective = Callable[[Array], Array]

DEFAULT_SAMPLES = 4096


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["f", "key"],
    meta_fields=["family", "chart", "samples"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Relaxation:
    """F as a function of a point. A pytree, so that equal models share one compiled program."""

    f: Any  # a polynomial, a table of values or, with a key, a function
    key: Array | None
    family: ExponentialFamily
    chart: str
    samples: int

    def __call__(self, point: ArrayInput) -> Scalar:
        point = self.family.as_point(point, self.chart)
        value = _compute_expectation(self, point)
        return require_defined(value, self.family, self.chart, point, "E[f] is not finite")

    def standard_error(self, point: ArrayInput) -> Scalar:
        """The estimated standard error of `F(point)`: 0 if F is exact."""
        point = self.family.as_point(point, self.chart)
        error = _estimate_standard_error(self, point)
        return require_defined(error, self.family, self.chart, point, "Var(f) is not finite")


def relax(
    f: Objective | ArrayInput,
    family: ExponentialFamily,
    chart: str = "theta",
    *,
    key: int | Array | None = None,
    samples: int | None = None,
) -> Relaxation:
    """The stochastic relaxation F(point) = E[f(x)], with x drawn from the family at that point.

    F is exact for a `Polynomial` under a `Gaussian` or independent `Binary` variables, and for any
    f on states that can be enumerated. With a `key` it is a Monte Carlo mean, and its gradient is
    the unbiased sample estimate of Cov(f, T), which needs no derivative of f.
    `F.standard_error(point)` estimates the error of that mean from the same samples.

    Args:
        f: A function of one outcome or, for a finite family, its value at each state.
        family: The distributions over outcomes.
        chart: The coordinates in which F takes its point.
        key: A seed or a JAX key, for Monte Carlo. F uses the same random numbers at every point.
        samples: The number of samples, 4096 by default.

    Examples:
        >>> F = ng.relax(ng.Polynomial([4], [1]), ng.Gaussian(1), "mean_cov")
        >>> F([0.0, 2.0]).item()  # 3σ⁴
        12.0
    """
    chart = as_family(family).as_chart(chart)
    if isinstance(f, Polynomial) and isinstance(family, Gaussian | Binary) and f.n != family.n:
        raise ValueError(f"f has {f.n} variables, but family has {family.n}")
    if key is not None:
        if not callable(f):
            raise TypeError(f"with key=, f must be a function (a table needs no key), got {f!r}")
        samples = as_count("samples", DEFAULT_SAMPLES if samples is None else samples, 2)
        return Relaxation(as_pytree(f), as_key(key), family, chart, samples)
    if samples is not None:
        raise ValueError(f"samples={samples} needs key=, the seed of the Monte Carlo estimate")
    is_independent = isinstance(family, Binary) and not family.interactions
    if isinstance(f, Polynomial) and (is_independent or isinstance(family, Gaussian)):
        return Relaxation(
            f._reduce_to_multilinear() if is_independent else f, None, family, chart, 0
        )
    if isinstance(family, Discrete):
        return Relaxation(family.tabulate(f), None, family, chart, 0)
    raise ValueError(
        "E[f] is exact only for a Polynomial under a Gaussian and for finite families, got "
        f"f={f!r} and family={family!r}. Pass key= for a Monte Carlo estimate."
    )


def as_pytree(function: Callable) -> Callable:
    """Wrap `function` as a pytree, so that it can be an argument of a jitted function."""
    if isinstance(function, Relaxation | Polynomial | jax.tree_util.Partial):
        return function
    return jax.tree_util.Partial(function)


def as_relaxed(F: Callable, family: ExponentialFamily, chart: str) -> Callable:
    """Convert F to a pytree. A `Relaxation` must have the given `family` and `chart`."""
    as_family(family).as_chart(chart)
    if isinstance(F, Polynomial) or not callable(F):
        raise TypeError(f"F must be a function of a point, such as relax(f, family), got {F!r}")
    if isinstance(F, Relaxation) and F.chart != chart:
        raise ValueError(f"F was relaxed in the chart {F.chart!r}, but chart is {chart!r}")
    if isinstance(F, Relaxation) and F.family != family:
        raise ValueError(f"F was relaxed on {F.family!r}, but family is {family!r}")
    return as_pytree(F)


def require_defined(
    result: Array, family: ExponentialFamily, chart: str, point: Coordinates, message: str
) -> Array:
    """Raise for a concrete NaN or infinity: the domain error of `point`, or else `message`."""
    if is_traced(result) or np.isfinite(np.asarray(result)).all():
        return result
    family.from_chart(point, chart)
    raise ValueError(f"{message} at {chart}={point}{family._sampling_hint}")


@functools.partial(jit_precise, static=())
def _compute_expectation(F: Relaxation, point: Coordinates) -> Scalar:
    family, f = F.family, F.f
    if F.key is not None:
        return _estimate_expectation(F, family._from_chart(F.chart, point))
    if isinstance(family, Gaussian):
        mean, cov, _ = family._decode(F.chart, point)
        value = f._compute_gaussian_expectation(family, mean, cov)
        return nan_unless(jnp.isfinite(mean[0]), value)
    theta = family._from_chart(F.chart, point)
    if isinstance(f, Polynomial):
        return nan_unless(family._contains(theta), f(family._to_eta(theta)))
    assert isinstance(family, Discrete)
    return family._probabilities(theta) @ f.astype(point.dtype)


@functools.partial(jit_precise, static=())
def _estimate_standard_error(F: Relaxation, point: Coordinates) -> Scalar:
    theta = F.family._from_chart(F.chart, point)
    if F.key is None:
        return nan_unless(jnp.isfinite(theta).all(), jnp.zeros((), theta.dtype))
    outcomes, values = sample_objective(F, theta)
    weights = _compute_importance_weights(F.family, outcomes, theta)
    return jnp.sqrt(weights @ (values - weights @ values) ** 2 / (F.samples - 1))


def sample_objective(
    F: Relaxation, theta: Coordinates
) -> tuple[Outcomes, Float[Array, " samples"]]:
    """The samples of a Monte Carlo relaxation at θ, and the value of f at each."""
    require_statistics_memory(F.samples, theta.size)
    assert F.key is not None
    outcomes = F.family._sample((F.samples,), F.key, jax.lax.stop_gradient(theta))
    return outcomes, evaluate_objective(F.f, outcomes).astype(theta.dtype)


@functools.partial(jit_precise, static=())
def evaluate_objective(f: Objective, outcomes: Outcomes) -> Float[Array, " samples"]:
    """The value of f at each outcome."""
    values = as_float(jax.vmap(f)(outcomes))
    if values.size != len(outcomes):
        raise ValueError(f"f must return one number, got shape {values.shape[1:]}")
    return values.ravel()


def _estimate_expectation(F: Relaxation, theta: Coordinates) -> Scalar:
    outcomes, values = sample_objective(F, theta)
    weights = _compute_importance_weights(F.family, outcomes, theta)
    return values.mean() + weights @ (values - values.mean()) * F.samples / (F.samples - 1)


def _compute_importance_weights(
    family: ExponentialFamily, outcomes: Outcomes, theta: Coordinates
) -> Float[Array, " samples"]:
    """Self-normalised weights: uniform in value, with the score as their derivative."""
    statistics = jax.vmap(family.statistics)(outcomes).astype(theta.dtype)
    statistics -= statistics.mean(axis=0, keepdims=True)
    return jax.nn.softmax(statistics @ (theta - jax.lax.stop_gradient(theta)))
