import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.models import TOY, assert_gradients_match, assert_matches, assert_potentials_match
from tests.reference import cases

pytestmark = pytest.mark.unoptimized


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("finite_family") + cases("saturated"))
def test_reference_values(case):
    family = ng.Finite(case["T"])
    assert_potentials_match(family, case)
    assert_matches(case, p=family.probabilities(case["theta"]))
    assert_gradients_match(case["f"], family, case)


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("saturated"))
def test_saturated_model_up_to_its_boundary(case):
    family = ng.Finite.saturated(case["d"] + 1)
    assert family == ng.Finite(case["T"])
    log_p = np.log(np.maximum([1 - sum(case["face_eta"]), *case["face_eta"]], 1e-100))
    on_face = family.fisher(log_p[1:] - log_p[0])
    assert_matches(
        case,
        det_fisher_theta=np.linalg.det(family.fisher(case["theta"])),
        face_covariance=on_face,
        face_rank=np.linalg.matrix_rank(on_face, tol=1e-10),
    )


@pytest.mark.float64
def test_polytope_of_the_four_state_model_is_a_trapezium():
    polytope = ng.Finite([*TOY.table, [0.5, 0.5], [1, 1]]).polytope()
    assert sorted(polytope.vertices.tolist()) == TOY.table.tolist()
    assert len(polytope.normals) == 4
    assert_allclose(
        polytope.margin([[0.2, 0.5], [1, 1], [2, 0]]), [0.2, 0, -(0.5**0.5)], atol=1e-12
    )
    assert ng.Finite([3, -1, 2]).polytope().margin([2.5]) == 0.5
    assert len(ng.Binary(3).polytope().normals) == 6


@pytest.mark.float64
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_eta_on_or_outside_the_boundary_raises(dtype):
    for eta in [[0, 0], [2, 1], [1, 0], [0, 0.3], [0.4, 0], [1.25, 1], [1.5, 0.5], [2, 0], [9, 9]]:
        with pytest.raises(ValueError, match=r"eta .* polytope"):
            TOY.to_theta(np.array(eta, dtype))
    assert np.isnan(jax.jit(TOY.to_theta)(np.array([2, 0], dtype))).all()


@pytest.mark.float64
def test_boundary_does_not_depend_on_the_units_of_the_statistics():
    units = np.array([1e7, 1e-7])
    family = ng.Finite(TOY.table * units)
    assert_allclose(family.to_theta(units * [0.75, 0.5]) * units, 0, atol=1e-12)
    for eta in [[0, 0.3], [1.25, 1], [1.5, 0.5]]:
        with pytest.raises(ValueError, match="polytope"):
            family.to_theta(eta * units)


@pytest.mark.float64
@pytest.mark.parametrize(("dtype", "theta_bound"), [(np.float32, 3), (np.float64, 10)])
def test_eta_near_the_boundary_is_solved(dtype, theta_bound):
    for theta in (
        np.random.default_rng(0).uniform(-theta_bound, theta_bound, (100, 2)).astype(dtype)
    ):
        assert_allclose(TOY.to_theta(TOY.to_eta(theta)), theta, atol=2e-3)


@pytest.mark.float64
def test_natural_gradient_near_a_vertex_is_accurate_or_raises():
    gradient = ng.natural_grad(ng.relax(TOY.table @ [2, -3] + 7, TOY), TOY)
    assert_allclose(gradient([40, 41]), [2, -3], rtol=1e-10)
    with pytest.raises(ValueError, match="singular"):
        gradient([40, -40])


@pytest.mark.parametrize("table", [[[0, 1], [1, 0]], [[1, 5], [2, 5], [3, 5]], [[1, 2, 3]]])
def test_dependent_statistics_raise(table):
    with pytest.raises(ValueError, match="dependent"):
        ng.Finite(table)


@pytest.mark.parametrize("state", [-1, 4, 0.5])
def test_invalid_state_raises(state):
    with pytest.raises(ValueError, match="x must be a state from 0 to 3; got"):
        TOY.log_prob([0, 0], state)


@pytest.mark.parametrize("family", [TOY, ng.Categorical(2), ng.Bernoulli(), ng.Poisson()], ids=repr)
def test_integer_sample_of_an_invalid_traced_theta_raises(family):
    sample, theta = jax.jit(lambda theta: family.sample(0, theta, 9)), np.zeros(family.dim)
    assert sample(theta).tolist() == family.sample(0, theta, 9).tolist()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="theta is outside"):
        sample(theta * np.nan).block_until_ready()


def test_monte_carlo_estimates_at_an_invalid_traced_theta_are_nan():
    F = ng.relax(lambda x: x, TOY, key=0, samples=9)
    estimates = jax.jit(lambda theta: (F(theta), TOY.fisher(theta, key=0, samples=9)))
    assert all(np.isnan(estimate).all() for estimate in estimates(np.array([np.nan, 0])))
