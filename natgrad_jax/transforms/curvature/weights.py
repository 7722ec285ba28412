"""The weight of each of a model's outputs in the loss: 1/N for a mean over N examples."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import Scalar, Vector
from natgrad_jax.transforms.curvature.fisher import Function, ModelFisher

type Weights = Float[Array, " leaf_count"]


def apply_weights(fisher: ModelFisher, weights: Weights, sizes: list[int]) -> ModelFisher:
    """Weight the outputs of `fisher`, which are the concatenation of leaves with these `sizes`."""
    parts = [jnp.full(size, weights[index]) for index, size in enumerate(sizes)]
    return dataclasses.replace(fisher, weights=jnp.concatenate(parts))


def measure_weights(
    fisher: ModelFisher, loss: Function, gradient: Vector, sizes: list[int], fallback: Weights
) -> Weights:
    """Solve vₖᵀ·Hess `loss`·vₖ = Σⱼ wⱼ·vₖᵀFⱼvₖ for w, where Fⱼ is the Fisher matrix of leaf j.

    vₖ is a direction in which Fₖ is large, so the rest of the Hessian is small beside it. A weight
    that is not positive is replaced by its `fallback`.
    """

    def measure_curvatures(selector: Weights) -> tuple[Weights, Scalar]:
        direction = normalize(apply_weights(fisher, selector, sizes)(normalize(gradient)))
        tangent = fisher.apply_jacobian(direction)
        parts = jnp.split(tangent * fisher.apply_output_hessian(tangent), np.cumsum(sizes)[:-1])
        total = direction @ jax.jvp(jax.grad(loss), (fisher.point,), (direction,))[1]
        return jnp.stack([part.sum() for part in parts]), total

    identity = jnp.eye(len(sizes), dtype=gradient.dtype)
    matrix, totals = jax.lax.map(measure_curvatures, identity)
    # A leaf that does not depend on the parameters has no direction, and any weight suits it.
    is_measured = jnp.diag(matrix) > 0
    matrix = jnp.where(is_measured[:, None], matrix, identity)
    weights = jnp.linalg.solve(matrix, jnp.where(is_measured, totals, fallback))
    return jnp.where(jnp.isfinite(weights) & (weights > 0), weights, fallback)


def normalize(vector: Vector) -> Vector:
    vector /= jnp.abs(vector).max()
    return vector / jnp.linalg.norm(vector)
