import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import natgrad_jax as ng
from natgrad_jax import toric
from tests.reference import cases

pytestmark = pytest.mark.unoptimized

TOY = cases("toy_constants")[0]
RULED = toric.ruled_chart(TOY["T"])


def make_objective(case):
    return np.array(TOY["A"], float) @ case["c"]


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("toy_points"))
def test_ruled_chart_inside_on_the_boundary_and_outside(case):
    f, point = make_objective(case), [case["alpha"], case["t"]]
    functions = {
        "p": RULED.probabilities,
        "eta": RULED.eta,
        "eta3": RULED.relax(TOY["T3"]),
        "eta12": RULED.relax(np.prod(TOY["T"], axis=1)),
        "F": RULED.relax(f),
        "covariance": RULED.covariance,
        "jacobian": RULED.jacobian,
        "inverse_fisher_alpha_t": RULED.inverse_fisher,
        "vanilla_alpha_t": RULED.gradient(f, natural=False),
        "natural_alpha_t": RULED.gradient(f),
        "vanilla_eta": RULED.gradient(f, natural=False, mixture=True),
        "natural_eta": RULED.gradient(f, mixture=True),
    }
    for name, function in functions.items():
        if case[name] is None:
            with pytest.raises(ValueError, match="singular"):
                function(point)
        else:
            assert_allclose(function(point), case[name], rtol=1e-9, atol=1e-10, err_msg=name)
    if case["theta"] is not None:
        assert_allclose(RULED.family.probabilities(case["theta"]), case["p"], rtol=1e-9)


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("toy_inverse"))
def test_coordinates_invert_eta(case):
    assert_allclose(RULED.coordinates(case["eta"]), [case["alpha"], case["t"]], rtol=1e-9)
    assert_allclose(RULED.family.to_theta(case["eta"]), case["theta"], rtol=1e-9)


@pytest.mark.float64
def test_coordinates_outside_the_polytope_converge_from_near():
    for case in cases("toy_points"):
        point = np.array([case["alpha"], case["t"]])
        if case["region"] == "outside":
            assert_allclose(RULED.coordinates(case["eta"], point + 0.03), point, rtol=1e-9)


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("toy_flow"))
def test_natural_flows(case):
    start = [case["alpha0"], case["t0"]]
    path = RULED.flow(make_objective(case), start, case["times"], maximize=case["sign"] > 0)
    assert path.status == ng.FlowStatus.COMPLETE
    assert_allclose(path.points.T, [case["alpha"], case["t"]], rtol=1e-6, atol=1e-9)
    assert_allclose(path.values, case["F"], rtol=1e-6, atol=1e-9)
    assert_allclose([RULED.eta(x) for x in path.points], case["eta"], rtol=1e-6, atol=1e-9)
    assert_allclose([RULED.probabilities(x) for x in path.points], case["p"], atol=1e-7)


@pytest.mark.float64
def test_flow_stops_on_the_singular_curve():
    path = RULED.flow([0, 2, 1, 10], [0.3, 0.1], [0, 0.1, 1, 2, 3])
    alpha, t = path.end_point.tolist()
    assert path.status == ng.FlowStatus.BORDER and np.isnan(path.points[-1]).all()
    assert abs(4 * alpha * (alpha + 1) * (1 - t) - (2 * alpha**2 + 2 * alpha + 1) ** 2 * t) < 1e-5


@pytest.mark.float64
@pytest.mark.parametrize(("f", "corner"), [([0, 2, 1, -1], [-1, 0]), ([0, -3, 1, 10], [0, 0])])
def test_long_flow_ends_at_a_singular_vertex(f, corner):
    path = RULED.flow(f, [-0.6, 0.3], [0, 1, 10, 50, 100])
    assert_allclose(path.end_point, corner, atol=1e-12)


@pytest.mark.float64
def test_vanilla_flow_follows_the_gradient_out_of_the_model():
    f, times = [0, 2, 1, 10], np.linspace(0, 0.3, 5)
    gradient = RULED.gradient(f, natural=False)
    expected = solve_ivp(lambda _, x: -gradient(x), (0, 0.3), [-0.5, 0.5], t_eval=times, rtol=1e-9)
    path = RULED.flow(f, [-0.5, 0.5], times, natural=False)
    assert_allclose(path.points, expected.y.T, atol=1e-5)
    assert path.points[-1, 1] > 1


@pytest.mark.float64
@pytest.mark.parametrize("make", [toric.ruled_chart, toric.monomial_chart])
@pytest.mark.parametrize(
    "table", [cases("no_three_way")[0]["T"], [[3, -2], [3, 4], [5, 0], [5, 2], [3, 0], [5, 8]]]
)
def test_derived_charts_of_other_tables(make, table):
    chart, rng = make(table), np.random.default_rng(0)
    family, f = chart.family, rng.normal(size=len(table))
    theta = rng.normal(size=family.dim) / 3
    point = chart.coordinates(family.to_eta(theta))
    assert_allclose(chart.probabilities(point), family.probabilities(theta), rtol=1e-8)

    p = np.asarray(chart.probabilities(2 * rng.normal(size=family.dim)))
    moves = toric.markov_basis(table)
    plus, minus = ((p ** np.maximum(sign * moves, 0)).prod(axis=1) for sign in (1, -1))
    assert p.min() < 0
    assert_allclose(plus, minus, rtol=1e-9)
    if make is toric.ruled_chart:
        line = [chart.probabilities([*point[:-1], t]) for t in (-1.0, 0.5, 2.0)]
        assert_allclose(line[0] + line[2], 2 * line[1], atol=1e-12)
        centred = family.table - family.to_eta(theta)
        expected = (family.probabilities(theta) * f) @ centred
        assert_allclose(chart.jacobian(point) @ chart.gradient(f)(point), expected, rtol=1e-8)


@pytest.mark.float64
def test_transformations_and_float32():
    points = jnp.array([[-0.5, 0.5], [0.0, 0.0]], jnp.float32)
    gradients = jax.jit(jax.vmap(lambda x: toric.ruled_chart(TOY["T"]).gradient(TOY["f"])(x)))(
        points
    )
    assert gradients.dtype == jnp.float32 and np.isnan(gradients[1]).all()
    assert_allclose(gradients[0], [-0.85, -1.375], rtol=1e-5)
    eta_from_traced_chart = jax.jit(
        lambda u: toric.Chart([0, 1], lambda u: [1 - u[0], u[0]]).eta(u)
    )
    assert_allclose(eta_from_traced_chart(jnp.array([1.5])), [1.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: toric.ruled_chart([[0], [1], [2]]), "two values"),
        (lambda: toric.ruled_chart(TOY["T"], along=0), "along"),
        (lambda: toric.Chart([0, 1, 2], lambda u: [1, u[0], u[0] ** 3]), "leaves the model"),
        (lambda: toric.Chart([0, 1, 2], lambda u: [1, u[0]]), "3 weights"),
        (lambda: toric.monomial_chart([0, 1]).probabilities([-1.0]), "pole"),
        (lambda: RULED.eta([0.0]), "point must have shape"),
        (lambda: RULED.relax([1, 2]), "f must"),
        (lambda: RULED.coordinates([3.0, 0.5]), "near="),
    ],
)
def test_invalid_input_raises_with_the_argument_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
