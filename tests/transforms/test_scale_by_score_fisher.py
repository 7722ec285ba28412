import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(5, 8))
POINT, GRADIENT = RANDOM.normal(size=(2, 8)) / 3


def log_prob(w):
    return jnp.sin(FEATURES @ w)


def get_fisher_matrix():
    return np.cov((np.cos(FEATURES @ POINT)[:, None] * FEATURES).T, bias=True)


def update(optimizer, grads, params=POINT, log_prob_fn=log_prob):
    return optimizer.update(grads, optimizer.init(params), params, log_prob_fn=log_prob_fn)


@pytest.mark.parametrize("solver", ["parameter", "example", "cg"])
def test_it_solves_the_damped_covariance_of_the_scores(solver):
    natural, _ = update(ng.scale_by_score_fisher(0.05, None, solver=solver), GRADIENT)
    expected = np.linalg.solve(get_fisher_matrix() + 0.05 * np.eye(8), GRADIENT)
    np.testing.assert_allclose(natural, expected, atol=1e-3)


@pytest.mark.parametrize("scale", [0.0, 1e-3, 1.0, 1e30])
def test_the_kl_divergence_is_limited(scale):
    natural, state = update(ng.scale_by_score_fisher(0.05, 0.01), scale * GRADIENT)
    matrix = get_fisher_matrix() + 0.05 * np.eye(8)
    unlimited = scale**2 * GRADIENT @ np.linalg.solve(matrix, GRADIENT) / 2
    np.testing.assert_allclose(natural @ matrix @ natural / 2, min(unlimited, 0.01), rtol=1e-3)
    assert (state.shortened, state.skipped) == (unlimited > 0.01, 0)


def test_a_holomorphic_wave_function_gives_the_quantum_geometric_tensor():
    point, gradient = POINT + 0.5j * GRADIENT, GRADIENT - 1j * POINT
    scores = np.cos(FEATURES @ point)[:, None] * FEATURES
    scores -= scores.mean(0)
    expected = np.linalg.solve(scores.conj().T @ scores / 5 + 0.05 * np.eye(8), gradient)
    natural, _ = update(ng.scale_by_score_fisher(0.05, None), gradient, point)
    np.testing.assert_allclose(natural, expected, atol=1e-3)


def test_damping_below_the_rounding_error_still_gives_a_descent_direction():
    gradient = 1e6 * get_fisher_matrix() @ GRADIENT
    optimizer = ng.scale_by_score_fisher(1e-6, None)
    natural, _ = update(optimizer, gradient, log_prob_fn=lambda w: 1e3 * log_prob(w))
    np.testing.assert_allclose(natural @ gradient, GRADIENT @ gradient, rtol=0.1)


def test_a_softmax_policy_finds_the_best_action_from_a_saturated_start():
    rewards = jnp.array([0.0, 0.2, 1.0])
    optimizer = optax.chain(ng.scale_by_score_fisher(), optax.sgd(0.2))

    def take_step(carry, key):
        logits, state = carry
        actions = jax.random.categorical(key, logits, shape=(256,))
        advantages = rewards[actions] - rewards[actions].mean()
        log_prob_fn = lambda logits: jax.nn.log_softmax(logits)[actions]  # noqa: E731
        grads = jax.grad(lambda logits: -jnp.mean(advantages * log_prob_fn(logits)))(logits)
        updates, state = optimizer.update(grads, state, logits, log_prob_fn=log_prob_fn)
        return (logits + updates, state), None

    def train(keys):
        logits = jnp.array([0.0, 4.0, -1.0])
        return jax.lax.scan(take_step, (logits, optimizer.init(logits)), keys)[0][0]

    logits = jax.vmap(train)(jax.random.split(jax.random.key(0), (16, 80)))
    assert np.mean(jax.nn.softmax(logits)[:, 2] > 0.9) >= 0.9


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="damping must be a finite positive number, got 0"):
        ng.scale_by_score_fisher(0)
    with pytest.raises(ValueError, match="max_kl must be"):
        ng.scale_by_score_fisher(max_kl=-1)
    with pytest.raises(ValueError, match="each of at least 2 samples"):
        update(ng.scale_by_score_fisher(), GRADIENT, log_prob_fn=jnp.sum)
