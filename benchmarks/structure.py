"""Evaluations saved by knowing f's graph or its gradient.

Name some of the tables (`graphs`, `growth`, `glasses`, `bits`, `gradients`) to measure only those.
"""

import itertools
import sys

import cma
import jax
import jax.numpy as jnp
import numpy as np

import natgrad_jax as ng
from benchmarks.report import best_time, write_table

TARGET = 1e-8
FIRST_SEED = 1000  # the defaults were tuned on seeds and instances below 10


def get_seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def make_band_edges(n, width=1):
    return [(i, i + k) for k in range(1, width + 1) for i in range(n - k)]


def make_grid_edges(side):
    """The edges within each row, and then those between rows."""
    nodes = np.arange(side**2).reshape(side, side)
    endpoints = [(nodes[:, :-1], nodes[:, 1:]), (nodes[:-1], nodes[1:])]
    return np.vstack([np.stack(pair, axis=-1).reshape(-1, 2) for pair in endpoints])


def make_spring_chain(n, seed):
    """A chain fixed at one end, with random stiffnesses and lengths."""
    generator = np.random.default_rng(seed)
    stiffness, length = 10 ** generator.uniform(0, 1, n), generator.uniform(0.5, 1.5, n)
    return lambda x: stiffness @ (np.diff(x, prepend=0) - length) ** 2


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def make_surface_loss(side, seed):
    """Recover a rough surface from its slopes and its first row, under the loss √(1 + r²) − 1."""
    generator, (i, j) = np.random.default_rng(seed), make_grid_edges(side).T
    weights = np.append(10 ** generator.uniform(0, 1, len(i)), np.ones(side))
    heights = 2 * generator.normal(size=side**2)

    def loss(x):
        error = x - heights
        return weights @ (np.hypot(1, np.append(error[i] - error[j], error[:side])) - 1)

    return loss


def count_evaluations(f, n, sigma, method, seed, **options):
    result = ng.minimize(f, np.zeros(n), sigma, method=method, key=seed, target=TARGET, **options)
    return int(result.nfev) if result.status == ng.Status.TARGET else np.inf


def count_pycma_evaluations(f, n, sigma, seed):
    options = {"verbose": -9, "seed": seed, "ftarget": TARGET, "tolstagnation": np.inf}
    strategy = cma.CMAEvolutionStrategy(np.zeros(n), sigma, options).optimize(f)
    return strategy.countevals if strategy.best.f <= TARGET else np.inf


def format_medians(natgrad_counts, *peer_counts):
    """The median counts, and the ratio of the last to the first."""
    medians = [np.median(counts) for counts in (natgrad_counts, *peer_counts)]
    return [*(f"{median:,.0f}" for median in medians), f"{medians[-1] / medians[0]:.1f}×"]


def report_graphs():
    chain = ng.Gaussian(64, make_band_edges(64))
    grid = ng.Gaussian(100, make_grid_edges(10))
    incomplete_chain = ng.Gaussian(16, [(i, j) for i, j in make_band_edges(16) if i % 4])
    problems = [
        ("Springs, n=64", lambda seed: make_spring_chain(64, seed), chain, 1),
        ("Rosenbrock, n=64", lambda seed: rosenbrock, chain, 0.5),
        ("Surface, 10×10", lambda seed: make_surface_loss(10, seed), grid, 1),
        ("Springs, n=16, 4 edges missing", lambda s: make_spring_chain(16, s), incomplete_chain, 1),
    ]
    rows = []
    for name, make_objective, family, sigma in problems:
        n, runs = family.n, []
        for seed in get_seeds(3):
            f = ng.external(make_objective(seed))
            given_graph_count = count_evaluations(f, n, sigma, ng.regression(family), seed)
            edges = ng.find_edges(f, np.zeros(n), sigma, seed)
            inferred_graph_count = given_graph_count  # the same graph and seed give the same run
            if edges != family.edges:
                method = ng.regression(ng.Gaussian(n, edges))
                inferred_graph_count = count_evaluations(f, n, sigma, method, seed)
            cma_count = count_evaluations(f, n, sigma, ng.cma(), seed)
            peer_counts = cma_count, count_pycma_evaluations(f, n, sigma, seed)
            runs.append((given_graph_count, edges.nfev + inferred_graph_count, *peer_counts))
        given_graph_counts, inferred_graph_counts, *peers = zip(*runs, strict=True)
        rows.append([name, "given", *format_medians(given_graph_counts, *peers)])
        rows.append(["", "by `find_edges`", *format_medians(inferred_graph_counts, *peers)])
    header = ["Problem", "Graph", "`regression`", "`ng.cma()`", "pycma", "Ratio for pycma"]
    write_table("structure", header, rows)


def measure_generation_cost(n, edges):
    search = ng.Search(np.zeros(n), 1, method=ng.regression(ng.Gaussian(n, edges)))
    state = search.init(0)
    step = jax.jit(lambda state: search.tell(state, jax.vmap(rosenbrock)(search.ask(state))))
    step = step.lower(state).compile()
    memory = step.memory_analysis()
    size = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return f"{best_time(lambda: step(state), 2):.2f} s, {size / 1e6:.0f} MB"


