import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import natgrad_jax as ng
from tests.search.helpers import (
    scan_generations,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

COSTS = np.random.default_rng(0).uniform(size=(12, 8))


def total_cost(categories):
    return jnp.asarray(COSTS)[jnp.arange(len(categories)), categories.astype(int)].sum()


@pytest.mark.parametrize("method", [ng.cma(), ng.sr(ng.Gaussian(2))], ids=["cma", "sr"])
def test_mixed_categorical_and_continuous_problem_is_solved(method):
    search = ng.Search(np.zeros(4), 1.0, method=method, categorical=[8, 0, 3, 0])
    result, points, is_finite = scan_generations(
        search, lambda x: total_cost(x[::2]) + ((x[1::2] - 2) ** 2).sum(), 2000
    )
    assert is_finite and set(points[:, 0]) == set(range(8)) and set(points[:, 2]) == set(range(3))
    expected = [COSTS[0].argmin(), 2, COSTS[1, :3].argmin(), 2]
    assert_allclose([result.x, result.mean], [expected] * 2, atol=1e-5)


def test_purely_categorical_problem_is_solved():
    for key in range(10):
        result = ng.minimize(total_cost, np.zeros(12, int), categorical=8, bounds=(0, 7), key=key)
        assert result.success and result.x.dtype.kind == "i"
        assert_array_equal(result.x, COSTS.argmin(axis=1))


def test_probabilities_favor_x0_and_injected_best_point():
    search = ng.Search([5, 1], 0.1, categorical=[8, 3], method=ng.cma(popsize=2000))
    state = search.init(0)
    assert_allclose((search.ask(state) == [5, 1]).mean(axis=0), [9 / 16, 2 / 3], atol=0.04)
    assert_array_equal(search.result(search.include(state, [2, 0], -1.0)).mean, [2, 0])


@pytest.mark.parametrize(
    ("x0", "counts", "message"),
    [
        ([0, 3], 3, "x0 must be a category"),
        ([0, 0.5], 3, "x0 must be a category"),
        ([0, 0], [3, -1], "categorical must hold counts"),
        ([0, 0], [3, 3, 3], "categorical has shape"),
    ],
)
def test_invalid_categories_raise_before_evaluation(x0, counts, message):
    with pytest.raises(ValueError, match=message):
        ng.minimize(lambda x: pytest.fail("f was called"), x0, categorical=counts)
