"""Symmetric matrices on a graph, and their sparse Cholesky factors.

Variables are eliminated in minimum-degree order (Tinney and Walker, 1967). If none has more than w
neighbors at its elimination, every operation takes O(n·w²): w is 1 for chains and trees, and the
bandwidth for a band.
"""

import heapq
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import Vector
from natgrad_jax.families.indices import pad_rows

type EdgeValues = Float[Array, " edges"]
type SparseFactor = Float[Array, "n width"]


class Symmetric(NamedTuple):
    """A matrix that is zero, or not needed, off the graph."""

    diagonal: Vector
    edges: EdgeValues


class Elimination:
    """The sparsity pattern of L in P = LLᵀ.

    A factor has a row for each variable i: Lᵢᵢ, and then Lⱼᵢ for each of i's parents j, which are
    its neighbors when it is eliminated. Variable number n is padding, and its row stays 0.
    """

    def __init__(self, n: int, edges: np.ndarray) -> None:
        self.n, self.endpoints = n, tuple(edges.T)
        order, parents = _order_by_minimum_degree(n, edges)
        self.order, self.parents = np.array(order, np.int32), pad_rows([*parents, [n]], n)[:n]
        self.width = 1 + self.parents.shape[1]
        self._rank = np.append(np.argsort(self.order), n)
        self._edge_indices = self._find_indices(*self.endpoints)
        self._block_indices = self._find_indices(self.parents[:, :, None], self.parents[:, None])

    def _find_indices(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The index of entry (i, j) in a flattened factor."""
        n, is_ordered = self.n, self._rank[i] < self._rank[j]
        first, second = (np.where(is_ordered, a, b).astype(np.int64) for a, b in [(i, j), (j, i)])
        row_indices = np.arange(n)[:, None]
        keys = (row_indices * (n + 1) + np.hstack([row_indices, self.parents])).ravel()
        sorter = np.argsort(keys)
        positions = np.searchsorted(keys, first * (n + 1) + second, sorter=sorter)
        return np.where(second == n, len(keys), sorter.take(positions, mode="clip")).astype(
            np.int32
        )

    def multiply(self, matrix: Symmetric, vector: Vector) -> Vector:
        i, j = self.endpoints
        product = (matrix.diagonal * vector).at[i].add(matrix.edges * vector[j])
        return product.at[j].add(matrix.edges * vector[i])

    def scale_matrix(self, matrix: Symmetric, factors: Vector) -> Symmetric:
        """DXD, for the diagonal matrix D of `factors`."""
        i, j = self.endpoints
        return Symmetric(matrix.diagonal * factors**2, matrix.edges * factors[i] * factors[j])

    def factorize(self, matrix: Symmetric) -> SparseFactor:
        """The factor of a positive-definite matrix. For any other it is not finite."""
        entries = jnp.zeros((self.n + 1, self.width), matrix.diagonal.dtype)
        entries = entries.at[:-1, 0].set(matrix.diagonal).ravel()
        entries = entries.at[self._edge_indices].set(matrix.edges)
        lower_triangle = np.tril_indices(self.width - 1)

        def eliminate_variable(entries: Array, indices: tuple) -> tuple[Array, Array]:
            row_indices, block = indices
            column = entries[row_indices] * jax.lax.rsqrt(entries[row_indices[0]])
            return entries.at[block].add(-jnp.outer(column[1:], column[1:])[lower_triangle]), column

        blocks = self._block_indices[self.order][:, *lower_triangle]
        _, columns = jax.lax.scan(eliminate_variable, entries, (self._get_row_indices(), blocks))
        return columns[self._rank[:-1]]

    def _get_row_indices(self) -> np.ndarray:
        return self.order[:, None] * self.width + np.arange(self.width, dtype=np.int32)

    def gather_cliques(self, x: Vector) -> Float[Array, "n width"]:
        """In row i, xᵢ and then x at the parents of i."""
        indices = np.hstack([np.arange(self.n)[:, None], self.parents])
        return x.at[indices].get(mode="fill", fill_value=0)

    def whiten(self, factor: SparseFactor, x: Vector) -> Vector:
        """Lᵀx, which is standard normal if x has the precision LLᵀ."""
        return (factor * self.gather_cliques(x)).sum(axis=1)

    def transform_noise(self, factor: SparseFactor, z: Vector) -> Vector:
        """L⁻ᵀz: the inverse of `whiten`."""

        def substitute_row(x: Array, row: tuple) -> tuple[Array, None]:
            i, parents, column, z = row
            return x.at[i].set((z - (column[1:] * x[parents]).sum()) / column[0]), None

        rows = (self.order, self.parents[self.order], factor[self.order], z[self.order])
        return jax.lax.scan(substitute_row, jnp.zeros(self.n + 1, z.dtype), rows, reverse=True)[0][
            :-1
        ]

    def solve(self, factor: SparseFactor, vector: Vector) -> Vector:
        """(LLᵀ)⁻¹·vector."""

        def substitute_row(residual: Array, row: tuple) -> tuple[Array, Array]:
            i, parents, column = row
            z = residual[i] / column[0]
            return residual.at[parents].add(-z * column[1:]), z

        rows = (self.order, self.parents[self.order], factor[self.order])
        _, z = jax.lax.scan(substitute_row, jnp.append(vector, 0), rows)
        return self.transform_noise(factor, z[self._rank[:-1]])

    def invert_on_graph(self, factor: SparseFactor) -> Symmetric:
        """(LLᵀ)⁻¹ on the graph, by the recursion of Takahashi, Fagan and Chen (1973)."""

        def add_variable(cov: Array, row: tuple) -> tuple[Array, None]:
            row_indices, block, column = row
            slopes = -column[1:] / column[0]  # of the regression on the parents
            cross = (cov[block] * slopes[None]).sum(axis=1)
            variance = column[0] ** -2 + (slopes * cross).sum()
            return cov.at[row_indices].set(jnp.append(variance, cross)), None

        rows = (self._get_row_indices(), self._block_indices[self.order], factor[self.order])
        start = jnp.zeros((self.n + 1) * self.width, factor.dtype)
        cov, _ = jax.lax.scan(add_variable, start, rows, reverse=True)
        return Symmetric(cov[: -self.width : self.width], cov[self._edge_indices])


def _order_by_minimum_degree(n: int, edges: np.ndarray) -> tuple[list[int], list[list[int]]]:
    """The order of elimination, and the parents of each variable."""
    neighbors: list[set[int]] = [set() for _ in range(n)]
    for i, j in edges.tolist():
        neighbors[i].add(j)
        neighbors[j].add(i)
    queue = sorted((len(adjacent), i) for i, adjacent in enumerate(neighbors))
    eliminated: dict[int, None] = {}
    while queue:
        degree, i = heapq.heappop(queue)
        if i in eliminated or degree != len(neighbors[i]):
            continue
        description = f"The Cholesky factor of this graph, with {degree:,} entries in a column,"
        require_memory(64 * n * degree**2, description, 'Use fewer edges, or ng.cma("diagonal").')
        eliminated[i] = None
        for j in neighbors[i]:
            neighbors[j] |= neighbors[i]
            neighbors[j] -= {i, j}
            heapq.heappush(queue, (len(neighbors[j]), j))
    return list(eliminated), [sorted(adjacent) for adjacent in neighbors]
