import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import (
    ellipsoid,
    is_all_finite,
    make_ellipsoid_matrix,
    make_quadratic_args,
    quadratic,
    sphere,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

MATRIX = make_ellipsoid_matrix(3, 1e6)
OBJECTIVES = {
    "ellipsoid": lambda x: ellipsoid(x - 1, MATRIX),
    "rosenbrock": lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    "cone": lambda x: jnp.linalg.norm(x - 1),
    "rugged": lambda x: sphere(x - 1) * 1.5 ** jnp.sin(1e15 * x @ MATRIX[0]),
}


def evaluate_objective(x, index, offset):
    return offset + jax.lax.switch(index, list(OBJECTIVES.values()), x)


def minimize_for_each_key(method, case, target, offset=0.0):
    args = (np.int32(list(OBJECTIVES).index(case)), offset)
    options = {"method": method, "args": args, "target": target}
    return [
        ng.minimize(evaluate_objective, np.zeros(3), 1.0, key=key, **options) for key in range(5)
    ]


@pytest.mark.parametrize(
    ("case", "speedup"), [("ellipsoid", 10), ("rosenbrock", 3), ("cone", 3), ("rugged", 1)]
)
def test_needs_fewer_evaluations_than_cma(case, speedup):
    regression_results, cma_results = (
        minimize_for_each_key(method, case, 1e-8) for method in (ng.regression(), ng.cma())
    )
    assert all(result.status == ng.Status.TARGET for result in regression_results)
    assert speedup * np.median([r.nfev for r in regression_results]) < np.median(
        [r.nfev for r in cma_results]
    )


def test_rugged_objective_usually_reaches_target():
    def f(x):
        return sphere(x - 1) * 3 ** jnp.sin(1e15 * x @ MATRIX[0])

    options = {"method": ng.regression(), "target": 1e-8}
    statuses = [ng.minimize(f, np.zeros(3), 1.0, key=key, **options).status for key in range(60)]
    assert np.sum(np.equal(statuses, ng.Status.TARGET)) >= 50


@pytest.mark.parametrize("case", ["ellipsoid", "rosenbrock"])
def test_run_stops_soon_after_reaching_precision_of_f(case):
    converged_results = minimize_for_each_key(ng.regression(), case, -np.inf, offset=5.0)
    target_results = minimize_for_each_key(ng.regression(), case, 5 + 1e-13, offset=5.0)
    for result, at_target in zip(converged_results, target_results, strict=True):
        assert result.status == ng.Status.CONVERGED and result.fun < 5 + 1e-13
        probe_count = 8 * len(result.x) + 2  # of the confirmation, after the run has stopped
        assert result.nfev - probe_count < at_target.nfev + 50


SEARCH = ng.Search(np.zeros(3, np.float32), 1.0, method=ng.regression())


@jax.jit
def scan_search(args):
    def run_generation(state, _):
        state = SEARCH.tell(state, jax.vmap(lambda x: quadratic(x, *args))(SEARCH.ask(state)))
        return state, jnp.stack([jnp.isfinite(a).all() for a in jax.tree.leaves(state)]).all()

    def run_search(key):
        state, is_finite = jax.lax.scan(run_generation, SEARCH.init(key), length=400)
        return SEARCH.result(state), is_finite

    return jax.vmap(run_search)(jnp.arange(2))


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ({}, ng.Status.CONVERGED),
        ({"center": 0}, ng.Status.CONVERGED),
        ({"left_offset": np.nan}, ng.Status.CONVERGED),
        ({"left_offset": np.inf}, ng.Status.CONVERGED),
        ({"left_offset": 1e30}, ng.Status.CONVERGED),
        ({"height": 0}, ng.Status.FLAT),
        ({"height": np.nan}, ng.Status.NO_FINITE_VALUE),
    ],
    ids=str,
)
def test_float32_state_stays_finite_past_termination(case, status):
    result, is_finite = scan_search(make_quadratic_args(dtype=np.float32, **case))
    assert is_finite.all() and result.x.dtype == np.float32
    np.testing.assert_array_equal(result.status, status)
    if status == ng.Status.CONVERGED:
        np.testing.assert_allclose(result.mean, case.get("center", 1), atol=1e-4)


def test_pure_noise_evaluates_most_of_each_pool():
    """On pure noise a step needs most of a pool of 10 evaluations, where an exact model needs 2."""
    rng, means = np.random.default_rng(0), []
    for key in range(8):
        state = SEARCH.init(key)
        for _ in range(200):
            state = SEARCH.tell(state, rng.standard_normal(2))
            means.append(SEARCH.result(state).mean)
    assert 2 * len(means) / len(np.unique(means, axis=0)) > 6.5