def report_growth():
    shapes = {
        "Chain": make_band_edges,
        "Band of width 2": lambda n: make_band_edges(n, 2),
        "Binary tree": lambda n: [((i - 1) // 2, i) for i in range(1, n)],
    }
    sizes = (500, 2000)
    rows = [
        [name, *(measure_generation_cost(n, edges(n)) for n in sizes)]
        for name, edges in shapes.items()
    ]
    write_table("structure-growth", ["Graph", *(f"n={n:,}" for n in sizes)], rows)


def spin_glass_energy(x, couplings):
    return couplings @ x[make_grid_edges(8)].prod(axis=1)


def compute_ground_energy(couplings):
    """By the transfer matrix between the 256 states of one row and the next."""
    rows = np.array(list(itertools.product([1, -1], repeat=8)))
    row_energies = couplings[:56].reshape(8, 7) @ (rows[:, 1:] * rows[:, :-1]).T
    minimum_energies = row_energies[0]
    for row, vertical_couplings in enumerate(couplings[56:].reshape(7, 8), 1):
        totals = minimum_energies[:, None] + (rows * vertical_couplings) @ rows.T
        minimum_energies = row_energies[row] + totals.min(axis=0)
    return minimum_energies.min()


def report_spin_glasses():
    methods = {
        "`regression` on the grid": ng.regression(ng.Binary(64, make_grid_edges(8))),
        "`sr` on independent bits": ng.sr(ng.Binary(64)),
    }
    rows = []
    for name, method in methods.items():
        counts = []
        for seed in get_seeds(10):
            couplings = np.random.default_rng(seed).choice([-1.0, 1.0], 112)
            options = {
                "args": (couplings,),
                "target": compute_ground_energy(couplings),
                "max_evals": 2000,
            }
            result = ng.minimize(
                spin_glass_energy, np.zeros(64), method=method, key=seed, **options
            )
            counts += [int(result.nfev)] if result.status == ng.Status.TARGET else []
        rows.append([name, f"{len(counts)} of 10", f"{np.median(counts):.0f}" if counts else "—"])
    write_table("structure-glasses", ["Method", "Ground states", "Median evaluations"], rows)


def sum_lookup_tables(x, scopes, tables):
    """Each term looks up the values of its three variables in a table of its own."""
    entries = (x[scopes] > 0) @ np.array([1, 2, 4])
    return jnp.take_along_axis(tables, entries[:, None], axis=1).sum()


def report_binary_problems():
    n, generator = 100, np.random.default_rng(FIRST_SEED)
    clauses = np.array([generator.choice(n, 3, replace=False) for _ in range(430)])
    neighborhoods = np.array(
        [(i + np.append(0, 1 + generator.permutation(n - 1)[:2])) % n for i in range(n)]
    )
    problems = [
        ("MAX-3-SAT, 430 clauses", clauses, lambda: np.eye(8)[generator.integers(8, size=430)]),
        ("NK, K=2", neighborhoods, lambda: generator.uniform(size=(n, 8))),
    ]
    rows = []
    for name, scopes, sample_tables in problems:
        pairs = [pair for scope in scopes.tolist() for pair in itertools.combinations(scope, 2)]
        methods = [ng.regression(ng.Binary(n, terms)) for terms in ([*pairs, *scopes], pairs, [])]
        instances = [(scopes, sample_tables()) for _ in range(3)]
        rows.append([name])
        for method in [*methods, ng.sr(ng.Binary(n))]:
            options = {"method": method, "restarts": 9, "max_evals": 7000}
            values = [
                ng.minimize(sum_lookup_tables, np.zeros(n), key=seed, args=args, **options).fun
                for seed, args in zip(get_seeds(3), instances, strict=True)
            ]
            rows[-1].append(", ".join(f"{value:.4g}" for value in values))
    header = ["Problem", "Pairs and triples", "Pairs only", "Independent", "Independent, by `sr`"]
    write_table("structure-bits", header, rows)


def report_gradients():
    n = 40
    rotation = np.linalg.qr(np.random.default_rng(FIRST_SEED).normal(size=(n, n)))[0]
    problems = {
        "Rotated ellipsoid": (lambda x: 1e6 ** np.linspace(0, 1, n) @ (rotation @ (x - 1)) ** 2, 1),
        "Rosenbrock": (rosenbrock, 0.5),
        "Rotated sum of absolute values": (lambda x: jnp.abs(rotation @ (x - 1)).sum(), 1),
    }
    rows = []
    for name, (f, sigma) in problems.items():
        counts = [
            [count_evaluations(f, n, sigma, method, seed) for seed in get_seeds(11)]
            for method in (ng.pathwise(), ng.cma())
        ]
        rows.append([name, *format_medians(*counts)])
    write_table("structure-gradients", ["Problem", "`pathwise`", "`ng.cma()`", "Ratio"], rows)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    tables = {
        "graphs": report_graphs,
        "growth": report_growth,
        "glasses": report_spin_glasses,
        "bits": report_binary_problems,
        "gradients": report_gradients,
    }
    for name in sys.argv[1:] or tables:
        tables[name]()
