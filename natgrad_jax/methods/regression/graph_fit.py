"""A quadratic on a graph, updated by the minimum-norm change that fits the latest points.

This is a least-change update, as in NEWUOA (Powell, 2006). It is solved in its dual form, so its
cost is linear in the size of the graph. Coefficients that the points do not determine are kept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from natgrad_jax._core.linalg import matmul, solve_positive
from natgrad_jax._core.types import Vector
from natgrad_jax.methods.regression.graph_cholesky import (
    EdgeValues,
    Elimination,
    SparseFactor,
    Symmetric,
)

CUBIC_PRIOR_SCALE, QUARTIC_PRIOR_SCALE = 0.05, 0.003  # relative to the model's terms
NUGGET = 2e-5  # the fraction of a point's prior variance that no term explains
CUBE_NORM = 2.5  # about the norm of the Hermite polynomial He₃
MAX_DISTANCE = 1e3  # of a point in the fit, in standard deviations


class Quadratic(NamedTuple):
    """f(m + y) − f(m) ≈ gradient·y + yᵀ·hessian·y/2."""

    gradient: Vector
    hessian: Symmetric

    def predict(self, graph: Elimination, y: Float[Array, "k n"]) -> Float[Array, " k"]:
        i, j = graph.endpoints
        node_terms = matmul(y, self.gradient) + matmul(y**2, self.hessian.diagonal) / 2
        return node_terms + matmul(y[:, i] * y[:, j], self.hessian.edges)

    def recenter(self, graph: Elimination, step: Vector) -> "Quadratic":
        """The same function about m + step."""
        return self._replace(gradient=self.gradient + graph.multiply(self.hessian, step))

    def rescale(self, graph: Elimination, factors: Vector) -> "Quadratic":
        """The same function with each unit of y multiplied by its factor."""
        return Quadratic(factors * self.gradient, graph.scale_matrix(self.hessian, factors))


def update_quadratic(
    graph: Elimination,
    model: Quadratic,
    factor: SparseFactor,
    correlations: EdgeValues,
    y: Float[Array, "k n"],
    differences: Float[Array, " k"],
    is_valid: Bool[Array, " k"],
) -> Quadratic:
    """The model nearest to `model`, in an approximate Fisher norm, that fits `differences` at y.

    y is in units of the standard deviations of a Gaussian, whose precision has this factor.
    Terms of higher degree on each node and edge are nuisance parameters, so that points far from
    the mean do not bias the quadratic.
    """
    i, j = graph.endpoints
    is_valid &= jnp.abs(y).max(axis=1) < MAX_DISTANCE
    y = jnp.where(is_valid[:, None], y, 0)
    residuals = jnp.where(is_valid, differences - model.predict(graph, y), 0)

    # On each edge, u and v are independent: one endpoint, and the other's standardized residual.
    inverse_std = jax.lax.rsqrt(jnp.maximum(1 - correlations**2, jnp.finfo(y.dtype).eps))
    u = y[:, i]
    v = (y[:, j] - correlations[None] * u) * inverse_std[None]
    z = jax.vmap(graph.whiten, (None, 0))(factor, y)
    constant = jnp.full_like(y[:, :1], (2 * graph.n + len(i)) ** 0.5)
    model_terms = [z, y**2 / 2, u * v, v**2 / 2]
    nuisance_terms = [
        CUBIC_PRIOR_SCALE * y**3 / CUBE_NORM,
        CUBIC_PRIOR_SCALE * u * u * y[:, j],
        CUBIC_PRIOR_SCALE * u * y[:, j] ** 2,
        QUARTIC_PRIOR_SCALE * y**4,
    ]
    design = jnp.hstack([*model_terms, *nuisance_terms, constant])
    weights = is_valid / jnp.linalg.norm(design, axis=1)
    design *= weights[:, None]
    gram = matmul(design, design.T) + NUGGET * jnp.eye(len(y), dtype=y.dtype)
    dual = weights * solve_positive(gram, weights * residuals)

    linear, squares, mixed, pure = (matmul(dual, terms) for terms in model_terms)
    (gradient,) = jax.linear_transpose(lambda x: graph.whiten(factor, x), linear)(linear)
    mixed, pure = mixed * inverse_std, pure * inverse_std**2
    diagonal = squares.at[i].add(correlations * (correlations * pure - 2 * mixed)).at[j].add(pure)
    change = Quadratic(gradient, Symmetric(diagonal, mixed - correlations * pure))
    return jax.tree.map(jnp.add, model, change)
