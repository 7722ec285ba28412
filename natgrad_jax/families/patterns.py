"""Symmetric matrices whose free entries are the diagonal and the edges of a graph.

A Gaussian's precision P is zero off the graph, and its covariance Σ is known only on it. Each
class here holds the linear algebra for one kind of graph.
"""

__lazy_modules__ = ["scipy.sparse"]

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float
from scipy.sparse import coo_array, csgraph

from natgrad_jax._core.linalg import nan_unless, solve_positive
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import Matrix, Scalar, Vector
from natgrad_jax.families.legendre import solve_legendre

type PatternMatrix = Float[Array, "n n"] | Float[Array, " n"]  # the diagonal alone for `Diagonal`
type PackedMatrix = Float[Array, " entries"]
type QuadraticFisher = Float[Array, "entries entries"]

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.custom_jvp
def _invert_positive(matrix: Matrix) -> Matrix:
    inverse = solve_positive(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
    return (inverse + inverse.T) / 2


@_invert_positive.defjvp
def _differentiate_inverse(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = _invert_positive(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


class Complete:
    """Every pair is an edge. A matrix is an n×n array."""

    def __init__(self, n: int) -> None:
        self.n = n

    def get_edge_indices(self) -> tuple[np.ndarray, ...]:
        """The row index and the column index of each edge."""
        self.require_dense()
        return np.triu_indices(self.n, 1)

    def require_dense(self) -> None:
        """Raise if the n×n matrices exceed the memory limit."""
        description = f"The covariance matrix of a Gaussian in {self.n:,} variables"
        require_memory(48 * self.n**2, description, "Use a diagonal family, Gaussian(n, edges=[]).")

    def get_free_entries(self) -> tuple[np.ndarray, ...]:
        """The row, the column and the multiplicity of each free entry."""
        rows, columns = (
            np.concatenate([np.arange(self.n), indices]) for indices in self.get_edge_indices()
        )
        return rows, columns, np.where(rows == columns, 1, 2).astype(np.int8)

    def get_multiplicity_products(self) -> QuadraticFisher:
        """The product of the multiplicities, for each pair of free entries."""
        multiplicity = jnp.asarray(self.get_free_entries()[2])
        return jnp.outer(multiplicity, multiplicity)

    def pack(self, matrix: PatternMatrix, off_diagonal: float = 1) -> PackedMatrix:
        """The vector (Xᵢᵢ, c·Xᵢⱼ)."""
        rows, columns, multiplicity = self.get_free_entries()
        scale = np.where(multiplicity == 1, 1, off_diagonal).astype(matrix.dtype)
        return self.take(matrix, rows, columns) * scale

    def unpack(self, packed: PackedMatrix, off_diagonal: float = 1) -> PatternMatrix:
        """The inverse of `pack`, with zeros off the graph."""
        rows, columns, _ = self.get_free_entries()
        packed_index = np.empty((self.n, self.n), np.int32)
        packed_index[rows, columns] = packed_index[columns, rows] = np.arange(len(rows))
        return packed.at[packed_index].get(**IN_BOUNDS) / jnp.where(
            jnp.eye(self.n, dtype=bool), 1, off_diagonal
        )

    def take(self, matrix: PatternMatrix, rows: np.ndarray, columns: np.ndarray) -> Array:
        return matrix.ravel().at[rows * self.n + columns].get(**IN_BOUNDS)

    def to_dense(self, matrix: PatternMatrix) -> Matrix:
        return matrix

    def from_dense(self, matrix: PatternMatrix) -> PatternMatrix:
        return matrix

    def multiply(self, matrix: PatternMatrix, other: Array) -> Array:
        return matrix @ other

    def outer(self, left: Vector, right: Vector) -> PatternMatrix:
        """The symmetric part of an outer product."""
        return (jnp.outer(left, right) + jnp.outer(right, left)) / 2

    def invert(self, matrix: PatternMatrix) -> PatternMatrix:
        """The inverse of a positive-definite matrix; NaN for any other."""
        return _invert_positive(matrix)

    def make_solver(self, matrix: PatternMatrix) -> Callable[[Array], Array]:
        """A function that applies the inverse. For a few calls it costs half of `invert`."""
        factor = jnp.linalg.cholesky(matrix, symmetrize_input=False)
        return functools.partial(cho_solve, (factor, True))

    def log_det(self, matrix: PatternMatrix) -> Scalar:
        return 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(matrix))).sum()

    def transform_noise(self, precision: PatternMatrix, noise: Float[Array, "count n"]) -> Array:
        """Transform rows of standard normal noise to the covariance P⁻¹."""
        return solve_triangular(jnp.linalg.cholesky(precision), noise.T, lower=True, trans="T").T

    def complete(self, partial_cov: PatternMatrix) -> tuple[PatternMatrix, PatternMatrix]:
        """Σ and P from the entries of Σ on the graph; P is NaN if no completion exists."""
        return partial_cov, self.invert(partial_cov)

    def apply_congruence(self, outer: PatternMatrix, inner: PatternMatrix) -> PatternMatrix:
        """The product outer·inner·outer."""
        return self.multiply(self.multiply(outer, inner), outer)

    def solve_congruence(
        self, cov: PatternMatrix, precision: PatternMatrix, target: PatternMatrix
    ) -> PatternMatrix:
        """The X, zero off the graph, for which ΣXΣ equals `target` on the graph."""
        return self.apply_congruence(precision, target)

    def project(
        self, cov: PatternMatrix, precision: PatternMatrix, matrix: PatternMatrix
    ) -> PatternMatrix:
        """The L² projection of the quadratic form of `matrix` onto the forms on the graph."""
        return matrix

    def quadratic_fisher(self, cov: PatternMatrix) -> QuadraticFisher:
        """The covariance of the statistics (yᵢ², 2yᵢyⱼ) of a centred Gaussian y."""
        rows, columns, _ = self.get_free_entries()
        cov_rows, cov_columns = self.to_dense(cov)[rows], self.to_dense(cov)[columns]
        pairings = (
            cov_rows[:, rows] * cov_columns[:, columns]
            + cov_rows[:, columns] * cov_columns[:, rows]
        )
        return pairings * self.get_multiplicity_products()

    def inverse_quadratic_fisher(
        self, cov: PatternMatrix, precision: PatternMatrix
    ) -> QuadraticFisher:
        return self.quadratic_fisher(precision) / (4 * self.get_multiplicity_products())


class Diagonal(Complete):
    """No edges. A matrix is the vector of its diagonal, so every operation takes O(n)."""

    def get_edge_indices(self) -> tuple[np.ndarray, ...]:
        return np.zeros(0, int), np.zeros(0, int)

    def pack(self, matrix: PatternMatrix, off_diagonal: float = 1) -> PackedMatrix:
        return matrix

    def unpack(self, packed: PackedMatrix, off_diagonal: float = 1) -> PatternMatrix:
        return packed

    def take(self, matrix: PatternMatrix, rows: np.ndarray, columns: np.ndarray) -> Array:
        return jnp.where(rows == columns, matrix[rows], 0)

    def to_dense(self, matrix: PatternMatrix) -> Matrix:
        self.require_dense()
        return jnp.diag(matrix)

    def from_dense(self, matrix: PatternMatrix) -> PatternMatrix:
        return jnp.diag(matrix)

    def multiply(self, matrix: PatternMatrix, other: Array) -> Array:
        return matrix * other

    def outer(self, left: Vector, right: Vector) -> PatternMatrix:
        return left * right

    def invert(self, matrix: PatternMatrix) -> PatternMatrix:
        return nan_unless(((matrix > 0) & (matrix < jnp.inf)).all(), 1 / matrix)

    def make_solver(self, matrix: PatternMatrix) -> Callable[[Array], Array]:
        return functools.partial(self.multiply, self.invert(matrix))

    def log_det(self, matrix: PatternMatrix) -> Scalar:
        return jnp.log(matrix).sum()

    def transform_noise(self, precision: PatternMatrix, noise: Float[Array, "count n"]) -> Array:
        return noise * jax.lax.rsqrt(precision)[None]


class Graph(Complete):
    """Any graph. A matrix is an n×n array, and the completion is a Legendre solve."""

    def __init__(self, n: int, edges: np.ndarray) -> None:
        self.n, self.edges = n, edges.astype(np.int32)  # the same with and without x64

    def get_edge_indices(self) -> tuple[np.ndarray, ...]:
        return tuple(self.edges.T)

    @functools.cached_property
    def is_forest(self) -> bool:
        graph = coo_array(
            (np.ones(len(self.edges)), self.get_edge_indices()), shape=(self.n, self.n)
        )
        return len(self.edges) + csgraph.connected_components(graph)[0] == self.n

    def unpack(self, packed: PackedMatrix, off_diagonal: float = 1) -> PatternMatrix:
        self.require_dense()
        upper = jnp.zeros((self.n, self.n), packed.dtype)
        upper = upper.at[self.get_edge_indices()].set(packed[self.n :] / off_diagonal)
        return jnp.diag(packed[: self.n]) + upper + upper.T

    def complete(self, partial_cov: PatternMatrix) -> tuple[PatternMatrix, PatternMatrix]:
        # For the correlation matrix, the identity is a good initial value of P.
        scale = jax.lax.rsqrt(jnp.diag(partial_cov))
        scaling = jnp.outer(scale, scale)
        solve = self._solve_forest_precision if self.is_forest else self._solve_graph_precision
        precision = solve(partial_cov * scaling) * scaling
        return self.invert(precision), precision

    def solve_congruence(
        self, cov: PatternMatrix, precision: PatternMatrix, target: PatternMatrix
    ) -> PatternMatrix:
        if self.is_forest:
            return -jax.jvp(self.complete, (cov,), (target,))[1][1]
        return 2 * self.unpack(solve_positive(self.quadratic_fisher(cov), self.pack(target, 2)))

    def project(
        self, cov: PatternMatrix, precision: PatternMatrix, matrix: PatternMatrix
    ) -> PatternMatrix:
        return self.solve_congruence(cov, precision, self.apply_congruence(cov, matrix))

    def quadratic_fisher(self, cov: PatternMatrix) -> QuadraticFisher:
        entry_count = self.n + len(self.edges)
        description = f"The Fisher matrix of a graph with {entry_count:,} nodes and edges"
        require_memory(32 * entry_count**2, description, "Use fewer edges, or a forest.")
        return super().quadratic_fisher(cov)

    def inverse_quadratic_fisher(
        self, cov: PatternMatrix, precision: PatternMatrix
    ) -> QuadraticFisher:
        return _invert_positive(self.quadratic_fisher(cov))

    def _solve_forest_precision(self, correlation: Matrix) -> Matrix:
        """The sum of the edges' inverse 2×2 blocks, with each node counted once."""
        rows, columns = self.get_edge_indices()
        rho = correlation[rows, columns]
        coupling = rho / (1 - rho**2)
        diagonal = jnp.ones(self.n, rho.dtype).at[self.edges].add((rho * coupling)[:, None])
        packed = jnp.concatenate([diagonal, -coupling])
        return self.unpack(nan_unless((jnp.abs(rho) < 1).all(), packed))

    def _solve_graph_precision(self, correlation: Matrix) -> Matrix:
        def psi(theta: PackedMatrix) -> Scalar:
            return -self.log_det(-2 * self.unpack(theta)) / 2

        def hessian(theta: PackedMatrix) -> QuadraticFisher:
            return self.quadratic_fisher(self.invert(-2 * self.unpack(theta)))

        start = self.pack(-jnp.eye(self.n, dtype=correlation.dtype) / 2)
        return -2 * self.unpack(solve_legendre(psi, hessian, self.pack(correlation, 2), start))
