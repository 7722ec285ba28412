"""Find the lowest-energy cluster of 13 atoms, by a batch of searches in one compiled program."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import natgrad_jax as ng

ATOM_COUNT = 13
KNOWN_MINIMUM = -44.326801  # the icosahedron; Wales and Doye, J. Phys. Chem. A 101, 1997
RUN_COUNT = 96
GENERATION_COUNT = 1500


def compute_energy(positions):
    first, second = np.triu_indices(ATOM_COUNT, 1)
    attraction = jnp.sum((positions[first] - positions[second]) ** 2, axis=-1) ** -3
    return 4 * jnp.sum(attraction * (attraction - 1))


def run_search(key):
    x0_key, key = jax.random.split(key)
    x0 = jax.random.uniform(x0_key, (ATOM_COUNT, 3), minval=-1, maxval=1)
    return ng.minimize(compute_energy, x0, 0.1, key=key, steps=GENERATION_COUNT, progress=True)


jax.config.update("jax_enable_x64", True)
keys = jax.random.split(jax.random.key(0), RUN_COUNT)
print(f"Compiling {RUN_COUNT} searches for {jax.devices()[0].device_kind} ...")
run_batch = jax.jit(jax.vmap(run_search)).lower(keys).compile()

start_time = time.perf_counter()
result = jax.block_until_ready(run_batch(keys))
seconds = time.perf_counter() - start_time
jax.effects_barrier()

solved_count = int((result.fun < KNOWN_MINIMUM + 1e-5).sum())
print(f"Best energy:   {result.fun.min():.6f}")
print(f"Known minimum: {KNOWN_MINIMUM:.6f}, found by {solved_count} of {RUN_COUNT} runs")
print(f"Speed:         {result.nfev.sum() / seconds:,.0f} evaluations a second")
assert solved_count > 0
