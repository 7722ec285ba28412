"""Checkpoints, states and results of earlier releases open intact, and resume to a solution."""

import functools
import io
import pickle

import jax
import numpy as np
import pytest

import natgrad_jax as ng
from natgrad_jax.migration import load_pickle
from tests.migration import cases
from tests.migration.helpers import (
    EXPECTED,
    TOLERANCE,
    assert_checkpoint_is_migrated,
    assert_result_matches,
    copy_checkpoint,
    flatten_points,
    list_fixtures,
    load_fixture,
    run_until_solved,
)

pytestmark = pytest.mark.unoptimized


# Of the files v1_* and v2_*, which minimize the sphere in float64.
SPHERE_FEATURES = {
    "bounds": (-2, 4),
    "constraints": 1,
    "integer": [False, True, False],
    "categorical": [0, 0, 3],
    "restarts": 2,
}
SPHERE_OPTIONS = {name: {"method": make()} for name, make in cases.METHOD_FACTORIES.items()} | {
    "features": SPHERE_FEATURES,
    "noisy": {"noisy": True},
}
SPHERE_STEMS = sorted(
    {path.stem for path in cases.FIXTURE_DIRECTORY.glob("v?_*.npz")} - {"v1_external"}
)


@functools.cache
def compile_evaluation(f, uses_gradients, is_constrained):
    def evaluate(x):
        constraints = cases.linear_constraint(x) if is_constrained else None
        return f(x), constraints, jax.grad(f)(x) if uses_gradients else None

    return jax.jit(jax.vmap(evaluate))


def make_generation_runner(case, search):
    """Like `Case.run_generation`, with the evaluation compiled."""
    uses_gradients = case.make_method().uses_gradients
    evaluate = compile_evaluation(case.objective, uses_gradients, "constraints" in case.options)

    def run_generation(state):
        values, constraints, gradients = evaluate(search.ask(state))
        return search.tell(state, values, constraints, gradients=gradients)

    return run_generation


def select_row(tree, row):
    return jax.tree.map(lambda array: array[row], tree)


def assert_state_resumes(case, state, expected, search=None):
    search = search or case.make_search()
    run_generation = make_generation_runner(case, search)
    assert_result_matches(search.result(state), expected["result"])
    np.testing.assert_allclose(flatten_points(search.ask(state), 1), expected["points"], 1e-5, 1e-5)
    if not case.options.keys() & {"constraints", "noisy", "restarts"}:  # their rules may change
        assert_result_matches(search.result(run_generation(state)), expected["next_result"], 1e-3)
    tolerance = 0.02 if case.options.get("noisy") else TOLERANCE
    run_until_solved(search, state, run_generation, case.optimum, tolerance)


@pytest.mark.parametrize(("stem", "name"), list_fixtures("state"))
def test_state_resumes_to_solution(stem, name, tmp_path):
    case, state = cases.SEARCH_CASES[name], load_fixture(stem)  # always without x64
    assert state.to_arrays()["incumbent.x"].dtype == (np.float64 if case.x64 else np.float32)
    if case.is_batched:
        for row in range(len(cases.BATCH_SEEDS)):
            expected = jax.tree.map(np.array, EXPECTED[stem], is_leaf=lambda a: isinstance(a, list))
            assert_state_resumes(case, select_row(state, row), select_row(expected, row))
        return
    with jax.enable_x64(case.x64):
        assert_state_resumes(case, state, EXPECTED[stem])
        if "/" not in stem:
            saved = case.make_search(checkpoint=copy_checkpoint(stem, tmp_path)).init(cases.SEED)
            assert_checkpoint_is_migrated(stem, saved)
            arrays = jax.device_get(saved).to_arrays()
            fingerprint = {"fingerprint": arrays["fingerprint"]}  # which an old pickle lacks
            np.testing.assert_equal(arrays, state.to_arrays() | fingerprint)


