"""The model and its natural-gradient field in the mixture chart η, boundary included."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from natgrad_jax._core.linalg import jit_precise, solve_positive
from natgrad_jax._core.newton import run_damped_newton
from natgrad_jax._core.types import ArrayInput, BoolScalar, Scalar
from natgrad_jax._core.validation import require_finite
from natgrad_jax.families.types import Coordinates, StateValues
from natgrad_jax.toric.tables import Model, Objective, as_finite

# Of the moment residual, in units of the rounding error of η: to stop, and to accept the result.
STOPPING_RESIDUAL, MAX_RESIDUAL = 2, 100
MIN_LOG_SUM = -0.1  # its minimum is the entropy, so a negative value proves that η is infeasible

jit_on_arrays = functools.partial(jit_precise, static=())


def probabilities(model: Model, eta: ArrayInput) -> StateValues:
    """The distribution with mean η in the closure of the model: the one of greatest entropy.

    Unlike θ, it exists on the boundary of the marginal polytope, where its support is a face.
    Derivatives there are limits from the inside.

    Examples:
        >>> from natgrad_jax import toric
        >>> square = [[0, 0], [0, 1], [1, 0], [1, 1]]
        >>> toric.probabilities(square, [0.25, 1.0]).round(6).tolist()
        [0.0, 0.75, 0.0, 0.25]
    """
    family = as_finite(model)
    eta = family.as_point(eta, "eta")
    message = "eta is outside the marginal polytope (a toric.Chart extends the model beyond it)"
    return require_finite(_maximize_entropy(family.table.astype(eta.dtype), eta), message, eta)


def mixture_field(f: Objective, model: Model) -> Callable[[ArrayInput], Coordinates]:
    """The natural gradient of E[f] in η, which is Cov(f, T), on the closed marginal polytope.

    It is tangent to each face and zero at each vertex. `Chart.gradient` goes beyond the polytope.

    Examples:
        >>> from natgrad_jax import toric
        >>> field = toric.mixture_field([0, 2, 1, 3], [[0, 0], [0, 1], [1, 0], [1, 1]])
        >>> bool(jnp.allclose(field([0.5, 1.0]), jnp.array([0.25, 0.0]), atol=1e-5))
        True
    """
    family = as_finite(model)
    values, table = family.tabulate(f), family.table

    def field(eta: ArrayInput) -> Coordinates:
        return compute_covariance(probabilities(family, eta), values, table)

    return field


@jit_on_arrays
def compute_covariance(p: StateValues, first: Array, second: Array) -> Array:
    """Cov(first, second) for tables by state. It is a polynomial in p, which may be signed."""
    # Centring on the mode avoids cancellation near a vertex.
    mode_index = jnp.abs(p).argmax()
    first, second = ((table - table[mode_index]).astype(p.dtype) for table in (first, second))
    return (first.T * p) @ second - jnp.tensordot(p @ first, p @ second, axes=0)


@jax.custom_jvp
@jit_on_arrays
def _maximize_entropy(table: Float[Array, "states dim"], eta: Coordinates) -> StateValues:
    """Minimise ∑ exp(θ·(T − η)) by Levenberg–Marquardt steps.

    On the boundary θ has no limit, but p has, so the iterate is log p.
    """
    eps = jnp.finfo(eta.dtype).eps
    ranges = jnp.ptp(table, axis=0)
    centred = (table - eta) / ranges
    rounding_error = eps * (1 + jnp.abs(eta) / ranges)

    def compute_residual(log_p: StateValues) -> Scalar:
        return (jnp.abs(jnp.exp(log_p) @ centred) / rounding_error).max()

    def should_continue(state: tuple[StateValues, Scalar], _: BoolScalar) -> BoolScalar:
        log_p, log_sum = state
        return (compute_residual(log_p) > STOPPING_RESIDUAL) & (log_sum > MIN_LOG_SUM)

    def try_step(state: tuple, inverse_damping: Scalar) -> tuple[tuple, BoolScalar]:
        log_p, log_sum = state
        p = jnp.exp(log_p)
        gradient, hessian = p @ centred, (centred.T * p) @ centred
        ridge = jnp.abs(gradient).max() / inverse_damping + 4 * eps * jnp.diag(hessian)
        logit_step = -centred @ solve_positive(hessian + jnp.diag(ridge), gradient)
        change = p @ jnp.expm1(logit_step)  # of the sum, relative
        return (jax.nn.log_softmax(log_p + logit_step), log_sum + jnp.log1p(change)), change < 0

    uniform = jax.nn.log_softmax(jnp.zeros_like(table[:, 0]))
    log_p, _ = run_damped_newton(
        try_step,
        should_continue,
        (uniform, -uniform[0]),
        eta.dtype,
        max_step_scale=float(1 / eps),
        backtracking_factor=1 / 8,
    )
    return jnp.where(compute_residual(log_p) < MAX_RESIDUAL, jnp.exp(log_p), jnp.nan)


@_maximize_entropy.defjvp
def _differentiate_implicitly(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # dp = p·(T − η)·Cov⁻¹·dη, by QR because Cov is singular to working precision on the boundary.
    table, eta = primals
    p = _maximize_entropy(table, eta)
    sqrt_p = jnp.sqrt(p)
    q, r = jnp.linalg.qr(sqrt_p[:, None] * (table - eta))
    return p, sqrt_p * (q @ solve_triangular(r, tangents[1], trans="T"))
