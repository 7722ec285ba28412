"""The models and data of benchmarks/training.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree
from sklearn import datasets

import natgrad_jax as ng

PENALTY = 1e-3


class Task(NamedTuple):
    likelihood: ng.ExponentialFamily
    initial_params: Any
    model: Callable
    loss: Callable
    target: float


def init_mlp(sizes, key, dtype=float):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(key, (m, n), dtype) / m**0.5, jnp.zeros(n, dtype))
        for key, m, n in zip(keys, sizes, sizes[1:], strict=False)
    ]


def apply_mlp(layers, x, activation=jnp.tanh):
    for weights, bias in layers[:-1]:
        x = activation(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def standardize(x):
    return (x - x.mean(0)) / x.std(0)


def make_linear_task(likelihood, losses, x, y):
    """A penalised linear model, with its optimum from SciPy's exact trust-region method."""
    x, y = jnp.asarray(x), jnp.asarray(y)
    outputs = (likelihood.dim,) if likelihood.dim > 1 else ()
    initial_params = (jnp.zeros((x.shape[1], *outputs)), jnp.zeros(outputs))

    def model(params):
        return x @ params[0] + params[1]

    def loss(params):
        return losses(model(params), y).mean() + PENALTY / 2 * jnp.sum(params[0] ** 2)

    flat, unravel = ravel_pytree(initial_params)
    value = jax.jit(lambda flat: loss(unravel(flat)))
    derivatives = {"jac": jax.jit(jax.grad(value)), "hess": jax.jit(jax.hessian(value))}
    best = scipy.optimize.minimize(value, flat, method="trust-exact", tol=1e-9, **derivatives)
    return Task(likelihood, initial_params, model, loss, float(best.fun) + 1e-6)


def make_logistic_task(x, y):
    return make_linear_task(ng.Bernoulli(), optax.sigmoid_binary_cross_entropy, x, y)


def make_poisson_task(x, y):
    return make_linear_task(ng.Poisson(), lambda theta, y: jnp.exp(theta) - y * theta, x, y)


def make_softmax_task(x, y):
    losses = optax.softmax_cross_entropy_with_integer_labels
    return make_linear_task(ng.Categorical(y.max() + 1), losses, x, y)


def make_mlp_task(x, y):
    def model(params):
        return apply_mlp(params, x)

    def loss(params):
        return optax.l2_loss(model(params), y).mean()

    return Task(
        ng.UnitGaussian(), init_mlp([x.shape[1], 32, 32, 1], jax.random.key(0)), model, loss, 1e-6
    )


def list_full_batch_tasks():
    diabetes, progression = datasets.load_diabetes(return_X_y=True, scaled=False)
    pixels, digits = datasets.load_digits(return_X_y=True)
    yield (
        "Logistic, breast cancer",
        make_logistic_task(*datasets.load_breast_cancer(return_X_y=True)),
    )
    yield "Poisson, diabetes", make_poisson_task(diabetes, progression)
    yield "Poisson, diabetes, standardised", make_poisson_task(standardize(diabetes), progression)
    yield "Softmax, wine", make_softmax_task(*datasets.load_wine(return_X_y=True))
    yield "Softmax, digits", make_softmax_task(pixels, digits)
    x = jnp.linspace(-2, 2, 200)[:, None]
    yield "MLP, a curve", make_mlp_task(x, jnp.sin(3 * x) + x**2 / 4)
    x = jax.random.uniform(jax.random.key(1), (200, 2), minval=-1, maxval=1)
    yield "MLP, a surface", make_mlp_task(x, jnp.sin(3 * x[:, :1]) * jnp.cos(2 * x[:, 1:]))


def split_digits():
    """1,280 training and 517 test images, in float32."""
    pixels, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = jnp.asarray(pixels[order] / 16, jnp.float32), jnp.asarray(labels[order], jnp.int32)
    return (x[:1280], y[:1280]), (x[1280:], y[1280:])
