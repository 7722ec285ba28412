"""The states of `ngd`, `variational` and `scale_by_fisher` that 0.2.0 stored after three steps.

Each `optax_*.pkl` holds `params`, `state` and the `next_params` of one more step. The `.msgpack`
file of the same name holds the first two.
"""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import natgrad_jax as ng
from natgrad_jax.migration import load_pickle, restore_optax_state
from tests.migration.cases import FIXTURE_DIRECTORY
from tests.migration.helpers import flatten_points, list_fixtures, load_fixture

pytestmark = pytest.mark.unoptimized

X = np.array([[1, 0.5], [1, -1], [1, 2], [1, 0]], np.float32)
OPTIMUM = {"b": np.ones(1, np.float32), "w": np.array([-2, 0.5], np.float32)}
TRANSFORMS = {
    "ngd": ng.ngd(ng.UnitGaussian(), 0.5),
    "diagonal": ng.variational(data_size=100),
    "full": ng.variational(covariance="full", data_size=100),
    "scale_by_fisher": ng.scale_by_fisher(
        ng.ExponentialFamily(lambda x: x, lambda theta: 2 * jnp.sum(theta**2), dim=3)
    ),
}


def model(params):
    return X @ params["w"] + params["b"][0] * X[:, 1] ** 2


def loss(params):
    return jnp.mean((model(params) - model(OPTIMUM)) ** 2) / 2


def get_optimizer(name):
    transform = TRANSFORMS[name.removesuffix("_chain")]
    return optax.chain(transform, optax.trace(0.1)) if name.endswith("_chain") else transform


@functools.partial(jax.jit, static_argnums=0)
def take_step(name, params, state):
    functions = {"model_fn": model, "value_fn": loss}
    updates, state = get_optimizer(name).update(jax.grad(loss)(params), state, params, **functions)
    return optax.tree.add_scale(params, -1 if "fisher" in name else 1, updates), state


@pytest.mark.parametrize(("stem", "name"), list_fixtures("optax"))
def test_stored_state_resumes_to_solution(stem, name):
    pickled = load_fixture(stem)
    target = {"params": OPTIMUM, "state": get_optimizer(name).init(OPTIMUM)}
    state_dict = serialization.msgpack_restore((FIXTURE_DIRECTORY / f"{stem}.msgpack").read_bytes())
    restored = restore_optax_state(target, state_dict)
    assert jax.tree.map(jnp.shape, restored) == jax.tree.map(jnp.shape, target)
    np.testing.assert_array_equal(
        flatten_points(restored["state"]), flatten_points(pickled["state"])
    )
    for stored in (pickled, serialization.to_state_dict(restored)):
        jax.tree.map(np.testing.assert_array_equal, restore_optax_state(target, stored), restored)

    # A bare state resumes with its flat fields, and one in a chain with restored fields.
    state = (restored if name.endswith("_chain") else pickled)["state"]
    params, state = take_step(name, pickled["params"], state)
    np.testing.assert_allclose(
        flatten_points(params), flatten_points(pickled["next_params"]), atol=2e-3
    )
    for _ in range(600):
        params, state = take_step(name, params, state)
    np.testing.assert_allclose(flatten_points(params), flatten_points(OPTIMUM), atol=0.1)


def test_current_pickle_is_not_converted(tmp_path):
    state = TRANSFORMS["diagonal"].init(OPTIMUM)
    (tmp_path / "state.pkl").write_bytes(pickle.dumps(state))
    jax.tree.map(np.testing.assert_array_equal, load_pickle(tmp_path / "state.pkl"), state)


def test_mismatched_target_raises():
    stored = load_fixture("optax_ngd")["state"]
    with pytest.raises(ValueError, match=r"previous_params has shape \(3,\) in stored, but \(4,\)"):
        restore_optax_state(TRANSFORMS["ngd"].init(jnp.zeros(4)), stored)
    with pytest.raises(ValueError, match=r"stored has no entry \.key"):
        restore_optax_state(TRANSFORMS["full"].init(OPTIMUM), stored)
