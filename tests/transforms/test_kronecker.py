import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad_jax as ng
from natgrad_jax.transforms._matrices import get_matrix_shape

pytestmark = pytest.mark.unoptimized

RANDOM = np.random.default_rng(0)
GRADIENTS = RANDOM.normal(size=(120, 13, 6)).astype(np.float32) + 1


@jax.jit
def run_updates(gradients):
    """The last state and every update, for a sequence of gradients."""
    optimizer = ng.scale_by_kronecker()
    state = optimizer.init(jax.tree.map(lambda leaf: leaf[0], gradients))
    return jax.lax.scan(lambda state, grads: optimizer.update(grads, state)[::-1], state, gradients)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((), (1, 1, 1)),
        ((7,), (1, 7, 1)),
        ((3, 3, 1, 16), (1, 9, 16)),  # a Flax convolution
        ((32, 16, 3, 3), (1, 32, 144)),  # an Equinox convolution
        ((512, 8, 64), (1, 512, 512)),  # an attention projection
        ((12, 64, 256), (12, 64, 256)),  # layers stacked for scan
        ((12, 64, 4, 16), (12, 64, 64)),
        ((12, 4, 16, 64), (12, 64, 64)),
    ],
)
def test_tensors_are_split_at_their_feature_axes(shape, expected):
    assert get_matrix_shape(shape) == expected


def test_the_state_is_at_most_twice_that_of_adam():
    sizes = [1, 2, 3, 4, 5, 7, 64, 97, 1025, 50_257]
    shapes = [(), (3, 3, 5, 7), (48, 4, 4), *itertools.combinations_with_replacement(sizes, 2)]
    for shape in shapes:
        state = jax.eval_shape(ng.scale_by_kronecker().init, jax.ShapeDtypeStruct(shape, "f"))
        leaves = jax.tree.leaves((state.momentum, state.preconditioners))
        assert sum(leaf.size for leaf in leaves) <= 4 * np.prod(shape), shape


def test_stacked_and_transposed_leaves_are_independent():
    gradients = RANDOM.normal(size=(12, 3, 40, 32))
    tree = {"stack": gradients[:, :2], "transposed": gradients[:, 2].mT, "empty": np.zeros((12, 0))}
    updates, expected = run_updates(tree)[1], run_updates(gradients[:, ::-1])[1][:, ::-1]
    np.testing.assert_allclose(updates["stack"], expected[:, :2], atol=1e-3)
    np.testing.assert_allclose(updates["transposed"].mT, expected[:, 2], atol=1e-3)


def test_the_number_of_matrix_products_is_independent_of_the_depth():
    def count_products(depth):
        optimizer, params = ng.scale_by_kronecker(), [np.ones((8, 8), np.float32)] * depth
        state = jax.eval_shape(optimizer.init, params)
        return str(jax.make_jaxpr(optimizer.update)(params, state)).count("dot_general")

    assert count_products(48) == count_products(4) > 0


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**120])
def test_the_scale_of_the_gradients_has_no_effect(scale):
    np.testing.assert_allclose(
        run_updates(scale * GRADIENTS)[1], run_updates(GRADIENTS)[1], atol=1e-3
    )


@pytest.mark.parametrize("index", [0, 30])
@pytest.mark.parametrize("value", [0, 1e-42, 1e-30, 1e30, 3e38, np.inf, np.nan])
def test_an_extreme_gradient_is_forgotten(index, value):
    gradients = GRADIENTS.copy()
    gradients[index] = value * np.sign(RANDOM.normal(size=(13, 6)))
    state, updates = run_updates(gradients)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert np.abs(updates).max() < 4
    assert state.skipped == (not np.isfinite(value))
    assert updates[index].any() == (1e-38 < value < np.inf)
    expected = run_updates(GRADIENTS)[0].momentum
    assert optax.cosine_similarity(state.momentum.ravel(), expected.ravel()) > 0.99


def test_persistent_non_finite_gradients_give_nan_updates():
    state, updates = run_updates(GRADIENTS * np.nan)
    assert not updates[:99].any() and np.isnan(updates[99:]).all()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_unused_rows_of_an_embedding_do_not_change():
    is_used = RANDOM.random((120, 13, 1)) < 0.3
    is_used[:, [2, 12]] = False
    updates = run_updates(GRADIENTS * is_used)[1]
    np.testing.assert_array_equal(updates.any(axis=(0, 2)), is_used.any(axis=(0, 2)))


def test_it_beats_tuned_adam_on_an_ill_conditioned_regression():
    def make_matrix(size):
        return (
            np.geomspace(1, 0.03, size)[:, None] * np.linalg.qr(RANDOM.normal(size=(size, size)))[0]
        )

    left, right = make_matrix(16), make_matrix(12)

    def train(make_optimizer, rate, key):
        target = jax.random.normal(key, (16, 12))
        optimizer = make_optimizer(lambda count: rate * (1 - count / 200))

        def loss(w):
            return jnp.sum((left @ (w - target) @ right.T) ** 2)

        def take_step(_, carry):
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return carry[0] + updates, state

        return loss(jax.lax.fori_loop(0, 200, take_step, (0 * target, optimizer.init(target)))[0])

    def sweep(make_optimizer):
        train_seeds = jax.vmap(lambda rate, key: train(make_optimizer, rate, key), (None, 0))
        keys = jax.random.split(jax.random.key(0), 8)
        return jax.vmap(train_seeds, (0, None))(jnp.array([0.03, 0.1, 0.3, 1.0]), keys).min(0)

    assert np.mean(sweep(ng.kronecker) < sweep(optax.adam) / 3) >= 0.8


def test_weight_decay_follows_its_mask():
    params = {"bias": jnp.ones(2), "kernel": jnp.ones(2)}
    optimizer = ng.kronecker(0.5, 0.1, mask={"bias": False, "kernel": True})
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    np.testing.assert_allclose([updates["bias"], updates["kernel"]], [[0, 0], [-0.05, -0.05]])


@pytest.mark.parametrize("setting", [{"learning_rate": -1}, {"weight_decay": np.nan}, {"b1": 1}])
def test_an_invalid_argument_raises(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        ng.kronecker(**{"learning_rate": 0.1} | setting)
