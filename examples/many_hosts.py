"""Fit a simulator, with each population sharded over the devices of all hosts.

Without arguments this uses the devices of one machine. For more, start it on each host:

    python examples/many_hosts.py --coordinator ADDRESS:PORT --hosts 2 --host 0
    python examples/many_hosts.py --coordinator ADDRESS:PORT --hosts 2 --host 1

ADDRESS is that of host 0. Under Slurm, Open MPI or Cloud TPU, `jax.distributed.initialize()` finds
all this by itself.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import natgrad_jax as ng

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator")
parser.add_argument("--hosts", type=int, default=1)
parser.add_argument("--host", type=int, default=0)
parser.add_argument("--substeps", type=int, default=10, help="integration steps per observation")
parser.add_argument("--checkpoint", help="a file that every host can read; the first writes it")
options = parser.parse_args()

if options.coordinator:
    jax.distributed.initialize(
        options.coordinator,
        options.hosts,
        options.host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=options.coordinator,
    )

TRUE_PARAMETERS = np.array([2.0, 0.3], np.float32)  # stiffness and friction


def simulate_pendulums(parameters):
    """The angles of 64 pendulums at ten times within one second."""
    stiffness, friction = parameters
    dt = 0.1 / options.substeps

    def advance_substep(_, state):
        angle, angular_velocity = state
        angular_velocity -= dt * (stiffness * jnp.sin(angle) + friction * angular_velocity)
        return angle + dt * angular_velocity, angular_velocity

    def advance_interval(state, _):
        state = jax.lax.fori_loop(0, options.substeps, advance_substep, state)
        return state, state[0]

    return jax.lax.scan(advance_interval, (jnp.linspace(0.1, 3, 64), jnp.zeros(64)), length=10)[1]


def compute_loss(parameters, observed):
    return jnp.mean((simulate_pendulums(parameters) - observed) ** 2)


# Every host makes the same call with the same arguments, and gets the same result.
mesh = jax.make_mesh((jax.device_count(),), ("devices",))
observed = np.asarray(jax.jit(simulate_pendulums)(TRUE_PARAMETERS))
for call in ("first", "second"):
    start_time = time.perf_counter()
    result = ng.minimize(
        compute_loss,
        [1.0, 1.0],
        0.5,
        args=(observed,),
        method=ng.cma(popsize=30),
        steps=35,
        mesh=mesh,
        checkpoint=options.checkpoint,
    )
    print(f"{call} call: {time.perf_counter() - start_time:.3f} s")
print("devices:", mesh.size)
print("parameters:", *np.asarray(result.x))
np.testing.assert_allclose(result.x, TRUE_PARAMETERS, atol=0.01)
