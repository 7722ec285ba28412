import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.models import CYCLE, TOY, random_theta
from tests.reference import cases

pytestmark = pytest.mark.unoptimized

LINE = ng.Gaussian(1)
TIMES = np.array([0, 0.1, 0.5, 1, 2])


def make_padded_polynomial(exponents, coefficients):
    """One list of terms for each number of variables, so that flows share their programs."""
    n = len(exponents[0])
    terms = [k for k in itertools.product(range(5), repeat=n) if sum(k) <= (4 if n < 3 else 2)]
    padded = np.zeros(len(terms))
    np.add.at(padded, [terms.index(tuple(k)) for k in exponents], coefficients)
    return ng.Polynomial(terms, padded)


PARABOLA = make_padded_polynomial([[1], [2]], [1, -3])


def run_flow(f, family, theta, chart, times=TIMES, **options):
    F, start = ng.relax(f, family, chart), family.to_chart(theta, chart)
    return ng.flow(F, family, start, times, chart=chart, **options)


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("quadratic_flow") + cases("quartic_flow"))
def test_reference_values(case):
    family, f = (
        ng.Gaussian(case["n"]),
        make_padded_polynomial(case["exponents"], case["coefficients"]),
    )
    theta = family.from_moments(case["mu0"], case["Sigma0"])
    for chart in family.charts if family.n == 1 else [family.charts[family.n % 3]]:
        flow = run_flow(f, family, theta, chart, case["times"], maximize=case["sign"] > 0)
        moments = [family.moments(family.from_chart(point, chart)) for point in flow.points]
        assert flow.status == ng.FlowStatus.COMPLETE
        assert_allclose([mean for mean, _ in moments], case["mu"], rtol=1e-6, atol=1e-8)
        assert_allclose([cov for _, cov in moments], case["Sigma"], rtol=1e-6, atol=1e-8)
        assert_allclose(flow.values, case["F"], rtol=1e-6, atol=1e-8)


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("saturated"))
def test_saturated_flow_matches_reference_values(case):
    family = ng.Finite.saturated(case["d"] + 1)
    flow = run_flow(
        case["f"], family, case["theta"], "theta", case["times"], maximize=case["sign"] > 0
    )
    assert_allclose([family.probabilities(x) for x in flow.points], case["p_flow"], rtol=1e-6)


@pytest.mark.float64
@pytest.mark.parametrize("family", [TOY, CYCLE], ids=repr)
def test_natural_flow_is_one_curve_in_both_dual_charts(family):
    rng = np.random.default_rng(0)
    for _ in range(5):
        theta, f = random_theta(family, rng), rng.uniform(0.1, 1, 4)
        if family is CYCLE:
            f = ng.Polynomial([[4, 0, 0, 0], [2, 0, 2, 0], [0, 2, 0, 2], [0, 1, 0, 0]], f)
        expected = run_flow(f, family, theta, "theta").points
        curve = [family.to_theta(eta) for eta in run_flow(f, family, theta, "eta").points]
        assert_allclose(curve, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.float64
def test_vanilla_flow_stops_at_the_boundary():
    flow = run_flow(PARABOLA, LINE, [-1, -0.5], "eta", natural=False, maximize=True)
    golden = (5**0.5 - 1) / 2
    assert flow.status == ng.FlowStatus.BORDER
    assert_allclose([flow.end_time, flow.end_point[0]], [golden, golden - 1], rtol=1e-8)
    assert_allclose(flow.points[:3], [[s - 1, 2 - 3 * s] for s in TIMES[:3]])
    assert np.isnan(flow.points[3:]).all()
    assert np.isnan(flow.values[3:]).all()


@pytest.mark.float64
@pytest.mark.parametrize(
    ("chart", "status"), [("theta", "BORDER"), ("eta", "BLOW_UP"), ("mean_cov", "BLOW_UP")]
)
def test_descent_without_a_minimum_stops_when_the_variance_is_infinite(chart, status):
    flow = run_flow(PARABOLA, LINE, [-1, -0.5], chart)
    assert flow.status == ng.FlowStatus[status]
    assert_allclose(flow.end_time, 1 / 6, rtol=1e-4)


@pytest.mark.float64
@pytest.mark.parametrize("chart", TOY.charts)
def test_flow_into_a_vertex_ends_at_the_boundary(chart):
    flow = run_flow([0, 2, 1, 10], TOY, [0.1, 0.2], chart, 500 * TIMES, maximize=True)
    assert flow.status == ng.FlowStatus.BORDER
    assert_allclose(flow.end_point if chart == "eta" else TOY.to_eta(flow.end_point), [2, 1])


@pytest.mark.float64
def test_vmap_gives_each_start_its_own_status_in_float32():
    F = ng.relax(PARABOLA, LINE, "mean_cov")
    starts = np.float32([[1, 0.01], [1, 1], [1, -1]])
    flows = jax.vmap(lambda x: ng.flow(F, LINE, x, TIMES + 7, chart="mean_cov"))(starts)
    assert [ng.FlowStatus(x).name for x in flows.status] == ["COMPLETE", "BLOW_UP", "BAD_INPUT"]
    assert flows.points.dtype == flows.values.dtype == np.float32
    assert_allclose(flows.points[0, :, 1], 0.01 / (1 - 0.06 * TIMES), rtol=1e-4)
    assert np.isnan(flows.points[2]).all()


@pytest.mark.float64
@pytest.mark.parametrize("forward", [False, True])
def test_derivatives_before_a_boundary_are_exact(forward):
    def variance(start, a):
        F = ng.relax(ng.Polynomial([2], a), LINE)
        flow = ng.flow(
            lambda x: F(x), LINE, start, [0, 0.1, 9], forward_mode=forward, max_steps=200
        )
        return -0.5 / flow.points[1, 1]  # −½ / (θ₂ − 0.1a)

    derivative = (jax.jacfwd if forward else jax.grad)(variance, (0, 1))
    by_start, by_a = jax.jit(derivative)(np.array([0, -0.5]), np.array([-1.0]))
    assert_allclose([*by_start, *by_a], np.array([0, 0.5, -0.05]) / 0.4**2, atol=1e-7)


@pytest.mark.float64
def test_status_reports_max_steps():
    flow = run_flow(PARABOLA, LINE, [-1, -0.5], "mean_cov", maximize=True, rtol=1e-18)
    assert flow.status == ng.FlowStatus.MAX_STEPS


def test_invalid_input_raises_with_the_argument_name():
    F = ng.relax(PARABOLA, LINE)
    with pytest.raises(ValueError, match=r"start .* positive definite"):
        ng.flow(F, LINE, [0, 1], TIMES)
    for times in [3.0, [1, 0], [0, np.inf]]:
        with pytest.raises(ValueError, match="times must"):
            ng.flow(F, LINE, [0, -1], times)
    with pytest.raises(ValueError, match="rtol must be a finite positive number, got 0"):
        ng.flow(F, LINE, [0, -1], TIMES, rtol=0)
