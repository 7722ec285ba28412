import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

LOGITS = np.array([0.3, -1.0, 2.0])
SCALARS = [
    (ng.Bernoulli(), stats.bernoulli(special.expit(0.7)).logpmf, special.expit(0.7), 0.2217128733),
    (ng.Poisson(), stats.poisson(np.exp(0.7)).logpmf, np.exp(0.7), np.exp(0.7)),
    (ng.UnitGaussian(), stats.norm(0.7).logpdf, 0.7, 1.0),
]


@pytest.mark.float64
@pytest.mark.parametrize(("family", "log_prob", "mean", "variance"), SCALARS)
def test_scalar_likelihood_matches_scipy(family, log_prob, mean, variance):
    outcomes = np.array([0, 1, 3, -1, 0.5])
    np.testing.assert_allclose(family.log_prob([0.7], outcomes), log_prob(outcomes))
    np.testing.assert_allclose(family.to_eta([0.7]), [mean])
    np.testing.assert_allclose(family.to_theta([mean]), [0.7])
    np.testing.assert_allclose(family.fisher([0.7]), [[variance]])
    samples = family.sample(0, [0.7], 20_000)
    assert abs(samples.mean() - mean) < 4 * np.sqrt(variance / samples.size)
    assert family == type(family)()


@pytest.mark.float64
def test_categorical_matches_the_softmax():
    family, p = ng.Categorical(3), special.softmax(LOGITS)
    np.testing.assert_allclose(family.log_prob(LOGITS, [0, 1, 2, 3]), [*np.log(p), -np.inf])
    np.testing.assert_allclose(family.to_theta(p), np.log(p))
    fisher, gradient = np.diag(p) - np.outer(p, p), jnp.array([1.0, -3.0, 2.0])
    np.testing.assert_allclose(family.fisher(LOGITS), fisher)
    np.testing.assert_allclose(fisher @ family.fisher_solve(LOGITS, gradient), gradient)
    np.testing.assert_allclose(np.bincount(family.sample(0, LOGITS, 20_000)) / 20_000, p, atol=0.01)
    assert family.contains(LOGITS)


@pytest.mark.parametrize(
    ("family", "eta"), [(ng.Bernoulli(), [1.5]), (ng.Poisson(), [-1]), (ng.Categorical(2), [1, 1])]
)
def test_infeasible_mean_raises(family, eta):
    with pytest.raises(ValueError, match="eta is outside"):
        family.to_theta(eta)
