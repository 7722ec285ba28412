import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, rosen

import natgrad_jax as ng


def minimize(f=rosen, x0=(0, 0), **keywords):
    return optimize.minimize(f, x0, method=ng.scipy_method, **keywords)


@pytest.mark.parametrize("x64", [True, False])
def test_runs_in_float64_and_counts_calls(x64):
    seen = []

    def f(x, shift):
        seen.append((type(x), x.dtype, jax.config.jax_enable_x64))
        x -= shift  # writing to the argument must not reach the search
        return rosen(x)

    with jax.enable_x64(x64):
        result = minimize(f, args=(2.0,))
    assert isinstance(result, optimize.OptimizeResult)
    assert (result.success, result.status, result.nfev) == (True, 0, len(seen))
    assert set(seen) == {(np.ndarray, np.dtype(float), x64)}
    np.testing.assert_allclose(result.x, 3, atol=1e-9)


@pytest.mark.parametrize("bounds", [[(None, 0.5), (0.1, None)], Bounds([-np.inf, 0.1], [0.5, 9])])
def test_bounds_with_a_start_outside(bounds):
    np.testing.assert_allclose(minimize(bounds=bounds).x, [0.5, 0.25], atol=1e-6)


@pytest.mark.parametrize(
    "constraints",
    [
        {"type": "ineq", "fun": lambda x, r: r - x @ x, "args": (1.0,)},
        NonlinearConstraint(lambda x: x @ x, -np.inf, 1),
        LinearConstraint(sparse.csr_array([[1.0, 2.0]]), ub=1),
        [LinearConstraint([[1, 2]], -5, 1)],
        {"type": "eq", "fun": lambda x: x[0] + 2 * x[1] - 1},
    ],
)
def test_constraints_agree_with_slsqp(constraints):
    expected = optimize.minimize(rosen, [0, 0], method="SLSQP", constraints=constraints, tol=1e-14)
    result = minimize(constraints=constraints, options={"sigma": 0.3})
    assert result.success and result.maxcv <= 1e-6
    np.testing.assert_allclose(result.x, expected.x, atol=1e-4)


def test_tol_does_not_cancel_restarts():
    def two_wells(x):
        return min((x[0] + 90) ** 2 + 1, (x[0] - 50) ** 2)

    keywords = {"bounds": [(-100, 100)], "tol": 1e-3, "options": {"sigma": 1, "restarts": 4}}
    assert optimize.minimize(two_wells, [-90], method=ng.scipy_method, **keywords).fun < 1e-6


def test_infeasible_constraints_fail_with_loose_tol():
    result = minimize(constraints={"type": "ineq", "fun": lambda x: -1 - x @ x}, tol=1e-2)
    assert not result.success and "No feasible point" in result.message
    assert result.maxcv == pytest.approx(1, abs=1e-3)


def test_both_forms_of_callback():
    points, values = [], []
    result = minimize(callback=points.append, options={"maxiter": 7})
    assert (len(points), result.nit, result.success) == (7, 7, False)
    np.testing.assert_array_equal(points[-1], result.x)

    def stop_at_third(intermediate_result):
        values.append(intermediate_result.fun)
        if len(values) == 3:
            raise StopIteration

    result = minimize(callback=stop_at_third)
    assert (result.nit, result.status, result.fun) == (3, 99, values[-1])


def test_maxfev_and_tol_end_the_run(capsys):
    spent = minimize(options={"maxfev": 50, "disp": True})
    assert spent.nfev <= 50 and not spent.success and "maxfev" in capsys.readouterr().out
    rough = minimize(tol=1e-3)
    assert rough.success and rough.nfev < minimize().nfev
    np.testing.assert_allclose(rough.x, 1, atol=1e-2)


@pytest.mark.parametrize(
    ("keywords", "name"),
    [
        ({"bounds": [(0, 1)] * 3}, "bounds"),
        ({"bounds": [(1, 0)] * 2}, "bounds"),
        ({"constraints": rosen}, "constraints"),
        ({"options": {"maxiter": 0}}, "maxiter"),
    ],
)
def test_bad_input_is_named(keywords, name):
    with pytest.raises((ValueError, TypeError), match=name):
        minimize(lambda x: pytest.fail("f was called"), **keywords)


def test_the_adapters_import_their_libraries_only_when_used():
    code = """
import sys, natgrad_jax
assert not {"scipy.optimize", "optuna"} & set(sys.modules)
sys.modules["optuna"] = None
import natgrad_jax.adapters.optuna
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "natgrad_jax[optuna]" in done.stderr.splitlines()[-1]


def test_tol_applies_to_both_x_and_f():
    options = {"method": ng.regression()}
    np.testing.assert_allclose(minimize(x0=np.zeros(6), tol=1e-2, options=options).x, 1, atol=0.1)
    result = minimize(lambda x: rosen(x * 1e5), x0=[2e-5, 2e-5], tol=1e-4, options={"sigma": 1e-5})
    assert result.success and result.fun < 1e-4


def test_arguments_behave_as_for_scipys_own_methods():
    with pytest.warns(optimize.OptimizeWarning, match="sigmas"):
        assert minimize(options={"sigmas": 1, "maxiter": np.inf}).success

    def annotated(intermediate_result: UndefinedName):  # noqa: F821
        raise StopIteration

    assert minimize(callback=annotated).nit == 1
    assert minimize(callback=lambda xk, state: state.nit == 2).nit == 2
    generator = ({"type": "ineq", "fun": lambda x, i=i: 0.5 - x[i]} for i in range(2))
    np.testing.assert_allclose(minimize(constraints=generator).x, [0.5, 0.25], atol=1e-5)


def test_keep_feasible_prevents_calls_at_infeasible_points():
    points = []
    constraint = LinearConstraint([[1, 0]], ub=0.5, keep_feasible=True)
    result = minimize(lambda x: points.append(x) or rosen(x), constraints=constraint)
    assert np.max(points, axis=0)[0] <= 0.5 and result.nfev == len(points)
    assert result.success and result.fun == pytest.approx(0.25, abs=1e-6)


def test_maxcv_is_the_violation_of_an_equality():
    result = minimize(constraints={"type": "eq", "fun": np.sum}, options={"eq_tol": 0.01})
    assert result.maxcv == pytest.approx(abs(result.x.sum())) == pytest.approx(0.01, rel=1e-3)


def test_jac_serves_a_method_that_uses_gradients():
    result = minimize(jac=optimize.rosen_der, options={"method": ng.pathwise()})
    assert result.success and result.fun < 1e-12
