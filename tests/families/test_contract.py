"""The optimized implementations equal the generic ones, and the geometric identities hold."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.models import CHAIN, CYCLE, SPINS, TOY, random_theta

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

CONTINUOUS = [ng.Product(ng.Gamma(), ng.Beta(), ng.Dirichlet(3), ng.VonMises())]
FAMILIES = [ng.Gaussian(2), ng.Gaussian(2, []), CHAIN, CYCLE, TOY, SPINS, ng.Binary(2)]


def sample_theta(family, rng):
    return -rng.uniform(0.3, 0.7, family.dim) if family in CONTINUOUS else random_theta(family, rng)


def make_reference_log_partition(family):
    """ψ from its definition, sharing no code with the optimized implementations."""
    if not isinstance(family, ng.Gaussian):
        return lambda theta: jax.nn.logsumexp(family.table @ theta)

    def psi(theta):
        linear, quadratic = family.unflatten(theta)
        factor = jax.numpy.linalg.cholesky(-quadratic / np.pi)
        linear_term = linear @ jax.numpy.linalg.solve(quadratic, linear) / 4
        return -linear_term - jax.numpy.log(factor.diagonal()).sum()

    return psi


def evaluate_optimized(family, theta, vector):
    results = {"psi": family.log_partition(theta), "eta": family.to_eta(theta)}
    for chart in family.charts:
        point = family.to_chart(theta, chart)
        results[chart, "back"] = family.from_chart(point, chart)
        results[chart, "fisher"] = family.fisher(point, chart)
        results[chart, "product"] = family.fisher_product(point, vector, chart)
        results[chart, "solve"] = family.fisher_solve(point, vector, chart)
    return {str(name): value for name, value in results.items()}


def evaluate_generic(family, theta):
    generic = ng.ExponentialFamily(family.statistics, make_reference_log_partition(family))
    jacobians = [jax.jacfwd(family.to_chart)(theta, chart) for chart in family.charts]
    return generic.log_partition(theta), generic.to_eta(theta), generic.fisher(theta), jacobians


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_optimized_implementations_equal_the_generic_ones(family):
    rng = np.random.default_rng(0)
    theta, vector = random_theta(family, rng), rng.normal(size=family.dim)
    psi, eta, fisher_theta, jacobians = jax.jit(evaluate_generic, static_argnums=0)(family, theta)
    expected = {"psi": psi, "eta": eta}
    for chart, jacobian in zip(family.charts, np.array(jacobians), strict=True):
        inverse = jacobian @ np.linalg.solve(fisher_theta, jacobian.T)
        expected[chart, "back"], expected[chart, "fisher"] = theta, np.linalg.inv(inverse)
        expected[chart, "product"] = np.linalg.solve(inverse, vector)
        expected[chart, "solve"] = inverse @ vector
    optimized = jax.jit(evaluate_optimized, static_argnums=0)(family, theta, vector)
    for name, value in expected.items():
        assert_allclose(optimized[str(name)], value, rtol=1e-8, atol=1e-10, err_msg=str(name))


def make_random_family(seed):
    rng = np.random.default_rng(seed)
    if seed % 3 == 0:
        return ng.Finite(rng.normal(size=(9, 4)) * [0.1, 1, 1, 5] + 3)
    if seed % 3 == 1:
        return ng.Binary(5, [rng.permutation(5)[: rng.integers(2, 6)] for _ in range(6)])
    return ng.Gaussian(5, rng.permutation(list(itertools.combinations(range(5), 2)))[:7])


@pytest.mark.parametrize("family", [*map(make_random_family, range(3)), *CONTINUOUS], ids=repr)
def test_charts_round_trip_and_the_hessians_are_inverse(family):
    rng = np.random.default_rng(0)

    @jax.jit
    def compute_identities(theta):
        eta = family.to_eta(theta)
        return family.to_theta(eta), family.fisher(eta, "eta") @ family.fisher(theta)

    for _ in range(50):
        theta = sample_theta(family, rng)
        back, product = compute_identities(theta)
        assert_allclose(back, theta, rtol=1e-7, atol=1e-7)
        assert_allclose(product, np.eye(family.dim), atol=1e-6)


@pytest.mark.parametrize("family", [CYCLE, TOY, SPINS, ng.Binary(2)], ids=repr)
def test_samples_have_the_expected_moments_and_dtype(family):
    theta = random_theta(family, np.random.default_rng(2))
    statistics = family.statistics(family.sample(0, theta, 50_000))
    error = np.sqrt(np.diag(family.fisher(theta)) / 50_000)
    assert (np.abs(statistics.mean(0) - family.to_eta(theta)) < 4 * error).all()
    assert_allclose(family.fisher(theta, key=0, samples=50_000), family.fisher(theta), atol=0.15)
    single = jax.ShapeDtypeStruct(theta.shape, np.float32)
    results = jax.eval_shape(lambda x: evaluate_optimized(family, x, x), single)
    assert {result.dtype for result in results.values()} == {np.dtype(np.float32)}
