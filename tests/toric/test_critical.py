from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import natgrad_jax as ng
from natgrad_jax import toric
from natgrad_jax.toric import critical
from natgrad_jax.toric.zeros import find_zeros
from tests.reference import cases

pytestmark = pytest.mark.unoptimized

SQUARE = [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("toy_constants"))
def test_four_state_model_matches_reference_values(case):
    points, chart = toric.critical_points(case["f"], case["T"]), toric.ruled_chart(case["T"])
    for point, expected in zip(points, case["critical_points"], strict=True):
        assert point.support == ((expected["state"] - 1,) if expected["state"] else (0, 1, 2, 3))
        assert point.kind == expected["type"]
        assert_allclose([*point.eta, point.value], [*expected["eta"], expected["F"]], rtol=1e-9)
        assert_allclose(point.rates, expected["descent_rates"], rtol=1e-9)
        in_chart = chart.probabilities([expected["alpha"], expected["t"]])
        assert_allclose(point.probabilities, in_chart, atol=1e-10)


def test_ascent_reverses_the_rates():
    down, up = (toric.critical_points([0, 2, 1, -1], SQUARE, maximize=m) for m in (False, True))
    assert_allclose([p.rates for p in up], [-p.rates[::-1] for p in down])


def test_faces_of_the_cube_and_of_no_three_way_interaction():
    assert Counter(map(len, toric.faces(ng.Binary(3)))) == {1: 8, 2: 12, 4: 6, 8: 1}
    assert Counter(map(len, toric.faces(cases("no_three_way")[0]["T"])))[6] == 16


@pytest.mark.parametrize("seed", range(4))
def test_one_statistic_matches_the_roots_of_a_polynomial(seed):
    f = np.random.default_rng(seed).normal(size=8)
    total, weighted = np.polynomial.Polynomial(np.ones(8)), np.polynomial.Polynomial(f)
    roots = (weighted.deriv() * total - weighted * total.deriv()).trim(1e-12).roots()
    roots = roots[(roots.imag == 0) & (roots.real > 0)].real
    inner = toric.critical_points(f, range(8))[2:]
    assert_allclose(sorted(p.probabilities[1] / p.probabilities[0] for p in inner), roots, 1e-8)


@pytest.mark.float64
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", [ng.Binary(3), [[i, j] for i in range(3) for j in range(3)]])
def test_indices_add_up_to_the_euler_characteristic(model, seed):
    # Morse theory on a polytope counts the points that attract from every side of their face.
    table = np.array(getattr(model, "table", model))
    f, total = np.random.default_rng(seed).normal(size=len(table)), 0
    for point in toric.critical_points(f, model):
        assert_allclose((point.probabilities * f) @ (table - point.eta), 0, atol=1e-9)
        corner = table[list(point.support)]
        outwards = table.mean(axis=0) - point.eta
        assert len(point.rates) == table.shape[1]
        if np.linalg.matrix_rank(corner - corner[0]) == table.shape[1]:
            attracts = True
        else:
            steps = 1e-6 * np.diag(np.sign(outwards))[np.ptp(corner, axis=0) == 0]
            values = [toric.probabilities(model, point.eta + step) @ f for step in steps]
            attracts = min(values) > point.value
        total += attracts * (-1) ** np.count_nonzero(point.rates > 0)
    assert total == 1


def test_interior_state_determines_the_stability_of_a_vertex():
    # Both neighbours along the edges are higher, but the state (1, 1) can outweigh them.
    table, f = np.array([[0, 0], [3, 0], [0, 3], [1, 1]]), np.array([0, 1, 1, -1])
    vertex = toric.critical_points(f, table)[0]
    assert softmax(table @ [-5, -5]) @ f < vertex.value
    assert vertex.kind == "saddle"
    assert_allclose(vertex.rates, [-1, -1, 1])


def test_ties_and_continua_are_degenerate():
    points = toric.critical_points(lambda x: x[0] * x[1], ng.Binary(3))
    kinds = Counter((len(point.support), point.kind) for point in points)
    assert kinds == {(1, "degenerate"): 8, (2, "degenerate"): 4, (4, "saddle"): 2, (8, "saddle"): 1}
    assert points[-1].rates[1] == 0
    assert {point.kind for point in toric.critical_points([1, 1, 1, 1], SQUARE)} == {"degenerate"}


def test_result_does_not_depend_on_units():
    points = toric.critical_points(np.array([0, 2, 1, -1]) * 1e-12, np.array(SQUARE) * [1e6, 1e-6])
    assert_allclose(points[-1].eta, [0.5e6, 0.25e-6])
    assert [point.kind for point in points[::4]] == ["attractor", "saddle"]


@pytest.mark.parametrize("gap", [10, 100])
def test_point_of_tiny_variance_is_found(gap):
    # E[f] ≈ ζ^gap·(ζ − 0.01) is stationary at this ζ, where the variance is about 0.01^gap.
    states, f, zeta = [0, gap, gap + 1], np.array([0, -0.01, 1]), 0.01 * gap / (gap + 1)
    *_, point = points = toric.critical_points(f, states)
    assert [point.kind for point in points] == ["repeller", "repeller", "attractor"]
    assert_allclose(point.probabilities[2] / point.probabilities[1], zeta, rtol=1e-6)
    # A sum over a product of two models has the products of their critical points.
    table = [[x, y] for x in states for y in range(3)]
    assert len(toric.critical_points(np.add.outer(f, [0, 1, 0.5]).ravel(), table)) == 9


def test_gradient_that_vanishes_only_in_the_limit_is_not_a_point():
    points = toric.critical_points([0, 0, 0, 1], [0, 1, 2, 50])
    assert [point.support for point in points] == [(0,), (3,)]


def test_too_few_starts_are_multiplied():
    f, states = [0, 1, -2, 3, -4, 5], 5 ** np.arange(6)
    few, many = (toric.critical_points(f, states, starts=count) for count in (1, 1000))
    assert len(many) > 5
    assert_allclose([point.eta for point in few], [point.eta for point in many], rtol=1e-6)


def test_missing_point_raises(monkeypatch):
    def find_vertices_only(table, fitness, starts):
        return find_zeros(table, fitness, starts) if len(table) == 1 else []

    monkeypatch.setattr(critical, "find_zeros", find_vertices_only)
    with pytest.raises(ValueError, match=r"indices sum to 2, expected 1\. Increase starts=64"):
        toric.critical_points([0, 2, 1, -1], SQUARE)
