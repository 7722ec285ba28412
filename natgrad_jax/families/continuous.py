"""Families on the positive numbers, the unit interval and the simplex, with Lebesgue's measure."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from natgrad_jax._core.types import Scalar
from natgrad_jax._core.validation import as_count, as_float
from natgrad_jax.families.exponential import ExponentialFamily, as_outcome_vectors, log_indicator
from natgrad_jax.families.types import Coordinates, Outcomes


class Gamma(ExponentialFamily):
    """Positive numbers, with T(x) = (log x, x) and θ = (shape − 1, −rate).

    Examples:
        >>> round(ng.Gamma().to_eta([2.0, -2.0])[1].item(), 4)
        1.5
    """

    _domain_error = "is outside the family's domain: the shape and the rate must be positive"

    def __init__(self) -> None:
        super().__init__(
            lambda x: jnp.stack([jnp.log(x), x], axis=-1),
            lambda theta: gammaln(theta[0] + 1) - (theta[0] + 1) * jnp.log(-theta[1]),
            _sample_gamma,
            domain=lambda theta: theta[0] > -1,
            interior=[0, -1],
            log_base=lambda x: log_indicator(x > 0),
        )
        self._equality_key = ()

    def __repr__(self) -> str:
        return "Gamma()"


class Beta(ExponentialFamily):
    """Numbers in (0, 1), with T(x) = (log x, log(1 − x)) and θ = (α − 1, β − 1).

    Examples:
        >>> round(jnp.exp(ng.Beta().log_prob([1.0, 0.0], 0.25)).item(), 4)  # the density 2x
        0.5
    """

    _domain_error = "is outside the family's domain: α and β must be positive"

    def __init__(self) -> None:
        super().__init__(
            lambda x: jnp.stack([jnp.log(x), jnp.log1p(-x)], axis=-1),
            _compute_log_beta,
            lambda key, theta, shape: _sample_dirichlet(key, theta, shape)[..., 0],
            domain=lambda theta: theta > -1,
            interior=[0, 0],
            log_base=lambda x: log_indicator((x > 0) & (x < 1)),
        )
        self._equality_key = ()

    def __repr__(self) -> str:
        return "Beta()"


class Dirichlet(ExponentialFamily):
    """Positive vectors of length k that sum to 1, with T(x) = log x and θ = α − 1.

    Examples:
        >>> round(jnp.exp(ng.Dirichlet(3).log_prob([0, 0, 0], [0.2, 0.3, 0.5])).item(), 4)
        2.0
    """

    _domain_error = "is outside the family's domain: every concentration α must be positive"

    def __init__(self, k: int) -> None:
        self._outcome_size = k = as_count("k", k, 2)
        super().__init__(
            lambda x: jnp.log(as_outcome_vectors(x, k)),
            _compute_log_beta,
            _sample_dirichlet,
            domain=lambda theta: theta > -1,
            interior=[0] * k,
            log_base=_log_indicate_simplex,
        )
        self._equality_key = k

    def __repr__(self) -> str:
        return f"Dirichlet({self.dim})"


def _compute_log_beta(theta: Coordinates) -> Scalar:
    return gammaln(theta + 1).sum() - gammaln((theta + 1).sum())


def _log_indicate_simplex(x: Outcomes) -> Array:
    x = as_float(x)
    is_normalized = jnp.abs(x.sum(axis=-1) - 1) <= jnp.finfo(x.dtype).eps ** 0.5
    return log_indicator(is_normalized & (x > 0).all(axis=-1))


# The samplers clip to the open support, since a sample that rounds to its boundary has infinite T.
def _sample_gamma(key: Array, theta: Coordinates, shape: tuple[int, ...]) -> Outcomes:
    x = jax.random.gamma(key, theta[0] + 1, shape, theta.dtype) / -theta[1]
    return jnp.maximum(x, jnp.finfo(x.dtype).tiny)


def _sample_dirichlet(key: Array, theta: Coordinates, shape: tuple[int, ...]) -> Outcomes:
    x = jax.random.dirichlet(key, theta + 1, shape, theta.dtype)
    return jnp.clip(x, jnp.finfo(x.dtype).tiny, 1 - jnp.finfo(x.dtype).epsneg)
