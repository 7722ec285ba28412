"""Bayesian logistic regression on two breast-cancer features. Writes uncertainty.png."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn import datasets, preprocessing

import natgrad_jax as ng

data = datasets.load_breast_cancer()
x, y = preprocessing.scale(data.data[::8, :2]), data.target[::8]  # few points, so a wide posterior


def logits(params, x):
    return x @ params["weights"] + params["bias"]


def loss(params):
    return optax.sigmoid_binary_cross_entropy(logits(params, x), y).mean()


optimizer = ng.variational(covariance="full", data_size=len(x), prior_precision=0.1)
params = {"weights": jnp.zeros(2), "bias": jnp.zeros(())}
state = optimizer.init(params)


@jax.jit
def train_step(params, state):
    updates, state = optimizer.update(None, state, params, value_fn=loss)
    return optax.apply_updates(params, updates), state


for _ in range(200):
    params, state = train_step(params, state)

posterior = ng.posterior(state, params)
print("weights:", posterior.mean["weights"], "±", posterior.std["weights"])

axis = np.linspace(-4, 4, 81)
grid = np.stack(np.meshgrid(axis, axis), axis=-1)
benign = jax.nn.sigmoid(jax.vmap(logits, (0, None))(posterior.sample(0, 500), grid))
predictive_std = np.std(np.asarray(benign), axis=0)

figure = Figure(layout="constrained")
axes = figure.subplots()
figure.colorbar(axes.contourf(axis, axis, predictive_std, cmap="Greys"), label="std of P(benign)")
axes.scatter(*x.T, c=y, cmap="coolwarm_r")
axes.set(xlabel=data.feature_names[0], ylabel=data.feature_names[1])
figure.savefig("uncertainty.png")

# Along the boundary, the predictive std is larger far from the data.
assert predictive_std[[0, -1]].max(axis=1).min() > 1.5 * predictive_std[40].max()
