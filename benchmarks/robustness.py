"""How often default settings solve a problem, report a failure, or report a false success.

Each run that is not solved prints one line. Only a run with default options updates the docs.
Delete `results/robustness/` to recompute the cached tapes, reference optima and pycma runs.
"""

import argparse
import collections
import dataclasses
import functools
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import natgrad_jax as ng
from benchmarks import cutest
from benchmarks.hard_problems import HARD_PROBLEMS, RELATIVE_TOLERANCE, VIOLATION_TOLERANCE
from benchmarks.report import format_table, write_table

CACHE_DIRECTORY = Path(__file__).parent.parent / "results" / "robustness"
OUTCOMES = SOLVED, FAILED, FALSE_SUCCESS = "Solved", "Reported as failed", "False success"
METHODS = {
    "cma": ng.cma,
    "diagonal": lambda: ng.cma("diagonal"),
    "low_rank": lambda: ng.cma("low_rank"),
    "xnes": ng.xnes,
    "snes": ng.snes,
    "regression": ng.regression,
}
PROFILE_BUDGET = 500  # evaluations, in units of n + 1
GAP_TOLERANCE = 1e-6  # as a fraction of |f(x0) − best known value|
EQUALITY_TOLERANCE = 1e-6
REFERENCE_VIOLATION_TOLERANCE = 1e-8
CUTEST_SEED_COUNT, HARD_SEED_COUNT = 1, 32


def load_cached(name: str, compute: Callable):
    path = CACHE_DIRECTORY / f"{name}.pkl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def solve_locally(problem: cutest.Problem, x: np.ndarray, violation_tolerance: float) -> list:
    """The feasible end points of SLSQP from `x`, without and with scaling by |x| and |f(x)|."""

    def run_slsqp(x_scale: np.ndarray, f_scale: float) -> np.ndarray:
        def make_functions(index: int, factor: float) -> dict:
            return {
                "fun": lambda u: factor * problem.evaluate((x_scale * u)[None])[index][0],
                "jac": lambda u: factor * problem.differentiate(x_scale * u)[index] * x_scale,
            }

        kinds = [("ineq", problem.inequality_count), ("eq", problem.equality_count)]
        result = scipy.optimize.minimize(
            x0=x / x_scale,
            **make_functions(0, 1 / f_scale),
            method="SLSQP",
            bounds=scipy.optimize.Bounds(problem.low / x_scale, problem.high / x_scale),
            constraints=[
                {"type": kind, **make_functions(index, -1)}
                for index, (kind, count) in enumerate(kinds, 1)
                if count
            ],
            options={"ftol": 1e-15, "maxiter": 300},
        )
        return np.clip(x_scale * result.x, problem.low, problem.high)

    x = x.astype(float)
    value = problem.compute_value(x)
    if not np.isfinite(value):
        return []
    points = [
        run_slsqp(np.ones_like(x), 1.0),
        run_slsqp(np.where(x == 0, 1, np.abs(x)), max(abs(value), GAP_TOLERANCE)),
    ]
    return [
        point
        for point in points
        if problem.compute_violation(point[None])[0] <= violation_tolerance
        and np.isfinite(problem.compute_value(point))
    ]


def compute_local_optimum(problem: cutest.Problem, x: np.ndarray) -> float:
    points = solve_locally(problem, x, REFERENCE_VIOLATION_TOLERANCE)
    return min(map(problem.compute_value, points), default=np.inf)


class BestPointTracker:
    """The best feasible point within PROFILE_BUDGET · (n + 1) evaluations."""

    def __init__(self, problem: cutest.Problem):
        self.problem, self.x, self._value = problem, None, np.inf
        self.remaining_budget = PROFILE_BUDGET * (len(problem.x0) + 1)

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        f, g, h = self.problem.evaluate(points)
        if self.remaining_budget > 0:
            is_feasible = (np.hstack([g, np.abs(h)]) <= VIOLATION_TOLERANCE).all(axis=1)
            values = np.where(is_feasible & np.isfinite(f), f, np.inf)[: self.remaining_budget]
            if values.min() < self._value:
                self.x, self._value = points[values.argmin()], values.min()
            self.remaining_budget -= len(points)
        return f, g, h

    def compute_best_value(self) -> float:
        return np.inf if self.x is None else self.problem.compute_value(self.x)


