"""The base class of the families on finitely many states, whose expectations are finite sums."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.linalg import nan_unless, solve_positive
from natgrad_jax._core.types import ArrayInput, BoolScalar, Scalar
from natgrad_jax._core.validation import as_float, require_finite
from natgrad_jax.families.exponential import ExponentialFamily, jit_method, jit_per_chart
from natgrad_jax.families.legendre import solve_legendre
from natgrad_jax.families.polytope import Polytope, compute_convex_hull
from natgrad_jax.families.types import (
    Coordinates,
    FisherMatrix,
    Outcomes,
    StateValues,
    StatisticsTable,
)

STATES_PER_BATCH = 2**12
MIN_PIVOT_EXPONENT = 0.75  # a relative Cholesky pivot below eps to this power is singular


class Discrete(ExponentialFamily, abc.ABC):
    """A family whose states can be enumerated."""

    _domain_error = (
        "is outside the family's domain, or too near its boundary for this dtype: θ must be "
        "finite, and η strictly inside the marginal polytope"
    )

    @property
    @abc.abstractmethod
    def table(self) -> StatisticsTable:
        """T(x), with one row for each state."""

    @property
    def states(self) -> Outcomes:
        """Every outcome, in the order of `table` and `probabilities`."""
        return self._states()

    def probabilities(self, theta: ArrayInput) -> StateValues:
        """The probability of each state."""
        return self._evaluate_checked("theta", theta, self._probabilities)

    def tabulate(self, f: Callable[[Array], Array] | ArrayInput) -> StateValues:
        """The value of f at each state. A vector of such values is validated and returned."""
        values = self._tabulate(jax.tree_util.Partial(f)) if callable(f) else as_float(f)
        if values.shape != (self._count_states(),):
            raise ValueError(
                f"f must give one number for each of {self._count_states():,} states, "
                f"got shape {values.shape}"
            )
        return require_finite(values, "f must be finite at every state", values)

    def polytope(self) -> Polytope:
        """The marginal polytope, whose interior is the set of all η."""
        return compute_convex_hull(self.table)

    @abc.abstractmethod
    def _count_states(self) -> int:
        """The number of states; raises `ValueError` above the enumeration limit."""

    @abc.abstractmethod
    def _get_outcome(self, index: Array) -> Outcomes:
        """The outcomes with these state indices."""

    @abc.abstractmethod
    def _get_state_index(self, x: Outcomes) -> Array:
        """The inverse of `_get_outcome`."""

    @abc.abstractmethod
    def _compute_logits(self, theta: Coordinates) -> StateValues:
        """θ·T(x) for each state."""

    @abc.abstractmethod
    def _compute_covariance(self, probabilities: StateValues) -> FisherMatrix:
        """Cov(T, T)."""

    @abc.abstractmethod
    def _get_statistic_ranges(self) -> np.ndarray:
        """The range of each statistic."""

    @jit_method
    def _states(self) -> Outcomes:
        return self._get_outcome(jnp.arange(self._count_states()))

    @jit_method
    def _tabulate(self, f: Callable[[Array], Array]) -> StateValues:
        def evaluate_state(index: Array) -> Array:
            return as_float(f(self._get_outcome(index)))

        return jax.lax.map(
            evaluate_state, jnp.arange(self._count_states()), batch_size=STATES_PER_BATCH
        )

    def _compute_enumerated_psi(self, theta: Coordinates) -> Scalar:
        return nan_unless(self._contains(theta), jax.nn.logsumexp(self._compute_logits(theta)))

    @jit_method
    def _probabilities(self, theta: Coordinates) -> StateValues:
        logits = self._compute_logits(theta)
        mode_index = jnp.argmax(logits)
        # The mode's logit is replaced by the constant 0, so that its rounding error does not enter
        # the small derivatives near a vertex.
        odds = jnp.exp(
            jnp.where(jnp.arange(logits.size) == mode_index, 0, logits - logits[mode_index])
        )
        return nan_unless(self._contains(theta), odds / odds.sum())

    def _sample_state_indices(
        self, key: Array, theta: Coordinates, shape: tuple[int, ...]
    ) -> Array:
        return jax.random.choice(key, self._count_states(), shape, p=self._probabilities(theta))

    @jit_method
    def _contains(self, theta: Coordinates) -> BoolScalar:
        return jnp.isfinite(theta).all()

    @jit_method
    def _to_theta(self, eta: Coordinates) -> Coordinates:
        def hessian(theta: Coordinates) -> FisherMatrix:
            return self._fisher("theta", theta)

        return solve_legendre(self._log_partition, hessian, eta, jnp.zeros_like(eta))

    @jit_per_chart
    def _to_chart(self, chart: str, theta: Coordinates) -> Coordinates:
        return self._to_eta(theta) if chart == "eta" else nan_unless(self._contains(theta), theta)

    def _fisher(self, chart: str, point: Coordinates) -> FisherMatrix:
        return self._compute_fisher_from_theta(
            chart, self._to_theta(point) if chart == "eta" else point
        )

    @jit_per_chart
    def _compute_fisher_from_theta(self, chart: str, theta: Coordinates) -> FisherMatrix:
        fisher = self._compute_covariance(self._probabilities(theta))
        if chart == "theta":
            return fisher
        return solve_positive(fisher, jnp.eye(self.dim, dtype=theta.dtype))

    @jit_per_chart
    def _fisher_product(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        if chart == "eta":
            return super()._fisher_product(chart, point, vector)
        p = self._probabilities(point)
        logits, pullback = jax.vjp(self._compute_logits, vector)
        logits -= logits[jnp.argmax(p)]
        return pullback(p * (logits - p @ logits))[0]

    @jit_per_chart
    def _fisher_solve(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        if chart == "eta":
            return self._fisher_product("theta", self._to_theta(point), vector)
        fisher = self._fisher("theta", point)
        ranges = self._get_statistic_ranges().astype(point.dtype)
        # Near a face, the normal variance is below the rounding error of the tangential one.
        pivots = (jnp.diag(jnp.linalg.cholesky(fisher)) / ranges) ** 2
        min_pivot = (
            jnp.finfo(point.dtype).eps ** MIN_PIVOT_EXPONENT * (jnp.diag(fisher) / ranges**2).max()
        )
        return nan_unless(pivots.min() > min_pivot, solve_positive(fisher, vector))
