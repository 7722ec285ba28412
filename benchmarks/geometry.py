"""Relaxations, enumeration, flows against SciPy, and Fisher products against efax."""

import itertools
import multiprocessing
import resource
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import natgrad_jax as ng
from benchmarks.report import best_time, wall_time, write_table

jax.config.update("jax_enable_x64", True)

RTOL, ATOL = 1e-6, 1e-8
TIMES = np.linspace(0, 3, 11)
SCIPY_FLOW_COUNT = 1000


def format_duration(seconds):
    for unit, size in [("s", 1), ("ms", 1e-3), ("µs", 1e-6)]:
        if seconds >= size or unit == "µs":
            return f"{seconds / size:.3g} {unit}"


def measure_call_time(run):
    """Seconds for a call too short to time alone."""
    calls = max(1, int(0.05 / best_time(run)))
    return min(timeit.repeat(lambda: jax.block_until_ready(run()), number=calls)) / calls


def measure_relaxation(terms, seed, n=20):
    """Seconds from the exponents to F and its natural gradient, and for a later gradient."""
    rng = np.random.default_rng(seed)
    quartics = np.array(list(itertools.combinations_with_replacement(range(n + 1), 4)))
    chosen = quartics[rng.choice(len(quartics), terms, replace=False)]
    exponents = np.array([np.bincount(term, minlength=n + 1)[:n] for term in chosen])
    family = ng.Gaussian(n)
    theta = family.from_moments(rng.normal(size=n), np.eye(n) + 0.1)
    gradients = []

    def run_first_call():
        F = ng.relax(ng.Polynomial(exponents, rng.normal(size=terms)), family)
        gradients.append(ng.natural_grad(F, family))
        return F(theta), gradients[0](theta)

    return wall_time(run_first_call), measure_call_time(lambda: gradients[0](theta))


def benchmark_polynomials():
    measure_relaxation(10, 0)  # warm-up, so that no row includes JAX's initialization
    times = {
        terms: [measure_relaxation(terms, seed) for seed in range(3)]
        for terms in (100, 1000, 10_000)
    }
    first = {terms: statistics.median(run[0] for run in runs) for terms, runs in times.items()}
    rows = [
        [
            f"{terms:,}",
            format_duration(first[terms]),
            f"{first[terms] / first[100]:.1f}×",
            format_duration(later),
        ]
        for terms, [(_, later), *_] in times.items()
    ]
    header = ["terms", "first call", "against 100 terms", "later gradient"]
    write_table("geometry-polynomial", header, rows)


def measure_enumeration(n):
    """The cost of a pairwise model on n variables, in a process of its own."""
    family = ng.Binary(n, itertools.combinations(range(n), 2))
    theta = np.random.default_rng(0).normal(size=family.dim) / n

    def run():
        F = ng.relax(f, family)
        return ng.natural_grad(F, family)(theta), family.to_theta(family.to_eta(theta))

    def f(x):
        return jnp.cos(x @ jnp.arange(n))

    first, later = wall_time(run), wall_time(run)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # in KiB on Linux
    return [f"2^{n}", family.dim, format_duration(first), format_duration(later), f"{peak:.0f} MiB"]


def benchmark_enumeration():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = list(pool.map(measure_enumeration, [17, 20]))
    header = ["states", "statistics", "first call", "later call", "peak memory of the process"]
    write_table("geometry-enumeration", header, rows)


def make_quartic_problem(rng, count):
    """Ascent of 6x + 8x² − x³ − 2x⁴ in (μ, v)."""

    def field(_, point):
        mean, v = point
        slope = 6 + 16 * mean - 3 * mean**2 - 8 * mean**3 - (3 + 24 * mean) * v
        return v * slope, v**2 * (16 - 6 * mean - 24 * mean**2 - 24 * v)

    starts = np.column_stack([rng.uniform(-2, 2, count), rng.uniform(0.1, 1, count)])
    f = ng.Polynomial([1, 2, 3, 4], [6, 8, -1, -2])
    return "quartic, Gaussian(1)", f, ng.Gaussian(1), "mean_cov", field, starts


def make_quadratic_problem(rng, count):
    """Ascent of x₁ + 2x₂ − 3x₁² − 2x₁x₂ − 2x₂² in (μ, Σ)."""
    linear, hessian = np.array([1, 2]), np.array([[-6, -2], [-2, -4]])

    def field(_, point):
        cov = point[[[2, 4], [4, 3]]]
        cov_velocity = cov @ hessian @ cov
        return (
            *cov @ (linear + hessian @ point[:2]),
            cov_velocity[0, 0],
            cov_velocity[1, 1],
            cov_velocity[0, 1],
        )

    starts = np.column_stack([rng.uniform(-2, 2, (count, 2)), np.tile([1, 2, -0.5], (count, 1))])
    f = ng.Polynomial([[1, 0], [0, 1], [2, 0], [1, 1], [0, 2]], [1, 2, -3, -2, -2])
    return "quadratic, Gaussian(2)", f, ng.Gaussian(2), "mean_cov", field, starts


