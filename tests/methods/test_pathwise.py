import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax.methods.pathwise import _apply_bfgs_updates

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

N = 20
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(N, N)))[0]


def test_product_form_updates_equal_bfgs_on_covariance():
    rng = np.random.default_rng(1)
    root, z, slope = rng.normal(size=(4, 4)), rng.normal(size=(3, 4)), rng.normal(size=4)
    changes = z @ (root @ root.T + 5 * np.eye(4))
    changes *= [[1], [3], [9]]  # so that no pair is damped
    directions, new_slope = _apply_bfgs_updates(*map(jnp.asarray, (z, changes, slope, np.ones(3))))

    expected = np.eye(4)
    for s, y in zip(z, changes, strict=True):
        projection = np.eye(4) - np.outer(s, y) / (s @ y)
        expected = projection @ expected @ projection.T + np.outer(s, s) / (s @ y)
    factor = np.eye(4) + directions.T @ z
    assert_allclose(factor.T @ factor, expected)
    assert_allclose(new_slope, factor @ slope)


def smooth_objective(x, index):
    ellipsoid = 1e6 ** np.linspace(0, 1, N) @ (ROTATION @ x) ** 2
    underdetermined = jnp.sum((jnp.tanh(ROTATION[:5] @ x) - 0.5) ** 2)
    rosenbrock = jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    return jnp.array([ellipsoid, underdetermined, rosenbrock])[index]


@pytest.mark.parametrize(("index", "budget"), [(0, 500), (1, 1000), (2, 1600)])
def test_smooth_problems_reach_target_within_budget(index, budget):
    x0, options = np.full(N, 0.1), {"target": 1e-10, "max_evals": budget, "args": (index,)}
    result = ng.minimize(smooth_objective, x0, 0.3, method=ng.pathwise(), key=range(10), **options)
    assert np.mean(result.status == ng.Status.TARGET) >= 0.9
    assert np.abs(result.x).max() < 100


@pytest.mark.parametrize("options", [{"popsize": 5}, {"shape_rate": -1}])
def test_invalid_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ng.pathwise(**options)
