"""Train a Flax digit classifier on minibatches with `ngd`: no learning rate to tune."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn import datasets, model_selection

import natgrad_jax as ng

pixels, labels = datasets.load_digits(return_X_y=True)
x, test_x, y, test_y = model_selection.train_test_split(
    pixels / 16, labels, train_size=1280, random_state=0
)

network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
params = jax.jit(network.init)(jax.random.key(0), x[:1])
optimizer = ng.ngd(ng.Categorical(10))
state = optimizer.init(params)


@jax.jit
def train_step(params, state, x, y):
    def logits(params):
        return network.apply(params, x)

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(logits(params), y).mean()

    grads = jax.grad(loss)(params)
    updates, state = optimizer.update(grads, state, params, model_fn=logits, value_fn=loss)
    return optax.apply_updates(params, updates), state


for epoch in range(5):
    for batch in np.random.default_rng(epoch).permutation(len(x)).reshape(-1, 128):
        params, state = train_step(params, state, x[batch], y[batch])
    accuracy = np.mean(np.argmax(network.apply(params, test_x), axis=1) == test_y)
    print(f"epoch {epoch + 1}: test accuracy {accuracy:.3f}")

assert accuracy > 0.95
