"""Each CPU kernel equals the reference kernel, and only programs for a CPU contain it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import natgrad_jax as ng
from natgrad_jax import kernels
from natgrad_jax.kernels import cpu, reference
from tests.problems import CONTINUOUS_METHODS, sphere

TRANSFORMS = {
    "jit": lambda kernel: lambda *args: kernel(*(arg[0] for arg in args)),
    "vmap": jax.vmap,
    "grad": lambda kernel: jax.grad(lambda *args: jnp.sin(jax.vmap(kernel)(*args)).sum(), -1),
}
FUSED_WIDTH, FUSED_TERMS = cpu.FUSED_WIDTHS[0], cpu.MAX_FUSED_TERMS
CASES = [
    ("materialize_array", [(3, 5)]),
    ("compute_squared_norms", [(7,)]),
    ("compute_squared_norms", [(3, 7)]),
    *[
        ("sum_outer_products", [(k,), (k, m), (k, 3)])
        for k, m in [(FUSED_TERMS, FUSED_WIDTH), (FUSED_TERMS + 1, FUSED_WIDTH), (1, 5)]
    ],
]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(("name", "shapes"), CASES, ids=str)
def test_cpu_kernel_equals_reference(name, shapes, transform):
    rng = np.random.default_rng(0)
    args = [rng.uniform(-1, 1, (2, *shape)).astype(np.float32) for shape in shapes]
    actual, expected = (jax.jit(transform(getattr(m, name)))(*args) for m in (cpu, reference))
    assert_allclose(actual, expected, atol=2e-5, strict=True)


def test_every_cpu_kernel_has_contract_case():
    members = vars(cpu).items()
    names = {name for name, value in members if getattr(value, "__module__", "") == cpu.__name__}
    assert names == {name for name, _ in CASES}


def test_materialize_array_preserves_extreme_values():
    finfo = np.finfo(np.float32)
    array = np.array([0, finfo.tiny, finfo.max, 1 + finfo.eps, -np.inf, np.nan], np.float32)
    assert_array_equal(jax.jit(cpu.materialize_array)(array), array)


@pytest.mark.float64
@pytest.mark.parametrize("n", [5, 100])
def test_sum_outer_products_matches_einsum(n):
    rng = np.random.default_rng(0)
    weights, (left, right) = rng.standard_normal(9), rng.standard_normal((2, 9, n))
    actual = jax.jit(kernels.sum_outer_products)(weights, left, right)
    assert_allclose(actual, np.einsum("k,ki,kj->ij", weights, left, right), atol=1e-12)


@pytest.mark.parametrize("make_method", CONTINUOUS_METHODS.values(), ids=CONTINUOUS_METHODS)
def test_only_cpu_program_has_optimization_barrier(make_method):
    program = jax.jit(lambda x0: ng.minimize(sphere, x0, method=make_method(3), steps=1).x)
    traced = program.trace(np.ones(3))
    assert "optimization_barrier" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "optimization_barrier" not in traced.lower(lowering_platforms=("cuda",)).as_text()
