"""A family given by a table of statistics."""

import hashlib

import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.linalg import nan_unless
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import as_count, is_traced, require_finite
from natgrad_jax.families.discrete import Discrete
from natgrad_jax.families.types import (
    Coordinates,
    FisherMatrix,
    Outcomes,
    StateValues,
    StatisticsTable,
)


class Finite(Discrete):
    """The family p = softmax(table·θ) on the states 0, …, m − 1.

    Args:
        table: An m×d array whose row x is T(x). Its columns and the constant must be linearly
            independent. A vector is one statistic.

    Examples:
        >>> family = ng.Finite([[0, 0], [0, 1], [1, 0], [2, 1]])
        >>> family.to_eta([0.0, 0.0]).tolist()
        [0.75, 0.5]
    """

    def __init__(self, table: ArrayInput) -> None:
        self._table = table = _as_table(table)
        super().__init__(
            self._get_table_row,
            self._compute_enumerated_psi,
            self._sample_state_indices,
            dim=table.shape[1],
            log_base=0,
        )
        self._equality_key = (table.shape, hashlib.sha256(table).digest())

    def __repr__(self) -> str:
        return f"Finite({len(self.table)} states, {self.dim} statistics)"

    @classmethod
    def saturated(cls, states: int) -> "Finite":
        """Every positive distribution on `states` states: ηⱼ is the probability of state j ≥ 1.

        Examples:
            >>> round(ng.Finite.saturated(3).to_theta([0.25, 0.5])[1].item(), 4)
            0.6931
        """
        states = as_count("states", states, 2)
        require_memory(32 * states**2, f"A table of {states:,} states", "Use Categorical.")
        return cls(np.eye(states)[:, 1:])

    @property
    def table(self) -> StatisticsTable:
        """T(x), with one row for each state."""
        return self._table

    def statistics(self, x: ArrayInput) -> Array:
        """T(x), for a state or an array of them."""
        return require_finite(super().statistics(x), self._describe_states(), x)

    def log_prob(self, theta: ArrayInput, x: ArrayInput) -> Array:
        """The log-probability of a state or an array of them."""
        return require_finite(super().log_prob(theta, x), self._describe_states(), x)

    def _describe_states(self) -> str:
        return f"x must be a state from 0 to {len(self.table) - 1}"

    def _get_table_row(self, x: Outcomes) -> Array:
        index = jnp.clip(x.astype(int), 0, len(self.table) - 1)
        return nan_unless((index == x)[..., None], jnp.asarray(self.table)[index])

    def _count_states(self) -> int:
        return len(self.table)

    def _get_outcome(self, index: Array) -> Outcomes:
        return index

    def _get_state_index(self, x: Outcomes) -> Array:
        return x.astype(int)

    def _compute_logits(self, theta: Coordinates) -> StateValues:
        return jnp.asarray(self.table, theta.dtype) @ theta

    def _compute_covariance(self, probabilities: StateValues) -> FisherMatrix:
        table = jnp.asarray(self.table, probabilities.dtype)
        table -= table[jnp.argmax(probabilities)][None]
        table -= (probabilities @ table)[None]
        return table.T @ (probabilities[:, None] * table)

    def _get_statistic_ranges(self) -> np.ndarray:
        return np.ptp(self.table, axis=0)


def _as_table(table: ArrayInput) -> StatisticsTable:
    if is_traced(table):
        raise TypeError("table must be concrete, got a tracer: build the family outside jit")
    table = np.array(table, float, order="C")
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"table must have shape (states, statistics), got {table.shape}")
    require_finite(table, "table must be finite", table)
    ranges = np.ptp(table, axis=0)
    rank = np.linalg.matrix_rank((table - table[0]) / np.where(ranges > 0, ranges, 1))
    if rank < table.shape[1]:
        raise ValueError(
            f"table has dependent statistics: modulo the constant, its {table.shape[1]} columns "
            f"have rank {rank}. Drop {table.shape[1] - rank} of them."
        )
    table.flags.writeable = False
    return table
