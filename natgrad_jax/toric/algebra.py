"""The algebra of a model with integer statistics: its monomials and its polynomial invariants."""

__lazy_modules__ = ["sympy"]

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
from jaxtyping import Int

from natgrad_jax._core.extras import require_extra
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import as_count
from natgrad_jax.families import Finite
from natgrad_jax.toric import markov
from natgrad_jax.toric.tables import IntegerTable, Model, as_finite, as_integer_table


def monomials(model: Model) -> tuple[IntegerTable, Int[np.ndarray, " dim"]]:
    """The monomial parametrisation: p(x) ∝ ∏ⱼ ζⱼ^exponents[x, j], with ζ = exp(steps·θ).

    Each statistic is counted in its largest integer step, from the end of its range that is nearer
    to the first state. So the exponents are as small as they can be, and none is negative.

    Examples:
        >>> from natgrad_jax import toric
        >>> exponents, steps = toric.monomials([[1], [-1], [-5]])
        >>> exponents.tolist(), steps.tolist()
        ([[0], [1], [3]], [-2])
    """
    table = as_integer_table(model)
    low, high = table.min(axis=0), table.max(axis=0)
    is_increasing = table[0] - low <= high - table[0]
    steps = np.maximum(np.gcd.reduce(table - low), 1) * np.where(is_increasing, 1, -1)
    return (table - np.where(is_increasing, low, high)) // steps, steps


def markov_basis(model: Model, *, max_moves: int = markov.DEFAULT_MAX_MOVES) -> markov.Moves:
    """A minimal set of moves that connects any two tables of counts with equal statistics.

    The moves are rows, by increasing degree, and each starts with a positive entry. There may be
    more of them than a basis of the kernel has: the twisted cubic needs three, not two.

    Args:
        model: A finite family or its table, whose columns may be dependent.
        max_moves: The limit on an intermediate basis. It raises `ValueError` above the limit, or
            earlier if the basis grows fast enough to exceed it many times over.

    Examples:
        >>> from natgrad_jax import toric
        >>> toric.markov_basis([[0], [1], [2], [3]]).tolist()
        [[1, -1, -1, 1], [1, -2, 1, 0], [0, 1, -2, 1]]
    """
    kernel = markov.compute_integer_kernel(as_integer_table(model))
    return markov.compute_markov_basis(kernel, as_count("max_moves", max_moves))


def invariants(model: Model) -> list["sympy.Poly"]:
    """Minimal generators p^u⁺ − p^u⁻ of the toric ideal, one for each Markov move u.

    A probability is in the closure of the model exactly when all of them vanish. They are
    polynomials in p1, p2, …, numbered from 1. Needs sympy.

    Examples:
        >>> from natgrad_jax import toric
        >>> [each.as_expr() for each in toric.invariants([[0], [1], [2]])]
        [p1*p3 - p2**2]
    """
    require_extra("sympy", "toric")
    moves = markov_basis(model)
    p = sympy.symbols(f"p1:{moves.shape[1] + 1}")
    exponents = zip(np.maximum(moves, 0).tolist(), np.maximum(-moves, 0).tolist(), strict=True)
    return [sympy.Poly({tuple(plus): 1, tuple(minus): -1}, *p) for plus, minus in exponents]


def moment_invariants(model: Model, extra: ArrayInput | None = None) -> list["sympy.Poly"]:
    """The invariants as polynomials in moments eta1, eta2, …, which relate the others to η.

    Needs sympy.

    Args:
        model: A finite family or its table, with m states and d statistics.
        extra: m − 1 − d further integer statistics, in columns, whose means follow η. With 1 and
            T they must span every function. By default, a basis orthogonal to 1 and T.

    Examples:
        >>> from natgrad_jax import toric
        >>> (relation,) = toric.moment_invariants([[0], [1], [-1]], extra=[0, 1, 1])
        >>> 4 * relation.as_expr()
        eta1**2 + 3*eta2**2 - 8*eta2 + 4
    """
    require_extra("sympy", "toric")
    table = as_integer_table(as_finite(model))
    if extra is None:
        extra = markov.compute_integer_kernel(table).T
    states, extra = len(table), as_integer_table(extra, "extra")
    expected = (states, states - 1 - table.shape[1])
    if extra.shape != expected:
        raise ValueError(f"extra must have shape {expected}, got {extra.shape}")
    full = sympy.Matrix(np.column_stack([np.ones(states, int), table, extra])).to_DM().to_field()
    if full.rank() < states:
        raise ValueError(f"model and extra are dependent: rank {full.rank()}, expected {states}")

    moves = markov_basis(table)
    degrees = (np.abs(moves).sum(axis=1) // 2).tolist()
    term_count = sum(math.comb(states - 1 + degree, degree) for degree in degrees)
    description = f"Expanding the invariants into as many as {term_count:,} terms"
    require_memory(term_count * (200 + 8 * states), description, "Use invariants.")
    ring, *eta = sympy.ring(sympy.symbols(f"eta1:{states}"), sympy.QQ)
    p = [
        sum(weight * moment for weight, moment in zip(row, [ring.one, *eta], strict=True))
        for row in full.transpose().inv().to_list()
    ]

    def expand_monomial(exponents: np.ndarray) -> Any:
        return math.prod(p[x] ** int(k) for x, k in enumerate(exponents) if k > 0)

    return [
        sympy.Poly(dict(expand_monomial(move) - expand_monomial(-move)), *ring.symbols)
        for move in moves
    ]


def loglinear(shape: Sequence[int], margins: Sequence[Sequence[int]]) -> Finite:
    """The hierarchical model of a contingency table, whose statistics fix the given margins.

    The states are the cells in row-major order. For each set of axes within a margin, smallest
    first, the statistics indicate its combinations of levels, none of them the first.

    Args:
        shape: The number of levels on each axis.
        margins: Tuples of axes. `[(0,), (1,)]` is independence in a two-way table, and
            `[(0, 1), (0, 2), (1, 2)]` is no three-way interaction.

    Examples:
        >>> from natgrad_jax import toric
        >>> toric.markov_basis(toric.loglinear((2, 2, 2), [(0, 1), (0, 2), (1, 2)])).tolist()
        [[1, -1, -1, 1, -1, 1, 1, -1]]
    """
    shape = [as_count("shape", levels, 2) for levels in shape]
    terms: set[tuple[int, ...]] = set()
    for margin in margins:
        axes = sorted(set(np.atleast_1d(margin).tolist()))
        if not set(axes) <= set(range(len(shape))):
            raise ValueError(f"margins must hold axes from 0 to {len(shape) - 1}, got {margin!r}")
        terms.update(*(itertools.combinations(axes, k + 1) for k in range(len(axes))))
    if not terms:
        raise ValueError(f"margins must name at least one axis, got {margins!r}")
    dim = sum(math.prod(shape[axis] - 1 for axis in term) for term in terms)
    states = math.prod(shape)
    require_memory(32 * states * dim, f"A table of {states:,} states", "Use fewer levels.")
    cells = np.indices(shape).reshape(len(shape), -1).T
    columns = [
        (cells[:, term] == levels).all(axis=1)
        for term in sorted(terms, key=lambda term: (len(term), term))
        for levels in itertools.product(*(range(1, shape[axis]) for axis in term))
    ]
    return Finite(np.column_stack(columns).astype(int))
