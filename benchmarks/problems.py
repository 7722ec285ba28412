"""Bounds, constraints, discrete variables, noise and restarts, compared with pycma and cmaes."""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable

import cma
import cmaes
import jax
import numpy as np

import natgrad_jax as ng
from benchmarks import bbob, suite
from benchmarks.report import wall_time, write_table
from benchmarks.suite import Problem, ellipsoid

jax.config.update("jax_enable_x64", True)
warnings.filterwarnings("ignore", module="cma")

SEEDS = range(1, 12)
BUDGET = 100_000
PYCMA_SILENT = {"verbose": -9}
PYCMA_NO_TOLERANCES = dict.fromkeys(["tolfun", "tolfunhist", "tolx", "tolstagnation"], 0)


def count_natgrad_evaluations(problem: Problem, seed: int) -> float:
    """Evaluations to the target, or infinity if it is not reached, as for each peer below."""
    options = {"target": problem.target, "max_evals": BUDGET, **problem.keywords}
    result = ng.minimize(problem.f, problem.start(seed), problem.sigma, key=seed, **options)
    return int(result.nfev) if result.status == ng.Status.TARGET else np.inf


def count_pycma_evaluations(problem: Problem, seed: int) -> float:
    options = {"seed": seed, "CMA_stds": problem.sigma, "maxfevals": BUDGET}
    options["bounds"] = list(map(list, problem.keywords["bounds"]))
    search = cma.CMAEvolutionStrategy(
        problem.start(seed), 1, options | PYCMA_SILENT | PYCMA_NO_TOLERANCES
    )
    g = problem.keywords.get("constraints")
    f = cma.ConstrainedFitnessAL(problem.f, g, logging=0, archives=False) if g else problem.f
    while not search.stop():
        points = search.ask()
        search.tell(points, [f(x) for x in points])
        if g:
            f.update(search)
        if (f.best_feas.f if g else search.best.f) <= problem.target:
            return search.countevals
    return np.inf


def _count_cmaes_evaluations(search, ask: Callable, problem: Problem) -> float:
    population_size = search.population_size
    for evaluation_count in range(population_size, BUDGET, population_size):
        solutions = [
            (sample, problem.f(x)) for x, sample in (ask() for _ in range(population_size))
        ]
        if min(value for _, value in solutions) <= problem.target:
            return evaluation_count
        search.tell(solutions)
    return np.inf


def count_cmawm_evaluations(problem: Problem, seed: int) -> float:
    integer_mask = problem.keywords["integer"]
    # CMAwM needs finite bounds on the integer variables.
    box = np.where(integer_mask[:, None], [-10, 10], [-np.inf, np.inf])
    search = cmaes.CMAwM(problem.start(seed), 1.0, box, integer_mask.astype(float), seed=seed)
    return _count_cmaes_evaluations(search, search.ask, problem)


def count_catcma_evaluations(problem: Problem, seed: int) -> float:
    counts = problem.keywords["categorical"]
    search = cmaes.CatCMA(problem.start(seed)[counts == 0], 1.0, counts[counts > 0], seed=seed)

    def ask() -> tuple:
        x, one_hot = search.ask()
        return np.r_[x, one_hot.argmax(axis=1)], (x, one_hot)

    return _count_cmaes_evaluations(search, ask, problem)


COMPARISONS = {
    **{
        f"Ellipsoid, half at a bound, n={n}": (
            suite.make_bounded_problem(n),
            count_pycma_evaluations,
        )
        for n in (10, 40)
    },
    **{name: (problem, count_pycma_evaluations) for name, problem in suite.CONSTRAINED.items()},
    "Ellipsoid, steep half integer, n=20": (
        suite.make_mixed_integer_problem(20, np.arange(20) >= 10),
        count_cmawm_evaluations,
    ),
    "Ellipsoid, shallow half integer, n=20": (
        suite.make_mixed_integer_problem(20, np.arange(20) < 10),
        count_cmawm_evaluations,
    ),
    "Ellipsoid, half with 5 categories, n=20": (
        suite.make_mixed_categorical_problem(20, 5),
        count_catcma_evaluations,
    ),
}
PEER_NAMES = {
    count_pycma_evaluations: "pycma",
    count_cmawm_evaluations: "cmaes.CMAwM",
    count_catcma_evaluations: "cmaes.CatCMA",
}


