import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import natgrad_jax as ng
from tests.models import CHAIN, SPINS, TOY, assert_matches, random_theta
from tests.reference import cases

pytestmark = pytest.mark.unoptimized

LINE = ng.Gaussian(1)
SQUARE = ng.Polynomial([2], [1])


def evaluate_in_charts(f, family, theta):
    results = {}
    for chart, name in zip(family.charts, ["theta", "eta", "mu_sigma"], strict=False):
        F, point = ng.relax(f, family, chart), family.to_chart(theta, chart)
        results["F"], results[f"vanilla_{name}"] = jax.value_and_grad(F)(point)
        results[f"natural_{name}"] = ng.natural_grad(F, family, chart)(point)
    return results


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("polynomial"))
def test_reference_values(case):
    family, f = ng.Gaussian(case["n"]), ng.Polynomial(case["exponents"], case["coefficients"])
    theta = family.from_moments(case["mu"], case["Sigma"])
    assert_matches(case, **jax.jit(evaluate_in_charts, static_argnums=1)(f, family, theta))


@pytest.mark.float64
@pytest.mark.parametrize("family", [CHAIN, SPINS], ids=repr)
def test_optimized_natural_gradient_equals_the_generic_one(family):
    rng = np.random.default_rng(0)
    f = ng.Polynomial(rng.integers(0, 2, (6, family.n)) + np.eye(6, family.n), rng.normal(size=6))

    def compute_gradients(theta, chart):
        F, point = ng.relax(f, family, chart), family.to_chart(theta, chart)
        return [ng.natural_grad(G, family, chart)(point) for G in (F, lambda point: F(point))]

    theta = random_theta(family, rng)
    for optimized, generic in jax.jit(
        lambda x: [compute_gradients(x, chart) for chart in family.charts]
    )(theta):
        assert_allclose(optimized, generic, rtol=1e-8, atol=1e-10)


@pytest.mark.float64
def test_natural_gradient_is_accurate_for_a_narrow_gaussian_far_from_the_origin():
    F = ng.relax(ng.Polynomial([1, 2], [1, -3]), LINE)
    assert_allclose(ng.natural_grad(F, LINE)(LINE.from_moments(100, 1e-14)), [1, -3], rtol=1e-10)


@pytest.mark.float64
def test_expectation_of_high_degree_and_constant_polynomials():
    F = ng.relax(ng.Polynomial([12, 0], [1, 5]), LINE, "mean_cov")
    assert_allclose(F([0.5, 4]), stats.norm(0.5, 2).moment(12) + 5)
    assert ng.relax(ng.Polynomial([0], [5]), LINE)([0, -1]) == 5


def test_polynomial_evaluates_and_differentiates_at_zero():
    f = ng.Polynomial([[0, 0], [1, 0], [2, 1]], [1, 2, 3])
    assert f([[2, 5], [0, 0]]).tolist() == [65, 1]
    assert jax.grad(f)(np.zeros(2)).tolist() == [2, 0]
    assert f.exponents.tolist() == [[0, 0], [1, 0], [2, 1]]


def test_monte_carlo_gradient_is_unbiased_from_four_draws():
    def estimate(key):
        F = ng.relax(lambda x: 100.0 + (x[0] > 0), LINE, "mean_cov", key=key, samples=4)
        return jax.value_and_grad(F)(jnp.array([0.5, 1.0]))

    values, slopes = jax.vmap(estimate)(jax.random.split(jax.random.key(0), 40_000))
    assert_allclose(values.mean(), 100 + stats.norm.cdf(0.5), atol=0.005)
    assert_allclose(slopes.mean(0), stats.norm.pdf(0.5) * np.array([1, -0.25]), atol=0.005)


@pytest.mark.float64
def test_least_squares_estimates_the_natural_gradient():
    theta, values = [0.3, -0.4], np.array([0.0, 2, 1, 10])
    x = TOY.sample(0, theta, 50_000)
    exact = ng.natural_grad(ng.relax(values, TOY), TOY)(theta)
    assert_allclose(ng.fit_natural_grad(TOY, x, values[x]), exact, rtol=0.02)
    assert_allclose(ng.fit_natural_grad(TOY, x, (TOY.table @ [2, -3] + 7)[x]), [2, -3])
    with pytest.raises(ValueError, match="dependent"):
        ng.fit_natural_grad(TOY, 3 * (x % 2), values[x])
    with pytest.raises(ValueError, match="more samples than the 2 statistics"):
        ng.fit_natural_grad(TOY, [0, 1], [1, 2])


def test_standard_error_matches_its_closed_form():
    point, F = [0.0, 3.0], ng.relax(SQUARE, LINE, "mean_cov", key=0, samples=40_000)
    # Var(x²) = 2v² for x ~ N(0, v).
    assert_allclose(F.standard_error(point), np.sqrt(2 * 3**2 / 40_000), rtol=0.05)
    assert ng.relax(SQUARE, LINE, "mean_cov").standard_error(point) == 0
    with pytest.raises(ValueError, match="mean_cov is outside"):
        F.standard_error([0, -1])


def test_repeated_calls_do_not_retrace():
    traces = []

    def f(x):
        traces.append(x)
        return jnp.sin(x[0])

    for key in range(3):
        ng.natural_grad(ng.relax(f, ng.Gaussian(1), key=key), ng.Gaussian(1))([key, -1])
    assert len(traces) == 1


@pytest.mark.parametrize("f", [ng.Polynomial([1], [1]), ng.Polynomial([0], [1])])
def test_invalid_point_raises_or_is_nan_even_if_f_ignores_the_variance(f):
    F = ng.relax(f, LINE, "mean_cov")
    for function in [F, ng.natural_grad(F, LINE, "mean_cov")]:
        with pytest.raises(ValueError, match=r"mean_cov .* positive definite"):
            function([0, -1])
        assert np.isnan(jax.jit(function)(np.array([0, -1.0]))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ng.relax(jnp.sum, LINE), "Pass key="),
        (lambda: ng.relax(SQUARE, LINE, samples=9), "needs key="),
        (lambda: ng.relax(SQUARE, CHAIN), "f has 1 variables"),
        (lambda: ng.relax([1, 2], TOY), "each of 4 states"),
        (lambda: ng.relax([1, 2, 3, np.nan], TOY), "f must be finite"),
        (lambda: ng.relax([1, 2, 3, 4], TOY, "mean_cov"), "chart must be one of"),
        (lambda: ng.natural_grad(ng.relax(SQUARE, LINE, "eta"), LINE), "relaxed in the chart"),
        (lambda: ng.natural_grad(ng.relax(SQUARE, LINE), TOY), "relaxed on"),
        (lambda: ng.natural_grad(SQUARE, LINE), r"relax\(f, family\)"),
        (lambda: ng.Polynomial([[0.5]], [1]), "exponents must be non-negative integers"),
        (lambda: ng.Polynomial([[1, 2]], [1, 2]), "coefficients must have shape"),
    ],
)
def test_invalid_input_raises_with_the_argument_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
