"""Natural evolution strategies: the natural gradient in exponential coordinates about Σ.

Wierstra, Schaul, Glasmachers, Sun, Peters and Schmidhuber, "Natural Evolution Strategies"
(JMLR 15, 2014).
"""

import math

import jax.numpy as jnp
from jax import Array

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.validation import Rate, as_rate
from natgrad_jax.kernels import sum_outer_products
from natgrad_jax.methods.base import (
    Feedback,
    Method,
    as_popsize,
    evaluate_rate,
    get_default_popsize,
)
from natgrad_jax.methods.covariance import scale_exponentially
from natgrad_jax.methods.gaussian import GaussianMethod, GaussianState, can_mirror
from natgrad_jax.methods.samples import Sample
from natgrad_jax.methods.weights import assign_by_rank, compute_utilities

MIN_LARGE_DIMENSION = 100


class NES(GaussianMethod):
    mean_rate: Rate
    sigma_rate: Rate
    shape_rate: Rate

    def tell(self, state: GaussianState, sample: Sample, feedback: Feedback) -> GaussianState:
        popsize, n, dtype = len(feedback.values), len(state.mean), state.mean.dtype
        weights = feedback.share * assign_by_rank(
            compute_utilities(popsize), feedback.values, dtype
        )
        # At the usual rates, the noise of a smaller population would collapse the covariance.
        popsize_factor = min(popsize / get_default_popsize(n), 1) * (1 if self.mirrored else 0.5)
        # Among many variables, mirrored pairs narrow the search about a fifth more slowly.
        mirroring_factor = 1.25 if self.diagonal and n >= MIN_LARGE_DIMENSION else 1
        separable_rate = popsize_factor * mirroring_factor * (3 + math.log(n)) / (5 * math.sqrt(n))
        sigma_rate = evaluate_rate(self.sigma_rate, separable_rate, feedback)
        shape_rate = evaluate_rate(self.shape_rate, 3 * separable_rate / (n + 1), feedback)

        # The weights sum to 0, so the covariance's natural gradient is G = ∑ wₖzₖᵀzₖ.
        def compute_terms(z: Array, steps: Array, odd: Array, even: Array) -> tuple:
            change = None if self.diagonal else _apply_expm1(shape_rate * even / 2, z, steps)
            return matmul(odd, steps), matmul(even, z**2), change

        shift, diagonal, change = sample.sum_terms(compute_terms, weights, weights)
        mean = state.mean + evaluate_rate(self.mean_rate, 1.0, feedback) * shift
        if self.diagonal:
            return GaussianState(mean, scale_exponentially(state.factor, sigma_rate * diagonal / 2))
        # The trace of G moves the step size and the rest of it the shape, each at its own rate.
        exponent = (sigma_rate - shape_rate) * diagonal.mean() / 2
        return GaussianState(mean, scale_exponentially(state.factor + change, exponent))


def _apply_expm1(c: Array, z: Array, steps: Array) -> Array:
    """(expm(X) − I)·A for X = ∑ cₖzₖᵀzₖ, computed in the smaller of sample space and z."""
    in_sample_space = len(z) < z.shape[1]
    x = matmul(c[:, None] * z, z.T) if in_sample_space else sum_outer_products(c, z, z)
    # The step is clipped in the Fisher norm. The series is then accurate to 1%, and to 1e-5
    # at the default rates; its even degree makes it positive definite in any case.
    clip_factor = jnp.maximum((x * x.T).sum(), 1) ** -0.5
    x, identity = clip_factor * x, jnp.eye(len(x), dtype=x.dtype)
    series = identity + x / 2 + matmul(matmul(x, x), identity / 6 + x / 24)
    if in_sample_space:
        return sum_outer_products(clip_factor * c, z, matmul(series.T, steps))
    return matmul(series, sum_outer_products(clip_factor * c, z, steps))


def xnes(
    *,
    popsize: int | None = None,
    mean_rate: Rate = None,
    sigma_rate: Rate = None,
    shape_rate: Rate = None,
) -> Method:
    """Exponential NES: a full covariance, moved by A ← expm(rate·G/2)·A.

    Args:
        popsize: Points in a generation; by default 4 + ⌊3 ln n⌋.
        mean_rate: The learning rate of the mean; by default 1.
        sigma_rate: The learning rate of the step size; by default (3 + ln n)/(5√n),
            and less for a population below the default.
        shape_rate: That of the remaining covariance; by default 3/(n + 1) of `sigma_rate`'s.

    Examples:
        >>> result = ng.minimize(lambda x: jnp.sum((x - 2) ** 2), [0.0, 0.0], method=ng.xnes())
        >>> result.x.round(4).tolist()
        [2.0, 2.0]
    """
    return NES(
        popsize=as_popsize(popsize),
        diagonal=False,
        mirrored=can_mirror(popsize),
        mean_rate=as_rate("mean_rate", mean_rate),
        sigma_rate=as_rate("sigma_rate", sigma_rate),
        shape_rate=as_rate("shape_rate", shape_rate),
    )


def snes(*, popsize: int | None = None, mean_rate: Rate = None, sigma_rate: Rate = None) -> Method:
    """Separable NES: one standard deviation for each variable, in time linear in n.

    Args:
        popsize: Points in a generation; by default 4 + ⌊3 ln n⌋.
        mean_rate: The learning rate of the mean; by default 1.
        sigma_rate: The learning rate of the log standard deviations; by default (3 + ln n)/(5√n),
            a quarter more from n=100, and less for a population below the default.

    Examples:
        >>> result = ng.minimize(lambda x: jnp.sum((x - 2) ** 2), [0.0, 0.0], method=ng.snes())
        >>> result.x.round(4).tolist()
        [2.0, 2.0]
    """
    return NES(
        popsize=as_popsize(popsize),
        diagonal=True,
        mirrored=can_mirror(popsize),
        mean_rate=as_rate("mean_rate", mean_rate),
        sigma_rate=as_rate("sigma_rate", sigma_rate),
        shape_rate=None,
    )
