"""Stochastic relaxation on `Finite` and `Binary` families, by enumeration or in closed form."""

import abc
import math
from collections.abc import Collection
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from natgrad_jax._core.linalg import matmul, solve_positive
from natgrad_jax._core.types import (
    BoolScalar,
    Points,
    PyTree,
    Scalar,
    Values,
    Vector,
    static,
)
from natgrad_jax.families import Binary, Finite
from natgrad_jax.families.types import Coordinates, Outcomes
from natgrad_jax.methods.base import (
    Feedback,
)
from natgrad_jax.methods.sr.base import SR, derive_default_key

DRIFT_VARIANCE = 0.05  # that sampling error adds to each entry of θ over a run (genetic drift)
MAX_DISCRETE_RATE = 0.2
EXTRA_POPSIZE = 16
MIN_INITIAL_SCALE = 0.05  # so that no variable starts with probability 1
RECENTERED_SCALE = 0.5
MAX_STEP_KL = 1


class DiscreteSR(SR):
    """Ties are common on a finite set, and a collapsed distribution never recovers."""

    family: Binary | Finite = static()

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        self._require_support(features)
        self._require_size(n, self.family.n if isinstance(self.family, Binary) else 1)
        self._require_population_memory(n, dtype)

    def _get_default_popsize(self, dim: int) -> int:
        return super()._get_default_popsize(dim) + EXTRA_POPSIZE

    def _get_default_rate(self, dim: int, mu_eff: float) -> float:
        # The path from the uniform distribution to a vertex has a Fisher length of about √dim.
        return min(DRIFT_VARIANCE * mu_eff / math.sqrt(dim), MAX_DISCRETE_RATE)

    def _get_utilities(self, popsize: int) -> np.ndarray:
        """Normal scores, in which a sum of many terms is nearly linear."""
        levels = (np.arange(popsize) + 0.5) / popsize
        return -np.array([NormalDist().inv_cdf(level) for level in levels]) / popsize

    def _assign_by_rank(self, utilities: np.ndarray, values: Values, dtype: np.dtype) -> Values:
        """Tied values get the mean of their utilities, so that ties add no variance."""
        cumulative = jnp.asarray(np.append(0, np.cumsum(utilities)), dtype)
        sorted_values = jnp.sort(values)
        start, stop = (jnp.searchsorted(sorted_values, values, side) for side in ("left", "right"))
        return (cumulative[stop] - cumulative[start]) / (stop - start).astype(dtype)

    def _init_binary_theta(self, mean: Vector, scale: Vector) -> Coordinates:
        """θ of independent variables with the signs of `mean` and these standard deviations."""
        fields = jnp.arctanh(jnp.sign(mean) * _compute_bias(scale))
        return jnp.pad(fields, (0, self.family.dim - len(mean)))

    @abc.abstractmethod
    def _compute_moments(self, state: PyTree) -> tuple[Vector, Vector]:
        """The mean and the variance of x."""

    def mean(self, state: PyTree) -> Vector:
        return self._compute_moments(state)[0]

    def scale(self, state: PyTree) -> Vector:
        return jnp.sqrt(self._compute_moments(state)[1])

    def recenter(self, state: PyTree, mean: Vector) -> PyTree:
        return self.restart(state, mean, jnp.full_like(mean, RECENTERED_SCALE))

    def include(self, state: PyTree, point: Vector, value: Scalar, is_best: BoolScalar) -> PyTree:
        return optax.tree.where(is_best, self.recenter(state, point), state)


class EnumeratedSR(DiscreteSR):
    """The exact Fisher matrix, in either chart. The state is θ."""

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        self._require_fisher_memory(n, dtype)
        super().check(n, dtype, features)

    def _get_default_popsize(self, dim: int) -> int:
        # In a saturated family, a state that is not sampled early is never found.
        return super()._get_default_popsize(dim) + dim

    def init(self, mean: Vector, scale: Vector) -> Coordinates:
        family = self.family
        if isinstance(family, Binary):
            return self._init_binary_theta(mean, scale)
        # States are unordered, so start from a mixture of x0 and the uniform distribution.
        bias = _compute_bias(scale[0])
        weights = bias * (family.states == mean[0]) + (1 - bias) / len(family.table)
        return family.to_theta(matmul(weights / weights.sum(), family.table.astype(mean.dtype)))

    def ask(self, state: Coordinates, key: Array) -> tuple[Points, Outcomes]:
        popsize = self.population(1)
        outcomes = self.family._sample((popsize,), derive_default_key(key), state)
        return outcomes.reshape(popsize, -1).astype(state.dtype), outcomes

    def tell(self, state: Coordinates, sample: Outcomes, feedback: Feedback) -> Coordinates:
        return self._update_theta(state, sample, feedback)

    def _solve_fisher(self, theta: Coordinates, vector: Coordinates) -> Coordinates:
        # A small ridge lets the search continue along a face of the marginal polytope.
        fisher = self.family.fisher(theta)
        squared_ranges = self.family._get_statistic_ranges().astype(theta.dtype) ** 2
        ridge = jnp.sqrt(jnp.finfo(theta.dtype).eps) * (jnp.diag(fisher) / squared_ranges).max()
        return solve_positive(fisher + ridge * jnp.diag(squared_ranges), vector)

    def _is_acceptable(self, theta: Coordinates, trial: Coordinates) -> BoolScalar:
        # The Fisher norm does not bound the mass that moves to a state of tiny probability.
        return self.family.kl(trial, theta) < MAX_STEP_KL

    def _compute_moments(self, state: Coordinates) -> tuple[Vector, Vector]:
        probabilities = self.family.probabilities(state)
        states = self.family.states.reshape(len(probabilities), -1).astype(probabilities.dtype)
        mean = matmul(probabilities, states)
        return mean, matmul(probabilities, (states - mean[None]) ** 2)


class IndependentSR(DiscreteSR):
    """Binary variables without interactions, whose Fisher matrix is diagonal. The state is θ."""

    def init(self, mean: Vector, scale: Vector) -> Coordinates:
        return self._init_binary_theta(mean, scale)

    def ask(self, state: Coordinates, key: Array) -> tuple[Points, Points]:
        points = sample_spins(key, state, self.population(len(state)))
        return points, points

    def tell(self, state: Coordinates, sample: Points, feedback: Feedback) -> Coordinates:
        eta_step = matmul(self._compute_weights(feedback), sample)
        # The margin leaves each variable a flip probability of about 1/n, so that it can recover.
        max_eta = 1 - 2 / (len(state) + 4)
        if self.chart == "eta":
            return jnp.arctanh(jnp.clip(jnp.tanh(state) + eta_step, -max_eta, max_eta))
        theta = state + jnp.clip(self._solve_fisher(state, eta_step), -1, 1)
        return jnp.clip(theta, -math.atanh(max_eta), math.atanh(max_eta))

    def _compute_moments(self, state: Coordinates) -> tuple[Vector, Vector]:
        return jnp.tanh(state), jnp.cosh(state) ** -2


def sample_spins(key: Array, theta: Vector, popsize: int) -> Points:
    """Independent ±1 variables with the means tanh(θ)."""
    noise = jax.random.uniform(key, (popsize, len(theta)), jnp.float32, -1, 1)
    return jnp.where(noise < jnp.tanh(theta).astype(jnp.float32)[None], 1, -1).astype(theta.dtype)


def _compute_bias(scale: Array) -> Array:
    """|E[x]| for a ±1 variable with this standard deviation; 0 if `scale` is at least 1."""
    return jnp.sqrt(1 - jnp.clip(scale, MIN_INITIAL_SCALE, 1) ** 2)
