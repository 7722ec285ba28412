"""Markov bases, by Hemmecke and Malkin's project-and-lift on integer vectors.

A move u stands for the binomial p^u⁺ − p^u⁻. A fibre is a set of tables of counts with equal
totals and statistics, and a Markov basis is a set of moves that connects every fibre.
"""

__lazy_modules__ = ["scipy.optimize"]

import math

import numpy as np
from jaxtyping import Int
from scipy.optimize import Bounds, milp

from natgrad_jax.toric.tables import IntegerTable

type Move = Int[np.ndarray, " states"]
type Moves = Int[np.ndarray, "moves states"]
type Monomials = Int[np.ndarray, "monomials cells"]

MAX_STATES = 1024
DEFAULT_MAX_MOVES = 5000
# Above this fraction of `max_moves`, a basis is also rejected if its growth in the current lifting
# step, repeated in each remaining step, would exceed `max_moves` by this factor.
EXTRAPOLATION_THRESHOLD, EXTRAPOLATION_MARGIN = 0.2, 100
MAX_ENTRY = 2**30  # products of two entries must fit in 64 bits
MAX_BATCH_SIZE = 512


def compute_integer_kernel(table: IntegerTable) -> Moves:
    """A basis, in rows, of the integer vectors orthogonal to 1 and to each column of `table`.

    It is in Hermite form: each row starts with a positive entry, with none positive above it.
    """
    states, width = len(table), table.shape[1] + 1
    if states > MAX_STATES:
        raise ValueError(f"model has {states:,} states, above the limit of {MAX_STATES:,}")
    rows = np.column_stack([np.ones(states, int), table, np.eye(states, dtype=int)]).astype(object)
    rank = 0
    for column in rows.T:
        while len(nonzero := rank + np.flatnonzero(column[rank:])) > 1:  # Euclid's algorithm
            pivot = nonzero[::-1][np.abs(column[nonzero[::-1]]).argmin()]
            others = nonzero[nonzero != pivot]
            rows[others] -= np.outer(column[others] // column[pivot], rows[pivot])
        if len(nonzero):
            swapped = np.array([rank, nonzero[0]])
            rows[swapped] = rows[swapped[::-1]]
            rows[rank] *= np.sign(column[rank])
            above = np.flatnonzero(column[:rank])
            rows[above] += np.outer(-column[above] // column[rank], rows[rank])
            rank += 1
    return _check_entry_range(rows[~rows[:, :width].astype(bool).any(axis=1), width:]).astype(
        np.int64
    )


def compute_markov_basis(kernel: Moves, max_moves: int) -> Moves:
    """A minimal Markov basis, by increasing degree, from the output of `compute_integer_kernel`."""
    if len(kernel) < 2:
        return kernel
    # The Hermite basis connects the fibres if only its leading cells must stay non-negative.
    # The other cells are then made non-negative one at a time.
    moves, cells = kernel, (kernel != 0).argmax(axis=1).tolist()
    while len(cells) < kernel.shape[1]:
        free = np.setdiff1d(np.arange(kernel.shape[1]), cells)
        cell = int(free[np.count_nonzero(moves[:, free], axis=0).argmin()])
        unbounded_move = _find_unbounded_move(kernel, cells, cell)
        moves = (
            _compute_groebner_basis(moves, cells, cell, max_moves)
            if unbounded_move is None
            else np.vstack([moves, unbounded_move])
        )
        cells.append(cell)
    moves = moves * _get_leading_signs(moves)[:, None]
    return _remove_redundant_moves(moves[np.lexsort([*-moves.T[::-1], np.abs(moves).sum(axis=1)])])


def _find_unbounded_move(kernel: Moves, cells: list[int], cell: int) -> Move | None:
    """A move that raises `cell` and lowers none of `cells`, if there is one."""
    solution = milp(
        kernel[:, cells].sum(axis=1),
        constraints=[(kernel[:, cells].T, 0, np.inf), (kernel[:, cell], 1, np.inf)],
        integrality=np.ones(len(kernel), int),
        bounds=Bounds(),
    )
    return (
        _check_entry_range(np.rint(solution.x).astype(np.int64) @ kernel)
        if solution.success
        else None
    )


def _compute_groebner_basis(moves: Moves, cells: list[int], cell: int, max_moves: int) -> Moves:
    """Buchberger's algorithm on `cells`, for an order in which reducing never lowers `cell`.

    Two tables of a fibre then reduce to the same one, on paths that keep `cell` non-negative.
    """
    basis, leading_monomials, pending = moves[:0], moves[:0, cells], moves
    while len(pending):
        degrees = np.abs(pending[:, cells]).sum(axis=1)
        smallest = np.flatnonzero(degrees == degrees.min())[:MAX_BATCH_SIZE]
        batch, deferred = pending[smallest], [np.delete(pending, smallest, axis=0)]
        while len(batch := _reduce_moves(batch, basis, leading_monomials, cells, cell)):
            move = batch[np.abs(batch[:, cells]).sum(axis=1).argmin()]
            leading_monomial = np.maximum(move[cells], 0)
            deferred.append(basis[_find_critical_pairs(leading_monomials, leading_monomial)] - move)
            basis, leading_monomials = (
                np.vstack([basis, move]),
                np.vstack([leading_monomials, leading_monomial]),
            )
            _check_basis_size(len(basis), len(moves), moves.shape[1] - len(cells) - 1, max_moves)
        pending = np.vstack(deferred)
    multiples, divisors = _find_divisors(leading_monomials, leading_monomials)
    return np.delete(basis, multiples[multiples != divisors], axis=0)


def _check_basis_size(size: int, previous_size: int, remaining_steps: int, max_moves: int) -> None:
    """Raise if a basis exceeds `max_moves`, or grows so fast that it is expected to."""
    log_projected_size = math.log(size) + remaining_steps * math.log(size / previous_size)
    is_diverging = log_projected_size > math.log(EXTRAPOLATION_MARGIN * max_moves)
    if size > max_moves or (size > EXTRAPOLATION_THRESHOLD * max_moves and is_diverging):
        raise ValueError(
            f"the Markov basis of model is expected to exceed the limit max_moves={max_moves:,}: "
            f"it grew from {previous_size:,} to {size:,} moves, with {remaining_steps} cells left "
            "to lift. Increase max_moves in markov_basis."
        )


def _reduce_moves(
    batch: Moves, basis: Moves, leading_monomials: Monomials, cells: list[int], cell: int
) -> Moves:
    """The non-zero remainders of the moves, whose leading monomials the basis does not divide."""
    irreducible = [batch[:0]]
    while len(batch := _check_entry_range(batch[batch.any(axis=1)])):
        order = np.column_stack([-batch[:, cell], batch[:, cells].sum(axis=1), batch[:, cells]])
        batch = batch * _get_leading_signs(order)[:, None]
        monomials = np.maximum(batch[:, cells], 0)
        rows, divisors = _find_divisors(monomials, leading_monomials)
        rows, first = np.unique(rows, return_index=True)
        leading_monomial = leading_monomials[divisors[first]]
        multiples = np.where(
            leading_monomial > 0, monomials[rows] // np.maximum(leading_monomial, 1), MAX_ENTRY
        ).min(axis=1)
        irreducible.append(np.delete(batch, rows, axis=0))
        batch = batch[rows] - multiples[:, None] * basis[divisors[first]]
    return np.vstack(irreducible)


def _find_critical_pairs(leading_monomials: Monomials, leading_monomial: np.ndarray) -> np.ndarray:
    """The indices of the basis moves whose S-pairs pass Gebauer and Möller's criteria."""
    excess = np.maximum(leading_monomials - leading_monomial, 0)
    candidates = np.argsort(excess.sum(axis=1), kind="stable")
    indices = []
    while len(candidates):
        first = candidates[0]
        if leading_monomials[first] @ leading_monomial > 0:
            indices.append(first)
        used = np.flatnonzero(excess[first])
        candidates = candidates[(excess[candidates[:, None], used] < excess[first, used]).any(1)]
    return np.array(indices, int)


def _find_divisors(monomials: Monomials, divisors: Monomials) -> tuple[np.ndarray, np.ndarray]:
    """The pairs (i, j) for which `divisors[j]` divides `monomials[i]`."""
    # One matrix product rules out most pairs by their supports.
    missing = (monomials == 0).astype(np.float32) @ (divisors > 0).astype(np.float32).T
    rows, columns = np.nonzero(missing == 0)
    divides = (monomials[rows] >= divisors[columns]).all(axis=1)
    return rows[divides], columns[divides]


def _remove_redundant_moves(moves: Moves) -> Moves:
    """Drop each move whose u⁺ and u⁻ the earlier moves connect. Degrees must not decrease."""
    kept = moves[:0]
    for move in moves:
        steps = np.vstack([kept, -kept])
        start, target = np.maximum(move, 0), np.maximum(-move, 0).tobytes()
        visited, frontier = {start.tobytes()}, [start]
        while frontier and target not in visited:
            reached = frontier.pop() + steps
            for counts in reached[(reached >= 0).all(axis=1)]:
                if counts.tobytes() not in visited:
                    visited.add(counts.tobytes())
                    frontier.append(counts)
        if target not in visited:
            kept = np.vstack([kept, move])
    return kept


def _get_leading_signs(rows: np.ndarray) -> np.ndarray:
    return np.sign(rows[np.arange(len(rows)), (rows != 0).argmax(axis=1)])


def _check_entry_range(moves: Moves) -> Moves:
    if (entry := np.abs(moves).max(initial=0)) > MAX_ENTRY:
        raise ValueError(f"a move of model has the entry {entry:,}, above the limit {MAX_ENTRY:,}")
    return moves
