"""Each closed-form update is the natural gradient that autodiff gives on the Gaussian family."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import natgrad_jax as ng
from natgrad_jax.methods.base import Feedback
from natgrad_jax.methods.weights import compute_log_weights, compute_utilities

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

N, RATE = 3, 1e-7
MEAN = np.array([0.5, -1.0, 2.0])
FACTOR = np.array([[1.0, 0.3, -0.2], [0.1, 0.6, 0.4], [0.0, -0.5, 1.5]])


@jax.jit
def take_step(method):
    state = method.init(jnp.asarray(MEAN), jnp.diag(FACTOR))
    state = state if method.diagonal else state._replace(factor=jnp.asarray(FACTOR))
    points, sample = method.ask(state, jax.random.key(1))
    values = jnp.sin(points).sum(axis=1)
    feedback = Feedback(values, points, jnp.zeros((len(points), 0)), None, jnp.int32(0))
    return state, points, values.argsort().argsort(), method.tell(state, sample, feedback)


def get_covariance(state):
    factor = np.diag(state.factor) if state.factor.ndim == 1 else np.asarray(state.factor)
    return factor.T @ factor


def compute_natural_gradient(family, state, points, weights):
    """Of the weighted log-likelihood, as changes of the mean and of the covariance."""
    theta = family.from_moments(state.mean, get_covariance(state))
    scores = jax.grad(lambda t: weights @ jax.vmap(family.log_prob, (None, 0))(t, points))(theta)
    direction = jnp.linalg.solve(jax.hessian(family.log_partition)(theta), scores)
    return jax.jvp(family.moments, (theta,), (direction,))[1]


@pytest.mark.parametrize("popsize", [2, 4, 7])
@pytest.mark.parametrize("diagonal", [False, True])
def test_nes_step_is_natural_gradient(diagonal, popsize):
    rates = {"popsize": popsize, "mean_rate": RATE, "sigma_rate": RATE}
    method = ng.snes(**rates) if diagonal else ng.xnes(shape_rate=RATE, **rates)
    before, points, ranks, after = take_step(method)
    family = ng.Gaussian(N, [] if diagonal else None)
    mean, cov = compute_natural_gradient(family, before, points, compute_utilities(popsize)[ranks])
    np.testing.assert_allclose((after.mean - before.mean) / RATE, mean, atol=1e-6)
    np.testing.assert_allclose(
        (get_covariance(after) - get_covariance(before)) / RATE, cov, atol=1e-6
    )


@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_cma_step_is_natural_gradient(kind):
    method = ng.cma(kind, mean_rate=RATE, rank_mu_rate=RATE, rank_one_rate=0, sigma_rate=0)
    before, points, ranks, after = take_step(method)
    family, weights = (
        ng.Gaussian(N, [] if kind == "diagonal" else None),
        compute_log_weights(7)[ranks],
    )
    better, worse = np.maximum(weights, 0), np.minimum(weights, 0)
    mean, _ = compute_natural_gradient(family, before, points, better)
    np.testing.assert_allclose((after.mean - before.mean) / RATE, mean, atol=1e-6)

    # Active CMA scales each negative weight by n over the squared Mahalanobis norm of its step.
    steps = points - before.mean
    normalized = (
        worse * N / (steps * np.linalg.solve(get_covariance(before), steps.T).T).sum(axis=1)
    )
    _, cov = compute_natural_gradient(family, before, points, better + normalized)
    cov += (normalized - worse).sum() * get_covariance(before)
    np.testing.assert_allclose(
        (get_covariance(after) - get_covariance(before)) / RATE, cov, atol=1e-6
    )


@pytest.mark.parametrize("popsize", [4, 7])
def test_xnes_factor_update_is_matrix_exponential(popsize):
    before, points, ranks, after = take_step(
        ng.xnes(popsize=popsize, sigma_rate=0.4, shape_rate=0.2)
    )
    z = np.linalg.solve(FACTOR.T, (points - before.mean).T).T
    gradient = (z.T * compute_utilities(popsize)[ranks]) @ z
    exponent = 0.2 * gradient + (0.4 - 0.2) * np.trace(gradient) / N * np.eye(N)
    np.testing.assert_allclose(after.factor, scipy.linalg.expm(exponent / 2) @ FACTOR, atol=1e-4)


@pytest.mark.parametrize(
    "method",
    [
        ng.xnes(sigma_rate=1e6, shape_rate=1e6),
        ng.snes(sigma_rate=1e6),
        ng.cma(sigma_rate=1e6, rank_mu_rate=1e6, rank_one_rate=0.1),
    ],
)
def test_covariance_stays_nonsingular_at_any_rate(method):
    assert 1e-4 < np.linalg.eigvalsh(get_covariance(take_step(method)[-1])).min() < 1e4


def test_schedule_receives_generation_index():
    def schedule(count):
        return 1.0 * (count < 3)

    method = ng.snes(mean_rate=schedule)
    means = ng.minimize(jnp.sum, np.zeros(2), method=method, steps=6, history=True).history.mean
    assert np.diff(means, axis=0).any(axis=1).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("make_method", "name"),
    [
        (lambda: ng.cma("sparse"), "covariance"),
        (lambda: ng.cma(popsize=1), "popsize"),
        (lambda: ng.xnes(popsize=2.5), "popsize"),
        (lambda: ng.snes(sigma_rate=-1), "sigma_rate"),
        (lambda: ng.cma(mean_rate="fast"), "mean_rate"),
        (lambda: ng.cma(rank_mu_rate=np.nan), "rank_mu_rate"),
    ],
)
def test_invalid_setting_is_named(make_method, name):
    with pytest.raises(ValueError, match=name):
        make_method()


def test_methods_are_immutable_and_hashable():
    assert len({ng.cma(popsize=8), ng.cma(popsize=8), ng.cma(popsize=16)}) == 2
    with pytest.raises(AttributeError):
        ng.cma().popsize = 3
