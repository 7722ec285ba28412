"""Active CMA-ES, as a natural-gradient step on the factor A of the covariance.

The notation is that of Hansen, "The CMA Evolution Strategy: A Tutorial" (arXiv:1604.00772). As in
Beyer and Sendhoff's matrix adaptation (IEEE Transactions on Evolutionary Computation 21(5), 2017),
the evolution paths are kept in z and A is updated by multiplication, with no eigendecomposition.
"""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.types import Scalar, Vector, static
from natgrad_jax._core.validation import Rate, as_rate
from natgrad_jax.kernels import compute_squared_norms
from natgrad_jax.methods.base import (
    Feedback,
    Method,
    as_popsize,
    evaluate_rate,
    get_default_popsize,
)
from natgrad_jax.methods.covariance import (
    RANK,
    Factor,
    LowRankFactor,
    count_degrees_of_freedom,
    get_noise_size,
    sum_second_moments,
    update_factor,
)
from natgrad_jax.methods.gaussian import GaussianMethod, can_mirror
from natgrad_jax.methods.samples import Sample
from natgrad_jax.methods.weights import assign_by_rank, compute_log_weights, compute_mu_eff

# On a very rugged f, p_σ is a random walk and σ would not decrease. In the larger populations of
# restarts, σ is therefore stationary at a path that is longer than E‖N(0, I)‖ by this fraction.
RESTART_PATH_LENGTH_BIAS = 0.05
FAST_POPSIZE_RATIO = 1.7  # to the default popsize: up to this, c₁ and c_μ are raised
MIN_RELIABLE_POPSIZE = 6  # below this, c₁ is lowered


class CMAState(NamedTuple):
    mean: Vector
    factor: Factor  # A, including the step size σ
    p_c: Float[Array, " noise"]  # the evolution path of the rank-one update
    p_sigma: Float[Array, " noise"]  # the evolution path of the step size


class Rates(NamedTuple):
    c_m: Scalar | float
    c_c: Scalar | float
    c_sigma: Scalar | float
    sigma_rate: Scalar | float  # c_σ/d_σ
    c_1: Scalar | float
    c_mu: Scalar | float
    c_mu_negative: Scalar | float  # c_μ for the worse half of the population


class CMA(GaussianMethod):
    mean_rate: Rate
    sigma_rate: Rate
    rank_one_rate: Rate
    rank_mu_rate: Rate
    low_rank: bool = static(default=False)

    def init(self, mean: Vector, scale: Vector) -> CMAState:
        factor = super().init(mean, scale).factor
        if self.low_rank:
            factor = LowRankFactor(factor, jnp.zeros((RANK, len(mean)), mean.dtype))
        path = jnp.zeros(get_noise_size(factor), mean.dtype)
        return CMAState(mean, factor, path, path)

    def tell(self, state: CMAState, sample: Sample, feedback: Feedback) -> CMAState:
        popsize, n = len(feedback.values), len(state.p_c)
        c_m, c_c, c_sigma, sigma_rate, c_1, c_mu, c_mu_negative = self._compute_rates(
            state.factor, feedback
        )

        # Selection and recombination. Negative weights apply to steps rescaled to length √n.
        weights = assign_by_rank(compute_log_weights(popsize), feedback.values, state.mean.dtype)
        positive, negative = jnp.maximum(weights, 0), jnp.minimum(weights, 0)

        def compute_terms(z: Array, y: Array, w: Array, by_sign: tuple[Array, Array]) -> tuple:
            c = c_mu * by_sign[0] + c_mu_negative * by_sign[1] * n / compute_squared_norms(z)
            rank_mu = sum_second_moments(state.factor, c, z, y)
            return matmul(w, y), matmul(w, z), matmul(w, w), rank_mu

        y_w, z_w, variance, rank_mu = sample.sum_terms(
            compute_terms, positive, (positive, negative)
        )
        mean = state.mean + c_m * y_w
        z_w /= jnp.sqrt(variance)  # √μ_eff·z_w: standard normal under random selection

        # Cumulative step-size adaptation (CSA).
        p_sigma = _update_evolution_path(state.p_sigma, z_w, c_sigma)
        path_length = jnp.sqrt(compute_squared_norms(p_sigma)) / _compute_expected_norm(n)
        neutral_length = 1 + RESTART_PATH_LENGTH_BIAS * (feedback.batches > 1)
        sigma_ratio = jnp.exp(jnp.minimum(sigma_rate * (path_length - neutral_length), 1))

        # Covariance matrix adaptation. h_σ stalls p_c while the step size is far too small.
        h_sigma = path_length < 1.4 + 2 / (n + 1)
        p_c = _update_evolution_path(state.p_c, z_w * h_sigma, c_c)
        decay = c_1 + c_mu - c_mu_negative
        factor = update_factor(state.factor, rank_mu, p_c, c_1, decay, sigma_ratio)
        return CMAState(mean, factor, p_c, p_sigma)

    def _compute_rates(self, factor: Factor, feedback: Feedback) -> Rates:
        """Defaults of the form of Akimoto and Hansen's (Evolutionary Computation 28(3), 2020).

        A multiplicative update tolerates higher rates than theirs, and a path in z a larger c_c.
        """
        n, batch_size = get_noise_size(factor), len(feedback.values)
        mu_eff = compute_mu_eff(compute_log_weights(batch_size)) * feedback.batches
        popsize = batch_size * feedback.batches
        base_rate = 1 / (2 * (count_degrees_of_freedom(factor) + 1) * (n + 1) ** 0.75 + mu_eff / 2)
        # A large population serves global search, which fast adaptation would prevent.
        rate_increase = jnp.minimum(FAST_POPSIZE_RATIO * get_default_popsize(n) / popsize, 1) ** 12
        reliability = jnp.minimum(popsize / MIN_RELIABLE_POPSIZE, 1) ** 2
        c_1 = (1 + rate_increase / 2) * base_rate * reliability
        mu_prime = mu_eff + 1 / mu_eff - 2 + popsize / (2 * popsize + 10)
        c_mu = (1 + rate_increase) * mu_prime * base_rate
        c_c = jnp.minimum(1.5 * (mu_eff * base_rate) ** 0.5, 1)
        c_sigma = (mu_eff + 2) / (n + mu_eff + 3)
        d_sigma = 0.8 * (1 + c_sigma) + 2 * jnp.maximum(((mu_eff - 1) / (n + 1)) ** 0.5 - 1, 0)

        c_1 = jnp.minimum(evaluate_rate(self.rank_one_rate, c_1, feedback), 1)
        c_mu = jnp.minimum(evaluate_rate(self.rank_mu_rate, c_mu, feedback), 1 - c_1)
        c_mu_negative = jnp.minimum(c_mu + c_1, 2 * c_mu)
        if not self.diagonal:  # keeps A invertible
            c_mu_negative = jnp.minimum(c_mu_negative, 0.9 * feedback.batches / n)
        c_m = evaluate_rate(self.mean_rate, 1.0, feedback)
        sigma_rate = evaluate_rate(self.sigma_rate, c_sigma / d_sigma, feedback)
        rates = (c_m, c_c, c_sigma, sigma_rate, c_1, c_mu, c_mu_negative)
        return Rates(*(feedback.share * rate for rate in rates))


