"""Gamma, Beta, Dirichlet and VonMises against `scipy.stats`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

GAMMA, BETA, DIRICHLET, VON_MISES = ng.Gamma(), ng.Beta(), ng.Dirichlet(3), ng.VonMises()


def get_von_mises_theta(mean, kappa):
    return kappa * np.array([np.cos(mean), np.sin(mean)])


CASES = [
    (GAMMA, [2, -0.5], stats.gamma(3, scale=2)),
    (GAMMA, [-0.7, -40], stats.gamma(0.3, scale=1 / 40)),
    (BETA, [1, 2], stats.beta(2, 3)),
    (BETA, [-0.5, 59], stats.beta(0.5, 60)),
    (DIRICHLET, [-0.5, 1, 4], stats.dirichlet([0.5, 2, 5])),
    *[
        (VON_MISES, get_von_mises_theta(mean, kappa), stats.vonmises(kappa, mean))
        for mean, kappa in [(1, 1e-3), (3, 2), (-2, 19.9), (-2, 20.1), (0.5, 5000)]
    ],
]


@pytest.mark.float64
@pytest.mark.parametrize(("family", "theta", "reference"), CASES)
def test_density_entropy_and_charts_match_scipy(family, theta, reference):
    x, eta = reference.rvs(size=5, random_state=0), family.to_eta(theta)
    assert_allclose(family.log_prob(theta, x), reference.logpdf(x.T), rtol=1e-9)
    assert_allclose(family.negative_entropy(eta), -reference.entropy(), rtol=1e-8)
    assert_allclose(family.to_theta(eta), theta, rtol=1e-7)


@pytest.mark.parametrize(("family", "theta", "reference"), CASES)
def test_sample_distribution_matches_scipy(family, theta, reference):
    x, expected = family.sample(0, theta, 20_000), reference.rvs(size=20_000, random_state=0)
    if family == VON_MISES:
        assert np.abs(x).max() <= np.float32(np.pi)
        expected = np.angle(np.exp(1j * expected))
    assert x.dtype == np.float32 and (stats.ks_2samp(x, expected).pvalue > 1e-4).all()
    covariance = np.cov(np.asarray(family.statistics(expected), float).T)
    assert_allclose(family.fisher(theta), covariance, rtol=0.1, atol=0.03 * covariance.max())


@pytest.mark.parametrize("kappa", [0.1, 19.9, 20.1, 1e4])
def test_von_mises_fisher_matrix_is_accurate_in_float32(kappa):
    ratio = special.i1e(kappa) / special.i0e(kappa)
    expected = np.diag([1 - ratio / kappa - ratio**2, ratio / kappa])
    assert_allclose(VON_MISES.fisher([kappa, 0]), expected, rtol=1e-2)


def test_derivative_of_a_von_mises_sample_is_nan():
    assert np.isnan(jax.grad(lambda theta: VON_MISES.sample(0, theta))(np.ones(2))).all()


@pytest.mark.parametrize(
    ("family", "theta", "x"),
    [
        (GAMMA, [2, -0.5], [-1.0]),
        (BETA, [1, 2], [-0.1, 1.1]),
        (DIRICHLET, [1, 1, 1], [[0.5, 0.5, 0.5], [1.5, -0.25, -0.25]]),
    ],
)
def test_density_is_zero_outside_the_support(family, theta, x):
    assert (family.log_prob(theta, x) == -np.inf).all()


def test_samples_stay_inside_the_support_for_small_shapes():
    for family, theta in [(BETA, [-0.99, -0.99]), (GAMMA, [-0.99, -1])]:
        assert np.isfinite(family.statistics(family.sample(0, theta, 20_000))).all()


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (GAMMA.log_partition, [-1.5, -1]),
        (GAMMA.log_partition, [1, 1]),
        (BETA.log_partition, [-1.5, 1]),
        (DIRICHLET.log_partition, [1, 1, -2.5]),
        (VON_MISES.to_theta, [0.8, 0.7]),
    ],
)
def test_point_outside_the_domain_raises(function, point):
    with pytest.raises(ValueError, match="outside the family's domain"):
        function(point)
