import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.search.helpers import (
    scan_generations,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def squared_distance(x, center=np.array([2.3, -1.6, 0.25])):  # noqa: B008
    return ((x - center) ** 2).sum()


def test_mixed_integer_search_stays_finite_past_convergence(make_method):
    search = ng.Search(np.zeros(3), 1.0, method=make_method(3), integer=[True, True, False])
    result, points, is_finite = scan_generations(search, squared_distance, 5000)
    assert is_finite and (points[:, :2] % 1 == 0).all() and result.status == ng.Status.CONVERGED
    assert_allclose([result.x, result.mean], [[2, -2, 0.25]] * 2, atol=1e-4)


def test_integers_keep_mutating_while_steeper_variables_converge():
    weights, integer_mask = np.logspace(0, 8, 10), np.arange(10) < 5

    def f(x):
        return (weights * (x - 7) ** 2).sum()

    for key in range(10):
        result = ng.minimize(f, np.zeros(10), 0.01, integer=integer_mask, key=key)
        assert_allclose(result.x, 7, atol=1e-6)


def test_knapsack_solution_matches_enumeration():
    profits, weights = np.array([10.0, 13, 7, 8]), np.array([3.0, 5, 2, 4])
    selections = np.array(list(itertools.product(range(4), repeat=4)))
    result = ng.maximize(
        lambda x: profits @ x,
        np.zeros(4, int),
        integer=True,
        bounds=(-0.5, 3.7),
        constraints=lambda x: weights @ x - 20,
        restarts=2,
        key=range(20),
    )
    expected = selections[np.where(selections @ weights <= 20, selections @ profits, 0).argmax()]
    assert result.x.dtype.kind == "i"
    assert np.mean(result.success & (np.asarray(result.x) == expected).all(axis=1)) >= 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"integer": [True, False]}, "integer has shape"),
        ({"integer": [0, 1, 2]}, "integer must be a boolean mask"),
        ({"integer": True, "bounds": (0.2, 0.8)}, "bounds must contain an integer"),
    ],
)
def test_invalid_integer_mask_raises_before_evaluation(options, message):
    with pytest.raises(ValueError, match=message):
        ng.minimize(lambda x: pytest.fail("f was called"), np.full(3, 0.5), **options)
