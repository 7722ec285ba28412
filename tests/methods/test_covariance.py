import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from natgrad_jax.methods.covariance import RANK, LowRankFactor

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

LOW_RANK = ng.cma("low_rank")


def scaled_sphere(x, scale):
    return jnp.sum((x / scale - 1) ** 2)


def test_low_rank_solves_rotated_cigar_where_diagonal_fails():
    n = 30
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((n, 2)))[0].T

    def cigar(x):
        projection = axes @ x
        return jnp.sum(projection**2) + 1e6 * jnp.sum((x - projection @ axes) ** 2)

    options = {"target": 1e-8, "max_evals": 700 * n, "key": range(10)}
    low_rank, diagonal = (
        ng.minimize(cigar, np.ones(n), 1.0, method=method, **options)
        for method in (LOW_RANK, ng.cma("diagonal"))
    )
    assert np.mean(low_rank.status == ng.Status.TARGET) >= 0.9
    assert np.mean(diagonal.fun > 1e-2) >= 0.9


def test_samples_and_scale_match_low_rank_covariance():
    method = ng.cma("low_rank", popsize=40_000)
    diagonal, factors = np.array([1.0, 2.0, 0.5]), np.array([3.0, 1.0, 0.5])
    rows = np.random.default_rng(0).standard_normal((RANK, 3))
    covariance = (np.diag(diagonal**2) + rows.T @ rows) * np.outer(factors, factors)
    deviations = np.sqrt(np.diag(covariance))

    @jax.jit
    def sample_points():
        state = method.init(jnp.zeros(3), jnp.ones(3))._replace(
            factor=LowRankFactor(diagonal, rows)
        )
        state = method.rescale(method.recenter(state, jnp.ones(3)), factors)
        return method.ask(state, jax.random.key(0))[0], method.scale(state)

    points, scale = sample_points()
    np.testing.assert_allclose(scale, deviations)
    np.testing.assert_allclose(np.mean(points, axis=0), 1)
    assert np.abs((np.cov(points.T) - covariance) / np.outer(deviations, deviations)).max() < 0.04


def test_low_rank_solves_one_variable():
    result = ng.minimize(scaled_sphere, np.zeros(1), 1.0, args=(2.0,), method=LOW_RANK)
    np.testing.assert_allclose(result.x, [2.0], atol=1e-5, strict=True)


def test_low_rank_is_invariant_to_variable_scaling():
    def minimize_scaled(scale):
        return ng.minimize(scaled_sphere, np.zeros(3), scale, args=(scale,), method=LOW_RANK)

    scale = np.array([1e-6, 1, 1e6])
    np.testing.assert_allclose(minimize_scaled(scale).x / scale, 1, atol=1e-4)
    assert minimize_scaled(scale).nfev <= 2 * minimize_scaled(np.ones(3)).nfev


@pytest.mark.parametrize("scale", [1.0, np.inf, np.nan], ids=["converged", "flat", "nan"])
def test_low_rank_state_stays_finite_in_float32(scale):
    x0, args = np.zeros(3, np.float32), (np.float32(scale),)
    result = ng.minimize(scaled_sphere, x0, 1.0, args=args, method=LOW_RANK, steps=20_000)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.state))
    np.testing.assert_allclose(result.mean, float(scale == 1), atol=1e-4)


def test_low_rank_supports_bounds_and_integers():
    result = ng.minimize(
        lambda x: jnp.sum((x - jnp.array([2.3, 9.0, 0.25])) ** 2),
        np.zeros(3),
        method=LOW_RANK,
        bounds=(-4, 4),
        integer=[True, False, False],
    )
    np.testing.assert_allclose(result.x, [2, 4, 0.25], atol=1e-4)
