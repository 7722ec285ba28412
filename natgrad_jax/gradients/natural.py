"""The natural gradient: exact, from F, or estimated from samples of f."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from natgrad_jax._core.linalg import jit_precise, nan_unless
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import as_float, require_finite
from natgrad_jax.families import Binary, ExponentialFamily, Gaussian
from natgrad_jax.families.exponential import as_family
from natgrad_jax.families.types import Coordinates, Outcomes
from natgrad_jax.gradients.relaxation import (
    Relaxation,
    as_relaxed,
    require_defined,
    sample_objective,
)

MIN_PIVOT_EXPONENT = 0.66  # statistics are dependent if a QR pivot is below eps to this power


def natural_grad(
    F: Callable[..., Array], family: ExponentialFamily, chart: str = "theta"
) -> Callable[..., Array]:
    """Like `jax.grad`, but the gradient is Fisher⁻¹·∇F.

    Args:
        F: A scalar function `F(point, *args)`, from `relax` or of your own.
        family: The family that the point belongs to.
        chart: The coordinates of the point, and of the result.

    Examples:
        For f = c·T, the natural gradient in θ is c at every point.

        >>> family = ng.Gaussian(1)
        >>> F = ng.relax(ng.Polynomial([1, 2], [1, -3]), family)
        >>> ng.natural_grad(F, family)([0.5, -2.0]).round(4).tolist()
        [1.0, -3.0]
    """
    F = as_relaxed(F, family, chart)
    message = "the gradient of F is not finite, or the Fisher matrix is numerically singular,"

    def gradient(point: ArrayInput, *args: ArrayInput) -> Coordinates:
        point = family.as_point(point, chart)
        result = compute_natural_gradient(family, chart, F, point, *args)
        return require_defined(result, family, chart, point, message)

    return gradient


@functools.partial(jit_precise, static=(0, 1))
def compute_natural_gradient(
    family: ExponentialFamily, chart: str, F: Callable, point: Coordinates, *args: ArrayInput
) -> Coordinates:
    """Fisher⁻¹·∇F, or NaN outside the family."""
    if isinstance(F, Relaxation) and F.key is None and isinstance(family, Gaussian):
        moments = family._decode(chart, point)
        vanilla = jax.grad(F.f._compute_gaussian_expectation, (1, 2))(
            family, moments.mean, moments.cov
        )
        return family._compute_natural_gradient(chart, moments, *vanilla)
    if isinstance(F, Relaxation) and chart == "eta":
        # The natural gradient in η is the vanilla gradient in θ.
        return jax.grad(dataclasses.replace(F, chart="theta"))(family._to_theta(point))
    if isinstance(F, Relaxation) and isinstance(family, Binary) and not family.exact:
        return _fit_slope(family, *sample_objective(F, point))
    return family._fisher_solve(chart, point, jax.grad(F)(point, *args))


def fit_natural_grad(family: ExponentialFamily, x: ArrayInput, values: ArrayInput) -> Coordinates:
    """Estimate the natural gradient in θ as the least-squares slope of f on the statistics.

    The slope b minimises ∑ₖ (f(xₖ) − b₀ − b·T(xₖ))². It needs neither ψ nor a derivative of f, and
    is exact when f = c₀ + c·T. `family.fisher_product(theta, b)` is the natural gradient in η.

    Args:
        family: The family whose statistics are fitted.
        x: More than `family.dim` samples from the distribution at which to estimate it.
        values: f at each sample.

    Examples:
        >>> x = jnp.array([[-1.0], [0.0], [1.0], [3.0]])
        >>> ng.fit_natural_grad(ng.Gaussian(1), x, 5 + x[:, 0] - 3 * x[:, 0] ** 2).round(4).tolist()
        [1.0, -3.0]
    """
    x, values = jnp.asarray(x), require_finite(as_float(values), "values must be finite", values)
    if values.ndim != 1 or x.shape[:1] != values.shape:
        raise ValueError(f"values must hold a number for each of x {x.shape}, got {values.shape}")
    return require_finite(
        _fit_slope(as_family(family), x, values),
        "x does not determine the slope: its statistics are dependent, or not finite. "
        "Use more samples, or more varied ones",
        x,
    )


@jit_precise
def _fit_slope(
    family: ExponentialFamily, x: Outcomes, values: Float[Array, " samples"]
) -> Coordinates:
    design = jax.vmap(family.statistics)(x).astype(values.dtype)
    sample_count, dim = design.shape
    if sample_count <= dim:
        raise ValueError(
            f"the fit needs more samples than the {dim} statistics, got {sample_count}"
        )
    require_memory(
        32 * design.size, f"A fit to {sample_count:,} samples", "Use fewer samples, or a sub-model."
    )
    design -= design.mean(axis=0, keepdims=True)
    norms = jnp.linalg.norm(design, axis=0)
    q, r = jnp.linalg.qr(design / norms[None])
    slope = solve_triangular(r, (values - values.mean()) @ q) / norms
    is_full_rank = jnp.abs(jnp.diag(r)).min() > jnp.finfo(values.dtype).eps ** MIN_PIVOT_EXPONENT
    return nan_unless(is_full_rank, slope)
