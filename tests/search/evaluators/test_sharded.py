"""Four CPU devices, which conftest.py makes visible."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import natgrad_jax as ng

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

DEVICES = jax.devices("cpu")
EXPLICIT = jax.make_mesh((4,), ("devices",), (AxisType.Explicit,), devices=DEVICES)
AUTO = Mesh(np.reshape(DEVICES, (2, 2)), ("hosts", "devices"))
CENTER = np.arange(8.0)


def squared_distance(x, center):
    return jnp.sum((x - center) ** 2)


def minimize_distance(center=CENTER, **options):
    """With 10 points in a generation, which 4 devices do not divide."""
    return ng.minimize(squared_distance, np.ones(8), 1.0, args=(center,), max_evals=300, **options)


def assert_results_close(result, expected):
    for name in ("x", "fun", "mean", "nfev", "status"):
        np.testing.assert_allclose(getattr(result, name), getattr(expected, name), atol=1e-10)


@pytest.mark.parametrize("mesh", [EXPLICIT, AUTO], ids=["explicit", "auto"])
def test_sharded_result_matches_single_device(mesh):
    result = minimize_distance(mesh=mesh)
    assert result.x.sharding.device_set == set(DEVICES)
    assert_results_close(result, minimize_distance())


def test_ambient_mesh_with_sharded_args_matches_single_device():
    with jax.set_mesh(EXPLICIT):
        center = jax.device_put(CENTER, NamedSharding(EXPLICIT, PartitionSpec("devices")))
        result = jax.jit(functools.partial(minimize_distance, mesh=EXPLICIT))(center)
    assert_results_close(result, minimize_distance())


def test_state_resumes_on_another_mesh():
    def run_first_segment(**options):
        return ng.minimize(
            squared_distance, np.ones(8), 1.0, args=(CENTER,), max_evals=100, **options
        )

    assert_results_close(
        minimize_distance(mesh=AUTO, state=run_first_segment(mesh=EXPLICIT).state),
        minimize_distance(),
    )


def test_sharded_batch_matches_individual_runs():
    batch = minimize_distance(key=np.arange(6), mesh=EXPLICIT)
    assert batch.x.shape == (6, 8)
    for key in range(6):
        assert_results_close(
            jax.tree.map(lambda a, key=key: np.asarray(a)[key], batch), minimize_distance(key=key)
        )


def test_each_device_evaluates_only_its_shard():
    device_indices = []

    def recording_sphere(x):
        jax.debug.callback(device_indices.append, jax.lax.axis_index("devices") + 0 * x[0])
        return jnp.sum(x**2)

    ng.minimize(recording_sphere, np.ones(8), method=ng.cma(popsize=12), steps=1, mesh=EXPLICIT)
    jax.effects_barrier()
    assert np.bincount(np.array(device_indices, int)).tolist() == [3, 3, 3, 3]


def test_sharded_gradient_matches_single_device():
    def compute_gradient(mesh):
        return jax.jit(jax.grad(lambda center: minimize_distance(center, steps=4, mesh=mesh).fun))(
            CENTER
        )

    np.testing.assert_allclose(compute_gradient(EXPLICIT), compute_gradient(None), atol=1e-10)


def list_collectives(n, method):
    """The name and output size of each collective in the lowered program."""
    search = functools.partial(ng.minimize, squared_distance, args=(0.0,), method=method, steps=4)
    program = jax.jit(lambda x0: search(x0, mesh=EXPLICIT).x).lower(np.ones(n)).as_text()
    collective = r'"stablehlo\.(all_\w+|collective_\w+|reduce_scatter)".*?\) -> tensor<([\dx]*)f'
    matches = re.findall(collective, program, flags=re.S)
    return sorted((op, math.prod(map(int, shape.split("x")[:-1]))) for op, shape in matches)


def test_collectives_transfer_only_values_and_sums():
    assert list_collectives(100, ng.cma(popsize=64)) == [("all_gather", 64)]
    n = 2**17
    assert list_collectives(n, ng.snes(popsize=256)) == [
        ("all_gather", 256),
        *[("all_reduce", n)] * 2,
    ]


def test_ask_tell_accepts_sharded_population():
    search = ng.Search(jnp.ones(5), 1.0, method=ng.cma(popsize=10))

    def compute_final_mean(shard_points):
        @jax.jit
        def run_generation(state):
            points = shard_points(search.ask(state))
            assert points.shape == (10, 5)
            return search.tell(state, jnp.sum(points**2, axis=1))

        state = search.init(0)
        for _ in range(20):
            state = run_generation(state)
        return search.result(state).mean

    row_sharding = NamedSharding(AUTO, PartitionSpec(AUTO.axis_names))
    sharded = compute_final_mean(
        lambda points: jax.lax.with_sharding_constraint(points, row_sharding)
    )
    np.testing.assert_allclose(sharded, compute_final_mean(lambda points: points), atol=1e-10)


def test_invalid_mesh_raises():
    with pytest.raises(TypeError, match="mesh must be"):
        minimize_distance(mesh=DEVICES)