def run_comparison(name: str, use_peer: bool) -> list[float]:
    problem, count_peer_evaluations = COMPARISONS[name]
    return [
        (count_peer_evaluations if use_peer else count_natgrad_evaluations)(problem, seed)
        for seed in SEEDS
    ]


def report_evaluations(map_function: Callable) -> None:
    def format_counts(counts: list[float]) -> str:
        median = f"{np.median(counts):,.0f}".replace("inf", "not reached")
        return f"{median} ({np.isfinite(counts).sum()}/{len(counts)})"

    natgrad_counts, peer_counts = (
        map_function(run_comparison, COMPARISONS, itertools.repeat(use_peer))
        for use_peer in (False, True)
    )
    rows = [
        [name, format_counts(a), format_counts(b), PEER_NAMES[COMPARISONS[name][1]]]
        for name, a, b in zip(COMPARISONS, natgrad_counts, peer_counts, strict=True)
    ]
    write_table("problems", ["Problem", "natgrad_jax", "Peer", "Peer library"], rows)


NOISY_START = np.full(10, 3.0)


def _keyed_noisy_ellipsoid(x: jax.Array, key: jax.Array) -> jax.Array:
    return ellipsoid(x) + jax.random.normal(key)


def _make_noisy_ellipsoid(seed: int) -> Callable:
    generator = np.random.default_rng(seed)
    return lambda x: ellipsoid(x) + generator.standard_normal()


def run_natgrad_noisy(seed: int) -> np.ndarray:
    keywords = {"has_key": True, "noisy": True, "max_evals": BUDGET}
    return np.asarray(ng.minimize(_keyed_noisy_ellipsoid, NOISY_START, 2.0, key=seed, **keywords).x)


def run_noise_handler(seed: int) -> np.ndarray:
    options = {"seed": seed, "maxfevals": BUDGET} | PYCMA_SILENT | PYCMA_NO_TOLERANCES
    handler = cma.NoiseHandler(len(NOISY_START), maxevals=[1, 1, 1000], aggregate=np.mean)
    f = _make_noisy_ellipsoid(seed)
    return cma.fmin2(f, NOISY_START, 2.0, options, noise_handler=handler)[1].result.xfavorite


