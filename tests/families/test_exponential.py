import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import special, stats

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

GAMMA = ng.ExponentialFamily(
    statistics=lambda x: jnp.stack([jnp.log(x), x]),
    log_partition=lambda theta: gammaln(theta[0] + 1) - (theta[0] + 1) * jnp.log(-theta[1]),
)
HESSIAN = jax.jit(jax.hessian(GAMMA.negative_entropy))


@pytest.mark.float64
@pytest.mark.parametrize(("shape", "rate"), [(3.0, 2.0), (0.2, 50.0), (4000.0, 0.01)])
def test_legendre_solve_matches_the_gamma_in_closed_form(shape, rate):
    eta = [special.digamma(shape) - np.log(rate), shape / rate]
    fisher = [[special.polygamma(1, shape), 1 / rate], [1 / rate, shape / rate**2]]
    assert_allclose(GAMMA.to_theta(eta), [shape - 1, -rate], rtol=1e-8)
    entropy = stats.gamma(shape, scale=1 / rate).entropy()
    assert_allclose(GAMMA.negative_entropy(eta), -entropy, rtol=1e-8)
    hessian = HESSIAN(jnp.array(eta))
    assert_allclose(hessian, np.linalg.inv(fisher), rtol=1e-6)


def test_infeasible_eta_raises():
    # E[log x] < log E[x] for every distribution.
    with pytest.raises(ValueError, match="eta is outside"):
        GAMMA.to_theta([1.0, 1.0])


@pytest.mark.float64
def test_generic_products_and_solves_agree_with_the_matrix():
    family = ng.ExponentialFamily(lambda x: x, lambda theta: jnp.log1p(jnp.exp(theta).sum()))
    theta, eta, vector = np.log([0.4, 0.6]), np.array([0.2, 0.3]), np.array([1.0, -3.0])
    fisher = np.diag(eta) - np.outer(eta, eta)
    assert_allclose(family.fisher_product(theta, vector), fisher @ vector)
    assert_allclose(family.fisher_solve(theta, fisher @ vector), vector)
    assert_allclose(family.fisher_product(eta, fisher @ vector, "eta"), vector)
    assert_allclose(family.fisher_solve(eta, vector, "eta"), fisher @ vector)
    with pytest.raises(ValueError, match="vector must have shape"):
        family.fisher_product(theta, [1.0])


def test_log_prob_requires_the_base_measure():
    def make_beta(**options):  # with θ = (α, β), the base measure is 1/(x·(1 − x))
        return ng.ExponentialFamily(
            lambda x: jnp.log(jnp.stack([x, 1 - x])),
            lambda theta: gammaln(theta).sum() - gammaln(theta.sum()),
            **options,
        )

    with pytest.raises(ValueError, match="log_base=None"):
        make_beta().log_prob([2, 3], 0.3)
    family = make_beta(log_base=lambda x: -jnp.log(x * (1 - x)))
    assert_allclose(family.log_prob([2, 3], 0.3), stats.beta(2, 3).logpdf(0.3), rtol=1e-4)
    with pytest.raises(TypeError, match="log_base must be a function or a number, got 'none'"):
        make_beta(log_base="none")