def make_finite_problem(rng, count):
    """Ascent on four states with two statistics, in θ."""
    table, f = np.array([[0.0, 0], [0, 1], [1, 0], [2, 1]]), np.array([0, -2, -1, 1.0])

    def field(_, theta):
        p = np.exp(table @ theta)
        p /= p.sum()
        centred = table - p @ table
        weighted = centred.T * p
        return np.linalg.solve(weighted @ centred, weighted @ f)

    return "four states, Finite", f, ng.Finite(table), "theta", field, rng.normal(size=(count, 2))


def compare_flows(name, f, family, chart, field, starts):
    F = ng.relax(f, family, chart)

    def integrate_ours(start):
        options = {"chart": chart, "maximize": True, "rtol": RTOL, "atol": ATOL}
        return ng.flow(F, family, start, TIMES, **options).points

    def integrate_scipy(starts, rtol=RTOL, atol=ATOL):
        options = {"t_eval": TIMES, "rtol": rtol, "atol": atol}
        return np.array([solve_ivp(field, TIMES[[0, -1]], x, **options).y.T for x in starts])

    scipy_seconds = wall_time(lambda: integrate_scipy(starts[:SCIPY_FLOW_COUNT])) / SCIPY_FLOW_COUNT
    exact = integrate_scipy(starts[:50], 1e-12, 1e-14)
    for count in (len(starts) // 10, len(starts)):
        batch = jnp.asarray(starts[:count])
        first = wall_time(lambda batch=batch: jax.vmap(integrate_ours)(batch))
        later = best_time(lambda batch=batch: jax.vmap(integrate_ours)(batch))
        errors = [
            np.abs(x - exact).max()
            for x in (jax.vmap(integrate_ours)(batch)[:50], integrate_scipy(starts[:50]))
        ]
        times = map(format_duration, (first, later, scipy_seconds * count))
        speed_up = f"{scipy_seconds * count / later:.0f}×"
        yield [name, f"{count:,}", *times, speed_up, "{:.0e} / {:.0e}".format(*errors)]


def benchmark_flows():
    problems = (make_quartic_problem, make_quadratic_problem, make_finite_problem)
    rng = np.random.default_rng(0)
    rows = [row for make in problems for row in compare_flows(*make(rng, 10 * SCIPY_FLOW_COUNT))]
    header = ["problem", "flows", "first call", "later call", "SciPy", "speed-up"]
    write_table("geometry-flows", [*header, "error, ours / SciPy"], rows)


def compare_products(n):
    import efax

    rng = np.random.default_rng(0)
    family = ng.Gaussian(n)
    root = rng.normal(size=(n, 2 * n))
    theta = family.from_moments(rng.normal(size=n), root @ root.T / n)
    vector = jnp.asarray(rng.normal(size=family.dim))
    point = efax.MultivariateNormalNP(*family.unflatten(theta))
    direction = efax.MultivariateNormalEP(*family.unflatten(vector))
    efax_product = jax.jit(lambda point, direction: point.apply_fisher_information(direction)[1])
    ours = jax.jit(family.fisher_product)
    linear, quadratic = jax.tree.leaves(efax_product(point, direction))
    expected = family.flatten(linear, (quadratic + quadratic.T) / 2, 2)
    np.testing.assert_allclose(ours(theta, vector), expected, 1e-6, 1e-6)
    times = [
        measure_call_time(lambda: ours(theta, vector)),
        measure_call_time(lambda: efax_product(point, direction)),
        measure_call_time(lambda: family.fisher_product(theta, vector)),
        measure_call_time(lambda: point.apply_fisher_information(direction)),
    ]
    return [
        n,
        *map(format_duration, times[:2]),
        f"{times[1] / times[0]:.1f}×",
        *map(format_duration, times[2:]),
    ]


def benchmark_products():
    header = ["n", "ours under jit", "efax under jit", "speed-up", "ours, plain", "efax, plain"]
    write_table("geometry-fisher", header, [compare_products(n) for n in (10, 100, 1000)])


if __name__ == "__main__":
    benchmark_enumeration()  # first, as a child process inherits its parent's peak memory
    benchmark_polynomials()
    benchmark_flows()
    benchmark_products()