def run_rate_adaptation(seed: int) -> np.ndarray:
    search, f = cmaes.CMA(NOISY_START, 2.0, seed=seed, lr_adapt=True), _make_noisy_ellipsoid(seed)
    for _ in range(BUDGET // search.population_size):
        search.tell([(x, f(x)) for x in (search.ask() for _ in range(search.population_size))])
    return search.mean


def report_noise(map_function: Callable) -> None:
    optimizers = [run_natgrad_noisy, run_noise_handler, run_rate_adaptation]
    errors = [
        np.median([ellipsoid(x) for x in map_function(optimizer, SEEDS)])
        for optimizer in optimizers
    ]
    header = ["natgrad_jax", "pycma `NoiseHandler`", "cmaes `lr_adapt`"]
    write_table("problems-noise", header, [[f"{error:.2g}" for error in errors]])


def report_overhead() -> None:
    """The time per generation is the slope between two run lengths. The cases are interleaved."""
    features = [{}, {"bounds": (-5, 5)}, {"restarts": 9}]
    rows = []
    for n, steps in [(10, 400), (100, 600)]:  # short of convergence
        run = functools.partial(ng.minimize, ellipsoid, np.ones(n), 1.0)
        calls = [
            functools.partial(run, steps=k, **options) for options in features for k in (10, steps)
        ]
        seconds = np.min([[wall_time(call) for call in calls] for _ in range(100)], axis=0)
        times = (seconds[1::2] - seconds[::2]) / (steps - 10)
        ratios = [f"{ratio:.2f}×" for ratio in times[1:] / times[0]]
        rows.append([n, f"{1e6 * times[0]:.1f} µs", *ratios])
    write_table("problems-overhead", ["n", "Plain", "With bounds", "With restarts"], rows)


def _make_search(x0: jax.Array) -> ng.Search:
    return ng.Search(x0, bbob.SIGMA, restarts=1000)


def run_single_search(problem: bbob.Problem, budget: int, seed: int) -> None:
    search = _make_search(problem.x0)
    state = search.init(seed)
    for _ in range(budget // search.popsize):
        values = problem(search.ask(state))
        if values.min() <= bbob.TARGETS[-1]:
            break
        state = search.tell(state, values)


@jax.jit
@jax.vmap
def _init_all(x0: jax.Array, seed: jax.Array) -> tuple:
    state = _make_search(x0).init(seed)
    return state, _make_search(x0).ask(state)


@jax.jit
@jax.vmap
def _tell_all(x0: jax.Array, state: tuple, values: jax.Array) -> tuple:
    state = _make_search(x0).tell(state, values)
    return state, _make_search(x0).ask(state)


def run_vmapped_searches(problems: list[bbob.Problem], budget: int, seeds: list[int]) -> None:
    """The same runs under `vmap`, so that one call serves them all."""
    starts = jax.device_put(np.array([problem.x0 for problem in problems]))
    states, points = _init_all(starts, np.array(seeds))
    values = np.full(points.shape[:2], np.inf)
    for _ in range(budget // points.shape[1]):
        points = np.asarray(points)
        for index in np.flatnonzero(values.min(axis=1) > bbob.TARGETS[-1]):
            values[index] = problems[index](points[index])
        states, points = _tell_all(starts, states, values.copy())


def run_sequentially(optimizer: Callable, problems: list, budget: int, seeds: list[int]) -> None:
    for problem, seed in zip(problems, seeds, strict=True):
        optimizer(problem, budget, seed)


def run_pycma_ipop(problem: bbob.Problem, budget: int, seed: int) -> None:
    generator, n = np.random.default_rng([seed, 1]), len(problem.x0)
    x0, popsize = problem.x0, 4 + int(3 * np.log(n))
    while True:
        options = {"seed": int(generator.integers(1, 2**31)), "popsize": popsize} | PYCMA_SILENT
        search = cma.CMAEvolutionStrategy(x0, bbob.SIGMA, options)
        while not search.stop():
            points = search.ask()
            values = problem(points)
            if values.min() <= bbob.TARGETS[-1] or len(problem.errors) >= budget:
                return
            search.tell(points, values.tolist())
        x0, popsize = generator.uniform(-4, 4, n), 2 * popsize


def measure_bbob_instance(optimizer: Callable, n: int, instance: int) -> list[float]:
    """One instance of every function: the fractions of targets reached, and the seconds."""
    problems = [bbob.Problem(function, instance, n) for function in bbob.FUNCTIONS]
    start_time = time.perf_counter()
    optimizer(problems, 10_000 * n, [100 * function + instance for function in bbob.FUNCTIONS])
    seconds = time.perf_counter() - start_time
    scores = [
        [problem.compute_target_fraction(k * n) for k in (1000, 10_000)] for problem in problems
    ]
    return [*np.mean(scores, axis=0), seconds]


def report_bbob(map_function: Callable, instances: int) -> None:
    rows = []
    for n in (5, 10, 20):
        for name, optimizer, count in [
            ("natgrad_jax, all functions under `vmap`", run_vmapped_searches, instances),
            ("natgrad_jax, one by one", functools.partial(run_sequentially, run_single_search), 2),
            ("pycma, IPOP", functools.partial(run_sequentially, run_pycma_ipop), instances),
        ]:
            measure = functools.partial(measure_bbob_instance, optimizer, n)
            runs = list(map_function(measure, range(1, count + 1)))
            early, late, seconds = np.mean(runs, axis=0)
            scores = [f"{early:.3f}", f"{late:.3f}"] if count == instances else ["", ""]
            rows.append([n, name, *scores, f"{seconds:.1f}"])
            print(rows[-1], file=sys.stderr)
    header = ["n", "Optimizer", "By 1000n", "By 10,000n", "Seconds for 24 runs"]
    write_table("problems-bbob", header, rows)


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each worker
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["evaluations", "noise", "overhead", "bbob"]
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--instances", type=int, default=10, help="of each BBOB function")
    arguments = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        bbob_runs = functools.partial(report_bbob, pool.map, arguments.instances)
        tables = [
            lambda: report_evaluations(pool.map),
            lambda: report_noise(pool.map),
            report_overhead,
            bbob_runs,
        ]
        for name in arguments.tables:
            tables[names.index(name)]()


if __name__ == "__main__":
    main()
