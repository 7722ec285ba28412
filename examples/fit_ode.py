"""Fit an epidemic model to noisy case counts. Its parameters span eight orders of magnitude."""

import diffrax
import jax
import jax.numpy as jnp

import natgrad_jax as ng

jax.config.update("jax_enable_x64", True)
DAYS = jnp.arange(0.0, 90.0, 3.0)
TRUE_PARAMETERS = {"transmission": 3e-7, "recovery": 0.1, "initial_cases": 40.0}


def simulate_infections(parameters):
    def vector_field(t, state, _):
        susceptible, infected_count = state
        infection_rate = parameters["transmission"] * susceptible * infected_count
        return -infection_rate, infection_rate - parameters["recovery"] * infected_count

    initial_state, save_at = (1e6, parameters["initial_cases"]), diffrax.SaveAt(ts=DAYS)
    term, solver = diffrax.ODETerm(vector_field), diffrax.Heun()
    return diffrax.diffeqsolve(term, solver, 0, DAYS[-1], 1.0, initial_state, saveat=save_at).ys[1]


def compute_loss(parameters, counts):
    """NaN where the simulated count is negative."""
    return jnp.mean(jnp.log(simulate_infections(parameters) / counts) ** 2)


noise = 0.1 * jax.random.normal(jax.random.key(0), DAYS.shape)
counts = simulate_infections(TRUE_PARAMETERS) * jnp.exp(noise)
x0 = {"transmission": 1e-6, "recovery": 0.5, "initial_cases": 5.0}

# A sigma like x0 gives each parameter its own units.
result = ng.minimize(compute_loss, x0, sigma=x0, args=(counts,), bounds=(0, None))

print(result.message)
for name, true_value in TRUE_PARAMETERS.items():
    print(f"{name:>13}: {result.x[name]:.3g} (true: {true_value:.3g})")
    assert abs(result.x[name] / true_value - 1) < 0.15