def run_pycma(problem: cutest.Problem, seed: int) -> tuple[float, float]:
    """The best value within the budget, and the local optimum near that point."""
    import cma

    width = problem.high - problem.low
    sigma = np.where(np.isfinite(width), width / 4, np.maximum(np.abs(problem.x0) / 2, 1))
    options = {"seed": seed + 1, "CMA_stds": sigma, "verbose": -9}
    if np.isfinite([problem.low, problem.high]).any():
        options["bounds"] = [list(problem.low), list(problem.high)]
    if len(problem.x0) == 1:  # pycma's limit on the standard deviation needs n > 1
        options["maxstd_boundrange"] = np.inf
    search, tracker = cma.CMAEvolutionStrategy(problem.x0, 1, options), BestPointTracker(problem)
    rows = {}
    fitness = lambda x: rows[x.tobytes()][0]  # noqa: E731
    if is_constrained := problem.inequality_count + problem.equality_count > 0:
        fitness = cma.ConstrainedFitnessAL(
            fitness, lambda x: rows[x.tobytes()][1], logging=0, archives=False
        )
    while tracker.remaining_budget > 0 and not search.stop():
        points = search.ask()
        f, g, h = tracker.evaluate(np.array(points))
        g = np.hstack([g, h - EQUALITY_TOLERANCE, -h - EQUALITY_TOLERANCE])
        f, g = (np.nan_to_num(array, nan=1e100, posinf=1e100, neginf=-1e100) for array in (f, g))
        rows.update({x.tobytes(): row for x, *row in zip(points, f, g.tolist(), strict=True)})
        search.tell(points, [fitness(x) for x in points])
        if is_constrained:
            fitness.update(search)
        rows.clear()
    x = search.result.xfavorite if tracker.x is None else tracker.x
    return tracker.compute_best_value(), compute_local_optimum(problem, np.asarray(x))


def run_search(
    problem: cutest.Problem, seed: int, dtype: str, method: ng.Method, budget: int
) -> tuple[ng.Result, float]:
    """The result, and the best value within the profile's budget.

    `Search` takes the same steps as `minimize`, and problems of equal shape share its programs.
    """
    tracker, options, equality_rows = BestPointTracker(problem), {}, {}

    def get_equalities(x) -> np.ndarray:
        x = np.asarray(x)
        row = equality_rows.get(x.tobytes())
        return problem.evaluate(x[None])[2][0] if row is None else row

    if np.isfinite([problem.low, problem.high]).any():
        options["bounds"] = (problem.low, problem.high)
    if problem.inequality_count:
        options["constraints"] = problem.inequality_count
    if problem.equality_count:
        options |= {"equalities": get_equalities, "equality_tolerance": EQUALITY_TOLERANCE}
    if budget:
        options["max_evals"] = budget * (len(problem.x0) + 1)
    search = ng.Search(jnp.asarray(problem.x0, dtype), method=method, **options)
    state = search.init(seed)
    while not search.done(state):
        points = np.asarray(search.ask(state))
        f, g, h = tracker.evaluate(points)
        if problem.equality_count:
            equality_rows = {x.tobytes(): row for x, row in zip(points, h, strict=True)}
        state = search.tell(state, f, g if problem.inequality_count else None)
    return jax.device_get(search.result(state)), tracker.compute_best_value()


def compute_attainable_value(problem: cutest.Problem, x: np.ndarray) -> float:
    """The lowest value that SLSQP reaches from `x`, also after rounding to the dtype of `x`."""
    violation = problem.compute_violation(x[None].astype(float))[0]
    points = solve_locally(problem, x, max(violation, REFERENCE_VIOLATION_TOLERANCE))
    values = [max(map(problem.compute_value, (p, p.astype(x.dtype)))) for p in points]
    return min(values, default=np.inf)


@dataclasses.dataclass(frozen=True)
class CutestRun:
    outcome: str
    is_within_budget: bool
    is_pycma_within_budget: bool


def measure_cutest_run(
    problem: cutest.Problem, seed: int, dtype: str, arguments: argparse.Namespace
) -> CutestRun:
    method = METHODS[arguments.method or "cma"]()
    result, profile_value = run_search(problem, seed, dtype, method, arguments.budget)
    pycma_value, pycma_optimum = load_cached(
        f"{problem.name}.pycma{seed}", lambda: run_pycma(problem, seed)
    )
    slsqp_optimum = load_cached(
        f"{problem.name}.slsqp", lambda: compute_local_optimum(problem, problem.x0)
    )
    best_value = min(slsqp_optimum, pycma_optimum, compute_local_optimum(problem, result.x))
    initial_gap = abs(problem.compute_value(problem.x0) - best_value) or 1.0
    target = best_value + GAP_TOLERANCE * initial_gap if np.isfinite(best_value) else -np.inf

    value, outcome, detail = problem.compute_value(result.x), FAILED, ""
    violation = problem.compute_violation(result.x[None])[0]
    if result.success:
        attainable_value = compute_attainable_value(problem, result.x)
        # Where the optimum is 0, every improvement is large in relative terms.
        threshold = max(RELATIVE_TOLERANCE * abs(value), GAP_TOLERANCE * min(1, initial_gap))
        is_correct = value - attainable_value <= threshold and violation <= VIOLATION_TOLERANCE
        outcome = SOLVED if is_correct else FALSE_SUCCESS
        detail = f" slsqp={attainable_value:.8g}"
    run = CutestRun(outcome, profile_value <= target, pycma_value <= target)
    if outcome != SOLVED or not run.is_within_budget:
        solved_label = "Over budget" if value <= target else "Above the best known value"
        print(
            f"{solved_label if outcome == SOLVED else outcome}: {problem.name} {dtype} "
            f"seed={seed} n={len(problem.x0)} g={problem.inequality_count} "
            f"h={problem.equality_count} {ng.Status(int(result.status)).name} nfev={result.nfev} "
            f"f={value:.8g}{detail} best={best_value:.8g} violation={violation:.2g} "
            f"within_budget={run.is_within_budget:d} pycma={run.is_pycma_within_budget:d}",
            flush=True,
        )
    return run


