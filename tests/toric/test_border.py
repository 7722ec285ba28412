import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import natgrad_jax as ng
from natgrad_jax import toric
from tests.reference import cases

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

TOY = cases("toy_constants")[0]


def test_field_inside_and_on_the_boundary():
    for case in cases("toy_points"):
        if case["region"] != "outside":
            field = toric.mixture_field(np.array(TOY["A"]) @ case["c"], TOY["T"])
            assert_allclose(toric.probabilities(TOY["T"], case["eta"]), case["p"], 1e-9, 1e-12)
            assert_allclose(field(case["eta"]), case["natural_eta"], rtol=1e-9, atol=1e-10)


def test_probabilities_determine_the_remaining_moments():
    for case in cases("toy_inverse"):
        p = toric.probabilities(TOY["T"], case["eta"])
        assert_allclose(p, case["p"], rtol=1e-9)
        moments = p @ np.column_stack([TOY["T3"], np.prod(TOY["T"], axis=1)])
        assert_allclose(moments, [case["eta3"], case["eta12"]], rtol=1e-9)


@pytest.mark.parametrize("case", cases("no_three_way"))
def test_no_three_way_interaction(case):
    family, move = ng.Finite(case["T"]), np.array(case["markov_move"])
    p = np.asarray(toric.probabilities(family, case["eta"]))
    feasible_interval = case["eta7"] + 8 * np.array([-p[move > 0].min(), p[move < 0].min()])
    theta, F = case["theta"], ng.relax(case["f"], family)
    results = {
        "p": p,
        "eta7": p @ move,
        "eta7_interval": feasible_interval,
        "vanilla_theta": toric.mixture_field(case["f"], family)(case["eta"]),
        "natural_theta": ng.natural_grad(F, family)(theta),
        "F": F(theta),
        "psi": family.log_partition(theta),
        "phi": family.negative_entropy(case["eta"]),
        "fisher_theta": family.fisher(theta),
        "fisher_eta": family.fisher(case["eta"], "eta"),
    }
    for name, result in results.items():
        assert_allclose(result, case[name], rtol=1e-8, err_msg=name)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-9), (np.float32, 1e-3)])
@pytest.mark.parametrize("seed", range(6))
def test_distribution_on_each_face_is_the_conditioned_model(seed, dtype, atol):
    rng = np.random.default_rng(seed)
    table = (rng.integers(0, 4, (9, 3)) + seed) * [1, 1000, 0.01]
    for face in map(list, toric.faces(table)):
        p = np.zeros(len(table))
        p[face] = softmax(table[face] @ (2 * rng.normal(size=3) / table.std(axis=0)))
        found = toric.probabilities(table, (p @ table).astype(dtype))
        assert found.dtype == dtype
        assert_allclose(found, p, atol=atol)


def test_unevenly_spaced_states():
    table = [0, 1, 1000, 10**5]
    for theta in (-5, -0.01, 1e-4):
        p = softmax(theta * np.array(table))
        assert_allclose(toric.probabilities(table, [p @ table]), p, atol=1e-9)


@pytest.mark.parametrize(("eta", "inwards"), [([0.7, 0.4], [0.3, -1]), ([1.5, 0.5], [-1, 0.5])])
def test_derivatives_are_limits_from_the_inside(eta, inwards):
    field, eta, inwards = toric.mixture_field(TOY["f"], TOY["T"]), np.array(eta), np.array(inwards)
    difference = (field(eta + 1e-7 * inwards) - field(eta)) / 1e-7
    assert_allclose(jax.jacrev(field)(eta) @ inwards, difference, rtol=1e-5)


@pytest.mark.parametrize("eta", [[1.5 + 1e-9, 0.5], [-3.0, 9.0], [np.nan, 0.5], [0.5, -1e-9]])
def test_eta_outside_the_polytope_raises_or_is_nan(eta):
    with pytest.raises(ValueError, match="outside the marginal polytope"):
        toric.probabilities(TOY["T"], eta)
    assert np.isnan(jax.vmap(toric.mixture_field(TOY["f"], TOY["T"]))(jnp.array([eta]))).all()
