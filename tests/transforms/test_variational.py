import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

PRECISION = np.array([[1.0, 0.6, 0.3], [0.6, 1.0, 0.5], [0.3, 0.5, 1.0]], np.float32)
MODE = np.array([1.0, -2.0, 0.5], np.float32)


def quadratic(w):
    return (w - MODE) @ PRECISION @ (w - MODE) / 2


def quartic(w):
    return jnp.sum(w**4) / 4


def train(optimizer, loss, mean, step_count):
    def take_step(_, carry):
        updates, state = optimizer.update(None, carry[1], carry[0], value_fn=loss)
        return carry[0] + updates, state

    mean, state = jax.lax.fori_loop(0, step_count, take_step, (mean, optimizer.init(mean)))
    return ng.posterior(state, mean)


@functools.partial(jax.jit, static_argnums=(0, 1))
def fit(covariance, loss, step_count, rate=None, data_size=1.0, prior_precision=0.0):
    settings = {"data_size": data_size, "prior_precision": prior_precision}
    optimizer = ng.variational(rate, covariance=covariance, **settings)
    return train(optimizer, loss, jnp.zeros(3), step_count)


@pytest.mark.float64
@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4, 1e8])
def test_the_defaults_recover_a_conjugate_posterior(size):
    precision = size * (PRECISION + 0.5 * np.eye(3))
    mean, scale = np.linalg.solve(precision, size * (PRECISION.astype(float) @ MODE)), size**-0.5

    full = fit("full", quadratic, 150, None, size, 0.5 * size)
    np.testing.assert_allclose(full.mean, mean, atol=1e-5 * scale)
    np.testing.assert_allclose(full.covariance, np.linalg.inv(precision), rtol=1e-4)

    diagonal = fit("diagonal", quadratic, 3000, None, size, 0.5 * size)
    np.testing.assert_allclose(diagonal.mean, mean, atol=0.15 * scale)
    np.testing.assert_allclose(diagonal.std, np.diag(precision) ** -0.5, rtol=0.1)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_it_maximises_the_elbo_where_there_is_no_laplace_approximation(covariance):
    # −ELBO = 3σ⁴/4 − log σ, minimal at σ⁴ = 1/3.
    posterior = fit(covariance, quartic, 20_000, 0.003)
    np.testing.assert_allclose(posterior.std, 3**-0.25, rtol=0.06)
    np.testing.assert_allclose(posterior.mean, 0, atol=0.1)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.float64
def test_the_covariance_stays_positive_definite_at_any_rate(covariance):
    for rate in (1.0, 10.0, 1e3, 1e9):
        posterior = fit(covariance, quartic, 300, rate)
        assert np.isfinite(posterior.mean).all()
        assert np.linalg.eigvalsh(posterior.covariance).min() > 0


def test_samples_have_the_posteriors_moments():
    posterior = fit("full", quadratic, 150, None, 1.0, 0.0)
    draws = posterior.sample(0, 20_000)
    np.testing.assert_allclose(draws.mean(0), MODE, atol=0.04)
    np.testing.assert_allclose(np.cov(draws.T), np.linalg.inv(PRECISION), atol=0.06)

    params = {"a": jnp.ones((2, 2), jnp.float32), "b": None}
    posterior = ng.posterior([ng.variational(data_size=1, init_std=0.5).init(params)], params)
    assert jax.tree.map(jax.typeof, posterior.sample(0)) == jax.tree.map(jax.typeof, params)
    np.testing.assert_allclose(
        posterior.sample(1, 20_000)["a"].std(0), posterior.std["a"], rtol=0.03
    )


@pytest.mark.parametrize(
    "setting",
    [{"covariance": "low"}, {"data_size": 0}, {"init_std": np.nan}, {"prior_precision": -1}],
)
def test_an_invalid_argument_raises(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        ng.variational(**{"data_size": 1} | setting)


def test_mismatched_or_excessive_sizes_raise():
    with pytest.raises(ValueError, match=r"GiB of memory.*'diagonal'"):
        ng.variational(data_size=1, covariance="full").init(np.zeros(200_000))
    with pytest.raises(ValueError, match="params has 2 entries, but the state covers 3"):
        ng.posterior(ng.variational(data_size=1).init(jnp.zeros(3)), jnp.zeros(2))
    with pytest.raises(ValueError, match="but holds 0"):
        ng.posterior(jnp.zeros(3), jnp.zeros(3))


@jax.jit
def fit_independent(std, mode, step_count):
    """The ratios of the fitted std to `std`, and the errors of the mean in std, for 8 keys."""

    def fit_one(key):
        optimizer = ng.variational(data_size=1, key=key)
        loss = lambda w: jnp.sum(((w - mode) / std) ** 2) / 2  # noqa: E731
        posterior = train(optimizer, loss, 0 * std, step_count)
        return posterior.std / std, (posterior.mean - mode) / std

    return jax.vmap(fit_one)(jax.random.split(jax.random.key(0), 8))


@pytest.mark.parametrize(("mode", "step_count"), [(1.0, 500), (1000.0, 3000)])
def test_each_std_of_an_independent_gaussian_is_recovered(mode, step_count):
    ratios, errors = fit_independent(np.geomspace(0.01, 3, 200), mode, step_count)
    assert ratios.min() > 0.5 and ratios.max() < 2
    assert np.abs(errors).max() < 1.5


def test_an_unused_parameter_without_a_prior_keeps_a_bounded_std():
    posterior = train(ng.variational(data_size=1), lambda w: w[0] ** 2, jnp.zeros(1000), 1000)
    np.testing.assert_allclose(posterior.std[0], 0.5**0.5, rtol=0.1)
    assert posterior.std.max() < 1


def test_data_size_is_required():
    with pytest.raises(TypeError, match="data_size"):
        ng.variational()
