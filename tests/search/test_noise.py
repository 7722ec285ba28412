import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.search.helpers import (
    scan_generations,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def noisy_sphere(x, key, additive=1.0, multiplicative=0.0):
    z = jax.random.normal(key)
    return (x**2).sum() * jnp.exp(multiplicative * z) + additive * z


def minimize_for_each_key(f=noisy_sphere, key_count=10, max_evals=20_000, **options):
    options |= {"has_key": True, "noisy": True, "max_evals": max_evals}
    return [ng.minimize(f, np.full(2, 3.0), 1.0, key=key, **options) for key in range(key_count)]


def test_noisy_result_is_mean_with_unbiased_value(make_method):
    results = minimize_for_each_key(method=make_method(2))
    noiseless_values = np.array([(result.x**2).sum() for result in results])
    assert np.median(noiseless_values) < 0.05
    assert_allclose([result.fun for result in results], noiseless_values, atol=0.5)
    assert all((result.x == result.mean).all() for result in results)


def test_zero_or_multiplicative_noise_converges_precisely():
    for result in minimize_for_each_key(args=(0.0, 0.0), key_count=3):
        assert result.success and result.nfev < 2000 and np.abs(result.x).max() < 1e-10
    for result in minimize_for_each_key(args=(0.0, 1.0), key_count=3):
        assert np.abs(result.x).max() < 1e-8


def test_noisy_result_is_feasible_and_near_optimum():
    results = minimize_for_each_key(
        constraints=lambda x: 1 - x.sum(), max_evals=50_000, key_count=5
    )
    points = np.array([result.x for result in results])
    assert (points.sum(axis=1) >= 1).all()
    assert_allclose((points**2).sum(axis=1), 0.5, atol=0.1)
    assert_allclose([result.fun for result in results], (points**2).sum(axis=1), atol=0.3)


def test_noisy_mixed_integer_problem_is_solved():
    for result in minimize_for_each_key(
        lambda x, key: noisy_sphere(x - 0.3, key), integer=[True, False], key_count=5
    ):
        assert_allclose(result.x, [0, 0.3], atol=0.15)


def test_state_stays_finite_under_pure_noise():
    search = ng.Search(np.ones(2, np.float32), 1.0, noisy=True)
    _, points, is_finite = scan_generations(search, lambda x: jnp.sin(1e6 * x.sum()), 20_000)
    assert is_finite and np.abs(points).max() < 1e3
