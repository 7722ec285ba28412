"""Which method supports which feature, and the invariants of random supported combinations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import natgrad_jax as ng
from tests.problems import (
    CONTINUOUS_METHODS,
    FIXED_SUPPORT_METHODS,
    is_all_finite,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

N, BUDGET = 4, 300
FEATURES = ("bounds", "constraints", "integer", "categorical", "noisy", "restarts")
# fmt: off
SUPPORT_TABLE = {
    #                     bounds constraints integer categorical noisy restarts
    "cma":               (True,  True,       True,   True,       True,  True),
    "diagonal":          (True,  True,       True,   True,       True,  True),
    "low_rank":          (True,  True,       True,   True,       True,  True),
    "xnes":              (True,  True,       True,   True,       True,  True),
    "snes":              (True,  True,       True,   True,       True,  True),
    "pathwise":          (True,  True,       True,   True,       True,  True),
    "sr":                (True,  True,       True,   True,       True,  True),
    "graph_sr":          (True,  True,       True,   True,       True,  True),
    "regression":        (True,  True,       True,   True,       True,  True),
    "graph_regression":  (True,  True,       True,   True,       True,  True),
    "independent_sr":    (False, True,       False,  False,      False, True),
    "enumerated_sr":     (False, True,       False,  False,      False, True),
    "gibbs_sr":          (False, True,       False,  False,      False, True),
    "finite_sr":         (False, True,       False,  False,      False, True),
    "generic_sr":        (False, True,       False,  False,      False, True),
    "binary_regression": (False, True,       False,  False,      False, True),
}
# fmt: on
PYTREE_BUILDERS = (
    lambda v: v,
    lambda v: v.reshape(2, 2),
    lambda v: {"a": v[0], "b": (v[1:], None)},
)


def flatten_point(x):
    return ravel_pytree(x)[0]


def f(x):
    x = flatten_point(x)
    return jnp.sum(np.arange(1, N + 1) * (x - np.array([0.3, 2.9, 1.2, 2.1])) ** 2).astype(x.dtype)


def g(x):
    return flatten_point(x)[:2].sum() - 2


def list_pairs(is_supported):
    return [
        (name, feature)
        for name in CONTINUOUS_METHODS | FIXED_SUPPORT_METHODS
        for feature, entry in zip(FEATURES, SUPPORT_TABLE[name], strict=True)
        if entry == is_supported
    ]


def make_search(name, feature):
    """A search that uses one feature, and its x0."""
    method, x0 = FIXED_SUPPORT_METHODS.get(name) or (CONTINUOUS_METHODS[name](N), np.zeros(N))
    settings = {
        "bounds": (-9, 9),
        "constraints": 1,
        "integer": True,
        "categorical": [0] * len(x0) + [3],
        "noisy": True,
        "restarts": 2,
    }
    x0 = np.append(x0, 0) if feature == "categorical" else x0
    return ng.Search(jnp.asarray(x0), 1.0, method=method, **{feature: settings[feature]}), x0


@pytest.mark.parametrize(("name", "feature"), list_pairs(is_supported=False))
def test_unsupported_feature_raises_with_its_name(name, feature):
    with pytest.raises(ValueError, match=feature):
        make_search(name, feature)


@pytest.mark.parametrize(("name", "feature"), list_pairs(is_supported=True))
def test_supported_feature_is_accepted(name, feature):
    search, x0 = make_search(name, feature)
    assert jax.eval_shape(lambda: search.ask(search.init(0))).shape == (search.popsize, len(x0))


def sample_problem(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    features = [feature for feature in FEATURES if rng.random() < 0.5]
    dtype, to_pytree = (
        rng.choice([np.float32, np.float64]),
        PYTREE_BUILDERS[rng.integers(len(PYTREE_BUILDERS))],
    )
    options = {
        "bounds": (-1, to_pytree(np.array([1, 2.5, 3, 3]))),
        "constraints": g,
        "integer": to_pytree(np.arange(N) == 2),
        "categorical": to_pytree(np.array([0, 0, 0, 3])),
        "noisy": True,
        "restarts": 2,
    }
    method = CONTINUOUS_METHODS[name](N - ("categorical" in features))
    return to_pytree(jnp.zeros(N, dtype)), {"method": method} | {
        key: options[key] for key in features
    }


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CONTINUOUS_METHODS)
def test_random_feature_combination_preserves_invariants(name, seed):
    x0, options = sample_problem(name, seed)
    search = ng.Search(x0, 1.0, max_evals=BUDGET, **options)
    evaluate = jax.jit(jax.vmap(lambda x: (*jax.value_and_grad(f)(x), g(x), flatten_point(x))))
    state, all_points, means = search.init(seed), [], []
    while not search.done(state):
        values, gradients, constraint_values, points = evaluate(search.ask(state))
        constraint_values = constraint_values if "constraints" in options else None
        gradients = gradients if options["method"].uses_gradients else None
        state = search.tell(state, values, constraint_values, gradients=gradients)
        assert is_all_finite(state)
        all_points.extend(np.asarray(points))
        means.append(search.result(state).mean)
    host, all_points = search.result(state), np.array(all_points)
    compiled = ng.minimize(f, x0, 1.0, max_evals=BUDGET, key=seed, history=True, **options)

    assert host.nfev == len(all_points)
    if "bounds" in options:
        assert (all_points >= -1).all() and (
            all_points <= flatten_point(options["bounds"][1])
        ).all()
    if "integer" in options:
        assert (all_points[:, 2] % 1 == 0).all()
    if "categorical" in options:
        assert set(all_points[:, 3]) <= {0, 1, 2}
    for result in (host, compiled):
        assert result.nfev <= BUDGET and is_all_finite(result)
        assert jax.tree.map(jax.typeof, result.x) == jax.tree.map(jax.typeof, x0)
        assert f(result.x) < f(x0) / 2
        if "noisy" not in options:
            np.testing.assert_allclose(result.fun, f(result.x), rtol=1e-5, atol=1e-10)
        if "constraints" in options:
            assert g(result.x) <= 0
    # Rounding differs between the two programs, and eventually swaps two ranks.
    early_means = np.array([flatten_point(mean) for mean in means[:4]])
    np.testing.assert_allclose(compiled.history.mean[:4], early_means, atol=1e-3)
