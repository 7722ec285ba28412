import itertools
import sys
from collections import Counter, defaultdict

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax import toric
from tests.reference import cases

pytestmark = pytest.mark.unoptimized

TOY = cases("toy_constants")[0]
NO_THREE_WAY = cases("no_three_way")


def list_pairs(n):
    return list(itertools.combinations(range(n), 2))


def are_fibres_connected(table, moves, total):
    """List every table of `total` counts, and walk from one member of each fibre."""
    fibres = defaultdict(set)
    for samples in itertools.combinations_with_replacement(range(len(table)), total):
        counts = np.bincount(samples, minlength=len(table))
        fibres[tuple(counts @ table)].add(tuple(counts.tolist()))
    for unvisited in fibres.values():
        frontier = [unvisited.pop()]
        while frontier:
            reached = frontier.pop() + np.vstack([moves, -moves])
            new = unvisited & set(map(tuple, reached.tolist()))
            unvisited -= new
            frontier += new
        if unvisited:
            return False
    return True


@pytest.mark.parametrize(
    ("model", "degrees"),
    [
        ([[0], [1], [2], [3]], {2: 3}),  # the twisted cubic
        ([[k] for k in range(8)], {2: 21}),  # the 2×2 minors of a 2×7 Hankel matrix
        ([[0], [1], [3], [4]], {2: 1, 3: 3}),  # Macaulay's quartic
        (toric.loglinear((3, 3), [(0,), (1,)]), {2: 9}),
        (toric.loglinear((4, 5), [(0,), (1,)]), {2: 60}),
        (ng.Binary(3), {2: 9}),
        (ng.Binary(4, list_pairs(4)), {4: 20, 6: 40}),
        (toric.loglinear((3, 3, 3), list_pairs(3)), {4: 27, 6: 54}),
        (toric.loglinear((2, 3), [(0, 1)]), {}),
    ],
)
def test_markov_bases_have_the_known_number_of_moves_of_each_degree(model, degrees):
    assert Counter(np.abs(toric.markov_basis(model)).sum(axis=1) // 2) == degrees


@pytest.mark.parametrize("seed", range(12))
def test_markov_basis_connects_every_fibre_and_is_minimal(seed):
    table = np.random.default_rng(seed).integers(
        -2, 2 + seed % 2, (6, 1 + seed % 3 // 2 + seed % 2)
    )
    moves = toric.markov_basis(table)
    assert not (moves @ table).any() and not moves.sum(axis=1).any()
    degrees = np.abs(moves).sum(axis=1) // 2
    assert all(are_fibres_connected(table, moves, total) for total in range(1, 9))
    for index in np.flatnonzero(degrees < 9):
        assert not are_fibres_connected(table, np.delete(moves, index, axis=0), degrees[index])


@pytest.mark.parametrize(
    "table", [[[0], [2], [5], [7], [8]], [[0, 0], [1, 2], [2, 1], [3, 0], [0, 3]]]
)
def test_invariants_generate_the_ideal_that_elimination_gives(table):
    invariants = toric.invariants(table)
    p, zeta = invariants[0].gens, sympy.symbols(f"z:{len(table[0]) + 1}")
    graph = [x - sympy.prod(map(pow, zeta, [1, *row])) for x, row in zip(p, table, strict=True)]
    eliminated = [g for g in sympy.groebner(graph, *zeta, *p, order="lex") if not g.has(*zeta)]
    assert sympy.groebner(eliminated, *p) == sympy.groebner([g.as_expr() for g in invariants], *p)


def test_four_state_model_matches_reference_values():
    exponents, steps = toric.monomials(TOY["T"])
    assert (exponents.tolist(), steps.tolist()) == (TOY["T"], [1, 1])
    assert (-toric.markov_basis(TOY["T"])).tolist() == [TOY["T3"]]
    assert [str(g.as_expr()) for g in toric.invariants(TOY["T"])] == ["p1**2*p4 - p2*p3**2"]


@pytest.mark.parametrize("basis", ["A", "B"])
def test_moment_invariants_substitute_the_inverse_of_the_full_table(basis):
    (relation,) = toric.moment_invariants(TOY["T"], np.array(TOY[basis])[:, 3])
    for moments in np.random.default_rng(0).normal(size=(20, 3)):
        p = [1, *moments] @ np.array(TOY[f"{basis}_inverse"])
        assert_allclose(float(relation(*moments)), p[0] ** 2 * p[3] - p[1] * p[2] ** 2, rtol=1e-8)


@pytest.mark.parametrize(
    ("block", "table", "extra"),
    [("toy_inverse", TOY["T"], TOY["T3"]), ("no_three_way", NO_THREE_WAY[0]["T"], None)],
)
def test_moment_invariant_is_the_reference_cubic(block, table, extra):
    (relation,) = toric.moment_invariants(table, extra)
    for case in cases(block):
        cubic = relation(*map(sympy.Rational, case["eta"])).monic()
        assert_allclose(np.array(cubic.all_coeffs(), float), case["cubic"], rtol=1e-9)
        assert_allclose([float(r) for r in cubic.nroots() if r.is_real], case["real_roots"], 1e-8)
        if "discriminant" in case:
            assert_allclose(float(cubic.discriminant()), case["discriminant"], rtol=1e-9)


@pytest.mark.parametrize("case", NO_THREE_WAY)
def test_no_three_way_interaction(case):
    assert toric.markov_basis(case["T"]).tolist() == [case["markov_move"]]
    (invariant,) = toric.invariants(case["T"])
    sides = [np.prod(np.power(case["p"], powers)) for powers in invariant.monoms()]
    assert_allclose(sides, [case["binomial"]] * 2, rtol=1e-9)
    exponents, steps = toric.monomials(case["T"])
    assert steps.tolist() == [-2] * 6
    weights = np.prod(np.exp(steps * case["theta"]) ** exponents, axis=1)
    assert_allclose(weights / weights.sum(), case["p"], rtol=1e-9)


def test_invariants_exclude_a_boundary_point_that_a_kernel_basis_admits():
    p = [0.5, 0, 0, 0, 0, 0, 0, 0.5]
    assert any(invariant(*p) != 0 for invariant in toric.invariants(ng.Binary(3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: toric.markov_basis([[0], [0.5], [1]]), "integers below 2..53, got 0.5"),
        (lambda: toric.markov_basis(ng.Gaussian(1)), "finite family"),
        (lambda: toric.markov_basis([[0], [1], [2**40]]), "limit"),
        (lambda: toric.markov_basis(ng.Binary(16)), "limit"),
        (lambda: toric.moment_invariants(TOY["T"], [0, 1, 0, 1]), "dependent"),
        (lambda: toric.moment_invariants(TOY["T"], [0, 1, 0]), "extra must have shape"),
        (lambda: toric.moment_invariants([[0], [1], [10**6]]), "memory"),
        (lambda: toric.loglinear((2, 2), [(0, 2)]), "margins"),
        (lambda: toric.loglinear((2, 1), [(0,)]), "shape"),
    ],
)
def test_invalid_input_raises_with_the_argument_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_fast_growing_basis_raises_long_before_max_moves():
    with pytest.raises(ValueError, match=r"max_moves=5,000: it grew from \d+ to 1,001 moves"):
        toric.markov_basis(toric.loglinear((4, 4, 4), list_pairs(3)))


def test_max_moves_limits_the_basis():
    model = toric.loglinear((4, 5), [(0,), (1,)])
    with pytest.raises(ValueError, match="max_moves=59"):
        toric.markov_basis(model, max_moves=59)
    assert len(toric.markov_basis(model, max_moves=200)) == 60


def test_only_the_polynomials_need_sympy(monkeypatch):
    monkeypatch.setitem(sys.modules, "sympy", None)
    assert len(toric.markov_basis(TOY["T"])) == 1
    for function in (toric.invariants, toric.moment_invariants):
        with pytest.raises(ImportError, match=r'pip install "natgrad_jax\[toric\]"'):
            function(TOY["T"])
