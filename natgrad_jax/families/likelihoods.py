"""Families for a model's outputs: θ is a logit, a vector of logits, a log-rate or a mean."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, logsumexp, xlogy

from natgrad_jax._core.types import BoolScalar, Scalar
from natgrad_jax._core.validation import as_count, as_float
from natgrad_jax.families.exponential import ExponentialFamily, jit_method, log_indicator
from natgrad_jax.families.gaussian import LOG_2PI
from natgrad_jax.families.types import Coordinates


class Bernoulli(ExponentialFamily):
    """Outcomes 0 and 1. θ is the logit, η the probability of 1, and ψ(θ) = log(1 + exp θ).

    Examples:
        >>> ng.Bernoulli().fisher([0.0]).tolist()
        [[0.25]]
    """

    def __init__(self) -> None:
        super().__init__(
            _as_statistic,
            jax.nn.softplus,
            lambda key, theta, shape: jax.random.bernoulli(
                key, jax.nn.sigmoid(theta[0]), shape
            ).astype(int),
            lambda eta: xlogy(eta, eta) + xlogy(1 - eta, 1 - eta),
            dim=1,
            log_base=lambda x: log_indicator((x == 0) | (x == 1)),
        )
        self._equality_key = ()

    def __repr__(self) -> str:
        return "Bernoulli()"


class Poisson(ExponentialFamily):
    """Counts. θ is the logarithm of the rate, η the rate, and ψ(θ) = exp θ.

    Examples:
        >>> ng.Poisson().to_eta([0.0]).tolist()
        [1.0]
    """

    def __init__(self) -> None:
        super().__init__(
            _as_statistic,
            jnp.exp,
            lambda key, theta, shape: jax.random.poisson(key, jnp.exp(theta[0]), shape),
            lambda eta: xlogy(eta, eta) - eta,
            dim=1,
            log_base=lambda x: jnp.where((x >= 0) & (x % 1 == 0), -gammaln(x + 1.0), -jnp.inf),
        )
        self._equality_key = ()

    def __repr__(self) -> str:
        return "Poisson()"


class UnitGaussian(ExponentialFamily):
    """Real numbers of variance 1: least squares. θ and η are the mean, and ψ(θ) = θ²/2.

    Examples:
        >>> ng.UnitGaussian().kl([0.0], [2.0]).tolist()
        2.0
    """

    def __init__(self) -> None:
        super().__init__(
            _as_statistic,
            _compute_half_square,
            lambda key, theta, shape: theta[0] + jax.random.normal(key, shape, theta.dtype),
            _compute_half_square,
            dim=1,
            log_base=lambda x: -(x**2 + LOG_2PI) / 2,
        )
        self._equality_key = ()

    def __repr__(self) -> str:
        return "UnitGaussian()"


class Categorical(ExponentialFamily):
    """Categories 0…k−1. θ is the k logits, η the k probabilities, and ψ(θ) = log ∑ exp θᵢ.

    Adding a constant to the logits changes nothing, so Hess ψ is singular. `to_theta` gives
    log η, and `fisher_solve` is exact for vectors that sum to zero, as gradients do.

    Examples:
        >>> ng.Categorical(2).to_eta([3.0, 3.0]).round(6).tolist()
        [0.5, 0.5]
    """

    _domain_error = (
        "is outside the family: logits must be finite, probabilities positive with sum 1"
    )

    def __init__(self, k: int) -> None:
        k = as_count("k", k, 2)
        super().__init__(
            lambda x: jax.nn.one_hot(x, k),
            logsumexp,
            lambda key, theta, shape: jax.random.categorical(key, theta, shape=shape),
            _compute_simplex_negative_entropy,
            dim=k,
            log_base=lambda x: log_indicator((x >= 0) & (x < k) & (x % 1 == 0)),
        )
        self._equality_key = k

    def __repr__(self) -> str:
        return f"Categorical({self.dim})"

    @jit_method
    def _contains(self, theta: Coordinates) -> BoolScalar:
        return jnp.isfinite(theta).all()


def _as_statistic(x: Array) -> Array:
    return as_float(x)[..., None]


def _compute_half_square(x: Array) -> Array:
    return x**2 / 2


def _compute_simplex_negative_entropy(eta: Coordinates) -> Scalar:
    excess = eta.sum() - 1
    is_on_simplex = jnp.abs(excess) <= jnp.finfo(eta.dtype).eps ** 0.5
    return jnp.where(is_on_simplex, xlogy(eta, eta).sum() - excess, jnp.nan)
