"""The options that control a run, and input as users type it."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import natgrad_jax as ng
from natgrad_jax.search.arguments import SearchOptions, make_config
from tests.problems import sphere

pytestmark = pytest.mark.unoptimized


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.float64
def test_tolerances_end_a_run_sooner_and_both_must_hold():
    def run(**tolerances):
        result = ng.minimize(rosenbrock, np.zeros(4), **tolerances)
        assert result.success
        return result

    exact, loose, mixed = run(), run(xtol=1e-3, ftol=1e-3), run(xtol=1e-3, ftol=1e-12)
    assert loose.nfev < mixed.nfev < exact.nfev
    assert loose.fun < 1e-3 and mixed.fun < 1e-12
    np.testing.assert_allclose(loose.x, 1, atol=1e-3)
    assert run(state=loose.state).fun < 1e-20


def test_callback_receives_each_generation_and_can_stop_the_run():
    for f in (sphere, ng.external(sphere)):
        results = []

        def record(result, results=results):
            results.append(result)
            if result.nit == 4:
                raise StopIteration

        result = ng.minimize(f, np.ones(2), callback=record)
        assert [int(r.nit) for r in results] == [1, 2, 3, 4] and result.fun == results[-1].fun
        assert result.status == ng.Status.CALLBACK and not result.success
    with pytest.raises(TypeError, match="callback runs in Python"):
        ng.minimize(sphere, np.ones(2), callback=print, key=range(2))


def test_timeout_ends_a_run_that_can_be_resumed():
    def slow(x):
        time.sleep(0.01)
        return sphere(x)

    result = ng.minimize(ng.external(slow), np.ones(2), timeout=0.1)
    assert result.status == ng.Status.TIMEOUT and not result.success
    assert ng.minimize(ng.external(sphere), np.ones(2), state=result.state).success
    assert ng.minimize(sphere, np.ones(2), steps=2**30, timeout=0.1).status == ng.Status.TIMEOUT


@pytest.mark.parametrize("wrap", [lambda f: f, ng.external], ids=["traced", "external"])
def test_equality_beside_an_inequality(wrap):
    """On the unit sphere with x₂ ≥ 0, the minimum of the sum is at −(1, 1, 0)/√2."""
    g, h = (lambda x: -x[2]), (lambda x: sphere(x) - 1)
    result = ng.minimize(wrap(lambda x: x.sum()), np.ones(3), constraints=g, equalities=h)
    assert result.success and abs(result.constraint_values[1]) <= 1e-5
    np.testing.assert_allclose(result.x, [-(0.5**0.5), -(0.5**0.5), 0], atol=5e-3)
    np.testing.assert_allclose(result.constraint_values, [g(result.x), h(result.x)], atol=1e-6)


def test_search_takes_the_values_of_equalities():
    search = ng.Search([0.0, 0.0], equalities=1)
    state = search.init(0)
    while not search.done(state):
        points = search.ask(state)
        state = search.tell(state, (points**2).sum(axis=1), equalities=points @ [1, 2] - 5)
    assert search.result(state).success
    np.testing.assert_allclose(search.result(state).x, [1, 2], atol=1e-5)


def test_log_scale_and_bounds_for_some_leaves():
    def f(x):
        return jnp.log10(x["rate"] / 1e-9) ** 2 + (x["shift"] + 3) ** 2 + jnp.log(x["decay"]) ** 2

    x0 = {"rate": 0.1, "shift": 0.0, "decay": 5.0}
    options = {"log_scale": {"rate": True, "decay": True}, "bounds": ({"decay": 3.0}, None)}
    result = ng.minimize(f, x0, history=True, **options)
    assert result.success and result.x["decay"] >= 3
    for found in (jax.tree.leaves(result.x), result.history.mean[-1]):
        np.testing.assert_allclose(found, [3, 1e-9, -3], rtol=1e-2)
    with pytest.raises(ValueError, match="x0 must be positive"):
        ng.minimize(f, x0, log_scale=True)
    with pytest.raises(ValueError, match="log_scale must be a scalar or like x0"):
        ng.minimize(f, x0, log_scale={"rates": True})


@pytest.mark.parametrize(
    ("x0", "bounds", "expected"),
    [
        ([0.5], [(0, 1)], [[0], [1]]),
        ([0.5, 15, 0], [(0, 1), (10, None), (None, 3)], [[0, 10, -np.inf], [1, np.inf, 3]]),
        ([0.5, 15], scipy.optimize.Bounds([0, 10], [1, 20]), [[0, 10], [1, 20]]),
        ([0.5, 15], scipy.optimize.Bounds(0, 20), [[0, 0], [20, 20]]),
        ([0.5, 15], ([0, 1], [10, 20]), [[0, 1], [10, 20]]),
        ([0, 0], [(-1, 1), (-2, 2)], [[-1, -2], [1, 2]]),
        ([0, 0], [[-1, -2], [1, 2]], [[-1, -2], [1, 2]]),
        ([0, 0], np.array([[-1, 1], [-2, 2]]), [[-1, -2], [1, 2]]),
    ],
)
def test_forms_of_bounds(x0, bounds, expected):
    config = make_config(SearchOptions(x0, None, ng.cma(), bounds=bounds))
    np.testing.assert_array_equal(config.bounds, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": [(0, 1), (10, 20)]}, r"\[0.0, 1.0\], \[10.0, 20.0\].*\[0.0, 10.0\], \[1.0, 20"),
        ({"integer": [0, 1]}, "boolean mask"),
        ({"constraints": lambda x: x[0] > 1}, "signed real numbers"),
        ({"xtol": 0}, "xtol"),
        ({"ftol": -1}, "ftol"),
        ({"timeout": -1}, "timeout"),
        ({"callback": 3}, "callback"),
        ({"equalities": jnp.sum, "equality_tolerance": 0}, "equality_tolerance"),
    ],
)
def test_bad_or_ambiguous_input_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ng.minimize(sphere, [0.5, 15], **options)


def test_masked_value_ranks_as_nan():
    result = ng.minimize(ng.external(lambda x: np.ma.masked if x[0] < 0 else 1 + x @ x), [1, 1])
    assert result.fun == pytest.approx(1) and result.x[0] >= 0


def test_numpy_loop_runs_in_float64_and_its_state_enters_jit():
    search = ng.Search(np.zeros(5))
    state = search.init(0)
    while not search.done(state):
        state = search.tell(state, [1e8 + sphere(x - 3) for x in search.ask(state)])
    assert search.result(state).success
    np.testing.assert_allclose(search.result(state).x, 3, atol=1e-3)

    def step(state):
        return search.tell(state, jax.vmap(sphere)(search.ask(state) - 3))

    state = jax.lax.while_loop(lambda state: ~search.done(state), step, search.init(0))
    np.testing.assert_allclose(search.result(state).x, 3, atol=1e-4)


def test_history_of_a_batch_has_every_generation():
    results = ng.minimize(rosenbrock, np.zeros(12), key=range(2), max_evals=6600, history=True)
    assert results.nit.max() > 512
    for nit, rows in zip(results.nit, results.history.nit, strict=True):
        np.testing.assert_array_equal(rows, np.minimum(np.arange(1, len(rows) + 1), nit))
    with pytest.raises(ValueError, match="max_evals"):
        ng.minimize(sphere, np.zeros(100), key=range(2), history=True)
