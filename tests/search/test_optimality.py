"""The derivative at a given point, without a search, against closed forms and SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import natgrad_jax as ng
from natgrad_jax.search.adjoint import attach_derivatives
from natgrad_jax.search.arguments import SearchOptions
from natgrad_jax.search.objective import make_problem
from tests.problems import sphere

pytestmark = pytest.mark.unoptimized

both_precisions = pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])


def make_derivative(f, g=None, make_bounds=lambda a: None, **options):
    """A function of (x, a, sigma, *data): the derivatives of x and fun by the scalar a."""

    def compute_zeros(x, sigma, data, a):
        keywords = {"args": (a, *data), "constraints": g, "bounds": make_bounds(a)} | options
        problem = make_problem(f, SearchOptions(0 * x, sigma, ng.cma(), **keywords))
        return attach_derivatives(problem.config, problem.objective, x)

    @jax.jit
    def differentiate(x, a, sigma, *data):
        return jax.jacrev(functools.partial(compute_zeros, x, sigma, data))(a)

    return lambda x, a, sigma=1.0, *data: differentiate(np.array(x, float), a, sigma, *data)


@both_precisions
def test_derivative_is_invariant_to_units(x64):
    """The point of the disc of radius a that is nearest to (3, 4)."""
    derivative = make_derivative(
        lambda x, a, units, f_unit, g_unit: f_unit * sphere(x / units - np.array([3, 4])),
        lambda x, a, units, f_unit, g_unit: g_unit * (sphere(x / units) - a**2),
    )
    rng = np.random.default_rng(0)
    with jax.enable_x64(x64):
        for _ in range(50):
            units, (f_unit, g_unit) = 10 ** rng.uniform(-6, 6, (2, 2))
            x = units * np.array([1.2, 1.6]) * (1 - 1e-3 * rng.random(2))
            dx, dfun = derivative(x, 2.0, units, units, f_unit, g_unit)
            np.testing.assert_allclose(dx / units, [0.6, 0.8], 1e-8 if x64 else 1e-3)
            np.testing.assert_allclose(dfun / f_unit, -6, 1e-8 if x64 else 1e-3)


@both_precisions
def test_linear_programs_match_linprog(x64):
    derivative = make_derivative(
        lambda x, a, cost, rows, limits: cost @ x,
        lambda x, a, cost, rows, limits: rows @ x - 1 - a * limits,
        lambda a: (-1.0, 1.0),
    )
    rng = np.random.default_rng(0)
    with jax.enable_x64(x64):
        for _ in range(30):
            cost, rows, limits = rng.normal(size=6), rng.normal(size=(18, 6)), rng.normal(size=18)
            center, shifted = (
                scipy.optimize.linprog(cost, rows, 1 + a * limits, bounds=(-1, 1))
                for a in (0, 1e-6)
            )
            dx, dfun = derivative(center.x * (1 - 1e-4), 0.0, 0.5, cost, rows, limits)
            np.testing.assert_allclose(dx, (shifted.x - center.x) / 1e-6, 2e-3, 2e-3)
            np.testing.assert_allclose(dfun, (shifted.fun - center.fun) / 1e-6, 2e-3, 2e-3)


@both_precisions
def test_kink_gives_nan_and_smooth_optimum_does_not(x64):
    derivative = make_derivative(lambda x, a, c: sphere(x - c) / 2 + a * jnp.abs(x).sum())
    with jax.enable_x64(x64):
        for a in (0.5, 1e-3):
            center = np.array([2, 0.4 * a, -0.2 * a])
            for offset in (0, 1e-9, -1e-6):
                dx, dfun = derivative([2 - a, offset, offset], a, 1.0, center)
                assert np.isnan(dx).all() and np.isnan(dfun)
        dx, dfun = derivative([1.5, 0.5, -0.5], 0.5, 1.0, np.array([2.0, 1, -1]))
    np.testing.assert_allclose([*dx, dfun], [-1, -1, 1, 2.5], 1e-4)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a: jnp.abs(x - a).sum(),
        lambda x, a: jnp.maximum(x - a, a - x).sum() + sphere(x - 1),
        lambda x, a: jnp.linalg.norm(x - a),
        lambda x, a: sphere(x - 1.005) + jnp.any(x > a),
        lambda x, a: jnp.where(jnp.any(x > a), jnp.inf, sphere(x - 1.005)),
        lambda x, a: (x[0] - a) ** 2 - (x[1] - a) ** 2,
        lambda x, a: sphere(x - 1.1 * a),
    ],
    ids=["abs", "maximum", "norm", "jump", "barrier", "saddle", "distant"],
)
def test_point_that_is_not_a_smooth_minimum_gives_nan(f):
    derivative = make_derivative(f)
    for x in ([1, 1], [1 - 1e-6, 1 - 2e-6]):
        dx, dfun = derivative(x, 1.0)
        assert np.isnan(dx).all() and np.isnan(dfun)


@pytest.mark.parametrize(
    ("g", "options", "x", "expected"),
    [
        (lambda x, a: x[0] - 1, {"integer": np.array([True, False])}, [1, 2], [0, 2, 12]),
        (lambda x, a: x[0] - 1, {"make_bounds": lambda a: (None, [1, 9])}, [1, 2], [0, 2, 12]),
        (lambda x, a: x[0] - a, {"make_bounds": lambda a: (None, [a, 9])}, [1, 2], [1, 2, 8]),
        (lambda x, a: jnp.stack([x[0] - a, 3 * (x[0] - a)]), {}, [1, 2], [1, 2, 8]),
        (lambda x, a: jnp.stack([x[0] - 1.001, x[0] - a]), {}, [1, 2], [1, 2, 8]),
        (lambda x, a: jnp.append(x - 1, x.sum() - 2), {}, [1, 1], [0, 0, 16]),
        (lambda x, a: x[0] - 3.002, {}, [3, 2], [3, 2, 0]),
    ],
    ids=["integer", "bound", "moving bound", "duplicate", "parallel", "vertex", "nearly active"],
)
def test_degenerate_constraints_have_finite_derivative(g, options, x, expected):
    def f(x, a):
        return sphere(x - a * np.array([3, 2]))

    is_integer = options.get("integer", np.zeros(2))
    dx, dfun = make_derivative(f, g, **options)(x - 1e-5 * (1 - is_integer), 1.0)
    np.testing.assert_allclose([*dx, dfun], expected, atol=1e-3)


@both_precisions
def test_equality_is_active_for_any_multiplier(x64):
    """The projection of c on the line x₀ + x₁ = a, with a multiplier of each sign and of zero."""

    derivative = make_derivative(
        lambda x, a, center: sphere(x - center),
        equalities=lambda x, a, center: x.sum() - a,
        equality_tolerance=1e-8 if x64 else 1e-4,
    )
    with jax.enable_x64(x64):
        for c in (3.0, 1.0, -2.0):
            dx, dfun = derivative([1 + 1e-4, 1 - 1e-4], 2.0, 1.0, c)
            np.testing.assert_allclose([*dx, dfun], [0.5, 0.5, 2 * (1 - c)], atol=1e-3)


@both_precisions
@pytest.mark.parametrize("power", [2, 4])
def test_value_has_derivative_where_optimum_is_not_isolated(x64, power):
    def f(x, a):
        return (x[0] + 2 * x[1] - a) ** power + 3 * a

    def compute_zeros(a):
        settings = SearchOptions(jnp.zeros(2), 1.0, ng.cma(), args=(a,))
        problem = make_problem(f, settings)
        return attach_derivatives(problem.config, problem.objective, jnp.array([0.4, 0.3001]))

    with jax.enable_x64(x64):
        dx, dfun = jax.jit(jax.jacfwd(compute_zeros))(1.0)
    assert np.isnan(dx).all() and dfun == pytest.approx(3, rel=1e-4)
