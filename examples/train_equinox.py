"""Fit an Equinox network with a Poisson likelihood to the diabetes data, on the full batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
from sklearn import datasets, metrics, model_selection, preprocessing

import natgrad_jax as ng

features, progression = datasets.load_diabetes(return_X_y=True)
x, test_x, y, test_y = model_selection.train_test_split(
    preprocessing.scale(features), progression, random_state=1
)

network = eqx.nn.MLP(10, "scalar", 8, depth=1, activation=jnp.tanh, key=jax.random.key(0))
params, static = eqx.partition(
    network, eqx.is_inexact_array
)  # `params` has None for the other leaves


def compute_log_rates(params, x=x):
    return jax.vmap(eqx.combine(params, static))(x)


def loss(params):
    theta = compute_log_rates(params)
    penalty = sum(jnp.sum(layer.weight**2) for layer in params.layers)
    return jnp.mean(jnp.exp(theta) - y * theta) + penalty


optimizer = ng.ngd(ng.Poisson())
state = optimizer.init(params)


@jax.jit
def train_step(params, state):
    grads = jax.grad(loss)(params)
    updates, state = optimizer.update(
        grads, state, params, model_fn=compute_log_rates, value_fn=loss
    )
    return eqx.apply_updates(params, updates), state


for _ in range(50):
    params, state = train_step(params, state)

explained = metrics.d2_tweedie_score(test_y, jnp.exp(compute_log_rates(params, test_x)), power=1)
print(f"fraction of the test deviance explained: {explained:.2f}")
assert explained > 0.35
