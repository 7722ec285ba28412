import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import (
    assert_identical,
    make_quadratic_args,
    quadratic,
    sphere,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def run_generations(search, state, generation_count, f=sphere):
    for _ in range(generation_count):
        state = search.tell(state, [f(x) for x in search.ask(state)])
    return state


def test_host_loop_matches_compiled_run(make_method):
    search = ng.Search(np.zeros(3), method=make_method(3), max_evals=200)
    state = search.init(4)
    while not search.done(state):
        state = run_generations(search, state, 1, lambda x: sphere(x - 1))
    host = search.result(state)
    compiled = ng.minimize(
        quadratic,
        np.zeros(3),
        method=make_method(3),
        args=make_quadratic_args(),
        key=4,
        max_evals=200,
    )
    assert (host.nfev, host.status) == (compiled.nfev, compiled.status)
    np.testing.assert_allclose([host.x, host.mean], [compiled.x, compiled.mean], rtol=1e-9)
    assert host.fun == sphere(host.x - 1)


def test_jitted_generation_traces_once_and_preserves_types(make_method):
    search, traces = ng.Search(jnp.ones(3, jnp.float32), 0.5, method=make_method(3)), []

    @jax.jit
    def run_generation(state):
        traces.append(jax.tree.map(jax.typeof, state))
        return search.tell(state, jax.vmap(sphere)(search.ask(state)))

    state = search.init(0)
    for _ in range(5):
        state = run_generation(state)
    assert traces == [jax.tree.map(jax.typeof, state)]
    assert search.ask(state).dtype == jnp.float32


def test_ask_returns_array_type_of_x0():
    for x0, array_type in [([0, 0, 0], np.ndarray), (jnp.zeros(3), jax.Array)]:
        search = ng.Search(x0)
        points = search.ask(search.init(0))
        assert isinstance(points, array_type) and points.shape == (search.popsize, 3)


def test_mutating_points_does_not_change_state():
    search = ng.Search(np.zeros(3))
    state = search.init(0)
    search.ask(state)[:] = np.nan
    assert np.isfinite(search.ask(state)).all()


def test_vmapped_searches_over_pytrees_converge():
    search = ng.Search({"a": jnp.zeros(2), "b": 1.0}, maximize=True)
    states = jax.vmap(search.init)(jnp.arange(4))
    run_generation = jax.jit(jax.vmap(lambda s: search.tell(s, -((search.ask(s)["b"] - 3) ** 2))))
    for _ in range(60):
        states = run_generation(states)
    np.testing.assert_allclose(jax.vmap(search.result)(states).x["b"], np.full(4, 3), atol=1e-3)
    assert states.to_arrays()["generation"].tolist() == [60] * 4


def test_search_resumes_from_result_state():
    result = ng.minimize(quadratic, np.zeros(3), args=make_quadratic_args(0.0), max_evals=70)
    search = ng.Search(np.zeros(3))
    assert not search.done(result.state)

    def run_generation(_, state):
        return search.tell(state, jax.vmap(sphere)(search.ask(state)))

    assert search.result(jax.lax.fori_loop(0, 2, run_generation, result.state)).nit == 12
    resumed, uninterrupted = (
        run_generations(search, result.state, 2),
        run_generations(search, search.init(0), 12),
    )
    np.testing.assert_allclose(search.ask(resumed), search.ask(uninterrupted), rtol=1e-9)


def test_include_moves_mean_only_to_best_point():
    search = ng.Search(np.full(3, 4.0), 0.1, bounds=(-5, 5))
    state = run_generations(search, search.init(0), 2)
    before = search.result(state)
    worse = search.result(search.include(state, [5, 5, 5], 75))
    assert_identical((worse.x, worse.mean), (before.x, before.mean))

    state = search.include(state, [0, 0, 1], 1)
    after = search.result(state)
    assert (after.x.tolist(), after.fun, after.nfev) == ([0, 0, 1], 1, before.nfev)
    np.testing.assert_allclose(search.ask(state).mean(axis=0), [0, 0, 1], atol=0.2)
    with pytest.raises(ValueError, match="x must be"):
        search.include(state, [0, 0, 6], 0)


def test_none_counts_as_failed_evaluation():
    search = ng.Search(np.zeros(3))
    state = search.init(0)
    result = search.result(search.tell(state, [None, 2.0, np.nan, 1.0, np.inf, 3.0, 4.0]))
    assert_identical((result.x, result.fun), (search.ask(state)[3], 1.0))


@pytest.mark.parametrize("values", [np.zeros(6), np.zeros((7, 2)), 1.0, ["a"] * 7])
def test_invalid_values_raise(values):
    search = ng.Search(np.zeros(3))
    with pytest.raises(ValueError, match="values"):
        search.tell(search.init(0), values)


def test_state_or_constraints_of_another_search_raise():
    search = ng.Search(np.zeros(3))
    with pytest.raises(ValueError, match="state"):
        search.tell(ng.Search(np.zeros(2)).init(0), np.zeros(7))
    with pytest.raises(ValueError, match="constraints"):
        search.tell(search.init(0), np.zeros(7), np.zeros(7))
