"""Solve u″ = −π²·sin(πx) with u(0) = u(1) = 0 by a physics-informed neural network.

`kronecker` trains on resampled points, and `ngd` then refines the result on a fixed grid.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import natgrad_jax as ng

network = nn.Sequential([nn.Dense(16), jnp.tanh, nn.Dense(16), jnp.tanh, nn.Dense(1)])
grid = np.linspace(0, 1, 100, dtype=np.float32)[:, None]


def differentiate(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def compute_residuals(params, x):
    def u(x):
        return network.apply(params, x)

    interior = differentiate(differentiate(u))(x) + np.pi**2 * jnp.sin(np.pi * x)
    return interior, u(grid[[0, -1]])


def compute_loss(params, x):
    interior, boundary = compute_residuals(params, x)
    return jnp.mean(interior**2) + 100 * jnp.mean(boundary**2)


def train(optimizer, params, batches):
    def take_step(carry, x):
        params, state = carry
        grads = jax.grad(compute_loss)(params, x)
        updates, state = optimizer.update(
            grads, state, params, model_fn=compute_residuals, value_fn=compute_loss, x=x
        )
        return (optax.apply_updates(params, updates), state), None

    params = jax.lax.scan(take_step, (params, optimizer.init(params)), batches)[0][0]
    error = jnp.abs(network.apply(params, grid) - np.sin(np.pi * grid)).max()
    print(f"largest error after {len(batches)} steps: {error:.1e}")
    return params, error


params = jax.jit(network.init)(jax.random.key(0), grid)
batches = jax.random.uniform(jax.random.key(1), (500, 64, 1))
params, _ = train(ng.kronecker(optax.linear_schedule(0.01, 0, 500)), params, batches)
params, error = train(ng.ngd(ng.UnitGaussian()), params, np.tile(grid, (40, 1, 1)))
assert error < 1e-4
