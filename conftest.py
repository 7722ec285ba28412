"""Tests run under JAX's defaults, unless they opt in to the marks that pyproject.toml lists."""

import contextlib

import jax
import pytest

import natgrad_jax as ng

jax.config.update("jax_num_cpu_devices", 4)
ng.set_memory_limit(8 * 2**30)  # so that the same sizes raise on every machine


@contextlib.contextmanager
def set_jax_option(name, value):
    """Set the option for all threads, and undo any change that the test itself makes to it."""
    previous = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, previous)


def has_mark(request, name):
    return request.node.get_closest_marker(name) is not None


@pytest.fixture(autouse=True, scope="module")
def _configure_module(request):
    with (
        set_jax_option("jax_enable_x64", has_mark(request, "float64")),
        set_jax_option("jax_disable_most_optimizations", has_mark(request, "unoptimized")),
    ):
        yield
    # Compiled programs are cached regardless of the optimization level, and thousands of them
    # would exceed Linux's limit on the memory mappings of a process.
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _configure_test(request, doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jax.numpy, ng=ng)
    with set_jax_option("jax_enable_x64", has_mark(request, "float64")):
        yield
