"""`scale_by_score_fisher` on an Ising ring. Run as `python -m benchmarks.training_score_fisher`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import natgrad_jax as ng
from benchmarks.report import write_table
from examples import variational_monte_carlo as ising

STEP_COUNT, SEED_COUNT = 300, 3


def make_reconfiguration(rate, shift):
    """Stochastic reconfiguration as it is usually written, with S = Cov(∇ log ψ)."""

    def update(grads, state, params, *, spins, **extras):
        scores = jax.vmap(lambda s: ravel_pytree(jax.grad(ising.compute_log_psi)(params, s))[0])(
            spins
        )
        gradient, unravel = ravel_pytree(grads)
        matrix = jnp.cov(scores.T, bias=True) + shift * jnp.eye(len(gradient))
        return unravel(-rate * jnp.linalg.solve(matrix, gradient)), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def make_score_fisher(rate):
    return optax.chain(ng.scale_by_score_fisher(), optax.sgd(rate))


@functools.partial(jax.jit, static_argnums=0)
def compute_error(make_optimizer, settings, seed):
    init_key, key = jax.random.split(jax.random.key(seed))
    params = ising.train(make_optimizer(*settings), ising.init_params(init_key), key, STEP_COUNT)
    return jnp.nan_to_num(ising.compute_energy_error(params), nan=np.inf)


def get_median_error(make_optimizer, settings):
    return np.median([compute_error(make_optimizer, settings, seed) for seed in range(SEED_COUNT)])


def main():
    grid = itertools.product((0.0125, 0.025, 0.05), (1e-5, 1e-4, 1e-3))
    errors = {settings: get_median_error(make_reconfiguration, settings) for settings in grid}
    best = min(errors, key=errors.get)
    rows = [(f"Hand-written, shift {best[1]:g}", best[0], f"{errors[best]:.1e}", "")]
    for rate in (0.05, 0.1, 0.2):
        error = get_median_error(make_score_fisher, (rate,))
        rows.append(
            ("`scale_by_score_fisher`", rate, f"{error:.1e}", f"{error / errors[best]:.1f}×")
        )
    write_table("training-score-fisher", ["Optimizer", "Rate", "Energy error", "Ratio"], rows)


if __name__ == "__main__":
    main()
