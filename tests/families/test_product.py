import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

PRODUCT = ng.Product(ng.Gaussian(1), ng.Poisson(), ng.Binary(2))
THETA = np.array([0.25, -0.125, np.log(3), 0.5, -1])  # N(1, 2²), Poisson(3), two spins


def test_density_and_geometry_match_closed_forms():
    x, spin_means = np.array([[0.5, 2, 1, -1], [-1, 0, -1, -1]]), np.tanh(THETA[3:])
    expected = stats.norm(1, 2).logpdf(x[:, 0]) + stats.poisson(3).logpmf(x[:, 1])
    expected += special.log_expit(2 * THETA[3:] * x[:, 2:]).sum(axis=1)
    assert_allclose(PRODUCT.log_prob(THETA, x), expected, rtol=1e-5)
    assert PRODUCT.log_prob(THETA, [0.5, 2.25, 1, -1]) == -np.inf

    eta, vector = np.r_[1, 5, 3, spin_means], np.arange(1.0, 6)
    fisher = linalg.block_diag([[4, 8], [8, 48]], 3, np.diag(1 - spin_means**2))
    assert_allclose(PRODUCT.to_eta(THETA), eta, rtol=1e-5)
    assert_allclose(PRODUCT.to_theta(eta), THETA, rtol=1e-5)
    assert_allclose(PRODUCT.fisher(THETA), fisher, rtol=1e-5)
    assert_allclose(PRODUCT.fisher_product(THETA, vector), fisher @ vector, rtol=1e-5)
    assert_allclose(PRODUCT.fisher_solve(eta, vector, "eta"), fisher @ vector, rtol=1e-5)
    conjugate = THETA @ eta - PRODUCT.log_partition(THETA)
    assert_allclose(PRODUCT.negative_entropy(eta), conjugate, rtol=1e-5)


def test_factors_are_sampled_independently():
    x = PRODUCT.sample(0, THETA, (4, 5000))
    parts = [(part.shape, part.dtype.kind) for part in PRODUCT.split(x)]
    assert parts == [((4, 5000, 1), "f"), ((4, 5000), "i"), ((4, 5000, 2), "f")]
    assert_allclose(PRODUCT.statistics(x).mean((0, 1)), PRODUCT.to_eta(THETA), atol=0.2)
    pair = ng.Product(ng.UnitGaussian(), ng.UnitGaussian())
    assert_allclose(np.cov(pair.sample(0, [0, 0], 20_000).T), np.eye(2), atol=0.04)


def test_one_invalid_factor_invalidates_the_point():
    theta = THETA * [1, -1, 1, 1, 1]
    assert PRODUCT.contains(THETA) and not PRODUCT.contains(theta)
    assert np.isnan(jax.jit(PRODUCT.to_eta)(theta)).all()
    with pytest.raises(ValueError, match="theta is outside"):
        PRODUCT.sample(0, theta)


def test_invalid_factors_raise():
    with pytest.raises(ValueError, match="at least one family"):
        ng.Product()
    with pytest.raises(TypeError, match="must be an ExponentialFamily"):
        ng.Product([ng.Beta()])
    with pytest.raises(ValueError, match="needs dim= and sample="):
        ng.Product(ng.ExponentialFamily(np.sin, np.cos))
