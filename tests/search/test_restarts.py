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


def rastrigin(x):
    return (x**2 + 10 * (1 - jnp.cos(2 * jnp.pi * x))).sum()


def test_increasing_popsize_solves_rastrigin_under_vmap():
    def is_solved(key, restarts):
        options = {"key": key, "restarts": restarts, "target": 1e-8}
        return ng.minimize(rastrigin, np.full(5, 3.0), 2.0, **options).fun <= 1e-8

    solve_batch = jax.jit(jax.vmap(is_solved, (0, None)))
    assert solve_batch(np.arange(8), 0).sum() <= 1 and solve_batch(np.arange(8), 9).all()


def test_budget_and_incumbent_persist_across_restarts():
    first_run = ng.minimize(rastrigin, np.full(5, 3.0), 2.0)
    for budget in int(first_run.nfev) + np.array([100, 3000]):
        result = ng.minimize(rastrigin, np.full(5, 3.0), 2.0, restarts=9, max_evals=budget)
        assert result.status == ng.Status.MAX_EVALS and budget - 8 < result.nfev <= budget
        assert result.fun <= first_run.fun + 1e-12


def test_restarts_sample_whole_bounded_region():
    def two_basins(x):
        return jnp.minimum((x[0] + 90) ** 2 + 1, (x[0] - 50) ** 2)

    options = {"bounds": (-100, 100), "restarts": 7, "target": 1e-10}
    result = ng.minimize(two_basins, [-90.0], 1.0, key=range(20), **options)
    assert np.mean(np.abs(result.x - 50) < 1e-4) >= 0.9


def test_small_population_runs_find_narrow_basin():
    def f(x):
        return jnp.minimum(1 + (x**2).sum() / 10, 6 * ((x - 2.5) ** 2).sum())

    result = ng.minimize(f, np.zeros(3), 2.0, key=range(16), restarts=7, target=1e-8)
    assert (result.status == ng.Status.TARGET).sum() >= 12


def test_all_features_together_stay_in_float32():
    def f(x):
        return ((x[:3] - jnp.array([5, 1.8, 3], x.dtype)) ** 2).sum() + (x[3] != 2)

    features = {"integer": [0, 1, 0, 0], "categorical": [0, 0, 0, 4], "constraints": 1}
    x0 = np.zeros(4, np.float32)
    search = ng.Search(x0, bounds=(-4, 4), noisy=True, restarts=2, **features)
    result, points, is_finite = scan_generations(search, f, 5000, lambda x: x[2] - 1)
    assert is_finite and points.dtype == np.float32 and np.abs(points).max() <= 4
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(result.state)} == {4}
    assert_allclose(result.x, [4, 2, 1, 2], atol=1e-2)


def test_disabled_features_do_not_change_jaxpr():
    def trace_program(**options):
        return str(jax.make_jaxpr(lambda x0: ng.minimize(rastrigin, x0, **options).x)(np.ones(2)))

    assert trace_program() == trace_program(integer=False, categorical=0, restarts=0, noisy=False)