def _update_evolution_path(path: Array, step: Array, rate: Scalar | float) -> Array:
    return (1 - rate) * path + (rate * (2 - rate)) ** 0.5 * step


def _compute_expected_norm(n: int) -> float:
    """E‖N(0, I)‖ in n dimensions."""
    return math.sqrt(2) * math.exp(math.lgamma((n + 1) / 2) - math.lgamma(n / 2))


def cma(
    covariance: Literal["full", "diagonal", "low_rank"] = "full",
    *,
    popsize: int | None = None,
    mean_rate: Rate = None,
    sigma_rate: Rate = None,
    rank_one_rate: Rate = None,
    rank_mu_rate: Rate = None,
) -> Method:
    """Active CMA-ES with cumulative step-size adaptation: the default, and the best first choice.

    Points come in mirrored pairs. A generation costs two thin matrix products and no
    eigendecomposition. Each rate is a number or an optax schedule, and has a default that
    depends on n and on the population.

    Args:
        covariance: `"full"` learns any rotation. `"diagonal"` learns only the scale of each
            variable, in time and memory linear in n. `"low_rank"`, linear too, learns those
            scales and up to eight long directions of any rotation.
        popsize: Points in a generation; by default 4 + ⌊3 ln n⌋.
        mean_rate: c_m, the learning rate of the mean; by default 1.
        sigma_rate: c_σ/d_σ, the learning rate of the log step size.
        rank_one_rate: c₁, the learning rate of the rank-one update.
        rank_mu_rate: c_μ, the learning rate of the rank-μ update.

    Examples:
        >>> result = ng.minimize(lambda x: jnp.sum((x - 2) ** 2), [0.0, 0.0], method=ng.cma())
        >>> result.x.round(4).tolist()
        [2.0, 2.0]
    """
    if covariance not in ("full", "diagonal", "low_rank"):
        raise ValueError(f'covariance must be "full", "diagonal" or "low_rank", got {covariance!r}')
    return CMA(
        popsize=as_popsize(popsize),
        diagonal=covariance != "full",
        low_rank=covariance == "low_rank",
        mirrored=can_mirror(popsize),
        mean_rate=as_rate("mean_rate", mean_rate),
        sigma_rate=as_rate("sigma_rate", sigma_rate),
        rank_one_rate=as_rate("rank_one_rate", rank_one_rate),
        rank_mu_rate=as_rate("rank_mu_rate", rank_mu_rate),
    )
