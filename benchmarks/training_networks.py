"""The minibatch tasks of benchmarks/training_kronecker.py. None needs a download."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

from benchmarks.training_tasks import apply_mlp, init_mlp


class NetworkTask(NamedTuple):
    init: Callable[[jax.Array], Any]  # key ↦ parameters
    loss: Callable[[Any, Any, jax.Array], jax.Array]  # (parameters, data, key) ↦ minibatch loss
    evaluate: Callable[[Any, Any], jax.Array]  # (parameters, data) ↦ the reported loss
    data: Any
    step_count: int


def average_batches(loss, params, data, batch_count=8):
    """The mean `loss` over fixed batches, whose keys no training run uses."""
    keys = jax.random.split(jax.random.key(2**31 - 1), batch_count)
    return jax.lax.map(lambda key: loss(params, data, key), keys).mean()


def make_autoencoder(images, encoder_sizes, batch_size, step_count):
    """A tanh autoencoder. The loss is the summed squared error of an image."""
    sizes = [images.shape[1], *encoder_sizes]

    def loss(params, images, key):
        batch = images[jax.random.randint(key, (batch_size,), 0, len(images))]
        return jnp.square(apply_mlp(params, batch) - batch).sum(1).mean()

    init = functools.partial(init_mlp, sizes + sizes[-2::-1])
    evaluate = functools.partial(average_batches, loss)
    return NetworkTask(init, loss, evaluate, jnp.asarray(images, jnp.float32), step_count)


def draw_curves(count, side=12):
    """Images of random quadratic Bézier curves, which have six degrees of freedom."""
    control_points = np.random.default_rng(0).uniform(1, side - 2, (count, 3, 2))
    t = np.linspace(0, 1, 16)[:, None]
    points = np.hstack([(1 - t) ** 2, 2 * t * (1 - t), t**2]) @ control_points
    profiles = np.exp(-((points[..., None] - np.arange(side)) ** 2)).astype(np.float32)
    return np.tanh(profiles[:, :, 0].mT @ profiles[:, :, 1] / 2).reshape(count, -1)


def make_pinn(operator, solution, hidden_sizes, step_count, batch_size=128):
    """Solve operator(u) = operator(solution) on the unit square, with u given on its boundary.

    Every step draws new points. The reported loss is the RMS error of u on a grid.
    """

    def get_error(params, points):
        return apply_mlp(params, 2 * points - 1)[:, 0] - solution(*points.T)

    def loss(params, data, key):
        points = jax.random.uniform(key, (batch_size, 2), jnp.float32)
        x, y = points[: batch_size // 4].T
        boundary = jnp.vstack([jnp.stack([x, y.round()], 1), jnp.stack([x.round(), y], 1)])
        error = functools.partial(get_error, params)
        return jnp.mean(operator(error, points) ** 2) + 100 * jnp.mean(error(boundary) ** 2)

    grid = jnp.asarray(np.mgrid[0:1:32j, 0:1:32j].reshape(2, -1).T, jnp.float32)
    return NetworkTask(
        functools.partial(init_mlp, [2, *hidden_sizes, 1]),
        loss,
        lambda params, grid: jnp.sqrt(jnp.mean(get_error(params, grid) ** 2)),
        grid,
        step_count,
    )


def differentiate(u, axis):
    return lambda points: jax.jvp(u, (points,), (jnp.zeros_like(points).at[:, axis].set(1),))[1]


def apply_laplacian(u, points):
    return sum(differentiate(differentiate(u, axis), axis)(points) for axis in range(2))


def apply_advection_diffusion(u, points):
    du_dx = differentiate(u, 0)
    return differentiate(u, 1)(points) + du_dx(points) - 0.1 * differentiate(du_dx, 0)(points)


class Transformer(nn.Module):
    """A causal pre-norm transformer over bytes."""

    width: int
    depth: int
    head_count: int

    @nn.compact
    def __call__(self, tokens):
        positions = jnp.arange(tokens.shape[1])
        x = nn.Embed(256, self.width)(tokens) + nn.Embed(len(positions), self.width)(positions)
        dense = functools.partial(nn.Dense, use_bias=False)
        for _ in range(self.depth):
            normalized, shape = nn.RMSNorm()(x), (*tokens.shape, self.head_count, -1)
            q, k, v = (dense(self.width)(normalized).reshape(shape) for _ in range(3))
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += dense(self.width)(attended.reshape(x.shape))
            x += dense(self.width)(nn.relu(dense(4 * self.width)(nn.RMSNorm()(x))))
        return dense(256, name="head")(nn.RMSNorm()(x))


def make_language_model(text, model, batch_size, length, step_count):
    """Next-byte prediction. Every tenth block of 1,024 bytes is held out for the reported loss."""
    blocks = np.frombuffer(text, np.uint8)[: len(text) // 1024 * 1024].reshape(-1, 1024)
    is_held_out = np.arange(len(blocks)) % 10 == 0

    def compute_loss(params, tokens, key):
        starts = jax.random.randint(key, (batch_size, 1), 0, len(tokens) - length)
        batch = tokens[starts + jnp.arange(length + 1)].astype(jnp.int32)
        logits = model.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    return NetworkTask(
        lambda key: model.init(key, jnp.zeros((1, length), jnp.int32)),
        lambda params, data, key: compute_loss(params, data[0], key),
        lambda params, data: average_batches(compute_loss, params, data[1], 24),
        (jnp.asarray(blocks[~is_held_out].ravel()), jnp.asarray(blocks[is_held_out].ravel())),
        step_count,
    )


def read_sources(*packages):
    """The Python source files of installed packages, concatenated."""
    roots = [Path(importlib.util.find_spec(package).origin).parent for package in packages]
    return b"".join(path.read_bytes() for root in roots for path in sorted(root.rglob("*.py")))


class Conv(nn.Module):
    """A 3×3 convolution as a product with patches. On a CPU, `nn.Conv` would dominate the time."""

    features: int
    stride: int

    @nn.compact
    def __call__(self, x):
        padded, side = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), x.shape[1]
        windows = [slice(offset, offset + side, self.stride) for offset in range(3)]
        patches = jnp.concatenate([padded[:, i, j] for i in windows for j in windows], axis=-1)
        patches = patches.reshape(*patches.shape[:3], 3, 3, -1)
        return nn.DenseGeneral(self.features, axis=(-3, -2, -1))(patches)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features, stride in [(16, 2), (32, 2), (32, 1)]:
            x = nn.relu(Conv(features, stride)(x))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


def make_classifier(batch_size=128, step_count=500):
    """Digits at random offsets in a 12×12 image, with new pixel noise in every batch."""
    digits, model = datasets.load_digits(), ConvNet()
    padded = np.pad(digits.images / 16, [(0, 0), (4, 4), (4, 4)]).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (12, 12), axis=(1, 2))
    data = jnp.asarray(windows.reshape(-1, 12, 12, 1)), jnp.asarray(digits.target.repeat(25))

    def loss(params, data, key):
        index_key, noise_key = jax.random.split(key)
        indices = jax.random.randint(index_key, (batch_size,), 0, len(data[0]))
        noise = 0.1 * jax.random.normal(noise_key, (batch_size, 12, 12, 1), jnp.float32)
        logits = model.apply(params, data[0][indices] + noise)
        return optax.softmax_cross_entropy_with_integer_labels(logits, data[1][indices]).mean()

    evaluate = functools.partial(average_batches, loss, batch_count=64)
    return NetworkTask(lambda key: model.init(key, data[0][:1]), loss, evaluate, data, step_count)


# The defaults of `ng.kronecker` were chosen on these tasks only.
TUNING_TASKS = {
    "Autoencoder, digits": lambda: make_autoencoder(
        datasets.load_digits().data / 16, [96, 64, 32, 8], 128, 1000
    ),
    "PINN, Poisson": lambda: make_pinn(
        apply_laplacian, lambda x, y: jnp.sin(np.pi * x) * jnp.sin(2 * np.pi * y), [32] * 3, 1000
    ),
    "Transformer, prose": lambda: make_language_model(
        "".join(topics.values()).encode(), Transformer(48, 2, 2), 24, 32, 400
    ),
}
HELD_OUT_TASKS = {
    "Convolutional classifier": make_classifier,
    "Transformer, code": lambda: make_language_model(
        read_sources("sklearn"), Transformer(64, 2, 2), 32, 32, 500
    ),
    "Autoencoder, curves": lambda: make_autoencoder(
        draw_curves(20_000), [128, 64, 32, 6], 256, 1000
    ),
    "PINN, advection–diffusion": lambda: make_pinn(
        apply_advection_diffusion,
        lambda x, t: jnp.exp(-t) * jnp.sin(2 * np.pi * (x - t)),
        [48] * 4,
        1000,
        256,
    ),
}


def make_large_transformer():
    """10.9 million parameters, for a GPU."""
    text = read_sources("sklearn", "scipy", "numpy", "jax")
    return make_language_model(text, Transformer(384, 6, 6), 64, 256, 400)
