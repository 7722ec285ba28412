import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax.methods.base import Feedback
from tests.models import CHAIN, CYCLE, SPINS

pytestmark = pytest.mark.unoptimized


def make_binary_chain(n):
    return ng.Binary(n, itertools.pairwise(range(n)))


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def run_generation(method, state, key, f):
    points, sample = method.ask(state, key)
    values = jax.vmap(f)(points)
    feedback = Feedback(values, points, jnp.zeros((len(values), 0)), None, 0)
    return method.tell(state, sample, feedback), points, values


@pytest.mark.parametrize("chart", ng.Gaussian.charts)
@pytest.mark.float64
def test_graph_step_equals_natural_gradient_step_in_chart(chart):
    mean, scale = jnp.array([1.0, -2, 0.5]), jnp.array([0.5, 1, 2])
    method = ng.sr(CHAIN, chart, learning_rate=0.1)
    take_step = jax.jit(
        lambda: run_generation(method, method.init(mean, scale), jax.random.key(0), rosenbrock)
    )
    state, points, values = jax.device_get(take_step())

    log_weights = np.maximum(np.log((len(values) + 1) / 2 / (1 + values.argsort().argsort())), 0)
    theta = CHAIN.from_moments(mean, np.diag(scale**2))
    slope = np.linalg.solve(
        CHAIN.fisher(theta),
        (log_weights / log_weights.sum() - 1 / len(log_weights)) @ CHAIN.statistics(points),
    )
    chart_points = [CHAIN.to_chart(theta + h * slope, chart) for h in (0, 1e-6, -1e-6)]
    expected_theta = CHAIN.from_chart(
        chart_points[0] + 0.1 * (chart_points[1] - chart_points[2]) / 2e-6, chart
    )
    mean, cov = CHAIN.moments(expected_theta)
    assert_allclose([state.mean, state.scale**2], [mean, np.diag(cov)], rtol=1e-6)


def test_graph_precision_stays_positive_definite_at_any_rate():
    method = ng.sr(CYCLE, learning_rate=100)

    def take_step(state, key):
        state, *_ = run_generation(method, state, key, lambda x: jnp.var(x))
        return state, state.precision

    start = method.init(jnp.zeros(4, jnp.float32), jnp.ones(4, jnp.float32))
    _, precisions = jax.lax.scan(take_step, start, jax.random.split(jax.random.key(0), 300))
    _, matrices = jax.vmap(CYCLE.unflatten)(np.pad(precisions, [(0, 0), (4, 0)]))
    assert np.linalg.eigvalsh(matrices).min() > 0
    assert np.diff(precisions, axis=0).any(axis=1).all()  # no step was rejected


@pytest.mark.float64
def test_eta_chart_solves_rosenbrock():
    family = ng.Gaussian(6, itertools.pairwise(range(6)))
    assert_allclose(ng.minimize(rosenbrock, np.zeros(6), method=ng.sr(family, "eta")).x, 1)


def test_diagonal_family_supports_bounds_in_float32():
    method = ng.sr(ng.Gaussian(3, []))
    x0, optimum = np.zeros(3, np.float32), np.float32([0.5, -3, 3])
    result = ng.minimize(lambda x: jnp.sum((x - optimum) ** 2), x0, method=method, bounds=(-1, 1))
    assert_allclose(result.x, [0.5, -1, 1], atol=2e-3)


def test_finite_family_finds_best_state():
    values = jnp.asarray(np.random.default_rng(0).normal(size=20))
    for key in range(5):
        method = ng.sr(ng.Finite.saturated(20))
        result = ng.minimize(values.take, 0, method=method, key=key)
        assert (result.x, result.status) == (values.argmin(), ng.Status.CONVERGED)


def test_eta_chart_concentrates_binary_family_on_optimum():
    def f(x):
        return x[0] * x[1] + x[0] * x[1] * x[2] + 0.5 * x[0]

    result = ng.minimize(f, [1, 1, 1], method=ng.sr(SPINS, "eta"))
    assert result.x.tolist() == [-1, 1, 1]
    assert_allclose(result.mean, result.x, atol=0.3)


@pytest.mark.parametrize("chart", ["theta", "eta"])
def test_independent_binary_family_solves_1000_variables(chart):
    optimum = np.random.default_rng(0).choice([-1.0, 1.0], 1000)
    method = ng.sr(ng.Binary(1000), chart)
    result = ng.minimize(lambda x: -optimum @ x, np.ones(1000), method=method, target=-1000)
    assert result.status == ng.Status.TARGET
    assert result.nfev < 50_000


@pytest.mark.float64
def test_gibbs_chains_converge_to_ground_state():
    rng = np.random.default_rng(0)
    couplings = rng.uniform(0.1, 1, 99) * rng.choice([-1, 1], 99)
    result = ng.minimize(
        lambda x: couplings @ (x[1:] * x[:-1]), np.ones(100), method=ng.sr(make_binary_chain(100))
    )
    assert result.status == ng.Status.CONVERGED
    assert (np.abs(result.x) == 1).all()
    assert_allclose(result.fun, -np.abs(couplings).sum())


@pytest.mark.float64
def test_small_sigma_biases_initial_distribution_toward_x0():
    method = ng.sr(ng.Binary(2))
    state = method.init(jnp.array([-1.0, 1.0]), jnp.array([0.6, 1.0]))
    assert_allclose([method.mean(state), method.scale(state)], [[-0.8, 0], [0.6, 1]])


def test_generic_family_starts_from_x0_on_boundary():
    result = ng.minimize(lambda x: jnp.array([1, 0, 2.0])[x], 0, method=ng.sr(ng.Categorical(3)))
    assert result.x == 1


def test_invalid_chart_size_or_feature_raises():
    with pytest.raises(ValueError, match='chart must be "theta"'):
        ng.sr(make_binary_chain(1000), "eta")
    with pytest.raises(ValueError, match="chart must be one of"):
        ng.sr(SPINS, "mean_cov")
    for family in [SPINS, CHAIN, ng.Gaussian(3)]:
        with pytest.raises(ValueError, match="x0 has 2 entries"):
            ng.minimize(jnp.sum, [1.0, 1.0], method=ng.sr(family))
    with pytest.raises(ValueError, match="noisy does not work"):
        ng.minimize(jnp.sum, np.ones(3), method=ng.sr(SPINS), noisy=True)
