import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from benchmarks import suite
from tests.problems import (
    sphere,
)
from tests.search.helpers import (
    scan_generations,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def half_plane(x):
    return 1 - x[0] - x[1]


def test_half_plane_is_solved_from_infeasible_x0(make_method):
    result = ng.minimize(sphere, np.zeros(2), 1.0, method=make_method(2), constraints=half_plane)
    assert result.success and half_plane(result.x) <= 0
    assert_allclose(result.x, 0.5, atol=1e-3)
    assert_allclose(result.fun, sphere(result.x), rtol=1e-15)


def scaled_sphere(x, scale, *_):
    return scale * sphere(x)


def linear_constraints(x, _, matrix, offsets):
    return matrix @ x + offsets


@pytest.mark.parametrize("key", range(3))
@pytest.mark.parametrize(
    ("scale", "matrix", "offsets", "expected"),
    [
        (1e-30, [[-1e9, -1e9], [1, 0]], [1e9, -5], [0.5, 0.5]),  # extreme scales
        (1e30, [[-1e-9, -1e-9], [0, 0]], [1e-9, -np.inf], [0.5, 0.5]),
        (1.0, [[-1, -1], [-1, -1]], [1, 1], [0.5, 0.5]),  # a duplicate constraint
        (1.0, [[-1, 0], [0, -1]], [1, 2], [1, 2]),  # a vertex
        (1.0, [[-1, 0], [0, 0]], [1e4, 0], [1e4, 0]),  # far from x0
        (1.0, [[-1, 0], [0, 1]], [0, -1], [0, 0]),  # active, with multiplier 0
        (1.0, [[1, 2], [-1, -2]], [-5 - 1e-9, 5 - 1e-9], [1, 2]),  # an equality
    ],
)
def test_linear_constraints_give_known_optimum(scale, matrix, offsets, expected, key):
    args = (scale, np.array(matrix, float), np.array(offsets, float))
    result = ng.minimize(
        scaled_sphere, [3.0, 3.0], constraints=linear_constraints, args=args, key=key
    )
    assert result.success and (linear_constraints(result.x, *args) <= 0).all()
    assert_allclose(result.x, expected, atol=1e-6 * (1 + max(expected)))


def test_inconsistent_constraints_give_infeasible_status():
    args = (1.0, np.array([[-1.0, 0], [1, 0]]), np.array([2.0, -1]))
    result = ng.minimize(scaled_sphere, [3.0, 3.0], constraints=linear_constraints, args=args)
    assert result.status == ng.Status.INFEASIBLE and not result.success
    assert 1 <= result.x[0] <= 2 and result.nfev < 10_000


@pytest.mark.parametrize("name", ["G6", "G10"])
def test_published_problems_reach_their_targets(name):
    problem = suite.CONSTRAINED[name]
    for seed in range(5):
        options = {"key": seed, "target": problem.target, "max_evals": 10_000, **problem.keywords}
        assert ng.minimize(problem.f, problem.start(seed), **options).status == ng.Status.TARGET


def test_many_correlated_constraints_give_known_optimum():
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    normals = np.column_stack([np.cos(angles), np.sin(angles)])
    result = ng.minimize(lambda x: sphere(x - 3), [0, 0], constraints=lambda x: normals @ x - 1)
    assert result.success
    assert_allclose(result.x, 0.5**0.5, atol=1e-5)


def test_nan_in_objective_or_constraint_is_infeasible():
    result = ng.minimize(
        lambda x: -jnp.log(x[0]) - x[1], [0.1, 0.0], constraints=lambda x: x[0] + x[1] ** 1.5 - 2
    )
    assert result.success
    assert_allclose(result.x[0], 1.5 * result.x[1] ** 0.5, rtol=1e-5)  # stationarity (KKT)
    assert_allclose(result.x[0] + result.x[1] ** 1.5, 2)


@pytest.mark.parametrize("g", [half_plane, lambda x: 1 + sphere(x - 1)])
def test_float32_state_stays_finite_past_convergence(g):
    search = ng.Search(np.zeros(2, np.float32), 1.0, constraints=1)
    result, _, is_finite = scan_generations(search, sphere, 20_000, g)
    assert is_finite and result.x.dtype == np.float32
    assert_allclose(result.x, 0.5 if g is half_plane else 1, atol=2e-3)


def test_gradient_of_fixed_steps_by_x0_is_one():
    def sum_final_mean(x0):
        return ng.minimize(sphere, x0, 1.0, constraints=half_plane, steps=4).mean.sum()

    assert_allclose(
        jax.grad(sum_final_mean)(jnp.zeros(2)), 1
    )  # with fixed ranks, x0 translates the run


def test_tell_names_argument_with_invalid_shape():
    search = ng.Search(np.zeros(2), 1.0, constraints=2)
    state, values = search.init(0), np.zeros(search.popsize)
    for arguments, name in [
        ((values[1:], np.zeros((search.popsize, 2))), "values"),
        ((values, np.zeros((search.popsize, 3))), "constraints"),
        ((values,), "constraints"),
    ]:
        with pytest.raises(ValueError, match=name):
            search.tell(state, *arguments)
