"""Invariance, extreme scales and reproducibility."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import (
    assert_identical,
    ellipsoid,
    make_ellipsoid_matrix,
    make_quadratic_args,
    quadratic,
    sphere,
)
from tests.search.helpers import (
    minimize_variant,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


@pytest.mark.parametrize("left_offset", [np.nan, np.inf])
def test_nan_and_inf_values_rank_last(make_method, left_offset):
    result = minimize_variant(make_method, left_offset=left_offset)
    np.testing.assert_allclose(result.x, 1, atol=1e-5)
    assert np.isfinite(result.fun) and result.success


def test_run_is_invariant_to_scale_of_objective(make_method):
    unscaled, tiny = (
        minimize_variant(make_method, (1, 1, 1), center=0, height=height) for height in (1, 1e-30)
    )
    assert_identical((unscaled.x, unscaled.mean, unscaled.nit), (tiny.x, tiny.mean, tiny.nit))
    np.testing.assert_allclose(tiny.x, 0, atol=1e-6)
    float32_result = minimize_variant(
        make_method, (1, 1, 1), center=0, height=1e-30, dtype=np.float32
    )
    np.testing.assert_allclose(float32_result.x, 0, atol=1e-3)


def test_integer_x0_gives_same_run_as_float_x0(make_method):
    from_integers = ng.minimize(
        quadratic, jnp.array([3, 3, 3]), 1, method=make_method(3), args=make_quadratic_args(0.5)
    )
    assert_identical(from_integers, minimize_variant(make_method, (3, 3, 3), center=0.5))
    np.testing.assert_allclose(from_integers.x, 0.5, atol=1e-5)


def test_per_variable_sigma_compensates_for_scaling(make_method):
    units = np.array([1e-6, 1, 1e6])
    result = minimize_variant(make_method, sigma=units, center=units, units=units)
    np.testing.assert_allclose(result.x / units, 1, atol=1e-4)
    assert result.nfev <= 2 * minimize_variant(make_method).nfev


def test_oversized_sigma_does_not_reduce_precision(make_method):
    np.testing.assert_allclose(
        minimize_variant(make_method, sigma=1e12, max_evals=1e6).x, 1, atol=1e-8
    )


def test_one_variable_problem_is_solved(make_method):
    result = ng.minimize(lambda x: (x[0] - 2) ** 2, np.zeros(1), 1, method=make_method(1))
    assert result.x.shape == (1,)
    np.testing.assert_allclose(result.x, 2, atol=1e-5)


def test_xnes_evaluation_count_is_rotation_invariant():
    def compute_median_nfev(rotated):
        options = {
            "args": (make_ellipsoid_matrix(10, 1e6, rotated),),
            "target": 1e-8,
            "max_evals": 50000,
        }
        results = [
            ng.minimize(ellipsoid, np.ones(10), 1, method=ng.xnes(), key=key, **options)
            for key in range(10)
        ]
        assert all(result.status == ng.Status.TARGET for result in results)
        return np.median([result.nfev for result in results])

    assert compute_median_nfev(True) == pytest.approx(compute_median_nfev(False), rel=0.2)


@pytest.mark.parametrize("popsize", [2, 3, 4])
@pytest.mark.parametrize("factory", [ng.cma, ng.xnes])
def test_tiny_population_reaches_target(factory, popsize):
    method, args = factory(popsize=popsize), (make_ellipsoid_matrix(10, 1e4),)
    result = ng.minimize(
        ellipsoid, np.ones(10), method=method, args=args, key=range(10), target=1e-9
    )
    assert np.mean(result.status == ng.Status.TARGET) >= 0.9


def test_cma_solves_condition_1e10_in_float32():
    args = (make_ellipsoid_matrix(10, 1e10).astype(np.float32),)
    result = ng.minimize(
        ellipsoid, np.ones(10, np.float32), 1, args=args, key=range(20), target=1e-8
    )
    assert np.mean(result.status == ng.Status.TARGET) >= 0.9 and result.fun.dtype == np.float32


def test_pytree_keeps_structure_shapes_and_dtypes():
    x0 = [jnp.ones((2, 3), jnp.float32), (jnp.float64(1.0), jnp.zeros(0), None)]

    def get_leaf_types(tree):
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)

    def f(x):
        assert get_leaf_types(x) == get_leaf_types(x0)
        return sum(map(sphere, jax.tree.leaves(x)))

    result = ng.minimize(f, x0, 1)
    assert get_leaf_types(result.x) == get_leaf_types(result.mean) == get_leaf_types(x0)
    assert all((abs(leaf) < 1e-3).all() for leaf in jax.tree.leaves(result.x))


@pytest.mark.parametrize("method", [ng.cma(), ng.xnes(), ng.sr(ng.Gaussian(200000))])
def test_full_covariance_above_memory_limit_raises(method):
    with pytest.raises(ValueError, match=r"GiB.*diagonal"):
        ng.minimize(sphere, np.ones(200000), 1, method=method, steps=10)


RESUME_SCRIPT = """
import pickle, sys, jax, numpy as np, natgrad_jax as ng
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
search, state = ng.Search(np.ones(5), 1.0), pickle.load(sys.stdin.buffer)
for _ in range(10):
    state = search.tell(state, (search.ask(state) ** 2).sum(axis=1))
x = ng.minimize(lambda x: (x**2).sum(), np.ones(5), 1, steps=20).x
pickle.dump((search.ask(state), np.asarray(x)), sys.stdout.buffer)
"""


def test_another_process_repeats_and_resumes_bitwise():
    search = ng.Search(np.ones(5), 1.0)
    states = [search.init(0)]
    for _ in range(20):
        states.append(search.tell(states[-1], (search.ask(states[-1]) ** 2).sum(axis=1)))
    command = [sys.executable, "-c", RESUME_SCRIPT]
    output = subprocess.run(
        command, input=pickle.dumps(states[10]), capture_output=True, check=True
    )
    candidates, x = pickle.loads(output.stdout)
    assert_identical(candidates, search.ask(states[20]))
    assert_identical(x, ng.minimize(sphere, np.ones(5), 1, steps=20).x)
    assert (x != ng.minimize(sphere, np.ones(5), 1, steps=20, key=1).x).all()
