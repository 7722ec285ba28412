import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

N = 16
STATES = np.array(list(itertools.product([1, -1], repeat=N)), np.float32)
PAIRS = np.array([(i, (i + k) % N) for i in range(N) for k in (1, 4)])
COUPLINGS = np.random.default_rng(0).normal(size=len(PAIRS)).astype(np.float32)
METHOD = ng.regression(ng.Binary(N, PAIRS))


def spin_glass(x):
    return (x[..., PAIRS[:, 0]] * x[..., PAIRS[:, 1]]) @ COUPLINGS


CASES = {
    "in the span": spin_glass,
    "tiny": lambda x: 1e-30 * spin_glass(x),
    "huge": lambda x: 1e30 * spin_glass(x),
    "offset": lambda x: 1e4 + spin_glass(x),
    "cubic terms": lambda x: spin_glass(x) + (x[..., :-2] * x[..., 1:-1] * x[..., 2:]).sum(-1) / 3,
    "exponential": lambda x: jnp.exp(spin_glass(x) / 3),
    "nan": lambda x: jnp.where(x[..., 0] == x[..., 7], spin_glass(x), jnp.nan),
    "penalty": lambda x: jnp.where(x[..., 0] == x[..., 7], spin_glass(x), 1e12),
    "flat": lambda x: 0 * x[..., 0],
    "never finite": lambda x: jnp.nan * x[..., 0],
}


def evaluate_case(x, index):
    return jax.lax.switch(index, list(CASES.values()), x)


@pytest.fixture(scope="module")
def results():
    def minimize_case(index):
        x0 = np.zeros(N, np.float32)
        return ng.minimize(
            evaluate_case, x0, method=METHOD, args=(index,), restarts=1, max_evals=3000
        )

    batch = jax.device_get(jax.vmap(minimize_case)(jnp.arange(len(CASES))))
    return {case: (batch.x[k], batch.status[k], batch.mean[k]) for k, case in enumerate(CASES)}


@pytest.mark.parametrize("case", list(CASES)[:-2])
def test_optimum_matches_enumeration(results, case):
    values = np.asarray(CASES[case](STATES))
    (state_index,) = np.flatnonzero((results[case][0] == STATES).all(axis=1))
    assert values[state_index] == np.nanmin(values)


@pytest.mark.parametrize(
    ("case", "status"), [("flat", "FLAT"), ("never finite", "NO_FINITE_VALUE")]
)
def test_degenerate_objective_gives_failure_status(results, case, status):
    assert results[case][1] == ng.Status[status]
    assert np.isfinite(results[case][2]).all()


def test_independent_variables_with_exponential_weights_are_solved():
    weights = (-2.0) ** np.arange(30)
    method = ng.regression(ng.Binary(30))
    result = ng.maximize(ng.external(lambda x: weights @ x), np.zeros(30), method=method)
    assert result.x.tolist() == np.sign(weights).tolist()


@pytest.mark.float64
def test_bounds_and_oversized_fit_raise():
    with pytest.raises(ValueError, match="bounds does not work"):
        ng.minimize(spin_glass, np.zeros(N), method=METHOD, bounds=(-1, 1))
    with pytest.raises(ValueError, match=r"fit of 20,000 statistics.*GiB.*ng\.sr"):
        ng.minimize(jnp.sum, np.zeros(20000), method=ng.regression(ng.Binary(20000)))
