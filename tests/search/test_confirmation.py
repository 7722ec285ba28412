"""`success=True` means solved, under JAX's defaults. The optima come from closed forms or SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from benchmarks.hard_problems import HARD_PROBLEMS
from tests.problems import sphere

pytestmark = pytest.mark.unoptimized

KEY_COUNT = 10
# The others repeat one of these at a larger size. The robustness benchmark runs them all.
REPEATED = ("active_constraints_30", "active_constraints_100", "linear_program_1", "bounds_1e30")
UNSOLVABLE = "snes_rotated_ellipsoid"


@pytest.mark.parametrize("name", sorted(HARD_PROBLEMS.keys() - {*REPEATED, UNSOLVABLE}))
def test_hard_problem_is_solved_without_false_success(name):
    problem = HARD_PROBLEMS[name]
    results = [problem.minimize(key) for key in range(KEY_COUNT)]
    is_optimal = np.array([problem.is_optimal(result.x) for result in results])
    is_success = np.array([result.success for result in results])
    assert not (is_success & ~is_optimal).any()
    assert (is_optimal & (is_success | problem.options.get("noisy", False))).mean() >= 0.9


def test_diagonal_method_in_rotated_valley_reports_no_false_success():
    problem = HARD_PROBLEMS[UNSOLVABLE]
    for key in range(KEY_COUNT):
        result = problem.minimize(key)
        assert problem.is_optimal(result.x) or not result.success
        assert result.success or "full covariance" in result.message


def convex(x, center, matrix, unit, offset, gradient, normals):
    step = (x - center) / unit
    return offset + jnp.sum((matrix @ step) ** 2) + gradient @ step


def linear_constraints(x, center, matrix, unit, offset, gradient, normals):
    return normals @ ((x - center) / unit)


@pytest.mark.parametrize("kind", ["free", "bounded", "constrained"])
def test_random_convex_problems_at_any_scale(kind):
    """The Karush–Kuhn–Tucker conditions hold at `center` by construction."""
    generator, n, solved_count = np.random.default_rng(0), 4, 0
    for key in range(25):
        unit = 10 ** generator.uniform(-12, 12)
        center, x0 = unit * generator.normal(size=(2, n))
        matrix = generator.normal(size=(n, n)) + 2 * np.eye(n)
        offset = generator.choice([0, 1, -30])
        normals, gradient, options = generator.normal(size=(2, n)), np.zeros(n), {}
        if kind == "constrained":
            gradient = -generator.uniform(0.5, 2, 2) @ normals
            options = {"constraints": linear_constraints}
        if kind == "bounded":
            gradient[:2] = generator.uniform(0.5, 2, 2)
            low = center - 5 * unit * (np.arange(n) >= 2)
            options, x0 = {"bounds": (low, center + 7 * unit)}, center + unit * generator.random(n)
        args = tuple(np.float32(a) for a in (center, matrix, unit, offset, gradient, normals))
        result = ng.minimize(convex, x0, args=args, key=key, **options)
        is_optimal = result.fun - offset < 1e-3
        assert is_optimal or not result.success, (key, result)
        solved_count += bool(is_optimal & result.success)
    assert solved_count >= 23


def test_x0_is_evaluated_and_never_replaced_by_a_worse_point():
    def needle(x):
        return jnp.where((x == 0.3).all(), -1, sphere(x - 5))

    for limit in ({}, {"steps": 3}, {"max_evals": 6}):
        assert ng.minimize(needle, jnp.full(2, 0.3), **limit).fun == -1


def test_objective_that_is_finite_only_near_x0():
    def f(x):
        return jnp.where(sphere(x - 1) < 1e-8, sphere(x - 1 - 2e-5), jnp.nan)

    results = jax.jit(jax.vmap(lambda key: ng.minimize(f, jnp.ones(3), key=key)))(jnp.arange(8))
    assert results.success.all()
    np.testing.assert_allclose(results.x, 1 + 2e-5, rtol=0, atol=1e-6)


def test_start_at_the_optimum_succeeds():
    for x0 in (0.0, 1.0):
        result = ng.minimize(lambda x, c: sphere(x - c), jnp.full(3, x0), args=(x0,))
        assert result.success and result.fun == 0


def test_ignored_variable_does_not_prevent_success():
    results = ng.minimize(lambda x: (x[0] - 2) ** 2 + 1, jnp.zeros(3), key=range(8))
    assert results.success.all() and (results.fun < 1 + 1e-5).all()


def test_new_minibatch_in_each_generation_is_reported_as_noise():
    generator = np.random.default_rng(0)
    data = generator.normal(1, 1, (500, 3))
    for key in range(3):
        search = ng.Search(np.zeros(3))
        state = search.init(key)
        while not search.done(state):
            batch = generator.choice(data, 16)
            state = search.tell(state, ((search.ask(state)[:, None] - batch) ** 2).mean((1, 2)))
        assert not search.result(state).success and "noisy=True" in search.result(state).message


def test_distant_start_under_constraints_reaches_the_optimum():
    """STREGNE of CUTEst, where f(x0) is 1e20 and the optimum is 0."""
    results = ng.minimize(
        lambda x: sphere(x[2:]) / 2,
        jnp.array([-1.2, 1, 1e10, 1e10]),
        equalities=lambda x: jnp.array([1 - x[0], 10 * (x[1] - x[0] ** 2)]),
        key=range(8),
    )
    assert results.success.mean() >= 0.75 and (results.fun[results.success] < 1e-6).all()
