"""The von Mises family on the circle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.types import Scalar
from natgrad_jax.families.exponential import ExponentialFamily
from natgrad_jax.families.types import Coordinates, Outcomes

# I₀(κ) by its power series in (κ/K)² up to κ = K, and by its asymptotic series in K/κ above.
SERIES_THRESHOLD = 20.0  # K
_ORDERS = np.arange(1, 40)
POWER_SERIES = np.cumprod([1, *(SERIES_THRESHOLD / (2 * _ORDERS)) ** 2])
ASYMPTOTIC_SERIES = np.cumprod([1, *(2 * _ORDERS - 1) ** 2 / (8 * SERIES_THRESHOLD * _ORDERS)])


class VonMises(ExponentialFamily):
    """Angles, with T(x) = (cos x, sin x) and θ = κ·(cos μ, sin μ). Samples are in [−π, π].

    Examples:
        >>> ng.VonMises().fisher([0.0, 0.0]).round(4).tolist()
        [[0.5, 0.0], [0.0, 0.5]]
    """

    _domain_error = "is outside the family's domain: θ must be finite, and η inside the unit disc"

    def __init__(self) -> None:
        super().__init__(
            lambda x: jnp.stack([jnp.cos(x), jnp.sin(x)], axis=-1),
            _compute_psi,
            _sample_angles,
            interior=[0, 0],
            log_base=0,
        )
        self._equality_key = ()

    def __repr__(self) -> str:
        return "VonMises()"


def _compute_psi(theta: Coordinates) -> Scalar:
    """log(2π·I₀(‖θ‖)). Through `i0e`, the Hessian would be NaN at 0 and cancel for a large κ."""
    ratio_squared = theta @ theta / SERIES_THRESHOLD**2
    is_small = ratio_squared < 1
    power_sum = _sum_series(POWER_SERIES, jnp.where(is_small, ratio_squared, 0))
    kappa = SERIES_THRESHOLD * jnp.sqrt(jnp.where(is_small, 1, ratio_squared))
    asymptotic_sum = _sum_series(ASYMPTOTIC_SERIES, SERIES_THRESHOLD / kappa)
    log_asymptotic = kappa - jnp.log(2 * np.pi * kappa) / 2 + jnp.log(asymptotic_sum)
    return float(np.log(2 * np.pi)) + jnp.where(is_small, jnp.log(power_sum), log_asymptotic)


def _sum_series(coefficients: np.ndarray, x: Scalar) -> Scalar:
    return jnp.polyval(coefficients[::-1].astype(x.dtype), x, unroll=1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sample_angles(key: Array, theta: Coordinates, shape: tuple[int, ...]) -> Outcomes:
    """Rejection sampling from a wrapped Cauchy proposal, as in Best and Fisher (1979).

    With tan(x/2) = Cauchy/√(1 + 4κ) and c = ½ + 2κ·sin²(x/2), the density ratio is proportional to
    c·exp(1 − c) ≤ 1. At least 65% of the proposals are accepted, for every κ.
    """
    kappa = jnp.linalg.norm(theta)

    def replace_rejected(carry: tuple) -> tuple:
        key, angles, is_rejected = carry
        key, proposal_key, acceptance_key = jax.random.split(key, 3)
        cauchy = jax.random.cauchy(proposal_key, shape, theta.dtype)
        proposals = 2 * jnp.arctan(cauchy / jnp.sqrt(1 + 4 * kappa))
        c = 0.5 + 2 * kappa * jnp.sin(proposals / 2) ** 2
        uniform = jax.random.uniform(acceptance_key, shape, theta.dtype)
        angles = jnp.where(is_rejected, proposals, angles)
        return key, angles, is_rejected & (uniform > c * jnp.exp(1 - c))

    initial = (key, jnp.zeros(shape, theta.dtype), jnp.ones(shape, bool))
    _, angles, _ = jax.lax.while_loop(lambda carry: carry[2].any(), replace_rejected, initial)
    angles += jnp.arctan2(theta[1], theta[0])
    return angles - 2 * np.pi * jnp.round(angles / (2 * np.pi))


@_sample_angles.defjvp
def _differentiate_angles(shape: tuple, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """NaN: the pathwise derivative of a rejection sampler is biased."""
    angles = _sample_angles(*primals, shape)
    return angles, jnp.full_like(angles, jnp.nan) * tangents[1].sum()
