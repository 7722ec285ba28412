import dataclasses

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
from tests.search.helpers import (
    minimize_quadratic,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def test_fun_equals_f_at_x_and_counts_match_budget():
    result = minimize_quadratic(max_evals=100)
    np.testing.assert_allclose(result.fun, quadratic(result.x, *make_quadratic_args()), rtol=1e-14)
    assert (result.nit, result.nfev) == (14, 98)


def test_maximize_equals_minimize_of_negated_objective():
    minimized = minimize_quadratic(target=1e-4)
    maximized = ng.maximize(
        quadratic, np.zeros(3), args=make_quadratic_args(height=-1), target=-1e-4
    )
    assert_identical(
        (minimized.x, minimized.fun, minimized.status),
        (maximized.x, -maximized.fun, maximized.status),
    )


def test_new_argument_values_do_not_recompile():
    compilations = []

    def record_compilation(event, *_, **__):
        compilations.extend([event] * ("jaxpr_to_mlir" in event or "backend_compile" in event))

    minimize_quadratic(sigma=1.0, max_evals=100, target=1e-3)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        minimize_quadratic(
            x0=[1, 2, 3],
            sigma=[1, 2, 2],
            key=5,
            args=make_quadratic_args(4.0),
            max_evals=2e3,
            target=0,
        )
        assert not compilations
        minimize_quadratic(method=ng.cma(popsize=13), max_evals=100)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


def test_all_key_types_give_same_run():
    keys = [3, np.int64(3), jnp.int32(3), jax.random.key(3), jax.random.PRNGKey(3)]
    assert len({float(minimize_quadratic(key=key, max_evals=50).fun) for key in keys}) == 1


def test_vmap_and_key_batch_match_individual_runs():
    individual_results = [minimize_quadratic(key=key, target=1e-6) for key in range(3)]
    for batch in [
        jax.jit(jax.vmap(lambda key: minimize_quadratic(key=key, target=1e-6)))(jnp.arange(3)),
        minimize_quadratic(key=range(3), target=1e-6),
    ]:
        assert batch.nit.tolist() == [individual.nit for individual in individual_results]
        np.testing.assert_allclose(
            batch.x, [individual.x for individual in individual_results], rtol=1e-9
        )
        assert batch.message == "3 runs: Reached the target."


def test_vmap_maps_over_closed_over_value():
    centers = jnp.array([1.0, -2.0])
    xs = jax.vmap(lambda c: ng.minimize(lambda x: sphere(x - c), np.zeros(1)).x)(centers)
    np.testing.assert_allclose(xs[:, 0], centers, atol=1e-9)


def test_invalid_traced_sigma_gives_invalid_input_status():
    result = jax.vmap(lambda sigma: minimize_quadratic(sigma=sigma))(
        jnp.array([1.0, 0.0, -1.0, jnp.nan])
    )
    assert result.status.tolist() == [ng.Status.CONVERGED, *[ng.Status.INVALID_INPUT] * 3]
    assert np.isnan(result.x[1:]).all()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_steps_ignore_convergence_and_respect_max_evals(transform):
    long_run = transform(lambda: minimize_quadratic(steps=401))()
    assert (long_run.nit, long_run.status) == (401, ng.Status.STEPS)
    short_run = transform(lambda: minimize_quadratic(steps=400, max_evals=75))()
    assert (short_run.nfev, short_run.status) == (70, ng.Status.MAX_EVALS)


def test_each_evaluation_gets_distinct_key():
    key_data_rows = []

    def f(x, key, shift):
        jax.debug.callback(
            lambda data: key_data_rows.append(tuple(data.tolist())), jax.random.key_data(key)
        )
        return sphere(x - shift) + jax.random.poisson(key, 1.0)

    result = ng.minimize(f, np.zeros(2), has_key=True, args=(1.0,), steps=5)
    jax.effects_barrier()
    assert len(set(key_data_rows)) == len(key_data_rows) == result.nfev


def test_mutable_callable_and_non_array_args_are_supported():
    @dataclasses.dataclass
    class Distance:  # unhashable, and changed between calls
        center: float

        def __call__(self, x, norm, key):
            return norm(x[key] - self.center)[None]

    f = Distance(1.0)
    for f.center in (1.0, 2.0):
        result = ng.minimize(f, {"w": [0, 0]}, {"w": 2}, args=(sphere, "w"), target=1e-12)
        np.testing.assert_allclose(result.x["w"], f.center, atol=1e-6)


def test_float32_and_bfloat16_leaves_keep_dtype_without_x64():
    with jax.enable_x64(False):
        result = ng.minimize(
            lambda x: sphere(x[0] - 1) + sphere(x[1]), (0.0, jnp.ones(2, "bfloat16"))
        )
    assert [leaf.dtype.name for leaf in result.x] == ["float32", "bfloat16"]
    assert result.success and result.fun < 1e-8


def test_state_resumes_run_of_same_method_only():
    full_run, half_run = minimize_quadratic(max_evals=140), minimize_quadratic(max_evals=70)
    assert_identical(minimize_quadratic(max_evals=140, state=half_run.state), full_run)
    with pytest.raises(ValueError, match="state"):
        minimize_quadratic(state=half_run.state, method=ng.snes())
