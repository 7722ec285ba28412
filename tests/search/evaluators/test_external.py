import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import (
    assert_identical,
    sphere,
)
from tests.search.helpers import (
    CountingSphere,
    minimize_briefly,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def test_call_count_stays_within_max_evals():
    f = CountingSphere()
    assert minimize_briefly(ng.external(f), steps=None, max_evals=25).nfev == f.call_count == 20


def test_external_run_matches_compiled_run():
    host, compiled = (
        minimize_briefly(ng.external(sphere), history=True),
        minimize_briefly(sphere, history=True),
    )
    np.testing.assert_allclose(host.history.mean, compiled.history.mean, rtol=1e-9)


def test_objective_receives_writable_float64_copy_without_x64():
    def f(x):
        assert type(x["w"]) is np.ndarray and x["w"].dtype == np.float64
        assert jnp.ones(1).dtype == jnp.float32
        x["w"] -= 1 + 1e-10
        return sphere(x["w"])

    with jax.enable_x64(False):
        result = ng.minimize(ng.external(f), {"w": jnp.zeros(2)})
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(result))
    np.testing.assert_allclose(result.x["w"], 1 + 1e-10, rtol=0, atol=1e-11)


def test_thread_and_process_pools_match_serial_run():
    serial = minimize_briefly(ng.external(np.linalg.norm))
    spawn = multiprocessing.get_context("spawn")
    for pool in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, spawn)):
        with pool:
            assert_identical(minimize_briefly(ng.external(np.linalg.norm, map=pool.map)), serial)


def test_keys_args_and_constraints_reach_host_objective():
    keys = set()

    def f(x, key, lower_bound):
        keys.add(np.random.default_rng(key).random())
        return sphere(x)

    result = ng.minimize(
        ng.external(f), [3, 3], has_key=True, args=(1,), constraints=lambda x, a: a - float(x[0])
    )
    np.testing.assert_allclose(result.x, [1, 0], atol=1e-4)
    assert len(keys) == result.nfev


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_exception_carries_resumable_partial_result(error):
    with pytest.raises(error, match="the simulator failed") as caught:
        minimize_briefly(ng.external(CountingSphere(failing_call=105, error=error)))
    partial, repaired = caught.value.result, CountingSphere()
    assert partial.nit == 10 and partial.fun == sphere(partial.x) and not partial.success
    assert_identical(
        minimize_briefly(ng.external(repaired), state=partial.state),
        minimize_briefly(ng.external(sphere)),
    )
    assert repaired.call_count == 96 + 1  # the missing evaluations, and one at the best point


def test_external_raises_under_jit():
    with pytest.raises(TypeError, match="external"):
        jax.jit(lambda: minimize_briefly(ng.external(sphere)))()
