"""Find the ground state of a transverse-field Ising ring by stochastic reconfiguration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import natgrad_jax as ng

SPIN_COUNT, SAMPLE_COUNT = 10, 512
CONFIGURATIONS = jnp.array(list(itertools.product([-1.0, 1.0], repeat=SPIN_COUNT)))
EXACT_ENERGY = -2 / np.sin(np.pi / (2 * SPIN_COUNT))  # of H = −Σ ZᵢZᵢ₊₁ − Σ Xᵢ


def compute_log_psi(params, spins):
    """A restricted Boltzmann machine."""
    activations = spins @ params["weights"] + params["bias"]
    return jnp.logaddexp(activations, -activations).sum(-1)


def compute_local_energies(params, spins):
    flipped = spins[:, None] * (1 - 2 * jnp.eye(SPIN_COUNT))
    ratios = jnp.exp(compute_log_psi(params, flipped) - compute_log_psi(params, spins)[:, None])
    return -jnp.sum(spins * jnp.roll(spins, 1, axis=1), axis=1) - ratios.sum(1)


def compute_log_prob(params, spins):
    return 2 * compute_log_psi(params, spins)


def sample_gradient(params, key):
    """Samples of |ψ|², and the gradient of the energy. A larger system needs a Markov chain."""
    probabilities = jax.nn.softmax(compute_log_prob(params, CONFIGURATIONS))
    spins = jax.random.choice(key, CONFIGURATIONS, (SAMPLE_COUNT,), p=probabilities)
    energies = compute_local_energies(params, spins)
    deviations = energies - energies.mean()
    return spins, jax.grad(lambda p: jnp.mean(deviations * compute_log_prob(p, spins)))(params)


def compute_energy_error(params):
    probabilities = jax.nn.softmax(compute_log_prob(params, CONFIGURATIONS))
    return 1 - probabilities @ compute_local_energies(params, CONFIGURATIONS) / EXACT_ENERGY


def init_params(key):
    return {"weights": 0.05 * jax.random.normal(key, (SPIN_COUNT, 10)), "bias": jnp.zeros(10)}


def train(optimizer, params, key, step_count):
    def take_step(carry, key):
        params, state = carry
        spins, grads = sample_gradient(params, key)
        updates, state = optimizer.update(
            grads, state, params, log_prob_fn=compute_log_prob, spins=spins
        )
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(key, step_count)
    return jax.lax.scan(take_step, (params, optimizer.init(params)), keys)[0][0]


if __name__ == "__main__":
    optimizer = optax.chain(ng.scale_by_score_fisher(), optax.sgd(0.1))
    params = train(optimizer, init_params(jax.random.key(0)), jax.random.key(1), 150)
    error = compute_energy_error(params)
    print(f"relative error of the energy: {error:.1e}")
    assert error < 1e-3
