"""Time and evaluations of the search methods, beside evosax, modcma, pycma and cmaes.

Name some of the tables (`generation`, `interfaces`, `evaluations`) to measure only those.
"""

import functools
import subprocess
import sys
import time

import cma
import cmaes
import jax
import jax.numpy as jnp
import numpy as np
from evosax import algorithms
from modcma import c_maes

import natgrad_jax as ng
from benchmarks.peers import make_evosax_run
from benchmarks.report import wall_time, write_table
from natgrad_jax.methods.base import get_default_popsize

STEPS = {10: 400, 20: 1000, 37: 1000, 40: 1000, 100: 500, 300: 200, 1000: 30}
MODCMA_UPDATES = ("COVARIANCE", "MATRIX", "CHOLESKY", "NATURAL_GRADIENT", "CMSA")
SEED_COUNT = 21
COOLDOWN_SECONDS = 0.3  # lets the busy-waiting BLAS threads of the previous run block


def make_curvatures(n, condition=1e6):
    return condition ** np.linspace(0, 1, n)


def ellipsoid(x):
    return (make_curvatures(len(x)) * x**2).sum()


def measure_best_times(*runs, repeats=4):
    """The minimum time of each of `runs`, in two interleaved rounds to even out machine load."""

    def measure_round(run):
        time.sleep(COOLDOWN_SECONDS)
        return min(wall_time(run) for _ in range(repeats))

    return np.min([[measure_round(run) for run in runs] for _ in range(2)], axis=0)


def make_natgrad_call(method, n, **options):
    return functools.partial(ng.minimize, ellipsoid, np.ones(n), 1.0, method=method, **options)


def make_evosax_call(algorithm, n, steps, popsize=None):
    run = make_evosax_run(
        algorithm, ellipsoid, jnp.ones(n), popsize or get_default_popsize(n), steps
    )
    return functools.partial(jax.jit(run), jax.random.key(0))


def measure_modcma(update, n, steps):
    """Seconds per generation, without initialization."""
    modules = c_maes.parameters.Modules()
    modules.matrix_adaptation = getattr(c_maes.options.MatrixAdaptationType, update)
    settings = c_maes.parameters.Settings(
        n, modules, sigma0=1.0, x0=np.ones(n), lambda0=get_default_popsize(n), max_generations=steps
    )
    strategy = c_maes.ModularCMAES(c_maes.Parameters(settings))
    weights = make_curvatures(n)
    return wall_time(lambda: strategy.run(lambda x: weights.dot(x * x))) / strategy.p.stats.t


def report_generation_times():
    rows = []
    for n in (10, 20, 37, 100, 300, 1000):
        steps, peer_steps = STEPS[n], STEPS[n] // (5 if n > 100 else 1)
        budget, repeats = steps * get_default_popsize(n), 15 if n <= 20 else 3
        fixed_call = make_natgrad_call(ng.cma(), n, steps=steps)
        terminating_call = make_natgrad_call(ng.cma(), n, max_evals=budget)
        evosax_call = make_evosax_call(algorithms.CMA_ES, n, peer_steps)
        times = measure_best_times(fixed_call, terminating_call, evosax_call, repeats=repeats)
        step_counts = [steps, int(terminating_call().nit), peer_steps]
        fixed_time, terminating_time, evosax_time = times / step_counts * 1e6
        time.sleep(COOLDOWN_SECONDS)
        trials = {update: measure_modcma(update, n, peer_steps) for update in MODCMA_UPDATES}
        fastest_updates = [update for update in trials if trials[update] < 5 * min(trials.values())]
        modcma_time = min(measure_modcma(update, n, steps) for update in fastest_updates * 3) * 1e6
        peer_cells = [f"{t:,.1f} ({t / fixed_time:.1f}×)" for t in (evosax_time, modcma_time)]
        rows.append([n, f"{fixed_time:.1f}", f"{terminating_time / fixed_time:.2f}×", *peer_cells])
    header = ["n", "`cma`, µs a generation", "With stopping rules", "evosax", "modcma"]
    write_table("speed", header, rows)


def measure_batch(n, runs, steps=100):
    keys = jax.random.split(jax.random.key(0), runs)
    run_natgrad = jax.jit(jax.vmap(lambda k: make_natgrad_call(ng.cma(), n, steps=steps)(key=k)))
    run = make_evosax_run(algorithms.CMA_ES, ellipsoid, jnp.ones(n), get_default_popsize(n), steps)
    calls = [functools.partial(program, keys) for program in (run_natgrad, jax.jit(jax.vmap(run)))]
    return measure_best_times(*calls, repeats=2) / steps


def measure_ask_tell(n, steps=200):
    weights = make_curvatures(n)

    def run_natgrad():
        search = ng.Search(np.ones(n), 1.0)
        state = search.init(0)
        for _ in range(steps):
            state = search.tell(state, [weights @ (x * x) for x in search.ask(state)])
        return state

    def run_pycma():
        strategy = cma.CMAEvolutionStrategy(np.ones(n), 1.0, {"verbose": -9})
        for _ in range(steps):
            points = strategy.ask()
            strategy.tell(points, [weights @ (x * x) for x in points])

    return measure_best_times(run_natgrad, run_pycma) / steps


def print_first_call_time(library):
    """In a new process, so that nothing is compiled yet; imports are not counted."""
    jax.block_until_ready(jax.jit(lambda x: x + 1)(0))  # starts the backend
    start_time = time.perf_counter()
    run = make_natgrad_call(ng.cma(), 10, steps=400) if library == "natgrad_jax" else None
    jax.block_until_ready((run or make_evosax_call(algorithms.CMA_ES, 10, 400))())
    print(time.perf_counter() - start_time)


