"""Every method under JAX's defaults: float32, with XLA's optimizations enabled."""

import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import (
    CONTINUOUS_METHODS,
    FIXED_SUPPORT_METHODS,
    is_all_finite,
)

KEY_COUNT = 10
CASES = {name: (make(3), np.zeros(3)) for name, make in CONTINUOUS_METHODS.items()}
CASES |= FIXED_SUPPORT_METHODS


def shifted_sphere(x):
    return jnp.sum((x - 1.0) ** 2)


@pytest.mark.parametrize(("method", "x0"), CASES.values(), ids=CASES)
def test_method_reaches_target_under_jax_defaults(method, x0):
    result = ng.minimize(shifted_sphere, x0, method=method, key=range(KEY_COUNT), target=1e-6)
    assert result.fun.dtype == np.float32 and is_all_finite(result.state)
    is_solved = result.success & (np.abs(result.x - 1).max(axis=1) < 2e-3)
    assert np.mean(is_solved) >= 0.9
