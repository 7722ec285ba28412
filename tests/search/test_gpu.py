"""Properties of the program lowered for CUDA, and tests that need a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import (
    sphere,
)

needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def lower_for_cuda(n, **options):
    run_batch = jax.jit(lambda x0, keys: ng.minimize(sphere, x0, key=keys, **options).x)
    traced = run_batch.trace(np.ones(n, np.float32), np.arange(4))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("method", "n", "options"),
    [
        (ng.cma(), 33, {"restarts": 2, "bounds": (-1, 2), "constraints": jnp.sum}),
        (ng.cma("diagonal"), 1000, {"noisy": True}),
        (ng.cma("low_rank", popsize=256), 100_000, {}),
        (ng.xnes(), 33, {}),
        (ng.snes(), 33, {}),
    ],
    ids=["cma", "diagonal", "low_rank", "xnes", "snes"],
)
def test_cuda_program_has_only_highest_precision_products(method, n, options):
    program = lower_for_cuda(n, method=method, steps=4, **options)
    # Decompositions, solves and calls to the host are all custom calls.
    assert re.findall(r"custom_call @(\w+)|stablehlo\.(?:cholesky|triangular_solve)", program) == []
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


def test_decomposition_lowers_to_custom_call():
    traced = jax.jit(jnp.linalg.eigh).trace(np.eye(33, dtype=np.float32))
    assert "custom_call @" in traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_gpu
def test_gpu_evaluation_count_matches_cpu():
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((10, 10)))[0]
    matrix = (rotation * np.logspace(0, 2, 10)).astype(np.float32)

    def ellipsoid(x):
        return sphere(jnp.matmul(x, matrix, precision="highest"))

    def count_evaluations(platform):
        with jax.default_device(jax.devices(platform)[0]):
            result = ng.minimize(ellipsoid, np.ones(10, "f"), 1.0, key=range(10), target=1e-8)
        assert (result.status == ng.Status.TARGET).all()
        return np.median(result.nfev)

    precision = jax.config.jax_default_matmul_precision
    assert count_evaluations("gpu") == pytest.approx(count_evaluations("cpu"), rel=0.2)
    assert jax.config.jax_default_matmul_precision == precision
