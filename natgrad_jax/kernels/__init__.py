"""The inner operations of a generation. Each back end's form is selected when JAX lowers it."""

import functools

import jax

from natgrad_jax.kernels import cpu, reference

materialize_array = functools.partial(
    jax.lax.platform_dependent, cpu=cpu.materialize_array, default=reference.materialize_array
)
sum_outer_products = functools.partial(
    jax.lax.platform_dependent, cpu=cpu.sum_outer_products, default=reference.sum_outer_products
)
compute_squared_norms = functools.partial(
    jax.lax.platform_dependent,
    cpu=cpu.compute_squared_norms,
    default=reference.compute_squared_norms,
)
