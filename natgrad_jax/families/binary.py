"""Families on {+1, −1}ⁿ whose statistics are products of variables."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.linalg import nan_unless
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import ArrayInput, Scalar
from natgrad_jax._core.validation import as_count, as_float, is_traced
from natgrad_jax.families.discrete import Discrete
from natgrad_jax.families.exponential import as_outcome_vectors, jit_method, jit_per_chart
from natgrad_jax.families.gibbs_sampler import Schedule, make_schedule, sample_until_mixed
from natgrad_jax.families.hadamard import apply_hadamard, decode_spins
from natgrad_jax.families.indices import as_groups, pad_rows
from natgrad_jax.families.polytope import Polytope, require_hull_memory
from natgrad_jax.families.types import (
    Coordinates,
    FisherMatrix,
    Outcomes,
    StateValues,
    StatisticsTable,
)

MAX_ENUMERATED_VARIABLES = 20


@jax.custom_jvp
def _tanh(theta: Coordinates) -> Coordinates:
    """tanh, with a derivative that is accurate where 1 − tanh² cancels."""
    return jnp.tanh(theta)


_tanh.defjvps(lambda tangent, _, theta: tangent / jnp.cosh(theta) ** 2)


class Binary(Discrete):
    """n variables that are ±1, with the statistics xᵢ and then one product for each interaction.

    Up to 20 variables everything is exact, by enumeration and the fast Walsh transform, and
    without interactions it is exact at any size. Otherwise `sample` runs a Gibbs sampler,
    `fisher(theta, key=…)` is an estimate, and the methods that need ψ raise `ValueError`.

    Args:
        n: The number of variables.
        interactions: Tuples of two or more variables, in the order that θ lists them. A repeated
            tuple, in any order, counts once.
        sweeps: The initial length of a Gibbs chain. It is doubled, up to four times, until the
            chains mix.
        max_r_hat: The chains have mixed if the Gelman–Rubin R̂ of every statistic is at most this.
            If they never do, sampling raises `ValueError`, or gives NaN under `jit`. `math.inf`
            accepts the first chains, whose samples may then be biased.

    Examples:
        >>> ng.Binary(3, [(0, 1), (0, 1, 2)]).statistics([1, -1, -1]).tolist()
        [1.0, -1.0, -1.0, -1.0, 1.0]
    """

    def __init__(
        self, n: int, interactions: ArrayInput = (), *, sweeps: int = 200, max_r_hat: float = 1.2
    ) -> None:
        self._outcome_size = n = as_count("n", n)
        self._interactions = as_groups("interactions", interactions, n)
        self._sweeps = as_count("sweeps", sweeps)
        if not isinstance(max_r_hat, numbers.Real) or not max_r_hat > 1:
            raise ValueError(f"max_r_hat must be a number above 1, got {max_r_hat!r}")
        self._max_r_hat: float = float(max_r_hat)
        if not self.exact:
            self._sampling_hint = (
                f": the Gibbs chains may not have mixed. Increase sweeps={sweeps}, or "
                f"max_r_hat={max_r_hat} to accept biased samples"
            )
        self._interaction_indices: np.ndarray = pad_rows(list(self._interactions), n)
        dim = n + len(self._interactions)
        super().__init__(
            self._compute_products, self._compute_psi, self._sample_outcomes, dim=dim, log_base=0
        )
        indices = self._interaction_indices
        self._equality_key = (n, indices.shape, indices.tobytes(), self._sweeps, self._max_r_hat)

    def __repr__(self) -> str:
        return f"Binary({self.n}, {len(self.interactions)} interactions)"

    @property
    def n(self) -> int:
        """The number of variables."""
        return self._outcome_size

    @property
    def interactions(self) -> tuple[tuple[int, ...], ...]:
        """The variables of each product, in the order of θ."""
        return self._interactions

    @property
    def exact(self) -> bool:
        """Whether ψ, η, the Fisher matrix and the sampler are exact."""
        return self.n <= MAX_ENUMERATED_VARIABLES or not self.interactions

    @property
    def table(self) -> StatisticsTable:
        """T(x), with one row for each state."""
        description = f"The table of {self!r}"
        require_memory(16 * self._count_states() * self.dim, description, "Use fewer interactions.")
        return (-1.0) ** np.bitwise_count(
            np.arange(self._count_states())[:, None] & self._get_bit_masks()
        )

    def statistics(self, x: ArrayInput) -> Array:
        """T(x), for a ±1 vector or an array of them."""
        return super().statistics(_as_spins(x))

    def log_prob(self, theta: ArrayInput, x: ArrayInput) -> Array:
        """The log-probability of a ±1 vector or an array of them."""
        return super().log_prob(theta, _as_spins(x))

    def polytope(self) -> Polytope:
        """The marginal polytope, whose interior is the set of all η."""
        if not self.interactions and self.n > 2:
            return Polytope(self.table, np.kron([[1], [-1]], np.eye(self.n)), np.ones(2 * self.n))
        require_hull_memory(self._count_states(), self.dim)
        return super().polytope()

    def _count_states(self) -> int:
        if self.n > MAX_ENUMERATED_VARIABLES:
            raise ValueError(
                f"the 2**{self.n} states of {self!r} are too many to enumerate (the limit is "
                f"2**{MAX_ENUMERATED_VARIABLES}). Estimate from samples: sample, "
                "fisher(theta, key=…), relax(…, key=…), fit_natural_grad and sr work at any size."
            )
        return 2**self.n

    def _get_bit_masks(self) -> np.ndarray:
        """The multi-index of each statistic, as a bit mask."""
        bits = np.append(2 ** np.arange(self.n)[::-1], 0)
        return np.concatenate([bits[:-1], bits[self._interaction_indices].sum(axis=1)])

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return make_schedule(self.n, self.interactions)

    def _compute_products(self, x: Outcomes) -> Array:
        x = as_outcome_vectors(x, self.n)
        x = nan_unless(jnp.abs(x) == 1, x)
        extended = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
        return jnp.concatenate([x, extended[..., self._interaction_indices].prod(axis=-1)], axis=-1)

    def _get_outcome(self, index: Array) -> Outcomes:
        return as_float(decode_spins(index, self.n))

    def _get_state_index(self, x: Outcomes) -> Array:
        return (x < 0).astype(int) @ self._get_bit_masks()[: self.n]

    def _get_statistic_ranges(self) -> np.ndarray:
        return np.full(self.dim, 2.0)

    def _compute_logits(self, theta: Coordinates) -> StateValues:
        return apply_hadamard(
            jnp.zeros(self._count_states(), theta.dtype).at[self._get_bit_masks()].set(theta)
        )

    def _compute_covariance(self, probabilities: StateValues) -> FisherMatrix:
        # xᵏxˡ is x to the power k xor l. Moments about the mode avoid cancellation.
        mode_index, masks = jnp.argmax(probabilities), jnp.asarray(self._get_bit_masks())
        moments = apply_hadamard(probabilities.at[mode_index].set(0))
        mode = self._compute_products(decode_spins(mode_index, self.n).astype(moments.dtype))
        mean_offset = moments[masks] - mode * moments[0]
        second_moments = moments[masks[:, None] ^ masks[None]] - jnp.outer(mode, moments[masks])
        return second_moments - jnp.outer(mean_offset, mode + mean_offset)

    def _compute_psi(self, theta: Coordinates) -> Scalar:
        if self.interactions:
            return self._compute_enumerated_psi(theta)
        return nan_unless(self._contains(theta), jnp.logaddexp(theta, -theta).sum())

    def _sample_outcomes(self, key: Array, theta: Coordinates, shape: tuple[int, ...]) -> Outcomes:
        if not self.interactions:
            noise = jax.random.uniform(key, (math.prod(shape), self.n), theta.dtype, -1, 1)
            x = jnp.where(noise < jnp.tanh(theta)[None], 1, -1)
        elif self.exact:
            x = decode_spins(self._sample_state_indices(key, theta, shape), self.n)
        else:
            count, settings = math.prod(shape), (self._sweeps, self._max_r_hat)
            x = sample_until_mixed(self._schedule, key, theta, count, *settings)
        return nan_unless(self._contains(theta), x.reshape(*shape, self.n).astype(theta.dtype))

    @jit_method
    def _probabilities(self, theta: Coordinates) -> StateValues:
        if self.interactions:
            return super()._probabilities(theta)
        marginals = jnp.exp(jax.nn.log_sigmoid(jnp.stack([2 * theta, -2 * theta], axis=1)))
        state_count = self._count_states()
        joint = functools.reduce(lambda joint, pair: jnp.outer(pair, joint), marginals[::-1])
        return nan_unless(self._contains(theta), joint.reshape(state_count))

    @jit_method
    def _to_eta(self, theta: Coordinates) -> Coordinates:
        if self.interactions:
            return super()._to_eta(theta)
        return nan_unless(self._contains(theta), _tanh(theta))

    @jit_method
    def _to_theta(self, eta: Coordinates) -> Coordinates:
        if self.interactions:
            return super()._to_theta(eta)
        return nan_unless((jnp.abs(eta) < 1).all(), jnp.arctanh(eta))

    def _fisher(self, chart: str, point: Coordinates) -> FisherMatrix:
        return (super()._fisher if self.interactions else self._compute_diagonal_fisher)(
            chart, point
        )

    @jit_per_chart
    def _compute_diagonal_fisher(self, chart: str, point: Coordinates) -> FisherMatrix:
        diagonal = self._fisher_product(chart, point, jnp.ones_like(point))
        return jnp.eye(self.n, dtype=point.dtype) * diagonal[None]

    @jit_per_chart
    def _fisher_product(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        if self.interactions:
            return super()._fisher_product(chart, point, vector)
        convert = self._to_eta if chart == "theta" else self._to_theta
        return jax.jvp(convert, (point,), (vector,))[1]

    @jit_per_chart
    def _fisher_solve(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        if self.interactions:
            return super()._fisher_solve(chart, point, vector)
        return vector / self._fisher_product(chart, point, jnp.ones_like(point))


def _as_spins(x: ArrayInput) -> ArrayInput:
    if not is_traced(x) and not (np.abs(np.asarray(x)) == 1).all():
        raise ValueError(f"x must hold only +1 and −1, got the values {np.unique(x)}")
    return x
