"""Large n, many runs and two hosts, beside evosax; and with a GPU, the cases that need one.

Name some of the tables (`large`, `growth`, `hosts`, `gpu`, `cigar`) to measure only those.
`cigar` takes about seven minutes, and runs only when it is named.
"""

import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import natgrad_jax as ng
from benchmarks.hosts import run_hosts
from benchmarks.peers import EvosaxSearch, make_evosax_run
from benchmarks.report import best_time, wall_time, write_table
from natgrad_jax.methods.base import get_default_popsize

LINEAR_COST_METHODS = {
    "`snes`": (ng.snes(), "SNES"),
    '`cma("diagonal")`': (ng.cma("diagonal"), "Sep_CMA_ES"),
    '`cma("low_rank")`': (ng.cma("low_rank"), "LM_MA_ES"),
}
TARGET = 1e-8


def sphere(x):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(x))


def get_evosax_algorithm(name):
    from evosax import algorithms  # imported late, to keep it out of the peak memory

    return getattr(algorithms, name)


def make_network(n):
    """n weights in five layers."""
    return [{"w": jnp.ones((n // 500 - 1, 100)), "b": jnp.ones(100)} for _ in range(5)]


def compare_generation_times(name, method, peer, x0, steps, runs=None):
    """A table row of milliseconds per generation. natgrad_jax checks its termination criteria."""
    popsize = method.population(sum(leaf.size for leaf in jax.tree.leaves(x0)))
    seeds = np.array(0) if runs is None else np.arange(runs)
    peer_run = make_evosax_run(get_evosax_algorithm(peer), sphere, x0, popsize, steps)

    def run_evosax(seed):
        return peer_run(jax.random.key(seed))

    def run_natgrad(key):
        return ng.minimize(sphere, x0, 1.0, method=method, max_evals=steps * popsize, key=key)

    calls = run_natgrad, jax.jit(run_evosax if runs is None else jax.vmap(run_evosax))
    natgrad_ms, evosax_ms = (1e3 * best_time(functools.partial(f, seeds), 2) / steps for f in calls)
    ratio = evosax_ms / natgrad_ms
    return [name, f"{natgrad_ms:,.2f}", f"`{peer}`", f"{evosax_ms:,.2f}", f"{ratio:.1f}×"]


def write_comparison(table, rows):
    write_table(table, ["Case", "ms a generation", "evosax", "evosax, ms", "Ratio"], rows)


def report_large_dimensions():
    starts = {
        "n=10,000": (jnp.ones(10**4), 100, list(LINEAR_COST_METHODS)),
        "n=1,000,000": (jnp.ones(10**6), 2, list(LINEAR_COST_METHODS)[:2]),
        "n=1,000,000 in 10 arrays": (make_network(10**6), 2, list(LINEAR_COST_METHODS)[:1]),
    }
    rows = [
        compare_generation_times(f"{name}, {case}", *LINEAR_COST_METHODS[name], x0, steps)
        for case, (x0, steps, names) in starts.items()
        for name in names
    ]
    write_comparison("scale", rows)


def report_gpu():
    if jax.default_backend() != "gpu":
        print("No GPU: its cases are not measured.\n")
        return
    rows = [
        compare_generation_times(
            f"4,096 runs, n={n}", ng.cma(), "CMA_ES", jnp.ones(n), 20, runs=4096
        )
        for n in (10, 40, 100)
    ]
    large_population_row = compare_generation_times(
        "n=1,000, popsize 4,096", ng.cma(popsize=4096), "CMA_ES", jnp.ones(1000), 20
    )
    write_comparison("gpu", [*rows, large_population_row])


def measure_cost(method, n, runs, steps):
    """Seconds for a generation, and the bytes of all the buffers of the program."""
    inputs = jnp.ones(n), jnp.arange(runs) if runs > 1 else 0
    search = functools.partial(ng.minimize, sphere, method=method, steps=steps)
    program = jax.jit(lambda x0, key: search(x0, key=key)).lower(*inputs).compile()
    memory = program.memory_analysis()
    size = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return np.array([best_time(lambda: program(*inputs)) / steps, size])


def print_peak_memory():
    """Print the peak resident memory of this process after a generation, in MB."""
    ng.minimize(sphere, make_network(10**6), 1.0, method=ng.snes(popsize=1024), steps=1)
    print(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6)


def report_growth():
    pairs = {
        f"{name}, n=10,000 to 100,000, popsize 32": [
            measure_cost(method.replace(popsize=32), n, 1, 25) for n in (10**4, 10**5)
        ]
        for name, (method, _) in LINEAR_COST_METHODS.items()
    }
    pairs["`cma`, n=10, 256 to 2,560 runs"] = [
        measure_cost(ng.cma(), 10, runs, 25) for runs in (256, 2560)
    ]
    rows = []
    for name, costs in pairs.items():
        columns = zip(*(np.array(costs) * [1e3, 1e-6]), strict=True)
        rows.append([name, *(f"{a:,.2f} to {b:,.2f} ({b / a:.1f}×)" for a, b in columns)])
    command = [sys.executable, "-m", "benchmarks.scale", "peak"]
    megabytes = float(subprocess.run(command, capture_output=True, check=True).stdout)
    rows.append(["`snes`, n=1,000,000, popsize 1,024", "", f"{megabytes:,.0f}, the whole process"])
    write_table("growth", ["Case", "ms a generation", "Memory, MB"], rows)


def report_hosts():
    one_host_seconds, two_host_seconds = (
        float(re.search(r"second call: (\S+)", run_hosts(count, "--substeps", "3000")[0])[1])
        for count in (1, 2)
    )
    row = [
        f"{one_host_seconds:.2f}",
        f"{two_host_seconds:.2f}",
        f"{one_host_seconds / two_host_seconds:.2f}×",
    ]
    write_table("hosts", ["One process, s", "Two processes, s", "Ratio"], [row])


def report_cigar(n=10**4):
    """evosax gets twice the time that `low_rank` took, unless it reaches the target sooner."""
    axis = np.random.default_rng(0).standard_normal(n)
    axis /= np.linalg.norm(axis)

    def f(x):
        axial_component = x @ axis
        return axial_component**2 + 1e6 * jnp.sum((x - axial_component * axis) ** 2)

    run_natgrad = functools.partial(ng.minimize, f, np.ones(n), 1.0, method=ng.cma("low_rank"))
    results = [run_natgrad(target=np.inf)]  # compiles
    natgrad_seconds = wall_time(lambda: results.append(run_natgrad(target=TARGET)))

    search = EvosaxSearch(
        get_evosax_algorithm("LM_MA_ES"), jnp.ones(n), 1.0, get_default_popsize(n)
    )

    def run_generation(_, state):
        return search.tell(state, jax.vmap(f)(search.ask(state)))

    states = [search.init(jax.random.key(0))]
    run_segment = jax.jit(lambda state: jax.lax.fori_loop(0, 20, run_generation, state))
    states, evosax_seconds = [run_segment(run_segment(states[0]))], 0.0

    def advance_state():
        states[0] = run_segment(states[0])
        return states

    while evosax_seconds < 2 * natgrad_seconds and not states[0][-1].best_fitness <= TARGET:
        evosax_seconds += wall_time(advance_state)
    result, peer = results[-1], states[0][-1]
    outcomes = [
        ('`cma("low_rank")`', natgrad_seconds, result.nfev, result.fun),
        (
            "evosax `LM_MA_ES`",
            evosax_seconds,
            peer.generation_counter * search.popsize,
            peer.best_fitness,
        ),
    ]
    rows = [[name, f"{s:.0f}", f"{int(nfev):,}", f"{fun:.1e}"] for name, s, nfev, fun in outcomes]
    write_table("cigar", ["Method", "Seconds", "Evaluations", "Best value"], rows)


if __name__ == "__main__":
    tables = {
        "large": report_large_dimensions,
        "growth": report_growth,
        "hosts": report_hosts,
        "gpu": report_gpu,
        "cigar": report_cigar,
        "peak": print_peak_memory,
    }
    for name in sys.argv[1:] or ("large", "growth", "hosts", "gpu"):
        with jax.enable_x64(name == "cigar"):
            tables[name]()
