"""Every transform, through the tools that optax code wraps around an optimizer."""

import functools
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

X = np.array([[1.0, 0.5], [1.0, -1.0], [1.0, 2.0], [1.0, 0.0]])
OPTIMUM = np.array([1.0, -2.0, 0.5])
STEP_COUNT = 150
FAMILY = ng.ExponentialFamily(lambda x: x, lambda theta: jnp.sum(jnp.cosh(theta / 4)) * 16, dim=3)

DECAY = optax.exponential_decay(1.0, STEP_COUNT, 0.01)

# Each takes one rate, which may be a schedule.
TRANSFORMS = {
    "scale_by_fisher": lambda rate: optax.chain(ng.scale_by_fisher(FAMILY), optax.sgd(rate)),
    "score": lambda rate: optax.chain(ng.scale_by_score_fisher(1.0), optax.sgd(rate)),
    "kronecker": lambda rate: optax.chain(ng.kronecker(rate), optax.scale_by_schedule(DECAY)),
    "ngd": lambda rate: ng.ngd(ng.UnitGaussian(), rate),
    "diagonal": lambda rate: ng.variational(rate, data_size=1e4),
    "full": lambda rate: ng.variational(rate, covariance="full", data_size=1e4),
    "evolve": lambda rate: ng.evolve(ng.snes(popsize=16, mean_rate=rate), 1.0),
}
NEED_PARAMS = [name for name in TRANSFORMS if name != "kronecker"]
# Their own settings, as `inject_hyperparams` passes them: traced.
INJECTED = {
    "scale_by_fisher": (ng.scale_by_fisher, FAMILY),
    "score": (ng.scale_by_score_fisher, 1.0),
    "kronecker": (ng.kronecker, DECAY),
    "ngd": (ng.ngd, ng.UnitGaussian()),
    "diagonal": (functools.partial(ng.variational, data_size=1e4), 0.5),
    "full": (functools.partial(ng.variational, covariance="full", data_size=1e4), 0.5),
    "evolve": (ng.evolve, ng.snes(), 1.0),
}


def make_params(dtype=float):
    return {"b": jnp.zeros((), dtype), "none": None, "w": jnp.zeros(2, dtype)}


def model(params):
    return jnp.append(X.astype("f") @ params["w"], params["b"])


def log_prob(params):
    return model(params) / 4


def loss(params, target=OPTIMUM):
    truth = {"b": target[0], "w": target[1:]}
    return jnp.sum((model(params) - model(truth)) ** 2) / 8


def take_step(optimizer, params, state, loss=loss, **extras):
    grads = jax.grad(loss)(params)
    extras = {"model_fn": model, "value_fn": loss, "log_prob_fn": log_prob} | extras
    updates, state = optimizer.update(grads, state, params, **extras)
    return optax.apply_updates(params, updates), state


def train(optimizer, params, steps=STEP_COUNT, **extras):
    def body(carry, _):
        return take_step(optimizer, *carry, **extras), None

    return jax.lax.scan(body, (params, optimizer.init(params)), length=steps)[0]


def flatten_params(params):
    return np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(params)])


def assert_trees_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def get_skipped_count(state):
    return optax.tree.get(state, "skipped")


@pytest.fixture(params=TRANSFORMS)
def name(request):
    return request.param


@functools.cache
def compile_step(name):
    """An optimizer, its jitted step on a loss times `factor`, and the list of its traces."""
    optimizer, traces = TRANSFORMS[name](0.5), []

    @jax.jit
    def jitted_step(params, state, factor=1.0):
        traces.append(None)
        return take_step(optimizer, params, state, lambda params: factor * loss(params))

    return optimizer, jitted_step, traces


def test_it_converges_with_one_trace_and_a_stable_state(name):
    optimizer, jitted_step, traces = compile_step(name)
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    params = make_params()
    state = first = optimizer.init(params)
    for _ in range(STEP_COUNT):
        params, state = jitted_step(params, state, 1.0)
    assert len(traces) == 1
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)
    assert params["none"] is None
    np.testing.assert_allclose(flatten_params(params), OPTIMUM, atol=0.05)


@pytest.mark.parametrize("factor", [np.nan, np.inf])
def test_a_non_finite_step_is_counted_and_changes_no_other_state(name, factor):
    optimizer, jitted_step, _ = compile_step(name)
    params, state = jitted_step(make_params(), optimizer.init(make_params()), 1.0)
    after, new_state = jitted_step(params, state, factor)
    assert get_skipped_count(new_state) == 1
    assert_trees_equal(after, params)
    for (path, old), new in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(new_state), strict=True
    ):
        is_counter = "skipped" in jax.tree_util.keystr(path) or (
            name == "kronecker" and old.dtype == np.int32
        )
        assert is_counter or np.array_equal(old, new), path
    assert loss(jitted_step(after, new_state, 1.0)[0]) != loss(params)


def test_a_restored_state_continues_bit_for_bit(name):
    optimizer, jitted_step, _ = compile_step(name)
    initial = (make_params(), optimizer.init(make_params()))
    saved = jitted_step(*jitted_step(*initial, 1.0), 1.0)
    pickled = pickle.loads(pickle.dumps(jax.tree.map(np.asarray, saved)))
    packed = flax.serialization.from_bytes(initial, flax.serialization.to_bytes(saved))
    for restored in (pickled, packed):
        assert_trees_equal(jitted_step(*restored, 1.0), jitted_step(*saved, 1.0))