def measure_first_calls():
    def measure_seconds(library):
        command = [sys.executable, "-m", "benchmarks.speed", "first_call", library]
        return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    return np.min(
        [[measure_seconds("natgrad_jax"), measure_seconds("evosax")] for _ in range(3)], axis=0
    )


def report_interface_times():
    rows = [
        ("`vmap` of 256 runs, n=10", "evosax `CMA_ES`", measure_batch(10, 256)),
        ("`vmap` of 64 runs, n=40", "evosax `CMA_ES`", measure_batch(40, 64)),
        ("Ask/tell with NumPy, n=10", "pycma", measure_ask_tell(10)),
        ("Ask/tell with NumPy, n=100", "pycma", measure_ask_tell(100)),
        ("First call, n=10, in all", "evosax `CMA_ES`", measure_first_calls()),
    ]
    for n in (10, 100):
        for name, method, peer in [
            ('`cma("diagonal")`', ng.cma("diagonal"), "Sep_CMA_ES"),
            ("`snes`", ng.snes(), "SNES"),
            ("`xnes`", ng.xnes(), "xNES"),
            ("`sr`", ng.sr(ng.Gaussian(n)), "CMA_ES"),
        ]:
            calls = (
                make_natgrad_call(method, n, steps=STEPS[n]),
                make_evosax_call(getattr(algorithms, peer), n, STEPS[n], method.population(n)),
            )
            times = measure_best_times(*calls, repeats=2) / STEPS[n]
            rows.append((f"{name}, n={n}", f"evosax `{peer}`", times))
    cells = [
        [
            name,
            f"{natgrad_time * 1e6:,.1f}",
            peer,
            f"{peer_time * 1e6:,.1f}",
            f"{peer_time / natgrad_time:.1f}×",
        ]
        for name, peer, (natgrad_time, peer_time) in rows
    ]
    write_table("interfaces", ["Case", "µs a generation", "Peer", "Peer, µs", "Ratio"], cells)


def make_problem(name, n, condition=1e6):
    """A rotated function of one point, in NumPy or in JAX, and its start."""
    rotation = np.linalg.qr(np.random.default_rng(n).standard_normal((n, n)))[0]
    if name == "Rosenbrock":
        return lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), np.zeros(n)
    weights = {
        "ellipsoid": make_curvatures(n, condition),
        "cigar": np.r_[1, np.full(n - 1, condition)],
        "discus": np.r_[condition, np.ones(n - 1)],
    }[name]
    matrix = rotation * np.sqrt(weights)
    return lambda x: ((x @ matrix.astype(x.dtype)) ** 2).sum(), np.ones(n)


def count_natgrad_evaluations(method, f, x0):
    results = [
        ng.minimize(f, x0, 0.5, method=method, key=k, target=1e-8) for k in range(SEED_COUNT)
    ]
    return [int(r.nfev) if r.status == ng.Status.TARGET else np.inf for r in results]


def count_pycma_evaluations(f, x0, seed):
    options = {"verbose": -9, "ftarget": 1e-8, "seed": seed + 1}
    result = cma.CMAEvolutionStrategy(x0, 0.5, options).optimize(f).result
    return result.evaluations if result.fbest <= 1e-8 else np.inf


def count_xnes_evaluations(f, x0, seed):
    strategy = cmaes.XNES(x0.copy(), 0.5, seed=seed)
    while True:
        solutions = [(x, f(x)) for x in (strategy.ask() for _ in range(strategy.population_size))]
        strategy.tell(solutions)
        if min(value for _, value in solutions) <= 1e-8:
            return strategy.generation * strategy.population_size


def report_evaluation_counts():
    cases = [
        (name, n, "cma", count_pycma_evaluations, "pycma")
        for name in ("ellipsoid", "cigar", "discus", "Rosenbrock")
        for n in (10, 40)
    ]
    rows = []
    for name, n, method, peer, peer_name in [
        *cases,
        ("ellipsoid", 10, "xnes", count_xnes_evaluations, "`cmaes.XNES`"),
    ]:
        f, x0 = make_problem(name, n)
        natgrad_count = np.median(count_natgrad_evaluations(getattr(ng, method)(), f, x0))
        peer_count = np.median([peer(f, x0, seed) for seed in range(SEED_COUNT)])
        cells = [
            f"{natgrad_count:,.0f}",
            f"{peer_count:,.0f} ({peer_name})",
            f"{natgrad_count / peer_count:.2f}",
        ]
        rows.append([f"`{method}`, {name}, n={n}", *cells])
    for n in (10, 40):
        f, x0 = make_problem("ellipsoid", n, 1e10)
        counts = count_natgrad_evaluations(ng.cma(), f, x0.astype(np.float32))
        solved = f"{np.median(counts):,.0f} ({np.isfinite(counts).sum()} of {SEED_COUNT} solved)"
        rows.append([f"`cma`, condition 1e10 in float32, n={n}", solved, "", ""])
    write_table("evaluations", ["Case", "Median evaluations", "Peer", "Ratio to peer"], rows)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if sys.argv[1:2] == ["first_call"]:
        print_first_call_time(sys.argv[2])
    else:
        tables = {
            "generation": report_generation_times,
            "interfaces": report_interface_times,
            "evaluations": report_evaluation_counts,
        }
        for table_name in sys.argv[1:] or tables:
            tables[table_name]()
