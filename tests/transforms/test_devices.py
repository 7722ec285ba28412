"""Each transform on several devices gives the updates that it gives on one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 4)).astype(np.float32)
PARAMS = {"b": np.full(4, 0.1, np.float32), "w": np.eye(4, dtype=np.float32) / 2}
TRANSFORMS = {
    "ngd": functools.partial(ng.ngd, ng.UnitGaussian()),
    "variational": functools.partial(ng.variational, 0.5, data_size=16),
    "kronecker": functools.partial(ng.kronecker, 0.1),
    "evolve": functools.partial(ng.evolve, ng.snes(), 0.1),
    "score": functools.partial(ng.scale_by_score_fisher, 0.1, 1e-3),
}


def model(params, x):
    return jnp.tanh((x[:, :, None] * params["w"]).sum(1) + params["b"])


def log_prob(params, x):
    return -jnp.sum((model(params, x) - jnp.sin(x)) ** 2, axis=1)


def loss(params, x):
    return -log_prob(params, x).mean()


def train(optimizer, params, x, reduce=lambda tree: tree):
    def reduced_loss(params, x):
        return reduce(loss(params, x))

    def take_step(_, carry):
        params, state = carry
        functions = {"model_fn": model, "value_fn": reduced_loss, "log_prob_fn": log_prob}
        grads = reduce(jax.grad(reduced_loss)(params, x))
        updates, state = optimizer.update(grads, state, params, x=x, **functions)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 3, take_step, (params, optimizer.init(params)))


@functools.cache
def train_on_one_device(name):
    return train(TRANSFORMS[name](), PARAMS, X)[0]


def assert_matches_one_device(name, params):
    expected = train_on_one_device(name)
    assert np.abs(expected["w"] - PARAMS["w"]).max() > 5e-3
    for key, leaf in params.items():
        np.testing.assert_allclose(leaf, np.broadcast_to(expected[key], leaf.shape), atol=2e-4)


@pytest.mark.parametrize("name", ["ngd", "variational", "evolve", "score"])
def test_replicas_under_pmap_agree(name):
    average = functools.partial(jax.lax.pmean, axis_name="batch")
    run = jax.pmap(
        lambda x: train(TRANSFORMS[name](axis_name="batch"), PARAMS, x, average), "batch"
    )
    params, _ = run(X.reshape(2, 8, 4))
    np.testing.assert_array_equal(*np.asarray(params["w"]))
    assert_matches_one_device(name, params)
    with pytest.raises(ValueError, match="axis_name is None"):
        jax.pmap(lambda x: train(TRANSFORMS[name](), PARAMS, x))(X.reshape(2, 8, 4))


@pytest.mark.parametrize("name", ["ngd", "score"])
def test_replicas_under_shard_map_agree(name):
    @jax.shard_map(in_specs=(P(), P("batch")), out_specs=P())
    def run(params, x):
        average = functools.partial(jax.lax.pmean, axis_name="batch")
        return train(TRANSFORMS[name](axis_name="batch"), params, x, average)[0]

    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        params = jax.jit(run)(PARAMS, jax.device_put(X, P("batch")))
    assert_matches_one_device(name, params)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_state_is_sharded_like_the_parameters(name):
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "model"))):
        initial = jax.device_put(PARAMS, {"b": P("model"), "w": P(None, "model")})
        x = jax.device_put(X, P("batch"))
        params, state = jax.jit(functools.partial(train, TRANSFORMS[name]()))(initial, x)
    assert_matches_one_device(name, params)
    for path, leaf in jax.tree.leaves_with_path((params, state)):
        if getattr(path[-1], "key", None) == "w":
            assert leaf.sharding.spec == P(None, "model")
