"""Large populations: chunked evaluation reduces memory and gives the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from natgrad_jax.methods import gaussian

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

N = gaussian.MIN_LONG_ROW_SIZE + 1
MESH = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))


def tree_sphere(x):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(x))


def noisy_sphere(x, key):
    return tree_sphere(x) + jax.random.normal(key)


@pytest.mark.parametrize(
    ("method", "f", "options"),
    [
        (ng.snes(popsize=21), noisy_sphere, {"has_key": True, "mesh": MESH}),
        (ng.cma("diagonal", popsize=22), tree_sphere, {"bounds": (-1, 2), "constraints": jnp.sum}),
        (ng.cma("low_rank", popsize=21), tree_sphere, {"mesh": MESH}),
    ],
    ids=["snes", "diagonal", "low_rank"],
)
def test_chunked_run_matches_unchunked_run(method, f, options, monkeypatch):
    def run_search(**options):
        result = ng.minimize(f, np.ones(N), 0.5, method=method, steps=6, **options)
        return np.r_[result.x, result.mean, result.fun, result.nfev]

    unchunked = run_search(**{**options, "mesh": None})
    monkeypatch.setattr(gaussian, "MAX_UNCHUNKED_ENTRIES", 0)
    monkeypatch.setattr(gaussian, "CHUNK_ENTRIES", 2 * N)
    assert method.chunks(N) == 6  # for 11 pairs and 4 devices
    np.testing.assert_allclose(run_search(**options), unchunked, atol=1e-10)


@pytest.mark.parametrize("method", [ng.snes(popsize=1024), ng.cma("low_rank", popsize=1024)])
def test_million_weights_use_tenth_of_population_memory(method):
    weights = {"layer": jax.ShapeDtypeStruct((999, 1000), np.float32), "bias": np.ones(1000, "f")}
    program = jax.jit(lambda x0: ng.minimize(tree_sphere, x0, 1.0, method=method).x)
    memory = program.lower(weights).compile().memory_analysis()
    assert 4e6 < memory.temp_size_in_bytes < 4e8  # the population has 4e9


def test_full_covariance_exceeds_memory_limit_where_diagonal_runs():
    x0 = np.ones(200_000)
    with pytest.raises(ValueError, match=r"1,192\.1 GiB.*diagonal.*low_rank"):
        ng.minimize(tree_sphere, x0, 1.0, steps=10)
    program = jax.jit(
        lambda x0: ng.minimize(tree_sphere, x0, 1.0, method=ng.cma("diagonal"), steps=10)
    )
    program = program.lower(x0).compile()
    assert program.memory_analysis().temp_size_in_bytes < 5e8
    result = program(x0)
    assert result.nit == 10
    np.testing.assert_allclose(result.fun, np.sum(np.square(result.x)))


def test_batch_above_memory_limit_raises():
    with pytest.raises(ValueError, match=r"4,096 runs.*GiB.*fewer keys"):
        ng.minimize(tree_sphere, np.ones(1000), key=np.arange(4096))
