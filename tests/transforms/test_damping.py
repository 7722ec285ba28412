import numpy as np
import pytest

from natgrad_jax.transforms.curvature import damping


def adapt_on_quadratic(fisher, hessian, current, rounding_error=0.0):
    """λ after one damped step on a quadratic with gradient 1 and curvature `hessian`."""
    step = -1 / (fisher + current)
    reduction = -(step + hessian * step**2 / 2)
    return damping.adapt_to_fixed_batch(current, -step, reduction, step**2, rounding_error, 5)


@pytest.mark.parametrize(
    ("hessian", "expected"), [(2.5, 0.5), (4.0, 2.0), (50.0, 3.0), (2.0, 0.2), (0.5, 0.2)]
)
def test_damping_becomes_the_missed_curvature_within_limits(hessian, expected):
    np.testing.assert_allclose(adapt_on_quadratic(2.0, hessian, 1.0), expected, rtol=1e-6)


def test_a_reduction_within_rounding_error_decreases_damping():
    np.testing.assert_allclose(adapt_on_quadratic(2.0, 50.0, 1.0, rounding_error=0.1), 0.2)


@pytest.mark.parametrize(("observed", "fisher"), [(8.0, 1.0), (8.0, 9.0), (1e3, 1.0)])
def test_minibatch_damping_converges_to_the_target_curvature_ratio(observed, fisher):
    current = 1.0
    for _ in range(600):
        current = damping.adapt_to_new_batch(current, observed, fisher + current)
    np.testing.assert_allclose(observed / (fisher + current), 0.8, rtol=1e-3)


def test_an_outlier_or_undefined_curvature_has_a_bounded_effect():
    factors = damping.adapt_to_new_batch(1.0, np.array([np.inf, -np.inf, np.nan]), 1.0)
    np.testing.assert_allclose(factors, np.exp([1.8, -0.2, 0]), rtol=1e-6)


def test_initial_damping_is_positive_for_any_curvature():
    initial = damping.get_initial_damping(np.array([100.0, 0.0, -1.0, np.nan]))
    np.testing.assert_allclose(initial, [3, 1, 1, 1], rtol=1e-6)
