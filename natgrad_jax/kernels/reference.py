"""The kernels in plain `jax.numpy`, for every back end that needs no form of its own."""

from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import matmul


def materialize_array(array: Array) -> Array:
    """The identity. A back end may use it to prevent recomputation in each consumer."""
    return array


def sum_outer_products(
    weights: Float[Array, " k"], left: Float[Array, "k m"], right: Float[Array, "k n"]
) -> Float[Array, "m n"]:
    """∑ weightsₖ·leftₖᵀ·rightₖ."""
    return matmul(left.T * weights[None], right)


def compute_squared_norms(rows: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
    return (rows**2).sum(axis=-1)
