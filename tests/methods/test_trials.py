"""Difficult objectives in float32, for the two methods with a line search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax.methods.regression.graph import GraphRegression


def make_chain_regression(n):
    # A chain of one or two variables is complete, for which `ng.regression` fits the full Gaussian.
    family = ng.Gaussian(n, [(i, i + 1) for i in range(n - 1)])
    return GraphRegression(cma=ng.cma(), family=family, popsize=None, learning_rate=None)


pytestmark = pytest.mark.parametrize(
    "make_method", [lambda n: ng.pathwise(), make_chain_regression], ids=["pathwise", "chain"]
)

SCALES = np.array([1e-6, 1, 1e6])


def quadratic(x):
    return jnp.sum((x - 1) ** 2) + (x[0] - x[1]) ** 2


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


CASES = {
    "quadratic": quadratic,
    "nan": lambda x: jnp.where(x[0] < 0, jnp.nan, quadratic(x)),
    "inf": lambda x: jnp.where(x[0] < 0, jnp.inf, quadratic(x)),
    "penalty": lambda x: jnp.where(x[0] < 0, 1e30, quadratic(x)),
    "nan gradient": lambda x: quadratic(x) + jnp.sqrt(0 * x[0]),
    "wrong gradient": lambda x: jax.lax.stop_gradient(2 * quadratic(x)) - quadratic(x),
    "kinks": lambda x: jnp.abs(x - 1).sum(),
    "huge": lambda x: 1e30 * quadratic(x),
    "tiny": lambda x: 1e-30 * quadratic(x),
    "scaled": lambda x: quadratic(x / SCALES.astype(x.dtype)),
    "quartic": lambda x: quadratic(x) + jnp.sum((x - 1) ** 4),
    "power 0.7": lambda x: quadratic(x) ** 0.7,
    "unused variable": rosenbrock,
    "flat": lambda x: 1 + 0 * x[0],
    "never finite": lambda x: jnp.nan * x[0],
    "unbounded": lambda x: x.sum(),
}


def evaluate_case(x, index):
    return jax.lax.switch(index, list(CASES.values()), x)


def minimize_case(make_method, case, sigma=1.0):
    index = list(CASES).index(case)
    return ng.minimize(
        evaluate_case, np.zeros(3, np.float32), sigma, method=make_method(3), args=(index,)
    )


@pytest.mark.parametrize("case", list(CASES)[:9])
def test_difficult_objective_converges(make_method, case):
    result = minimize_case(make_method, case)
    assert result.status == ng.Status.CONVERGED
    assert result.x.dtype == np.float32
    assert_allclose(result.x, 1, atol=1e-3)


def test_per_variable_sigma_compensates_for_scaling(make_method):
    result = minimize_case(make_method, "scaled", SCALES)
    assert_allclose(result.x / SCALES, 1, atol=1e-3)
    assert result.nfev <= 2 * minimize_case(make_method, "quadratic").nfev


@pytest.mark.parametrize("case", ["quadratic", "quartic", "power 0.7", "kinks"])
@pytest.mark.parametrize("sigma", [1e-6, 1e3, 1e6])
def test_badly_scaled_sigma_converges(make_method, sigma, case):
    assert_allclose(minimize_case(make_method, case, sigma).x, 1, atol=1e-3)


def test_unused_variable_stays_bounded(make_method):
    result = minimize_case(make_method, "unused variable")
    assert result.success
    assert_allclose(result.x[:2], 1, atol=1e-3)
    assert abs(result.x[2]) < 1e3


@pytest.mark.parametrize(
    ("case", "status"),
    [("flat", "FLAT"), ("never finite", "NO_FINITE_VALUE"), ("unbounded", "DIVERGED")],
)
def test_degenerate_objective_gives_failure_status(make_method, case, status):
    result = minimize_case(make_method, case)
    assert result.status == ng.Status[status]
    assert np.isfinite(result.mean).all()


def test_vmapped_runs_stay_finite_past_convergence(make_method):
    def minimize_shifted(center):
        x0 = jnp.zeros(1, jnp.float32)
        return ng.minimize(lambda x: (x[0] - center) ** 2, x0, 1, method=make_method(1), steps=1024)

    result = jax.vmap(minimize_shifted)(jnp.array([2, 0, -30], jnp.float32))
    assert_allclose(result.mean[:, 0], [2, 0, -30], atol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.state))


def test_all_deterministic_features_together_give_optimum(make_method):
    def f(x):
        return jnp.sum((x[:4] - jnp.array([0, 0, 5, 2.3])) ** 2) + (x[4] != 2)

    result = ng.minimize(
        f,
        np.zeros(5),
        1,
        method=make_method(4),
        bounds=(-3, 3),
        constraints=lambda x: 1 - x[0] - x[1],
        integer=[False, False, False, True, False],
        categorical=[0, 0, 0, 0, 3],
        restarts=1,
    )
    assert_allclose(result.x, [0.5, 0.5, 3, 2, 2], atol=1e-3)


def test_noisy_objective_is_solved(make_method):
    def f(x, key):
        return jnp.sum(x**2) + jax.random.normal(key)

    result = ng.minimize(
        f, [3.0, 3.0], 1, method=make_method(2), has_key=True, noisy=True, max_evals=20000
    )
    assert np.sum(result.x**2) < 0.05
