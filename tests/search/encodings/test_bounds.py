import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax.search.encodings.bounds import BoxEncoding
from tests.search.helpers import (
    scan_generations,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

LOW = np.array([-1, 0, -np.inf, -np.inf, 2, 1e6, 0])
HIGH = np.array([1, np.inf, 0, np.inf, 2, 1e6 + 1, 1e-9])


def squared_distance(x, center=5.0):
    return ((x - center) ** 2).sum()


def test_optimum_at_corner_stays_finite_past_convergence(make_method):
    search = ng.Search(np.zeros(5), 1.0, method=make_method(5), bounds=(-1, 1))
    result, points, is_finite = scan_generations(search, squared_distance, 5000)
    assert is_finite and np.abs(points).max() <= 1 and result.status == ng.Status.CONVERGED
    assert_allclose([result.x, result.mean, points[-1]], 1, atol=1e-5)


def test_points_stay_in_bounds_for_1000_variables(make_method):
    search = ng.Search(np.full(1000, 0.5), 1.0, method=make_method(1000), bounds=(0, 1))
    _, points, is_finite = scan_generations(search, lambda x: squared_distance(x, 0), 5)
    assert is_finite and 0 <= points.min() < 0.01 and 0.99 < points.max() <= 1


@pytest.mark.parametrize("center", [-3.0, 1e-3, 0.5, 3.0])
def test_one_sided_and_equal_bounds_give_projected_optimum(center):
    bounds = LOW[:5], HIGH[:5]
    result = ng.minimize(squared_distance, [1, 0, 0, 0, 2], bounds=bounds, args=(center,))
    assert result.success and result.x[4] == 2
    assert_allclose(result.x, np.clip(center, *bounds), atol=1e-6)


def test_boundary_transformation_maps_into_bounds_and_is_invertible():
    encoding = BoxEncoding(low=LOW, high=HIGH, sigma=np.ones(7))
    y = np.random.default_rng(0).normal(size=(300, 7)) * np.logspace(-3, 12, 300)[:, None]
    decode_points = jax.jit(jax.vmap(encoding.decode_point))
    x = decode_points(y)
    assert ((x >= LOW) & (x <= HIGH)).all()
    assert_allclose(
        decode_points(jax.jit(jax.vmap(encoding.encode_point))(x)), x, rtol=1e-12, atol=1e-15
    )


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, -1), "bounds must have low ≤ high"),
        ((np.nan, 1), "bounds must have low ≤ high"),
        ((1, 2), "x0 must lie within the bounds"),
        ((-np.ones(2), 1), r"bounds\[0\] has shape"),
        ([(0, 1)] * 4, "bounds must be a pair"),
    ],
)
def test_invalid_bounds_raise_before_evaluation(bounds, message):
    with pytest.raises(ValueError, match=message):
        ng.minimize(lambda x: pytest.fail("f was called"), np.zeros(3), bounds=bounds)
