"""Find the pairs of variables that interact in f, by adaptive group testing.

Let f(S) be f at a random point, with the variables in S moved to a second random point. The mixed
difference f(A ∪ B) − f(A) − f(B) + f(∅) is 0 if no term of f joins the blocks A and B, and almost
surely nonzero otherwise. Only blocks that interact are bisected, as in recursive differential
grouping (Sun, Kirley and Halgamuge, 2018).

The first pass tests all pairs, near the corners of the region. A term may be inactive there, so the
graph is then verified at new points: each test takes four evaluations, on a random pair of blocks
that no known edge joins.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.keys import as_seed
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import IntScalar, Points, PyTree, Values
from natgrad_jax._core.validation import as_count, is_traced
from natgrad_jax.methods import cma
from natgrad_jax.search.arguments import SearchOptions
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.objective import Problem, make_problem

MAX_BATCH_ENTRIES, MAX_BATCH_ROWS = 2**18, 1024  # of the points that are held at once
NOISE_POINT_COUNT, NOISE_STEP = 12, 1e-4  # along a line so short that f is a cubic on it
NOISE_MARGIN = 16  # a mixed difference is nonzero above this multiple of the error of one value
MIN_SIGNAL_TO_NOISE = 10 * NOISE_MARGIN  # of the mean effect of one variable
BYTES_PER_VALUE = 400
CORNER_JITTER = 0.05  # relative to sigma; it prevents exact cancellation between terms
MIN_RADIUS = 0.01  # relative to sigma, of the tests near x0
TESTS_PER_BATCH = 8
# Verification ends after this many consecutive tests without a new edge, for each of `repeats`.
TESTS_PER_VARIABLE, TEST_COUNT_RANGE = 2, (32, 64)
LOCAL_TERM_TEST_COUNT = 512  # replaces that count once verification has found an edge

type Edge = tuple[int, int]
type Interval = tuple[int, int]  # the half-open range of positions whose variables are moved


class Edges(tuple):
    """Sorted pairs i < j, for `Gaussian(n, edges)`. `nfev` evaluations were spent to find them."""

    nfev: int


def find_edges(
    f: Callable[..., Any],
    x0: PyTree,
    sigma: PyTree = None,
    key: int | Array = 0,
    *,
    args: tuple = (),
    repeats: int = 1,
) -> Edges:
    """The pairs of variables that share a term of f, among the flattened entries of `x0`.

    It uses only values, so f need not be differentiable. A chain takes about 2.5n evaluations, and
    any sparse graph O(edges·log n). Up to 256 more verify the graph at random points within `sigma`
    of `x0`. If they find a term that is active in only part of that region, such as a contact or a
    hinge, the verification continues until 512 consecutive tests find no new edge.

    Args:
        f: `f(x, *args)`, a scalar: a function that JAX can trace, or one marked by `external`.
        x0: The center of the region: an array, a list of numbers or any pytree.
        sigma: The largest distance from `x0` at which f is evaluated: a scalar, or like `x0`.
        key: An int or a JAX key.
        args: More arguments for f.
        repeats: Multiplies the number of verification tests, to detect rarer terms.

    Examples:
        >>> ng.find_edges(lambda x: x[0] * x[3] + jnp.sin(x[1] - x[2]), jnp.zeros(4), 1.0)
        ((0, 3), (1, 2))
    """
    if is_traced((x0, sigma, key, args)):
        raise TypeError("find_edges returns a Python value, so call it outside jit, vmap and grad")
    repeats = as_count("repeats", repeats)
    evaluator = Evaluator(make_problem(f, SearchOptions(x0, sigma, cma("diagonal"), args=args)))
    rng, n = np.random.default_rng(np.asarray(as_seed(key))), evaluator.layout.size

    probe = Probe(evaluator, _sample_corners(rng, n), np.arange(n))
    found = set(probe.find_all_edges())
    remaining = repeats * int(np.clip(TESTS_PER_VARIABLE * n, *TEST_COUNT_RANGE))
    while remaining > 0 and len(found) < math.comb(n, 2):
        remaining -= TESTS_PER_BATCH
        if missing := _find_missing_edges(evaluator, rng, found, probe.noise):
            found |= missing
            remaining = repeats * LOCAL_TERM_TEST_COUNT
    edges = Edges(sorted(found))
    edges.nfev = evaluator.nfev
    return edges


class Evaluator:
    """Evaluates f in batches, at offsets from x0 in units of sigma, and counts the evaluations."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.layout, self.nfev = problem, problem.config.layout, 0
        self.x0, self.sigma = np.asarray(problem.config.x0), np.asarray(problem.config.sigma)
        self.row_count = int(np.clip(MAX_BATCH_ENTRIES // self.layout.size, 1, MAX_BATCH_ROWS))

    def evaluate(self, offsets: Iterable[np.ndarray]) -> list[float]:
        values: list[float] = []
        for batch in itertools.batched(offsets, self.row_count):
            points = (self.x0 + self.sigma * np.array(batch)).astype(self.layout.dtype)
            batch_values = self._evaluate_batch(points)
            for row in np.flatnonzero(~np.isfinite(batch_values)):
                raise ValueError(
                    f"f must be finite within sigma of x0, got {batch_values[row]} at "
                    f"x={points[row]}. Move x0 or decrease sigma."
                )
            values += batch_values.tolist()
        self.nfev += len(values)
        return values

    def _evaluate_batch(self, points: np.ndarray) -> np.ndarray:
        *_, objective, executables = self.problem
        if not isinstance(objective, TracedObjective):
            return np.asarray(objective.evaluate(self.layout.unflatten(points), None).values)
        padded = np.pad(points, [(0, self.row_count - len(points)), (0, 0)])
        values = executables.jit(_evaluate_rows)(objective, padded, len(points))
        return np.asarray(values)[: len(points)]


class BlockPair(NamedTuple):
    """Two disjoint intervals. The variables between them are moved in all four evaluations."""

    left: Interval
    right: Interval

    @property
    def intervals(self) -> list[Interval]:
        """The moved sets of the mixed difference, whose signs are −, +, +, −."""
        return [(i, j) if i < j else (0, 0) for i in self.left for j in self.right]

    @property
    def area(self) -> int:
        return (self.left[1] - self.left[0]) * (self.right[1] - self.right[0])

    def bisect(self) -> list["BlockPair"]:
        """Halve the longer block. The halves' mixed differences sum to that of this pair."""
        if self.left[1] - self.left[0] >= self.right[1] - self.right[0]:
            return [BlockPair(half, self.right) for half in _halve_interval(self.left)]
        return [BlockPair(self.left, half) for half in _halve_interval(self.right)]


class Probe:
    """f between two points, as a function of the interval of `order` that is at the second."""

    def __init__(self, evaluator: Evaluator, offsets: np.ndarray, order: np.ndarray) -> None:
        self.evaluator, (self.start, self.end), self.order = evaluator, offsets, order
        self.values: dict[Interval, float] = {}
        self.noise = 0.0

    def make_offset(self, interval: Interval) -> np.ndarray:
        offset, moved = self.start.copy(), self.order[slice(*interval)]
        offset[moved] = self.end[moved]
        return offset

    def estimate_noise(self) -> None:
        """Estimate the error of a value from a difference table (Moré and Wild, 2011)."""
        step = NOISE_STEP * (self.end - self.start)
        line = self.evaluator.evaluate(self.start + k * step for k in range(NOISE_POINT_COUNT))
        # A fourth difference of independent errors has √70 times their standard deviation.
        noise = math.hypot(*np.diff(line, 4)) / math.sqrt(70 * (NOISE_POINT_COUNT - 4))
        self.noise, self.values[0, 0] = max(self.noise, noise), line[0]

    def find_all_edges(self) -> list[Edge]:
        n = len(self.order)
        self.estimate_noise()
        _evaluate_intervals([(self, (i, i + 1)) for i in range(n)])
        effect = np.abs(np.array(list(self.values.values())) - self.values[0, 0]).mean()
        if MIN_SIGNAL_TO_NOISE * self.noise > effect > 0:
            raise ValueError(
                f"the errors of f (about {self.noise:.1e}) hide its interactions: one variable "
                f"changes it by only {effect:.1e}. Fix its random seed, or increase sigma or the "
                "precision."
            )
        pairs: list[BlockPair] = []
        blocks = [(0, n)]
        while blocks:
            halves = [BlockPair(*_halve_interval(b)) for b in blocks if b[1] - b[0] > 1]
            pairs, blocks = pairs + halves, [block for pair in halves for block in pair]
        # Adjacent variables are tested first, so that a chain needs no bisection.
        adjacent = [_make_adjacent_pair(position) for position in range(1, n)]
        return self.locate_edges(adjacent) + self.locate_edges(pairs, skip_adjacent=True)

    def locate_edges(self, pairs: list[BlockPair], skip_adjacent: bool = False) -> list[Edge]:
        """Bisect the pairs that interact, down to single variables."""
        edges = []
        while pairs:
            count = len(self.values) + len(pairs)
            description = f"Testing {count:,} pairs of blocks"
            require_memory(BYTES_PER_VALUE * count, description, "f has no sparse graph.")
            _evaluate_intervals([(self, interval) for pair in pairs for interval in pair.intervals])
            pairs = [pair for pair in pairs if self.is_interacting(pair, skip_adjacent)]
            ends = [self.order[[p.left[0], p.right[0]]].tolist() for p in pairs if p.area == 1]
            edges += [(min(pair), max(pair)) for pair in ends]
            pairs = [half for pair in pairs if pair.area > 1 for half in pair.bisect()]
        return edges

    def is_interacting(self, pair: BlockPair, skip_adjacent: bool = False) -> bool:
        difference = self._compute_mixed_difference(pair)
        if skip_adjacent and pair.left[1] == pair.right[0]:
            difference -= self._compute_mixed_difference(_make_adjacent_pair(pair.left[1]))
        magnitude = max(abs(self.values[interval]) for interval in pair.intervals)
        rounding_error = float(np.finfo(self.evaluator.layout.dtype).eps) * magnitude / 2
        return abs(difference) > NOISE_MARGIN * max(self.noise, rounding_error)

    def _compute_mixed_difference(self, pair: BlockPair) -> float:
        left, both, neither, right = (self.values[interval] for interval in pair.intervals)
        return (both - left) - (right - neither)


def _find_missing_edges(
    evaluator: Evaluator, rng: np.random.Generator, edges: set[Edge], noise: float
) -> set[Edge]:
    """One batch of verification tests: near the corners, in the whole region, and near x0."""
    n, tests = evaluator.layout.size, []
    neighbors: list[list[int]] = [[] for _ in range(n)]
    for i, j in edges:
        neighbors[i].append(j)
        neighbors[j].append(i)
    for index in range(TESTS_PER_BATCH):
        left, right = _sample_unconnected_blocks(rng, neighbors)
        radius = MIN_RADIUS ** rng.random() if index % 4 == 1 else 1
        offsets = rng.uniform(-radius, radius, (2, n)) if index % 4 else _sample_corners(rng, n)
        if left and right:
            probe = Probe(evaluator, offsets, np.array(left + right))
            probe.noise = noise
            tests.append((probe, BlockPair((0, len(left)), (len(left), len(probe.order)))))
    _evaluate_intervals([(probe, interval) for probe, pair in tests for interval in pair.intervals])
    missing = set()
    for probe, pair in tests:
        if probe.is_interacting(pair):
            probe.estimate_noise()  # which may be larger at these points
            missing.update(probe.locate_edges([pair]))
    return missing


def _sample_unconnected_blocks(
    rng: np.random.Generator, neighbors: list[list[int]]
) -> tuple[list[int], list[int]]:
    """Two random sets of variables with no edge between them, chosen greedily."""
    blocks: tuple[list[int], list[int]] = [], []
    excluded: tuple[set[int], set[int]] = set(), set()
    # A variable of high degree comes early, or its neighbors would nearly always exclude it.
    delays = rng.exponential(size=len(neighbors)) / [len(adjacent) + 1 for adjacent in neighbors]
    sides = rng.integers(2, size=len(neighbors)).tolist()
    for i, side in zip(np.argsort(delays).tolist(), sides, strict=True):
        side = 1 - side if i in excluded[side] else side
        if i not in excluded[side]:
            blocks[side].append(i)
            excluded[1 - side].update(neighbors[i])
    return blocks


def _sample_corners(rng: np.random.Generator, n: int) -> np.ndarray:
    """Two nearly opposite corners, so that each pair of variables visits all four of its own."""
    return np.outer([1, -1], rng.choice([-1, 1], n)) * rng.uniform(1 - CORNER_JITTER, 1, (2, n))


def _evaluate_intervals(requests: Sequence[tuple[Probe, Interval]]) -> None:
    """Store the values that the probes lack, evaluating them together."""
    new = [(probe, key) for probe, key in dict.fromkeys(requests) if key not in probe.values]
    if new:
        values = new[0][0].evaluator.evaluate(probe.make_offset(key) for probe, key in new)
        for (probe, key), value in zip(new, values, strict=True):
            probe.values[key] = value


def _halve_interval(interval: Interval) -> tuple[Interval, Interval]:
    start, stop = interval
    return (start, (start + stop) // 2), ((start + stop) // 2, stop)


def _make_adjacent_pair(position: int) -> BlockPair:
    return BlockPair((position - 1, position), (position, position + 1))


def _evaluate_rows(objective: TracedObjective, points: Points, count: IntScalar) -> Values:
    """f at the first `count` points, sequentially, so that one program serves every count."""

    def evaluate_row(row: IntScalar, values: Values) -> Values:
        return values.at[row].set(objective.compute_value(points[row]).astype(values.dtype))

    return jax.lax.fori_loop(0, count, evaluate_row, jnp.zeros_like(points[:, 0]))