def get_constraint_kind(problem: cutest.Problem) -> str:
    if problem.equality_count:
        return "Equalities"
    return "Inequalities" if problem.inequality_count else "None, or bounds"


def measure_cutest(arguments: argparse.Namespace) -> tuple[list, list]:
    names = [name for name in arguments.problems if name not in HARD_PROBLEMS]
    if not arguments.problems:
        names = cutest.list_problem_names()
    problems_by_kind = collections.defaultdict(list)
    for name in names:
        problem = load_cached(name, functools.partial(cutest.load_problem, name))
        problems_by_kind[get_constraint_kind(problem)].append(problem)
    rows = []
    for kind, problems in problems_by_kind.items():
        for dtype in arguments.dtypes:
            with jax.enable_x64(dtype == "float64"):
                runs = [
                    measure_cutest_run(problem, seed, dtype, arguments)
                    for problem in problems
                    for seed in arguments.seeds or range(CUTEST_SEED_COUNT)
                ]
            jax.clear_caches()  # a process has a limited number of memory mappings
            counts = collections.Counter(run.outcome for run in runs)
            share = np.mean([run.is_within_budget for run in runs])
            pycma_share = np.mean([run.is_pycma_within_budget for run in runs])
            shares = [f"{share:.2f}", f"{pycma_share:.2f}"]
            rows.append([kind, dtype, len(runs), *(counts[key] for key in OUTCOMES), *shares])
    budget_header = f"Within {PROFILE_BUDGET}(n + 1)"
    return ["Constraints", "dtype", "Runs", *OUTCOMES, budget_header, "pycma (float64)"], rows


def measure_hard_run(name: str, seed: int, dtype: str, method_name: str | None) -> str:
    problem = HARD_PROBLEMS[name]
    options = {"method": METHODS[method_name]()} if method_name else {}
    result = problem.minimize(seed, **options)
    # A noisy run normally ends at max_evals.
    if problem.is_optimal(result.x) and (result.success or problem.options.get("noisy")):
        return SOLVED
    outcome = FALSE_SUCCESS if result.success else FAILED
    print(
        f"{outcome}: {name} {dtype} seed={seed} {ng.Status(int(result.status)).name} "
        f"nfev={result.nfev} f={problem.compute_value(result.x):.10g} "
        f"optimum={problem.optimum:.10g} violation={problem.compute_violation(result.x):.2g}",
        flush=True,
    )
    return outcome


def measure_hard_problems(arguments: argparse.Namespace) -> tuple[list, list]:
    seeds = arguments.seeds or range(HARD_SEED_COUNT)
    counts = collections.defaultdict(collections.Counter)
    names = [name for name in HARD_PROBLEMS if name in (arguments.problems or HARD_PROBLEMS)]
    for dtype in arguments.dtypes:
        jax.clear_caches()  # a process has a limited number of memory mappings
        for name in names:
            with jax.enable_x64(dtype == "float64"):
                outcomes = [measure_hard_run(name, seed, dtype, arguments.method) for seed in seeds]
            counts[name, dtype].update(outcomes)
            counts["total", dtype].update(outcomes)

    def format_counts(name: str, dtype: str) -> str:
        return " / ".join(str(counts[name, dtype][outcome]) for outcome in OUTCOMES)

    rows = [
        [name, *(format_counts(name, dtype) for dtype in arguments.dtypes)]
        for name in (names and [*names, "total"])
    ]
    return ["Problem", *(f"{dtype}: solved / failed / false" for dtype in arguments.dtypes)], rows


def main() -> None:
    suites = {"cutest": measure_cutest, "hard": measure_hard_problems}
    dtypes = ["float32", "float64"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--problems", nargs="+", default=[], help="names, from either suite")
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        help=f"default: the first {CUTEST_SEED_COUNT} for cutest, {HARD_SEED_COUNT} for hard",
    )
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--method", choices=METHODS)
    parser.add_argument(
        "--budget", type=int, default=5000, help="limit a cutest run to BUDGET·(n + 1) evaluations"
    )
    arguments = parser.parse_args()
    is_default_run = vars(arguments) == vars(parser.parse_args(["--suites", *arguments.suites]))
    warnings.filterwarnings("ignore", module="cma|scipy")
    for suite in arguments.suites:
        header, rows = suites[suite](arguments)
        if is_default_run:
            write_table(f"robustness-{suite}", header, rows)
        elif rows:
            print(format_table(header, rows), end="\n\n")


if __name__ == "__main__":
    main()
