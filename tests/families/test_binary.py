import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import hadamard

import natgrad_jax as ng
from natgrad_jax.families.gibbs_sampler import compute_r_hat, make_schedule
from tests.models import SPINS, assert_matches
from tests.reference import cases

pytestmark = pytest.mark.unoptimized


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("walsh"))
def test_reference_values(case):
    model = [tuple(np.flatnonzero(index).tolist()) for index in case["model"]]
    family = ng.Binary(case["n"], [group for group in model if len(group) > 1])
    groups = [(i,) for i in range(family.n)] + list(family.interactions)
    order = np.array([groups.index(group) for group in model])
    theta = np.zeros(family.dim)
    theta[order] = case["theta"]
    F, p = ng.relax(case["f"], family), family.probabilities(theta)
    natural = ng.natural_grad(F, family)(theta)
    assert_matches(
        case,
        states=family.states,
        coefficients=ng.walsh(case["f"]),
        p=p,
        moments=ng.walsh(p) * len(p),
        F=F(theta),
        natural_theta=natural[order],
        vanilla_theta=family.fisher_product(theta, natural)[order],
    )


@pytest.mark.float64
def test_walsh_matches_the_hadamard_matrix():
    values = np.random.default_rng(0).normal(size=2**11)
    assert_allclose(ng.walsh(values), hadamard(2**11) @ values / 2**11, atol=1e-14)
    with pytest.raises(ValueError, match=r"length 2\*\*n"):
        ng.walsh([1, 2, 3])


def test_gibbs_sampler_matches_enumeration():
    # Five disjoint copies of a small model are too many variables to enumerate together.
    groups = [(0, 1), (1, 2), (0, 2), (3, 4), (0, 3, 4), (0, 1, 2, 4)]
    small = ng.Binary(5, groups)
    large = ng.Binary(25, [np.add(g, 5 * copy) for copy in range(5) for g in groups], sweeps=60)
    theta = 0.6 * np.random.default_rng(0).normal(size=small.dim)
    tiled = np.concatenate([np.tile(theta[:5], 5), np.tile(theta[5:], 5)])
    samples = np.asarray(large.sample(0, tiled, 4000)).reshape(-1, 5)
    frequencies = np.bincount((samples < 0) @ 2 ** np.arange(5)[::-1], minlength=32) / len(samples)
    p = small.probabilities(theta)
    assert (np.abs(frequencies - p) < 4 * np.sqrt(p / len(samples)) + 1e-4).all()
    block = np.r_[0:5, 25:31]
    estimate = np.asarray(large.fisher(tiled, key=0, samples=4000))
    assert_allclose(estimate[np.ix_(block, block)], small.fisher(theta), atol=0.06)


def test_cluster_moves_flip_whole_domains():
    # At this coupling a chain is one domain, whose sign depends on the field of one variable.
    family = ng.Binary(25, itertools.pairwise(range(25)))
    samples = family.sample(0, np.r_[0.5, np.zeros(24), np.full(24, 8)], 2000)
    assert (np.ptp(samples, axis=1) == 0).mean() > 0.99
    assert_allclose(samples.mean(), np.tanh(0.5), atol=0.06)


@pytest.mark.float64
def test_natural_gradient_is_estimated_above_the_enumeration_limit():
    family = ng.Binary(21, [(0, 20)], sweeps=5)
    F = ng.relax(lambda x: x[0] - 3 * x[0] * x[20], family, key=0, samples=100)
    assert_allclose(ng.natural_grad(F, family)(np.full(22, 0.1)), [1, *[0] * 20, -3], atol=1e-10)


def test_schedule_of_a_star_graph_has_linear_size():
    schedule = make_schedule(1000, tuple((0, i) for i in range(1, 1000)))
    assert schedule.terms.size < 10_000


def test_methods_that_enumerate_raise_above_the_limit():
    family = ng.Binary(1000, itertools.pairwise(range(1000)))
    assert (family.exact, SPINS.exact, ng.Binary(1000).exact) == (False, True, True)
    for function in [family.log_partition, family.to_eta, family.to_theta, family.fisher]:
        with pytest.raises(ValueError, match="too many to enumerate"):
            function(np.zeros(family.dim))
    with pytest.raises(ValueError, match="too many to enumerate"):
        ng.relax(np.sum, ng.Binary(1000))


@pytest.mark.float64
def test_independent_variables_are_exact_at_any_size_and_near_the_boundary():
    family, theta = ng.Binary(1000), np.linspace(-30, 30, 1000)
    exponents = np.zeros((2, 1000))
    exponents[0, 0], exponents[1, [1, 500, 999]] = 3, [2, 1, 1]
    gradient = ng.natural_grad(ng.relax(ng.Polynomial(exponents, [2, 5]), family), family)(theta)
    expected = np.zeros(1000)
    expected[[0, 500, 999]] = 2, 5, 5 * np.tanh(theta[500])
    assert_allclose(gradient, expected, atol=1e-12)
    pair = ng.Binary(2)
    assert_allclose(ng.natural_grad(ng.relax([3, -1, 1, -3], pair), pair)([30, -0.2]), [1, 2])


def test_invalid_interactions_and_outcomes_raise():
    assert ng.Binary(3, [(1, 0), (2, 1, 0), (0, 1)]) == SPINS
    for interactions in [[(0,)], [(1, 1)], [(0, 3)]]:
        with pytest.raises(ValueError, match="interactions"):
            ng.Binary(3, interactions)
    with pytest.raises(ValueError, match=r"x must hold only \+1"):
        SPINS.statistics([0, 1, 1])


def make_frustrated_model(**options):
    """Six disjoint copies of a 4-variable model whose modes no single or cluster flip connects."""
    groups = [(0, 1, 2), (1, 2, 3), (0, 2, 3)]
    copies = [np.add(group, 4 * copy) for copy in range(6) for group in groups]
    return ng.Binary(4, groups), ng.Binary(24, copies, **options)


def test_sampler_lengthens_chains_that_have_not_mixed():
    small, checked = make_frustrated_model(sweeps=8)
    _, unchecked = make_frustrated_model(sweeps=8, max_r_hat=np.inf)
    theta = np.r_[0.3, 0.3, 0, 0.3, 1, 1, 1]
    tiled = np.r_[np.tile(theta[:4], 6), np.tile(theta[4:], 6)]
    errors = [
        abs(family.sample(0, tiled, 2000)[:, ::4].mean() - small.to_eta(theta)[0])
        for family in (checked, unchecked)
    ]
    assert errors[0] < 0.03 < 0.1 < errors[1]


def test_chains_that_never_mix_raise_or_are_nan():
    _, family = make_frustrated_model(sweeps=32)
    theta = np.r_[np.full(24, 0.3), np.full(18, 8.0)]
    with pytest.raises(ValueError, match=r"not have mixed\. Increase sweeps=32"):
        family.sample(0, theta)
    assert np.isnan(jax.jit(lambda theta: family.sample(0, theta))(theta)).all()
    with pytest.raises(ValueError, match="max_r_hat must be a number above 1, got 1"):
        ng.Binary(2, max_r_hat=1)


def test_r_hat_matches_its_definition():
    rng = np.random.default_rng(0)
    chains = np.where(rng.random((8, 50)) < rng.random((8, 1)), 1, -1)
    within, between = chains.var(1, ddof=1).mean(), 50 * chains.mean(1).var(ddof=1)
    expected = np.sqrt((49 / 50 * within + between / 50) / within)
    assert_allclose(compute_r_hat(chains.sum(1)[None], 50), expected, rtol=0.02)