@pytest.mark.parametrize(("stem", "name"), list_fixtures("result"))
def test_result_resumes_to_solution(stem, name, tmp_path):
    case, result, expected = cases.RESULT_CASES[name], load_fixture(stem), EXPECTED[stem]["result"]
    assert isinstance(result, ng.Result) and "max_evals" in result.message
    assert_result_matches(result, expected, rtol=0)
    if "history" in expected:
        np.testing.assert_equal(jax.device_get(result.history)._asdict(), expected["history"])
    if case.is_batched:
        case = cases.RESULT_CASES["compiled"]
        starts = [
            {"state": select_row(result.state, row), "key": seed}
            for row, seed in enumerate(cases.BATCH_SEEDS)
        ]
    else:
        starts = [{"state": result.state}]
        starts += [] if "/" in stem else [{"checkpoint": copy_checkpoint(stem, tmp_path)}]
    with jax.enable_x64(case.x64):
        for start in starts:
            resumed = case.minimize(target=case.optimum + TOLERANCE, **start)
            assert resumed.success and abs(resumed.fun - case.optimum) <= 1.01 * TOLERANCE
            if "checkpoint" in start and "history" in expected:
                assert resumed.history.fun[: int(result.nit)].tolist() == expected["history"]["fun"]


@pytest.mark.parametrize("stem", SPHERE_STEMS)
@pytest.mark.float64
def test_sphere_checkpoint_resumes_to_solution(stem, tmp_path):
    name = stem.partition("_")[2]
    path = copy_checkpoint(stem, tmp_path)
    state = ng.Search(np.ones(3), 0.5, checkpoint=path, **SPHERE_OPTIONS[name]).init(7)
    assert state.to_arrays()["generation"] == 5
    assert_checkpoint_is_migrated(stem, state)
    search = ng.Search(np.ones(3), 0.5, **SPHERE_OPTIONS[name])

    def run_generation(state):
        points = search.ask(state)
        constraints = points[:, :1] - 3 if name == "features" else None
        gradients = 2 * points if name == "pathwise" else None
        return search.tell(state, (points**2).sum(axis=1), constraints, gradients=gradients)

    run_until_solved(search, state, run_generation, 0.0, 1e-10)


def test_external_run_resumes_with_its_history(tmp_path):
    path, points = copy_checkpoint("v1_external", tmp_path), []

    def f(x):
        points.append(x)
        return (x**2).sum()

    result = ng.minimize(ng.external(f), np.ones(3), 0.5, key=7, checkpoint=path, target=1e-10)
    assert result.success and result.fun <= 1e-10
    # Resuming may evaluate the saved best point once more.
    assert len(points) - (result.nfev - 35) in (0, 1)
    assert result.history.nit.tolist() == list(range(1, result.nit + 1))


def test_objects_are_converted_inside_user_containers():
    container = load_fixture("objects")
    methods = cases.make_methods()
    schedules = [each.pop("schedule").mean_rate for each in (container.methods, methods)]
    assert schedules[0](3) == schedules[1](3) == 0.25
    assert container.methods == methods
    assert container.aliases[0] is container.aliases[1] is container.methods["cma"]
    assert container.float64_array.tolist() == [1 + 2.0**-40]
    assert type(container.structure) is jax.tree_util.PyTreeDef
    assert container.structure == jax.tree.structure(cases.PYTREE_X0)


@pytest.mark.parametrize("name", cases.PICKLED_SEARCHES)
def test_pickled_search_resumes_to_solution(name):
    search, state = load_fixture("objects").records[name]
    assert isinstance(search, ng.Search)
    assert_state_resumes(cases.SEARCH_CASES[name], state, EXPECTED[f"state_{name}"], search)


def test_current_pickles_load_too():
    search = cases.SEARCH_CASES["cma"].make_search()
    state, methods = search.init(0), [ng.cma("low_rank"), ng.sr(ng.Gaussian(3, [(0, 1)]))]
    methods += [ng.Binary(14, [(0, 1)], sweeps=9, max_r_hat=2.0), ng.Finite.saturated(3)]
    methods.append(cases.make_methods()["user_family"])
    file = io.BytesIO(pickle.dumps((search, search.result(state), methods)))
    loaded_search, result, loaded_methods = load_pickle(file)
    np.testing.assert_array_equal(loaded_search.ask(result.state), search.ask(state))
    assert loaded_methods == methods


@pytest.mark.parametrize("file", [b"bytes", io.StringIO("text"), None])
def test_invalid_file_argument_raises(file):
    with pytest.raises(TypeError, match="file must be a path or a binary file"):
        load_pickle(file)
