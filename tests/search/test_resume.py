"""A call never returns the result of another problem, and loses no evaluation."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import assert_identical, sphere
from tests.search.helpers import CountingSphere, minimize_briefly

pytestmark = pytest.mark.unoptimized


def distance(x, center, limit):
    return 1e-5 * sphere(x - center)


def upper_limit(x, center, limit):
    return x[0] - limit


def solve(f=distance, **options):
    defaults = {"args": (3.0, 2.0), "bounds": (-9, 9), "constraints": upper_limit}
    return ng.minimize(f, np.zeros(2), **defaults | options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"args": (1.0, 2.0)}, "another f or other args"),
        ({"args": (3.0, 2.5)}, "other constraints"),
        ({"bounds": (-1, 1)}, "bounds"),
        ({"bounds": (-20, 20)}, "bounds"),
        ({"maximize": True}, "maximize"),
        ({"f": ng.external(lambda x, *_: sphere(x))}, "another"),
    ],
)
def test_state_of_another_problem_raises(change, cause):
    with pytest.raises(ValueError, match=cause):
        solve(state=solve().state, **change)


def test_state_of_another_problem_is_invalid_under_jit():
    first = solve()
    resume = jax.jit(lambda center: solve(state=first.state, args=(center, 2.0)))
    assert resume(1.0).status == ng.Status.INVALID_INPUT
    assert_identical(resume(3.0).x, first.x)


def test_checkpoint_of_another_external_objective_raises(tmp_path):
    path = tmp_path / "run.npz"
    first = ng.minimize(ng.external(lambda x: 1e-5 * sphere(x - 3)), [0, 0], checkpoint=path)
    with pytest.raises(ValueError, match=r"checkpoint .* another f"):
        ng.minimize(ng.external(lambda x: 1e-5 * sphere(x - 1)), [0, 0], checkpoint=path)
    repaired = ng.external(lambda x: 1e-5 * np.dot(x - 3, x - 3))
    assert ng.minimize(repaired, [0, 0], checkpoint=path).nfev == first.nfev
    with pytest.raises(ValueError, match="state was passed"):
        ng.minimize(repaired, [0, 0], checkpoint=path, state=first.state)


def test_restarts_can_be_added_when_resuming(tmp_path):
    def two_wells(x):
        return jnp.minimum((x[0] + 90) ** 2 + 1, (x[0] - 50) ** 2)

    options = {"bounds": (-100, 100), "checkpoint": tmp_path / "run.npz"}
    assert ng.minimize(two_wells, [-90.0], 1.0, **options).fun == pytest.approx(1)
    result = ng.minimize(two_wells, [-90.0], 1.0, restarts=5, **options)
    assert result.success and result.fun < 1e-6


def test_search_without_finite_value_resumes_with_repaired_objective():
    failed = ng.minimize(ng.external(lambda x: np.nan), [1, 1])
    assert failed.status == ng.Status.NO_FINITE_VALUE
    result = ng.minimize(ng.external(sphere), [1, 1], state=failed.state)
    assert result.success and result.fun < 1e-12 and result.nfev > failed.nfev


@pytest.mark.parametrize("is_parallel", [False, True])
def test_exception_keeps_the_other_evaluations_of_its_generation(is_parallel, tmp_path):
    path, repaired = tmp_path / "run.npz", CountingSphere()
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="on_error"):
        failing = ng.external(CountingSphere(3), pool.map if is_parallel else map)
        minimize_briefly(failing, checkpoint=path)
    resumed = minimize_briefly(ng.external(repaired), checkpoint=path)
    assert_identical(resumed, minimize_briefly(ng.external(sphere)))
    assert repaired.call_count == 200 - (9 if is_parallel else 2)


def test_on_error_ranks_an_exception_last():
    def f(x):
        return 1 / float(x[0] > 0) * sphere(x - 1)

    result = ng.minimize(ng.external(f, on_error="nan"), [0.1, 0.1])
    assert result.success and result.fun < 1e-12
    with pytest.raises(ValueError, match="on_error"):
        ng.external(f, on_error="ignore")


def test_each_call_reads_the_current_data():
    data, settings = np.array([1.0, 2.0]), {"shift": 0.0}

    def f(x):
        return sphere(x - data - settings["shift"])

    np.testing.assert_allclose(ng.minimize(f, [0, 0]).x, [1, 2], atol=1e-4)
    data *= 10
    np.testing.assert_allclose(ng.minimize(f, [0, 0]).x, [10, 20], atol=1e-4)
    settings["shift"] = 1.0
    with jax.enable_x64(True):
        np.testing.assert_allclose(ng.minimize(f, [0, 0]).x, [11, 21], atol=1e-9)


def test_programs_are_released_with_their_function():
    def count_programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    counts, references = [], []
    for center in range(5):
        f = lambda x, center=center + 0.5: sphere(x - center)  # noqa: E731
        ng.minimize(f, [0.0], steps=1)
        references.append(weakref.ref(f))
        del f
        counts.append(count_programs())
    assert counts[-1] <= counts[2] and not any(reference() for reference in references)
