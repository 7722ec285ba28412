"""Methods × BBOB functions × instances × seeds, each method as one compiled batch, beside evosax.

Writes batch.csv and batch.png: the fraction of targets against evaluations and wall time.
"""

import argparse
import csv
import functools
from pathlib import Path
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
from evosax import algorithms
from matplotlib.figure import Figure
from tqdm import trange

import natgrad_jax as ng
from benchmarks.bbob import FUNCTIONS, SIGMA, TARGETS
from benchmarks.bbob_jax import make_error_function
from benchmarks.peers import EvosaxSearch
from benchmarks.report import write_table
from natgrad_jax.methods.base import get_default_popsize

METHODS = {
    "cma": ng.cma(),
    "diagonal": ng.cma("diagonal"),
    "low_rank": ng.cma("low_rank"),
    "snes": ng.snes(),
    "xnes": ng.xnes(),
}
PEERS = ("CMA_ES", "Sep_CMA_ES", "LM_MA_ES", "SNES", "xNES")
SEGMENT_COUNT = 50  # the best values are recorded after each segment
# Times are compared at this fraction of the lowest final score, below the plateau of the curves.
COMPARISON_FRACTION = 0.9
QUICK_OPTIONS = {"n": [3], "functions": [1, 10], "instances": 2, "seeds": 2, "budget": 500}


def make_suite(functions, n, instances):
    """The map from points (function, instance, row, n) to f − f* at each."""
    error_functions = [
        make_error_function(function, range(1, instances + 1), n) for function in functions
    ]
    return lambda points: jnp.stack([f(x) for f, x in zip(error_functions, points, strict=True)])


def measure_method(name, n, evaluate, shape, budget):
    """Return the compile time, and the evaluations, seconds and best values after each segment."""
    if name in METHODS:
        search = ng.Search(jnp.zeros(n), SIGMA, method=METHODS[name])
    else:
        search = EvosaxSearch(
            getattr(algorithms, name), jnp.zeros(n), SIGMA, get_default_popsize(n)
        )
    steps = max(budget * n // search.popsize // SEGMENT_COUNT, 1)

    def run_generation(_, carry):
        states, best = carry
        values = evaluate(jax.vmap(search.ask)(states).reshape(*shape[:2], -1, n))
        states = jax.vmap(search.tell)(states, values.reshape(-1, search.popsize))
        return states, jnp.fmin(best, jnp.nanmin(values.reshape(*shape, -1), axis=-1))

    start_time = perf_counter()
    keys = jax.random.split(jax.random.key(0), np.prod(shape))
    carry = jax.jit(jax.vmap(search.init))(keys), np.full(shape, np.inf)
    run_segment = functools.partial(jax.lax.fori_loop, 0, steps, run_generation)
    run_segment = jax.jit(run_segment).lower(carry).compile()
    compile_seconds, start_time, segments = perf_counter() - start_time, perf_counter(), []
    for count in trange(1, SEGMENT_COUNT + 1, desc=f"{name}, n={n}"):
        carry = jax.block_until_ready(run_segment(carry))
        segments.append((count * steps * search.popsize, perf_counter() - start_time, carry[1]))
    return compile_seconds, *map(np.array, zip(*segments, strict=True))


def compute_scores(best):
    """The fraction of targets reached after each segment, for each function."""
    return (best[..., None] <= TARGETS).mean(axis=(2, 3, 4))


def write_csv(path, measurements, functions):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["n", "method", "function", "evaluations", "seconds", "share"])
        for case, (_, evaluations, seconds, best) in measurements.items():
            for (segment, index), score in np.ndenumerate(compute_scores(best)):
                writer.writerow(
                    [*case, functions[index], evaluations[segment], seconds[segment], score]
                )


def draw_plots(path, measurements, sizes):
    figure = Figure(figsize=(10, 3.5 * len(sizes)), layout="constrained")
    axes = figure.subplots(len(sizes), 2, squeeze=False, sharey=True)
    for (n, name), (_, evaluations, seconds, best) in measurements.items():
        costs = {"evaluations of each run": evaluations, "seconds for the batch": seconds}
        for ax, (label, cost) in zip(axes[sizes.index(n)], costs.items(), strict=True):
            legend = name if name in METHODS else f"evosax {name}"
            ax.semilogx(cost, compute_scores(best).mean(axis=1), label=legend)
            ax.set(xlabel=label, ylabel="fraction of targets", title=f"n={n}")
    axes[0, 0].legend()
    figure.savefig(path)


def summarize_measurements(measurements, sizes, names):
    """Each method's time to a score that all reach, and its ratio to the first method's time."""
    for n in sizes:
        curves = {name: compute_scores(measurements[n, name][-1]).mean(axis=1) for name in names}
        comparison_score = COMPARISON_FRACTION * min(curve[-1] for curve in curves.values())
        times = [
            measurements[n, name][2][np.argmax(curves[name] >= comparison_score)] for name in names
        ]
        for name, time in zip(names, times, strict=True):
            compile_seconds, _, seconds, _ = measurements[n, name]
            label = f"`{name}`" if name in METHODS else f"evosax `{name}`"
            totals = [f"{curves[name][-1]:.3f}", f"{seconds[-1]:.1f}", f"{compile_seconds:.1f}"]
            comparison = [f"{time:.2f} to {comparison_score:.3f}", f"{time / times[0]:.1f}×"]
            yield [n, label, *totals, *comparison]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--methods", nargs="+", choices=[*METHODS, *PEERS], default=["cma", "CMA_ES"])
    add_argument("--n", nargs="+", type=int, default=[10, 40])
    add_argument("--functions", nargs="+", type=int, choices=FUNCTIONS, default=list(FUNCTIONS))
    add_argument("--instances", type=int, default=2)
    add_argument("--seeds", type=int, default=2)
    add_argument(
        "--budget", type=int, default=1000, help="evaluations of each run, for each variable"
    )
    add_argument("--output", type=Path, default=Path("results"))
    add_argument(
        "--quick", action="store_true", help="run a small suite, and do not update the docs"
    )
    if parser.parse_args(arguments).quick:
        parser.set_defaults(**QUICK_OPTIONS)
    options = parser.parse_args(arguments)
    if min(options.n) < 2 or min(options.instances, options.seeds, options.budget) < 1:
        parser.error("--n must be at least 2, and --instances, --seeds and --budget at least 1")

    shape, measurements = (len(options.functions), options.instances, options.seeds), {}
    for n in options.n:
        evaluate = make_suite(options.functions, n, options.instances)
        for name in options.methods:
            measurements[n, name] = measure_method(name, n, evaluate, shape, options.budget)
    options.output.mkdir(parents=True, exist_ok=True)
    write_csv(options.output / "batch.csv", measurements, options.functions)
    draw_plots(options.output / "batch.png", measurements, options.n)
    header = [
        "n",
        "Method",
        "Final score",
        "Seconds",
        "Compilation, s",
        "Seconds to a score",
        "Ratio",
    ]
    rows = summarize_measurements(measurements, options.n, options.methods)
    if options.quick:
        print(header, *rows, sep="\n")
    else:
        write_table("batch", header, rows)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