def test_included_evaluations_enter_the_fit():
    state = SEARCH.init(0)
    for x in np.random.default_rng(0).standard_normal((14, 3)):
        state = SEARCH.include(state, x, ellipsoid(x - 1, make_ellipsoid_matrix(3, 10)))
    for _ in range(8):
        state = SEARCH.tell(
            state, [ellipsoid(x - 1, make_ellipsoid_matrix(3, 10)) for x in SEARCH.ask(state)]
        )
    assert SEARCH.result(state).fun < 1e-4


def test_bounds_and_constraints_give_known_optimum():
    options = {"bounds": (-1, [2, 2, 0.5]), "constraints": lambda x, *_: x[0] + x[1] - 1}
    result = ng.minimize(
        quadratic, np.zeros(3), args=make_quadratic_args(), method=ng.regression(), **options
    )
    assert result.success and result.x[0] + result.x[1] <= 1
    np.testing.assert_allclose(result.x, 0.5, atol=1e-4)


def test_integer_and_categorical_variables_give_known_optimum():
    def f(x):
        return (x[0] - 7.3) ** 2 + (x[1] - 0.25) ** 2 + (x[2] != 3)

    options = {"integer": [True, False, False], "categorical": [0, 0, 5], "max_evals": 600}
    result = ng.minimize(f, np.zeros(3), 1.0, method=ng.regression(), **options)
    np.testing.assert_allclose(result.x, [7, 0.25, 3], atol=1e-3)


def test_restarts_find_global_minimum_of_external_objective():
    def two_basins(x):
        return min(1 + (x[0] - 0.5) ** 2, 4 * (x[0] + 2) ** 2)

    def find_best_value(key, restarts):
        options = {"method": ng.regression(popsize=3), "restarts": restarts, "target": 1e-10}
        result = ng.minimize(ng.external(two_basins), [0.5], 1.0, key=key, **options)
        assert result.nfev == 3 * result.nit and is_all_finite(result.state)
        return result.fun

    without_restarts, with_restarts = (
        [find_best_value(key, restarts) for key in range(4)] for restarts in (0, 30)
    )
    assert max(with_restarts) <= 1e-10 and max(without_restarts) == pytest.approx(1)


def test_restart_keeps_archive():
    method, points = ng.regression(), jnp.eye(3)
    state = method.init(jnp.zeros(3), jnp.ones(3))
    for point in points:
        state = method.include(state, point, sphere(point), jnp.bool_(False))
    state = method.restart(state, jnp.full(3, 5.0), jnp.ones(3))
    np.testing.assert_array_equal(state.points[:3], points[::-1])
    np.testing.assert_array_equal(method.mean(state), 5)


def test_optimum_is_differentiable_and_steps_are_not():
    def solve_for_mean(center, **limits):
        f, method = lambda x: sphere(x - 2 * center), ng.regression()
        return ng.minimize(f, np.zeros(1), method=method, **limits).mean[0]

    assert jax.grad(solve_for_mean)(1.0) == pytest.approx(2) and jax.jacfwd(solve_for_mean)(
        1.0
    ) == pytest.approx(2)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda center: solve_for_mean(center, steps=4))(1.0)


@pytest.mark.parametrize("family", [None, ng.Gaussian(3, [(0, 1)])], ids=str)
def test_learning_rate_controls_covariance_adaptation(family):
    def compute_scale_ratio(rate):
        method, args = (
            ng.regression(family, learning_rate=rate),
            make_quadratic_args(units=[1, 10, 100]),
        )
        result = ng.minimize(
            quadratic, np.full(3, 9.0), 1.0, method=method, args=args, steps=20, history=True
        )
        return result.history.scale[-1, 2] / result.history.scale[-1, 0]

    assert compute_scale_ratio(0.5) > 3 * compute_scale_ratio(0.0)


def test_invalid_argument_is_named():
    with pytest.raises(ValueError, match=r"archive of 251,502 points.*GiB.*Gaussian\(n, edges\)"):
        ng.minimize(sphere, np.ones(500), method=ng.regression())
    with pytest.raises(ValueError, match="family has 2 variables, but x0 has 3"):
        ng.minimize(sphere, np.ones(3), method=ng.regression(ng.Gaussian(2)))
    with pytest.raises(ValueError, match="popsize"):
        ng.regression(popsize=1)
    with pytest.raises(ValueError, match="learning_rate"):
        ng.regression(learning_rate=-1)
    with pytest.raises(TypeError, match="family"):
        ng.regression(ng.Poisson())
