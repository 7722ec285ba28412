"""A family p(x) = exp(θ·T(x) − ψ(θ)), with all of its geometry derived from ψ by autodiff."""

__lazy_modules__ = ["equinox"]

import functools
import math
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.keys import as_key
from natgrad_jax._core.linalg import jit_precise, nan_unless, solve_positive
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import ArrayInput, BoolScalar, Scalar
from natgrad_jax._core.validation import as_count, as_float, is_traced, require_finite
from natgrad_jax.families.legendre import find_interior_point, is_strictly_convex, solve_legendre
from natgrad_jax.families.types import Coordinates, FisherMatrix, Function, Outcomes, Sampler

# `jit_precise` for the methods of a family, which is a pytree. With `jit_per_chart`, the first
# argument after `self`, a chart or a shape, is static.
jit_method = functools.partial(jit_precise, static=())
jit_per_chart = functools.partial(jit_precise, static=(1,))


@jax.tree_util.register_pytree_node_class
class ExponentialFamily:
    """An exponential family, from its statistics T and its log-partition ψ.

    θ and η = E[T] are flat vectors. A point outside the family raises `ValueError` where its value
    is known, and gives NaN under `jit`, `vmap` or `grad`. Families are immutable and hashable.

    The public methods check their arguments and call the private method of the same name: the
    generic implementation, by autodiff. A subclass may override that with a closed form.

    Args:
        statistics: T(x), a vector, for one outcome x.
        log_partition: ψ(θ), a scalar.
        sample: `sample(key, theta, shape)`, outcomes with leading axes `shape`.
        negative_entropy: φ(η), the conjugate of ψ. Without it, φ comes from a Legendre solve.
        dim: The length of θ. With it, a point of another length raises `ValueError`.
        domain: Whether θ is valid. Needed only if the formula for ψ is finite outside the domain.
        interior: One valid θ, from which Legendre solves start. By default, the first valid
            one among some vectors of 0, 1 and −1.
        log_base: log h(x) in the density h(x)·exp(θ·T(x) − ψ(θ)): a function, or a number if it is
            constant. Only `log_prob` needs it, and raises without it.

    Examples:
        >>> family = ng.ExponentialFamily(lambda x: x[None], lambda theta: -jnp.log(-theta[0]))
        >>> family.to_eta([-2.0]).tolist(), family.fisher([-2.0]).tolist()
        ([0.5], [[0.25]])
    """

    charts: tuple[str, ...] = ("theta", "eta")
    _domain_error = "is outside the family's domain"
    _outcome_size = 1  # the numbers in one outcome
    _sampling_hint = ""  # appended to the error message for a non-finite Monte Carlo result

    def __init__(
        self,
        statistics: Function,
        log_partition: Function,
        sample: Sampler | None = None,
        negative_entropy: Function | None = None,
        *,
        dim: int | None = None,
        domain: Function | None = None,
        interior: ArrayInput | None = None,
        log_base: Function | float | None = None,
    ) -> None:
        for name, function in [("statistics", statistics), ("log_partition", log_partition)]:
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {function!r}")
        if not (log_base is None or callable(log_base) or isinstance(log_base, numbers.Real)):
            raise TypeError(f"log_base must be a function or a number, got {log_base!r}")
        self._statistics, self._psi, self._phi = statistics, log_partition, negative_entropy
        self._sampler, self._domain, self._log_base = sample, domain, log_base
        self._interior = None if interior is None else tuple(np.asarray(interior, float).tolist())
        self._dim = as_count("dim", dim) if dim is not None else None
        if self._interior is not None:
            self._dim = self._dim or len(self._interior)
        functions = (statistics, log_partition, sample, negative_entropy, domain, log_base)
        # Equal families share compiled programs. A subclass sets this to its own arguments.
        self._equality_key: Hashable = (functions, self._dim, self._interior)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple, Any]:
        """A family has no leaves, unless a subclass holds arrays that must not recompile it."""
        return (), self

    @classmethod
    def tree_unflatten(cls, family: Any, children: tuple) -> "ExponentialFamily":
        """The inverse of `tree_flatten`."""
        return family

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._equality_key == other._equality_key

    def __hash__(self) -> int:
        return hash((type(self), self._equality_key))

    @property
    def dim(self) -> int:
        """The length of θ and of η."""
        if self._dim is None:
            raise AttributeError("dim is unknown: pass dim= to ExponentialFamily")
        return self._dim

    def statistics(self, x: ArrayInput) -> Array:
        """T(x)."""
        return self._compute_statistics(jnp.asarray(x))

    def contains(self, theta: ArrayInput) -> BoolScalar:
        """Whether θ is in the family's domain."""
        return self._contains(self.as_point(theta, "theta"))

    def log_partition(self, theta: ArrayInput) -> Scalar:
        """ψ(θ)."""
        return self._evaluate_checked("theta", theta, self._log_partition)

    def negative_entropy(self, eta: ArrayInput) -> Scalar:
        """φ(η), the conjugate of ψ."""
        return self._evaluate_checked("eta", eta, self._negative_entropy)

    def to_eta(self, theta: ArrayInput) -> Coordinates:
        """η = ∇ψ(θ)."""
        return self._evaluate_checked("theta", theta, self._to_eta)

    def to_theta(self, eta: ArrayInput) -> Coordinates:
        """θ = ∇φ(η)."""
        return self._evaluate_checked("eta", eta, self._to_theta)

    def to_chart(self, theta: ArrayInput, chart: str) -> Coordinates:
        """The coordinates of θ in one of `charts`."""
        return self._evaluate_checked(
            "theta", theta, functools.partial(self._to_chart, self.as_chart(chart))
        )

    def from_chart(self, point: ArrayInput, chart: str) -> Coordinates:
        """θ for a point given in one of `charts`."""
        return self._evaluate_checked(
            chart, point, functools.partial(self._from_chart, self.as_chart(chart))
        )

    def fisher(
        self,
        point: ArrayInput,
        chart: str = "theta",
        *,
        key: int | Array | None = None,
        samples: int = 4096,
    ) -> FisherMatrix:
        """The Fisher matrix at a point of `chart`: Hess ψ for θ and Hess φ for η.

        With a `key` it is estimated without ψ, as the covariance of T over `samples` draws.
        """
        dim = self.as_point(point, self.as_chart(chart)).size
        require_memory(32 * dim**2, f"A Fisher matrix of {dim:,} rows", "Use fisher_solve.")
        if key is None:
            return self._evaluate_checked(chart, point, functools.partial(self._fisher, chart))
        if chart != "theta":
            raise ValueError(f'a Fisher matrix is estimated only in chart "theta", got {chart!r}')
        samples = as_count("samples", samples, 2)
        require_statistics_memory(samples, dim)
        theta = self.to_chart(point, "theta")
        covariance = self._estimate_covariance(samples, as_key(key), theta)
        return require_finite(covariance, f"the estimate is not finite{self._sampling_hint}", theta)

    def fisher_product(
        self, point: ArrayInput, vector: ArrayInput, chart: str = "theta"
    ) -> Coordinates:
        """Fisher·vector, without the matrix."""
        return self._apply_checked(self._fisher_product, point, vector, chart)

    def fisher_solve(
        self, point: ArrayInput, vector: ArrayInput, chart: str = "theta"
    ) -> Coordinates:
        """Fisher⁻¹·vector: it converts a vanilla gradient to the natural gradient."""
        return self._apply_checked(self._fisher_solve, point, vector, chart)

    def log_prob(self, theta: ArrayInput, x: ArrayInput) -> Array:
        """The log-density log h(x) + θ·T(x) − ψ(θ)."""
        self.log_partition(theta)
        return self._log_prob(self.as_point(theta, "theta"), jnp.asarray(x))

    def kl(self, theta1: ArrayInput, theta2: ArrayInput) -> Scalar:
        """KL(p₁‖p₂)."""
        theta1, theta2 = self.as_point(theta1, "theta1"), self.as_point(theta2, "theta2")
        message = f"theta1 or theta2 {self._domain_error}"
        return require_finite(self._kl(theta1, theta2), message, (theta1, theta2))

    def sample(self, key: int | Array, theta: ArrayInput, shape: int | tuple = ()) -> Outcomes:
        """Independent outcomes, with leading axes `shape`.

        An integer cannot be NaN, so a family of integers raises at run time for an invalid θ
        under `jit` or `vmap`.
        """
        shape = tuple(as_count("shape", size, 0) for size in np.atleast_1d(shape).tolist())
        size = math.prod(shape) * self._outcome_size
        require_memory(24 * size, f"A sample of {size:,} numbers", "Use a smaller shape.")
        theta = self.to_chart(theta, "theta")
        outcomes = self._sample(shape, as_key(key), theta)
        if jnp.issubdtype(outcomes.dtype, jnp.inexact):
            return require_finite(outcomes, f"the sample is not finite{self._sampling_hint}", theta)
        if not is_traced(theta):
            return outcomes
        return equinox.error_if(outcomes, ~jnp.isfinite(theta).all(), f"theta {self._domain_error}")

    def as_chart(self, chart: str) -> str:
        """Validate the name of a chart."""
        if chart not in self.charts:
            raise ValueError(f"chart must be one of {self.charts}, got {chart!r}")
        return chart

    def as_point(self, point: ArrayInput, name: str) -> Coordinates:
        """Convert the argument called `name` to a flat floating vector of the family's length."""
        if not isinstance(point, jax.Array) or point.weak_type or point.dtype.kind != "f":
            point = as_float(point)
        point = point if point.ndim else point[None]
        expected = (self._dim or point.size,)
        if point.shape != expected:
            raise ValueError(f"{name} must have shape {expected}, got {point.shape}")
        return point

    def _evaluate_checked(self, name: str, point: ArrayInput, function: Function) -> Array:
        point = self.as_point(point, name)
        return require_finite(function(point), f"{name} {self._domain_error}", point)

    def _apply_checked(
        self, operator: Callable, point: ArrayInput, vector: ArrayInput, chart: str
    ) -> Coordinates:
        point, vector = self.as_point(point, self.as_chart(chart)), self.as_point(vector, "vector")
        if vector.shape != point.shape:
            raise ValueError(f"vector must have shape {point.shape}, got {vector.shape}")
        vector = vector if vector.dtype == point.dtype else vector.astype(point.dtype)
        result = operator(chart, point, vector)
        require_finite(vector, "vector must be finite", vector)
        return require_finite(result, f"{chart} {self._domain_error}", point)

    @jit_method
    def _compute_statistics(self, x: Array) -> Coordinates:
        return jnp.atleast_1d(as_float(self._statistics(x)))

    @jit_per_chart
    def _estimate_covariance(self, samples: int, key: Array, theta: Coordinates) -> FisherMatrix:
        statistics = jax.vmap(self._compute_statistics)(self._sample((samples,), key, theta))
        covariance = jnp.atleast_2d(jnp.cov(statistics, rowvar=False)).astype(theta.dtype)
        return nan_unless(jnp.isfinite(theta).all(), covariance)

    @jit_method
    def _contains(self, theta: Coordinates) -> BoolScalar:
        return is_strictly_convex(self._log_partition, theta)

    @jit_method
    def _log_partition(self, theta: Coordinates) -> Scalar:
        value = jnp.reshape(self._psi(theta), ()).astype(theta.dtype)
        if self._domain is None:
            return value
        return nan_unless(jnp.all(self._domain(theta)), value)

    def _negative_entropy(self, eta: Coordinates) -> Scalar:
        # Not jitted as a whole, so that it reuses the compiled Legendre solve of `_to_theta`.
        return self._evaluate_conjugate(eta, self._to_theta(eta) if self._phi is None else None)

    @jit_method
    def _evaluate_conjugate(self, eta: Coordinates, theta: Coordinates) -> Scalar:
        if self._phi is not None:
            return jnp.reshape(self._phi(eta), ()).astype(eta.dtype)
        return theta @ eta - self._log_partition(theta)

    @jit_method
    def _to_eta(self, theta: Coordinates) -> Coordinates:
        return _compute_gradient(self._log_partition, theta)

    @jit_method
    def _to_theta(self, eta: Coordinates) -> Coordinates:
        if self._phi is not None:
            return _compute_gradient(self._negative_entropy, eta)
        psi = self._log_partition
        return solve_legendre(psi, jax.hessian(psi), eta, self._find_interior_point(eta))

    def _find_interior_point(self, template: Coordinates) -> Coordinates:
        if self._interior is None:
            return find_interior_point(self._contains, template)
        return jnp.asarray(self._interior, template.dtype)

    @jit_per_chart
    def _to_chart(self, chart: str, theta: Coordinates) -> Coordinates:
        if chart == "eta":
            return self._to_eta(theta)
        return nan_unless(jnp.isfinite(self._log_partition(theta)), theta)

    def _from_chart(self, chart: str, point: Coordinates) -> Coordinates:
        return self._to_theta(point) if chart == "eta" else self._to_chart("theta", point)

    @jit_per_chart
    def _fisher(self, chart: str, point: Coordinates) -> FisherMatrix:
        if chart == "theta":
            return jax.jacfwd(self._to_eta)(point)
        if chart == "eta":
            return jax.jacfwd(self._to_theta)(point)
        jacobian = jax.jacfwd(functools.partial(self._from_chart, chart))(point)
        return jacobian.T @ self._fisher("theta", self._from_chart(chart, point)) @ jacobian

    @jit_per_chart
    def _fisher_product(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        if chart in ("theta", "eta"):
            to_dual = self._to_eta if chart == "theta" else self._to_theta
            return jax.jvp(to_dual, (point,), (vector,))[1]
        theta, pushforward = jax.linearize(functools.partial(self._from_chart, chart), point)
        product = self._fisher_product("theta", theta, pushforward(vector))
        return jax.linear_transpose(pushforward, point)(product)[0]

    @jit_per_chart
    def _fisher_solve(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        # Hess ψ and Hess φ are each other's inverse, so one product replaces a solve.
        if chart == "eta":
            return jax.jvp(self._to_eta, (self._to_theta(point),), (vector,))[1]
        if chart == "theta":
            if self._phi is None:
                return solve_positive(self._fisher("theta", point), vector)
            return jax.jvp(self._to_theta, (self._to_eta(point),), (vector,))[1]
        theta = self._from_chart(chart, point)
        _, pushforward = jax.linearize(functools.partial(self._to_chart, chart), theta)
        (cotangent,) = jax.linear_transpose(pushforward, theta)(vector)
        return pushforward(self._fisher_solve("theta", theta, cotangent))

    @jit_method
    def _log_prob(self, theta: Coordinates, x: Array) -> Array:
        if self._log_base is None:
            raise ValueError(
                "log_prob needs the base measure h of the density h(x)·exp(θ·T(x) − ψ(θ)), got "
                "log_base=None: pass log_base= to ExponentialFamily, 0 if h is 1"
            )
        log_base = self._log_base(x) if callable(self._log_base) else self._log_base
        logit = self._compute_statistics(x).astype(theta.dtype) @ theta
        # Outside the support T may be NaN.
        return jnp.where(log_base == -jnp.inf, 0, logit) + log_base - self._log_partition(theta)

    @jit_method
    def _kl(self, theta1: Coordinates, theta2: Coordinates) -> Scalar:
        psi_difference = self._log_partition(theta2) - self._log_partition(theta1)
        return psi_difference - (theta2 - theta1) @ self._to_eta(theta1)

    @jit_per_chart
    def _sample(self, shape: tuple[int, ...], key: Array, theta: Coordinates) -> Outcomes:
        """Outcomes without validation. Integer outcomes are arbitrary for an invalid θ."""
        if self._sampler is None:
            raise ValueError("this family has no sampler: pass sample= to ExponentialFamily")
        return self._sampler(key, theta, shape)


def as_family(family: Any) -> ExponentialFamily:
    """Validate the argument `family`."""
    if not isinstance(family, ExponentialFamily):
        raise TypeError(f"family must be an ExponentialFamily, such as Gaussian(2), got {family!r}")
    return family


def as_outcome_vectors(x: ArrayInput, n: int) -> Float[Array, "*batch n"]:
    """Validate the argument `x`: one floating vector of length `n`, or an array of them."""
    x = jnp.atleast_1d(as_float(x))
    if x.shape[-1] != n:
        raise ValueError(f"x must have a last axis of length {n}, got shape {x.shape}")
    return x


def log_indicator(is_in_support: Array) -> Array:
    """The `log_base` of a measure that is 1 on its support."""
    return jnp.where(is_in_support, 0, -jnp.inf)


def require_statistics_memory(sample_count: int, dim: int) -> None:
    """Raise if the `dim` statistics of `sample_count` samples exceed the memory limit."""
    description = f"A table of {dim:,} statistics for samples={sample_count:,}"
    require_memory(16 * sample_count * dim, description, "Use fewer samples.")


def _compute_gradient(potential: Function, point: Coordinates) -> Coordinates:
    # Outside the domain the derivative can be finite where the value is NaN, as for log(x).
    value, gradient = jax.value_and_grad(potential)(point)
    return nan_unless(jnp.isfinite(value), gradient)
