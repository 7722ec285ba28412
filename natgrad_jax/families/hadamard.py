"""The Walsh expansion of a function on {+1, −1}ⁿ."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import as_float, require_finite
from natgrad_jax.families.types import StateValues

# Five bits at a time, as one matrix product, compile and run faster than five butterfly stages.
BITS_PER_STAGE = 5


def decode_spins(index: Int[Array, "*batch"], n: int) -> Int[Array, "*batch n"]:
    """The ±1 vector of each state index: +1 comes first, and the last variable changes fastest."""
    shifts = jnp.arange(n - 1, -1, -1, dtype=index.dtype).reshape((1,) * index.ndim + (n,))
    return 1 - 2 * ((index[..., None] >> shifts) & 1)


def apply_hadamard(values: StateValues) -> StateValues:
    """∑ₓ values(x)·xᵏ for every multi-index k, in O(n·2ⁿ)."""
    n = values.size.bit_length() - 1
    for transformed_bit_count in range(0, n, BITS_PER_STAGE):
        index = np.arange(2 ** min(BITS_PER_STAGE, n - transformed_bit_count))
        signs = (-1.0) ** np.bitwise_count(index[:, None] & index)
        # Each stage transforms the leading bits and moves them to the end.
        values = matmul(values.reshape(index.size, -1).T, signs.astype(values.dtype)).ravel()
    return values


@jax.jit
def _compute_coefficients(values: StateValues) -> StateValues:
    return apply_hadamard(values) / values.size


def walsh(values: ArrayInput) -> StateValues:
    """The coefficients aₖ of f(x) = ∑ₖ aₖ xᵏ, by the fast Walsh–Hadamard transform.

    Applied to the coefficients, it gives `values / 2**n` back.

    Args:
        values: f at the 2ⁿ states, in the order of `Binary(n).states`. `Binary(n).tabulate(f)`
            makes them from a function.

    Returns:
        aₖ for the multi-indices k ∈ {0, 1}ⁿ in lexicographic order.

    Examples:
        >>> ng.walsh(ng.Binary(2).tabulate(lambda x: 3 + 2 * x[0] * x[1])).tolist()
        [3.0, 0.0, 0.0, 2.0]
    """
    values = as_float(values)
    if values.ndim != 1 or values.size.bit_count() != 1:
        raise ValueError(f"values must be a vector of length 2**n, got shape {values.shape}")
    return require_finite(_compute_coefficients(values), "values must be finite", values)
