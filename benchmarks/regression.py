"""Evaluations needed on BBOB: `python -m benchmarks.regression [instances]`."""

import contextlib
import itertools
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable

import cma
import jax
import numpy as np

import natgrad_jax as ng
from benchmarks.bbob import FUNCTIONS, SIGMA, TARGETS, Problem
from benchmarks.report import write_table

jax.config.update("jax_enable_x64", True)

DIMENSIONS = (5, 10)
FIRST_INSTANCE = 11  # the defaults were tuned on 1–5
PEER_BUDGETS = (100, 200, 500)  # evaluations, in units of n
LONG_BUDGET = 1000
RESTARTS = 99


class StopRun(Exception):
    """The last target is reached, or the budget is spent."""


def make_natgrad_runner(method: Callable) -> Callable:
    def run(f: Callable, x0: np.ndarray, seed: int) -> None:
        ng.minimize(ng.external(f), x0, SIGMA, method=method(), key=seed, restarts=RESTARTS)

    return run


def run_lq_cma(f: Callable, x0: np.ndarray, seed: int) -> None:
    cma.fmin_lq_surr2(f, x0, SIGMA, {"verbose": -9, "seed": seed}, restarts=RESTARTS)


def run_pycma(f: Callable, x0: np.ndarray, seed: int) -> None:
    cma.fmin2(f, x0, SIGMA, {"verbose": -9, "seed": seed}, restarts=RESTARTS)


OPTIMIZERS = {
    "lq-CMA-ES": (run_lq_cma, PEER_BUDGETS[-1]),
    "pycma": (run_pycma, PEER_BUDGETS[-1]),
    "ng.regression()": (make_natgrad_runner(ng.regression), LONG_BUDGET),
    "ng.cma()": (make_natgrad_runner(ng.cma), LONG_BUDGET),
}


def record_errors(name: str, n: int, function: int, instance: int) -> np.ndarray:
    """f − f* of each evaluation in one run."""
    problem, (optimizer, budget) = Problem(function, instance, n), OPTIMIZERS[name]

    def f(x: np.ndarray) -> float:
        error = problem(x)
        if error <= TARGETS[-1] or len(problem.errors) >= budget * n:
            raise StopRun
        return error

    with contextlib.suppress(StopRun), warnings.catch_warnings(action="ignore"):
        optimizer(f, problem.x0, 100 * function + instance)
    return np.array(problem.errors)


def compute_scores(runs: list[np.ndarray], evaluations: int) -> np.ndarray:
    """For each function and each count of evaluations, the median fraction of targets reached."""
    best = [np.fmin.accumulate(run) for run in runs]
    best = np.array([np.pad(run, (0, evaluations - len(run)), mode="edge") for run in best])
    reached = (best[..., None] <= TARGETS).mean(axis=-1)
    return np.median(reached.reshape(len(FUNCTIONS), -1, evaluations), axis=1)


def measure_overhead(name: str) -> float:
    """Microseconds for each evaluation at n=10, without compilation, over a run on Rosenbrock."""
    for instance in (FIRST_INSTANCE, FIRST_INSTANCE + 1):
        start = time.perf_counter()
        count = len(record_errors(name, 10, 8, instance))
    return 1e6 * (time.perf_counter() - start) / count


def report_scores(curves: dict[tuple[str, int], np.ndarray]) -> None:
    rows = []
    for peer, n, budget in itertools.product(("lq-CMA-ES", "pycma"), DIMENSIONS, PEER_BUDGETS):
        peer_score = curves[peer, n][:, budget * n - 1].mean()
        natgrad_scores = curves["ng.regression()", n].mean(axis=0)
        matching_budget = (np.argmax(natgrad_scores >= peer_score) + 1) / n
        match_cells = ["never", "–"]
        if natgrad_scores[-1] >= peer_score:
            match_cells = [f"{matching_budget:.0f}n", f"{budget / matching_budget:.1f}×"]
        score_cells = [f"{peer_score:.3f}", f"{natgrad_scores[budget * n - 1]:.3f}"]
        rows.append([peer, n, f"{budget}n", *score_cells, *match_cells])
    header = ["Peer", "n", "Budget", "Peer's score", "Our score", "Evaluations to match", "Ratio"]
    write_table("regression", header, rows)

    columns = list(itertools.product(DIMENSIONS, ("ng.regression()", "ng.cma()")))
    final = np.array([curves[name, n][:, -1] for n, name in columns]).T
    labels = [*(f"f{function}" for function in FUNCTIONS), "All"]
    rows = [
        [label, *(f"{share:.2f}" for share in row)]
        for label, row in zip(labels, [*final, final.mean(axis=0)], strict=True)
        if row.min() < 1
    ]
    write_table("regression-long", ["Function", *(f"{name}, n={n}" for n, name in columns)], rows)


def report_overhead() -> None:
    times = [f"{measure_overhead(name):,.0f}" for name in OPTIMIZERS]
    write_table("regression-overhead", ["", *OPTIMIZERS], [["µs for each evaluation", *times]])


def main(instance_count: int = 5) -> None:
    instances = range(FIRST_INSTANCE, FIRST_INSTANCE + instance_count)
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each worker
    curves = {}
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for name, n in itertools.product(OPTIMIZERS, DIMENSIONS):
            jobs = itertools.product([name], [n], FUNCTIONS, instances)
            curves[name, n] = compute_scores(
                pool.starmap(record_errors, jobs, 1), OPTIMIZERS[name][1] * n
            )
    report_scores(curves)
    report_overhead()


if __name__ == "__main__":
    if sys.argv[1:] == ["overhead"]:
        report_overhead()
    else:
        main(*map(int, sys.argv[1:]))
