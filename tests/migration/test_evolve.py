"""The states of `evolve` that 0.2.0 stored."""

import functools

import jax
import numpy as np
import pytest
from flax import serialization

from natgrad_jax.migration import restore_optax_state
from tests.migration import cases
from tests.migration.helpers import (
    EXPECTED,
    TOLERANCE,
    flatten_points,
    list_fixtures,
    load_fixture,
)

pytestmark = pytest.mark.unoptimized


@functools.cache
def compile_step(name):
    return jax.jit(functools.partial(cases.run_evolve_step, cases.EVOLVE_CASES[name]()))


@pytest.mark.parametrize(("stem", "name"), [*list_fixtures("evolve"), ("protocol0", "cma")])
def test_pickled_state_resumes_to_solution(stem, name):
    expected, run_step = EXPECTED.get(stem, EXPECTED["evolve_cma"]), compile_step(name)
    flat = np.float32(expected["parameters"])
    state, parameters = run_step(load_fixture(stem), {"bias": flat[0], "weights": flat[1:]})
    np.testing.assert_allclose(flatten_points(parameters), expected["next_parameters"], atol=1e-3)
    for _ in range(150):
        state, parameters = run_step(state, parameters)
    assert cases.quadratic(parameters) < TOLERANCE


@pytest.mark.parametrize("name", cases.EVOLVE_CASES)
def test_state_dict_equals_pickled_state(name):
    data = (cases.FIXTURE_DIRECTORY / f"evolve_{name}.msgpack").read_bytes()
    target = jax.eval_shape(cases.EVOLVE_CASES[name]().init, cases.make_evolve_parameters())
    state = restore_optax_state(target, serialization.msgpack_restore(data))
    for stored in (load_fixture(f"evolve_{name}"), serialization.to_state_dict(state)):
        jax.tree.map(np.testing.assert_array_equal, restore_optax_state(target, stored), state)
