"""The forms of the factor A of a covariance Σ = AᵀA, which includes the step size.

A is a matrix, a diagonal stored as a vector, or a `LowRankFactor`. The last stacks a diagonal D on
a few rows V, so Σ = D² + VᵀV and z has an entry for each variable and for each row of V. Every form
takes the update of the full matrix, and keeps the entries that it stores.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.types import Scalar, Vector
from natgrad_jax.kernels import sum_outer_products

RANK = 8


class LowRankFactor(NamedTuple):
    diagonal: Vector
    rows: Float[Array, "rank n"]


type Factor = Any  # a `Matrix`, a `Vector` or a `LowRankFactor`


def get_noise_size(factor: Factor) -> int:
    """The length of z."""
    return len(factor.diagonal) + RANK if isinstance(factor, LowRankFactor) else len(factor)


def count_degrees_of_freedom(factor: Factor) -> float:
    """The number of parameters of Σ for each entry of z."""
    if isinstance(factor, LowRankFactor):
        return RANK
    return 1 if factor.ndim == 1 else (len(factor) + 1) / 2


def transform_noise(z: Float[Array, "*batch noise"], factor: Factor) -> Float[Array, "*batch n"]:
    """zA."""
    if isinstance(factor, LowRankFactor):
        diagonal_part = transform_noise(z[..., :-RANK], factor.diagonal)
        return diagonal_part + matmul(z[..., -RANK:], factor.rows)
    return matmul(z, factor) if factor.ndim == 2 else z * jnp.broadcast_to(factor, z.shape)


def compute_standard_deviations(factor: Factor) -> Vector:
    if isinstance(factor, LowRankFactor):
        return jnp.sqrt(factor.diagonal**2 + (factor.rows**2).sum(axis=0))
    return factor if factor.ndim == 1 else jnp.sqrt((factor**2).sum(axis=0))


def scale_columns(factor: Factor, multipliers: Vector) -> Factor:
    if isinstance(factor, LowRankFactor):
        return LowRankFactor(*(scale_columns(part, multipliers) for part in factor))
    return factor * jnp.broadcast_to(multipliers, factor.shape)


def scale_exponentially(factor: Array, exponent: Array) -> Array:
    """A·exp(exponent), with `exponent` clipped so that no learning rate can overflow it."""
    return factor * jnp.exp(jnp.clip(exponent, -1, 1))


def sum_second_moments(factor: Factor, weights: Array, z: Array, steps: Array) -> Factor:
    """∑ weightsₖ·zₖᵀzₖ, times A for the rows of a matrix, in the form of `factor`."""
    if isinstance(factor, LowRankFactor):
        rows = sum_outer_products(weights, z[:, -RANK:], steps)
        return LowRankFactor(matmul(weights, z**2)[:-RANK], rows)
    return matmul(weights, z**2) if factor.ndim == 1 else sum_outer_products(weights, z, steps)


def update_factor(
    factor: Factor,
    rank_mu: Factor,
    p_c: Float[Array, " noise"],
    c_1: Scalar | float,
    decay: Scalar | float,
    sigma_ratio: Scalar,
) -> Factor:
    """A ← sigma_ratio·(I + G/2)·A for G = rank_mu + c₁·p_cᵀp_c − decay·I, so that ΔΣ ≈ AᵀGA."""

    def update_diagonal(diagonal: Vector, rank_mu: Vector, path: Array) -> Vector:
        return sigma_ratio * scale_exponentially(diagonal, (rank_mu + c_1 * path**2 - decay) / 2)

    def update_rows(rows: Array, rank_mu: Array, path: Array) -> Array:
        rank_one = jnp.outer(c_1 * path, transform_noise(p_c, factor))
        return sigma_ratio * (1 - decay / 2) * rows + sigma_ratio / 2 * (rank_mu + rank_one)

    if isinstance(factor, LowRankFactor):
        return LowRankFactor(
            update_diagonal(factor.diagonal, rank_mu.diagonal, p_c[:-RANK]),
            update_rows(factor.rows, rank_mu.rows, p_c[-RANK:]),
        )
    return (update_diagonal if factor.ndim == 1 else update_rows)(factor, rank_mu, p_c)
