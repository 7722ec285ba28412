"""A zero-mean Gaussian over matrices whose covariance is A ⊗ B, fitted by natural gradient.

Each factor is stored as Uᵀ·diag(d)·U with a block-diagonal orthogonal U. Let Y be a sample, rotated
by both U and divided by both √d, and let C = YYᵀ/n for its n columns. In the coordinates
(d, Ω) of the factor, with U ← exp(−Ω)·U, the Fisher matrix is diagonal. The natural gradient of the
log-likelihood is

    δdᵢ = dᵢ·(Cᵢᵢ − 1),    Ωᵢⱼ = Cᵢⱼ / rᵢⱼ,    where rᵢⱼ = (dⱼ − dᵢ)/√(dᵢdⱼ).

Its fixed point is E[C] = I. The update needs matrix products only, and A stays positive definite.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import divide_or_zero
from natgrad_jax.transforms._matrices import Stack

type Blocks = Float[Array, "count block_count block_size block_size"]
type PerMatrix = Float[Array, "count 1 1"]

MAX_BLOCK_SIZE = 1024
MAX_BLOCK_RATIO = 1.5  # of a block of the rows to the number of columns
MIN_ROTATED_COLUMN_COUNT = 4  # with fewer, blocks of rows would exceed 3 entries for each parameter
MIN_EIGENVALUE = 1e-6  # relative to the mean
ROTATION_DAMPING = 0.3  # added to r², which vanishes for equal eigenvalues
MAX_ROTATION_ANGLE = 0.8  # in radians
POWER_ITERATION_COUNT = 2


class Factor(NamedTuple):
    eigenvalues: Float[Array, "count size"]
    eigenvectors: Blocks | None  # as rows; None for a diagonal factor


def init_factors(stack: Stack) -> tuple[Factor, Factor]:
    """Identity factors for the rows and the columns. The rows must be the longer side."""
    count, row_count, column_count = stack.shape
    max_row_block = min(int(MAX_BLOCK_RATIO * column_count), MAX_BLOCK_SIZE)
    return (
        _init_factor(
            count,
            row_count,
            max_row_block if column_count >= MIN_ROTATED_COLUMN_COUNT else 1,
            stack.dtype,
        ),
        _init_factor(count, column_count, MAX_BLOCK_SIZE, stack.dtype),
    )


def _init_factor(count: int, size: int, max_block_size: int, dtype: np.dtype) -> Factor:
    block_count = -(-size // max_block_size)
    block_size = -(-size // block_count)
    identity = jnp.tile(jnp.eye(block_size, dtype=dtype), (count, block_count, 1, 1))
    return Factor(
        jnp.ones((count, block_count * block_size), dtype), identity if block_size > 1 else None
    )


def rotate(stack: Stack, rows: Factor, columns: Factor) -> Stack:
    """Express `stack` in the eigenbases, padded with zeros to whole blocks."""
    sizes = len(stack), rows.eigenvalues.shape[1], columns.eigenvalues.shape[1]
    stack = jnp.pad(stack, [(0, new - old) for new, old in zip(sizes, stack.shape, strict=True)])
    return _multiply(rows.eigenvectors, stack, _transpose(columns.eigenvectors))


def unrotate(stack: Stack, rows: Factor, columns: Factor, shape: tuple[int, ...]) -> Stack:
    stack = _multiply(_transpose(rows.eigenvectors), stack, columns.eigenvectors)
    return stack[:, : shape[1], : shape[2]]


def _transpose(blocks: Blocks | None) -> Blocks | None:
    return None if blocks is None else blocks.mT


def _multiply(left: Blocks | None, stack: Stack, right: Blocks | None) -> Stack:
    shape = count, row_count, column_count = stack.shape
    if left is not None:
        stack = left @ stack.reshape(*left.shape[:3], column_count)
    if right is not None:
        stack = stack.reshape(count, row_count, *right.shape[1:3])
        stack = (stack.swapaxes(1, 2) @ right).swapaxes(1, 2)
    return stack.reshape(shape)


def update_eigenvalues(
    rotated: Stack, rows: Factor, columns: Factor, rate: PerMatrix
) -> tuple[Factor, Factor]:
    """One step for each factor in turn, so that the whitened `rotated` is bounded."""

    def update(factor: Factor, target: Array) -> Factor:
        # The likelihood fixes the product of the two scales only, so each is normalized.
        target = divide_or_zero(target, target.mean(1, keepdims=True)) + MIN_EIGENVALUE
        return factor._replace(
            eigenvalues=factor.eigenvalues + rate[:, 0] * (target - factor.eigenvalues)
        )

    rows = update(rows, jnp.sum(rotated**2 / columns.eigenvalues[:, None, :], axis=2))
    return rows, update(columns, jnp.sum(rotated**2 / rows.eigenvalues[:, :, None], axis=1))


def whiten(rotated: Stack, rows: Factor, columns: Factor) -> Stack:
    """Y, rescaled to a root mean square of 1."""
    whitened = (
        rotated
        * jax.lax.rsqrt(rows.eigenvalues)[:, :, None]
        * jax.lax.rsqrt(columns.eigenvalues)[:, None, :]
    )
    return whitened * divide_or_zero(jnp.ones((), rotated.dtype), get_rms(whitened))


def update_eigenvectors(
    whitened: Stack, factor: Factor, rate: Array | float, damping: float = ROTATION_DAMPING
) -> Factor:
    """One damped step for the `factor` of the rows of `whitened`."""
    if (basis := factor.eigenvectors) is None:
        return factor
    blocks = whitened.reshape(*basis.shape[:3], -1)
    deviations = jnp.sqrt(factor.eigenvalues).reshape(basis.shape[:3])
    ratios = deviations[..., None, :] / deviations[..., None]
    gaps = ratios - 1 / ratios
    generator = rate / blocks.shape[-1] * (blocks @ blocks.mT) * gaps / (gaps**2 + damping)
    generator /= jnp.maximum(estimate_spectral_norm(generator) / MAX_ROTATION_ANGLE, 1)
    # The exponential to second order, then one Newton–Schulz iteration to restore orthogonality.
    basis -= generator @ (basis - generator @ basis / 2)
    return factor._replace(eigenvectors=1.5 * basis - 0.5 * (basis @ basis.mT) @ basis)


def get_rms(stack: Stack) -> PerMatrix:
    return jnp.sqrt(jnp.mean(stack**2, axis=(1, 2), keepdims=True))


def estimate_spectral_norm(matrices: Float[Array, "*batch m n"]) -> Float[Array, "*batch 1 1"]:
    """A lower bound by power iteration, which starts at the row of the largest norm."""
    index = jnp.sum(matrices**2, axis=-1, keepdims=True).argmax(-2, keepdims=True)
    vector = jnp.take_along_axis(matrices, index, axis=-2)
    for _ in range(POWER_ITERATION_COUNT):
        vector = divide_or_zero(vector, jnp.linalg.norm(vector, axis=-1, keepdims=True))
        vector = (vector @ matrices.mT) @ matrices
    return jnp.sqrt(jnp.linalg.norm(vector, axis=-1, keepdims=True))
