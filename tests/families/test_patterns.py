"""Gaussian sub-models."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.models import (
    CHAIN,
    CYCLE,
    assert_gradients_match,
    assert_matches,
    assert_potentials_match,
)
from tests.reference import cases

pytestmark = pytest.mark.unoptimized


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("gaussian_submodel"))
def test_reference_values(case):
    family = ng.Gaussian(case["n"], case["edges"])
    assert_potentials_match(family, case)
    mean, cov = family.moments(case["theta"])
    assert_matches(case, mu=mean, Sigma=cov)
    assert_gradients_match(ng.Polynomial(case["exponents"], case["coefficients"]), family, case)


def test_reordered_and_repeated_edges_give_an_equal_family():
    same = ng.Gaussian(3, np.array([[2, 1], [1, 0], [0, 1]]))
    assert (same, hash(same), same.edges, same.dim) == (CHAIN, hash(CHAIN), ((0, 1), (1, 2)), 8)
    assert ng.Gaussian(3).edges is None
    assert ng.Gaussian(3, []) != ng.Gaussian(3)


@pytest.mark.parametrize("edges", [[(0, 3)], [(-1, 0)], [(1, 1)], [(0, 1, 2)], [(0, 0.5)], [0, 1]])
def test_invalid_edge_raises(edges):
    with pytest.raises(ValueError, match="edges"):
        ng.Gaussian(3, edges)


@pytest.mark.parametrize(
    ("family", "correlations"), [(CYCLE, [0.9, -0.9, 0.9, 0.9]), (CHAIN, [0.5, 1.1])]
)
def test_moments_without_a_completion_raise(family, correlations):
    eta = np.concatenate([np.zeros(family.n), np.ones(family.n), 2 * np.array(correlations)])
    with pytest.raises(ValueError, match=r"eta .* positive definite"):
        family.to_theta(eta)
    assert np.isnan(jax.jit(family.to_theta)(eta)).all()


@pytest.mark.float64
def test_completion_matches_a_badly_scaled_covariance_on_the_graph():
    scale = np.array([1e-6, 1, 1e3, 1e6])
    correlation = np.full((4, 4), 0.999) + 0.001 * np.eye(4)
    _, cov = CYCLE.moments(CYCLE.from_moments(scale, correlation * np.outer(scale, scale)))
    assert_allclose((cov / np.outer(scale, scale))[tuple(np.array(CYCLE.edges).T)], 0.999)


@pytest.mark.float64
def test_large_families_allocate_lazily_and_raise_above_the_memory_limit():
    n = 200_000
    with pytest.raises(ValueError, match=r"GiB.*edges=\[\]"):
        ng.Gaussian(n).statistics(np.zeros(n))
    sparse = ng.Gaussian(n, [(0, n - 1)])
    assert sparse.statistics(np.full(n, 3.0))[-1] == 18
    with pytest.raises(ValueError, match="GiB"):
        sparse.log_partition(np.ones(sparse.dim))
    assert_allclose(ng.Gaussian(n, []).to_theta(np.repeat([1, 3], n)), np.repeat([0.5, -0.25], n))
