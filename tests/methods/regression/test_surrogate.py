import jax
import numpy as np
import pytest

from natgrad_jax.methods.base import get_invalid_value
from natgrad_jax.methods.regression import surrogate

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

fit_surrogate = jax.jit(surrogate.fit_surrogate)
predict = jax.jit(surrogate.Surrogate.__call__)
U, TEST_POINTS = np.random.default_rng(0).standard_normal((2, 30, 3)) / 3**0.5
HESSIAN = np.array([[4.0, 1.0, 0.0], [1.0, 3.0, -1.0], [0.0, -1.0, 1.0]])
OPTIMUM = np.array([0.3, -0.2, 0.4])
INVALID = get_invalid_value(np.dtype(float))


def quadratic(u):
    return np.einsum("ki,ij,kj->k", u - OPTIMUM, HESSIAN, u - OPTIMUM) / 2


def assert_recovers_quadratic(model):
    np.testing.assert_allclose(model.hessian * model.warp.unit, HESSIAN, atol=1e-6)
    np.testing.assert_allclose(model.slope * model.warp.unit, -HESSIAN @ OPTIMUM, atol=1e-6)


def test_fit_recovers_quadratic():
    assert_recovers_quadratic(fit_surrogate(U, 7 + quadratic(U), 1e-3))


def test_fit_ignores_invalid_and_duplicate_points():
    u = np.vstack([U[:24], np.tile(U[0], (6, 1))])
    values = quadratic(u)
    values[1:6] = [np.nan, np.inf, -np.inf, INVALID, -INVALID]
    assert_recovers_quadratic(fit_surrogate(u, values, 1e-3))


@pytest.mark.parametrize("value", [1.0, INVALID])
def test_equal_values_give_nan_predictions(value):
    assert np.isnan(predict(fit_surrogate(U, np.full(30, value), 1e-3), TEST_POINTS)).all()


@pytest.mark.parametrize(("exponent", "power"), [(0.5, 2), (2, 0.5), (4, 0.25)])
def test_warp_selects_power_that_makes_f_quadratic(exponent, power):
    u = np.vstack([OPTIMUM, OPTIMUM + U[1:5] / 100, U[5:]])
    assert fit_surrogate(u, quadratic(u) ** exponent, 0.1).warp.power == power


def test_kernel_residual_improves_on_least_squares():
    def f(u):
        return quadratic(u) + u[:, 0] ** 3

    def compute_statistics(u):
        ones_and_u = np.c_[np.ones(len(u)), u]
        return np.einsum("ki,kj->kij", ones_and_u, ones_and_u).reshape(len(u), -1)

    least_squares = (
        compute_statistics(TEST_POINTS) @ np.linalg.lstsq(compute_statistics(U), f(U))[0]
    )
    model = fit_surrogate(U, f(U), 0.1)
    error = np.median(np.abs(predict(model, TEST_POINTS) - model.warp(f(TEST_POINTS))))
    assert error < np.median(np.abs(model.warp(least_squares) - model.warp(f(TEST_POINTS)))) / 3


@pytest.mark.parametrize("radius", [2.0, 0.2])
def test_minimum_stays_within_radius(radius):
    curvatures, axes = np.linalg.eigh(HESSIAN)
    find_minimum = fit_surrogate(U, quadratic(U), 1e-3).find_minimum
    unit = fit_surrogate(U, quadratic(U), 1e-3).warp.unit
    u = jax.jit(find_minimum, static_argnums=1)(TEST_POINTS, radius, axes, curvatures / unit)
    assert np.linalg.norm(u) == pytest.approx(min(radius, np.linalg.norm(OPTIMUM)), rel=1e-5)
    assert radius < 1 or np.allclose(u, OPTIMUM, atol=1e-6)