def test_vmap_of_a_chain_with_a_schedule_and_unused_arguments(name):
    # The schedule ends at zero, so that ignoring it would show; the chain halves each update.
    schedule = optax.piecewise_constant_schedule(1.0, {2: 0.0})
    optimizer = optax.chain(TRANSFORMS[name](schedule), optax.scale(0.5))

    def run(target):
        target_loss = functools.partial(loss, target=target)
        return train(optimizer, make_params(), 6, loss=target_loss, value=1.0, unused=2)[0]

    final_params = jax.jit(jax.vmap(run))(jnp.stack([OPTIMUM, -OPTIMUM]))
    plain, jitted_step = TRANSFORMS[name](1.0), jax.jit(take_step, static_argnums=0)
    params, state = make_params(), plain.init(make_params())
    for _ in range(2):
        moved, state = jitted_step(plain, params, state)
        params = jax.tree.map(lambda old, new: (old + new) / 2, params, moved)
    np.testing.assert_allclose(
        flatten_params(jax.tree.map(lambda x: x[0], final_params)),
        flatten_params(params),
        atol=1e-5,
    )
    assert final_params["w"][0, 1] != final_params["w"][1, 1]


def test_inject_hyperparams_with_low_precision_parameters(name):
    factory, *settings = INJECTED[name]
    optimizer = optax.inject_hyperparams(factory)(*settings)
    if name in ("scale_by_fisher", "score"):
        optimizer = optax.chain(optimizer, optax.sgd(0.5))
    params, _ = train(optimizer, make_params(jnp.bfloat16))
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {jnp.dtype(jnp.bfloat16)}
    np.testing.assert_allclose(flatten_params(params), OPTIMUM, atol=0.15)


def test_masked_leaves_stay_frozen(name):
    params, mask = make_params() | {"frozen": jnp.ones(4)}, {"b": True, "none": None, "w": True}
    mask["frozen"] = False
    freeze = optax.masked(optax.set_to_zero(), jax.tree.map(lambda free: not free, mask))
    optimizer = optax.chain(optax.masked(TRANSFORMS[name](0.5), mask), freeze)

    def full_loss(free):
        free = jax.tree.map(lambda m, new, old: new if m else old, mask, free, params)
        return loss(free) * free["frozen"].mean()

    final_params, _ = train(optimizer, params, loss=full_loss)
    np.testing.assert_array_equal(final_params.pop("frozen"), 1)
    np.testing.assert_allclose(flatten_params(final_params), OPTIMUM, atol=0.05)


def test_map_params_visits_the_per_parameter_state(name):
    optimizer, shapes = TRANSFORMS[name](0.5), []
    state = optimizer.init(make_params())
    mapped = optax.tree.map_params(optimizer, lambda x: shapes.append(x.shape) or x, state)
    assert_trees_equal(mapped, state)
    assert shapes == [(), (2,)] * {"ngd": 2, "diagonal": 4, "evolve": 1, "kronecker": 1}.get(
        name, 0
    )


def test_accumulation_with_extra_arguments_and_a_frozen_integer_leaf(name):
    optimizer = optax.MultiSteps(optax.apply_if_finite(TRANSFORMS[name](0.5), 3), 2)
    params = make_params()
    grads, state = jax.grad(loss)(params), optimizer.init(params)
    functions = {"model_fn": model, "log_prob_fn": log_prob}

    def value_fn(params, weight):
        return weight * params["none"] * loss(params)

    update = jax.jit(functools.partial(optimizer.update, value_fn=value_fn, **functions))
    for _ in range(2):
        updates, state = update(grads, state, params | {"none": 4}, weight=0.25)
    optimizer, jitted_step, _ = compile_step(name)
    expected, _ = jitted_step(params, optimizer.init(params), 1.0)
    np.testing.assert_allclose(flatten_params(updates), flatten_params(expected), atol=1e-5)


@pytest.mark.parametrize("name", ["scale_by_fisher", "kronecker", "ngd", "diagonal", "full"])
@pytest.mark.parametrize("dtype", [jnp.int32, jnp.complex64])
def test_integer_and_complex_leaves_raise(name, dtype):
    with pytest.raises(TypeError, match=rf"params\['b'\] has dtype {jnp.dtype(dtype)}"):
        TRANSFORMS[name](0.5).init(make_params(dtype))


@pytest.mark.parametrize("name", NEED_PARAMS)
def test_repeated_skips_warn(name):
    optimizer, jitted_step, _ = compile_step(name)
    carry = make_params(), optimizer.init(make_params())
    for _ in range(9):
        carry = jax.block_until_ready(jitted_step(*carry, np.nan))
    with pytest.warns(RuntimeWarning, match="skipped 10 steps: .*not finite"):
        jax.block_until_ready(jitted_step(*carry, np.nan))


@pytest.mark.parametrize("name", ["scale_by_fisher", "ngd", "diagonal", "full", "evolve"])
def test_parameters_of_another_size_raise(name):
    optimizer, more = TRANSFORMS[name](0.5), make_params() | {"more": jnp.ones(1)}
    with pytest.raises(ValueError, match=r"params has 4 entries|params must have shape \(3,\)"):
        take_step(optimizer, more, optimizer.init(make_params()))


@pytest.mark.parametrize("name", NEED_PARAMS)
def test_missing_arguments_show_the_expected_call(name):
    optimizer, params = TRANSFORMS[name](0.5), make_params()
    given = {"params": params, "model_fn": model, "value_fn": loss, "log_prob_fn": log_prob}
    functions = {"scale_by_fisher": [], "score": ["log_prob_fn"], "ngd": ["model_fn", "value_fn"]}
    required = ["params", *functions.get(name, ["value_fn"])]
    for missing in required:
        rest = {key: value for key, value in given.items() if key != missing}
        with pytest.raises(ValueError, match=rf"{missing} is missing. Call optimizer.update\("):
            optimizer.update(params, optimizer.init(params), **rest)
