"""The geometry under JAX's defaults: float32, with XLA's optimizations on."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax import toric
from tests.reference import cases

RTOL = ATOL = 2e-3


@pytest.mark.parametrize(
    ("case", "make_family"),
    [
        (cases("gaussian")[-1], lambda case: ng.Gaussian(case["n"])),
        (cases("gaussian_submodel")[-1], lambda case: ng.Gaussian(case["n"], case["edges"])),
        (cases("finite_family")[-1], lambda case: ng.Finite(case["T"])),
    ],
    ids=["gaussian", "graph", "finite"],
)
def test_charts_and_fisher_matrix_match_reference_values(case, make_family):
    family = make_family(case)

    @jax.jit
    def evaluate(theta, eta):
        return family.to_theta(eta), family.to_eta(theta), family.fisher(theta)

    results = evaluate(np.array(case["theta"]), np.array(case["eta"]))
    for name, result in zip(["theta", "eta", "fisher_theta"], results, strict=True):
        assert result.dtype == np.float32
        assert_allclose(result, case[name], RTOL, ATOL, err_msg=name)


def test_flow_matches_reference_values():
    case, family = cases("quartic_flow")[0], ng.Gaussian(1)
    F = ng.relax(ng.Polynomial(case["exponents"], case["coefficients"]), family)
    start = family.from_moments(case["mu0"], case["Sigma0"])
    flow = ng.flow(F, family, start, case["times"], maximize=case["sign"] > 0)
    assert_allclose(flow.values, case["F"], RTOL, ATOL)


def test_chart_inverse_and_its_derivative_match_reference_values():
    chart = toric.ruled_chart(cases("toy_constants")[0]["T"])
    case = next(case for case in cases("toy_points") if case["region"] == "outside")
    eta, point = np.array(case["eta"]), np.array([case["alpha"], case["t"]])
    assert_allclose(chart.coordinates(eta, point + 0.03), point, RTOL, ATOL)
    jacobian = jax.jacrev(chart.coordinates)(eta, point + 0.03)
    assert_allclose(jacobian, np.linalg.inv(case["jacobian"]), RTOL, ATOL)


def test_one_graph_family_works_in_both_precisions():
    method = ng.sr(ng.Gaussian(3, [(0, 1), (1, 2)]))
    for dtype in ("float64", "float32"):
        with jax.enable_x64(dtype == "float64"):
            result = ng.minimize(lambda x: x @ x, [1.0, 1.0, 1.0], method=method, steps=20)
            assert result.fun.dtype == dtype and result.fun < 3
