"""Forms of the reference kernels that work around XLA's CPU back end."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.linalg import matmul

# At these sizes, waking the thread pool of a product costs more than a fused sum.
MAX_FUSED_TERMS = 12
FUSED_WIDTHS = range(64, 401)


def materialize_array(array: Array) -> Array:
    """XLA repeats cheap operations, even a whole generator, in each consumer, but no division."""
    # Under `vmap` these ones gain the batch axis. A broadcast divisor would become a product.
    ones = jnp.where(True, 1, jax.lax.stop_gradient(array))
    return array / jax.lax.optimization_barrier(ones)


def sum_outer_products(
    weights: Float[Array, " k"], left: Float[Array, "k m"], right: Float[Array, "k n"]
) -> Float[Array, "m n"]:
    if len(weights) <= MAX_FUSED_TERMS and left.shape[1] in FUSED_WIDTHS:
        terms = map(jnp.outer, materialize_array(weights[:, None] * left), right)
        return sum(terms, jnp.zeros((), weights.dtype))
    # With the transpose materialized, XLA selects its faster product.
    return matmul(materialize_array(left.T * weights[None]), right)


def compute_squared_norms(rows: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
    """As a product, because XLA splits a long sum into several slow kernels."""
    return matmul(rows**2, jnp.ones(rows.shape[-1], rows.dtype))
