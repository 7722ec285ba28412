import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.reference import cases

pytestmark = pytest.mark.unoptimized


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("gaussian"))
def test_reference_values(case):
    family = ng.Gaussian(case["n"])
    theta, eta = case["theta"], case["eta"]
    mean, cov = family.moments(theta)
    computed = {
        "mu": mean,
        "Sigma": cov,
        "theta": family.to_theta(eta),
        "eta": family.to_eta(family.from_moments(case["mu"], case["Sigma"])),
        "psi": family.log_partition(theta),
        "phi": family.negative_entropy(eta),
        "T_x": family.statistics(case["x"]),
        "log_density": family.log_prob(theta, case["x"]),
        "fisher_theta": family.fisher(theta),
        "fisher_eta": family.fisher(eta, "eta"),
        "fisher_mu_sigma": family.fisher(family.to_chart(theta, "mean_cov"), "mean_cov"),
        "kl": family.kl(theta, family.from_moments(case["mu2"], case["Sigma2"])),
    }
    for name, value in computed.items():
        assert_allclose(value, case[name], rtol=1e-8, atol=1e-10, err_msg=name)


def test_samples_have_the_expected_moments():
    family, mean, cov = ng.Gaussian(2), [1, -2], [[2, 0.6], [0.6, 0.5]]
    samples = family.sample(0, family.from_moments(mean, cov), 100_000)
    assert_allclose(samples.mean(0), mean, atol=0.02)
    assert_allclose(np.cov(samples.T), cov, atol=0.03)


@pytest.mark.float64
@pytest.mark.parametrize("chart", ng.Gaussian.charts)
def test_fisher_solve_inverts_the_fisher_matrix(chart):
    family = ng.Gaussian(2)
    point = family.to_chart(family.from_moments([1, -2], [[2, 0.6], [0.6, 0.5]]), chart)
    vector = np.arange(5.0)
    assert_allclose(
        family.fisher(point, chart) @ family.fisher_solve(point, vector, chart), vector, atol=1e-9
    )


def test_invalid_point_raises_or_is_nan():
    family = ng.Gaussian(1)
    for function in [family.log_partition, family.to_eta, family.fisher]:
        with pytest.raises(ValueError, match=r"theta .* positive definite"):
            function([0, 1])
        assert np.isnan(jax.jit(function)(jnp.array([0.0, 1.0]))).all()
    with pytest.raises(ValueError, match="cov must be symmetric"):
        ng.Gaussian(2).from_moments([0, 0], [[1, 0.5], [0, 1]])


@pytest.mark.float64
def test_dtype_follows_the_input():
    family = ng.Gaussian(1)
    assert family.fisher(family.to_eta(np.float32([1, -1])), "eta").dtype == np.float32
