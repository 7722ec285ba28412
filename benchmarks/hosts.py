"""Simulate several hosts on one machine: one process per core, connected over loopback."""

import contextlib
import functools
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
LOOPBACK = "127.0.0.1"
EXAMPLE_PATH = ROOT / "examples" / "many_hosts.py"


def run_hosts(host_count, *arguments):
    """Run the example in `host_count` processes, and return the standard output of each."""
    with socket.create_server((LOOPBACK, 0)) as free_port_socket:
        coordinator = f"{LOOPBACK}:{free_port_socket.getsockname()[1]}"
    # gRPC would send even loopback traffic through a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "benchmarks.hosts", "--coordinator", coordinator, *arguments]
    with contextlib.ExitStack() as stack:
        processes = []
        for host in range(host_count):
            host_command = [*command, "--hosts", str(host_count), "--host", str(host)]
            process = subprocess.Popen(
                host_command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    if any(process.returncode for process in processes):
        exit_codes = [process.returncode for process in processes]
        raise RuntimeError(f"the host processes exited with {exit_codes} and printed {outputs}")
    return outputs


def run_host_process():
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(sys.argv[-1]) % len(cores)]])
    from jaxlib import _jax

    # Gloo binds to the address of the machine's hostname, and JAX has no option to change that.
    # Unlike a network namespace, passing the address needs no privileges.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    _jax.make_gloo_tcp_collectives = gloo
    runpy.run_path(str(EXAMPLE_PATH), run_name="__main__")
    connections = psutil.Process().net_connections()
    endpoints = [endpoint for c in connections for endpoint in (c.laddr, c.raddr) if endpoint]
    print("addresses:", *sorted({endpoint.ip.removeprefix("::ffff:") for endpoint in endpoints}))


if __name__ == "__main__":
    run_host_process()
