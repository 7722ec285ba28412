"""The critical points of a natural-gradient flow on the closed polytope, and their stability."""

__lazy_modules__ = ["scipy.optimize"]

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import linprog, nnls

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.validation import as_count
from natgrad_jax.families.types import StatisticsTable
from natgrad_jax.toric.supports import compute_affine_bases, faces
from natgrad_jax.toric.tables import Model, Objective, as_finite
from natgrad_jax.toric.zeros import (
    EIGENVALUE_TOLERANCE,
    ZERO_TOLERANCE,
    HostStateValues,
    find_zeros,
)

START_MULTIPLIERS = (1, 4, 16, 64)  # of `starts`, in the successive searches of a face
MIN_HIT_COUNT = 4  # a zero that fewer starts reach suggests others that none has reached


class CriticalPoint(NamedTuple):
    """A zero of Cov(f, T) in the closed marginal polytope.

    Attributes:
        eta: Its expectation parameters.
        probabilities: Its distribution, which is zero off its face.
        value: E[f] there.
        support: The states of its face.
        rates: The growth rates of small perturbations, sorted. Within the face they are the
            eigenvalues of the linearised flow. Each direction off the face adds the growth rate of
            the mass of the nearest states; at a vertex under descent it is
            f(vertex) − f(neighbour).
        kind: `"attractor"`, `"repeller"`, `"saddle"`, or `"degenerate"` for inconclusive rates.
    """

    eta: Float[np.ndarray, " dim"]
    probabilities: Float[np.ndarray, " states"]
    value: float
    support: tuple[int, ...]
    rates: Float[np.ndarray, " rates"]
    kind: str


def critical_points(
    f: Objective, model: Model, *, maximize: bool = False, starts: int = 64
) -> list[CriticalPoint]:
    """The equilibria of the natural flow of E[f], with their stability.

    Every vertex is one. The others are found on each face by multi-start Newton, on the host and
    in float64. The starts are multiplied, up to 64 times, until several reach each point and the
    Morse indices sum to 1. If the sum proves that a point is missing, it raises `ValueError`. A
    continuum of critical points is reported once for each face that it meets.

    Args:
        f: The objective: its values by state, or a function of an outcome.
        model: A finite family or its table.
        maximize: Classify for ascent instead of descent.
        starts: The initial number of starts on a face, for each of its dimensions.

    Returns:
        The points, by the dimension of their face and then by its states.

    Examples:
        >>> from natgrad_jax import toric
        >>> points = toric.critical_points([0, 2, 1, -1], [[0, 0], [0, 1], [1, 0], [1, 1]])
        >>> [point.kind for point in points]
        ['attractor', 'repeller', 'repeller', 'attractor', 'saddle']
        >>> points[-1].eta.round(6).tolist()
        [0.5, 0.25]
    """
    family, starts = as_finite(model), as_count("starts", starts)
    table, tabulated = family.table, family.tabulate(f)
    values = np.asarray(tabulated if callable(f) else f, float)  # JAX may have rounded to float32
    value_range = float(np.ptp(values)) or 1.0
    fitness = (values - values.mean()) / (value_range if maximize else -value_range)
    scaled = (table - table.mean(axis=0)) / np.ptp(table, axis=0)

    supports = faces(family)
    for initial in range(len(START_MULTIPLIERS)):
        counts = [starts * multiplier for multiplier in START_MULTIPLIERS[initial:]]
        found = [x for face in supports for x in _search_face(scaled, fitness, face, counts)]
        index_sum = sum(index for _, index in found)
        if index_sum == 1 or np.isnan(index_sum):
            return [
                CriticalPoint(p @ table, p, float(p @ values), face, value_range * rates, kind)
                for (p, face, rates, kind), _ in found
            ]
    raise ValueError(
        f"a critical point is missing: the Morse indices sum to {index_sum:g}, expected 1. "
        f"Increase starts={starts}."
    )


def _search_face(
    table: StatisticsTable, fitness: HostStateValues, face: tuple[int, ...], start_counts: list[int]
) -> Iterator[tuple[tuple, float]]:
    """Yield p, the face, the rates and the kind of each critical point, with its Morse index."""
    states = list(face)
    tangent_basis, normal_basis = compute_affine_bases(table[states])
    face_table = table[states] @ tangent_basis
    for count in start_counts:
        byte_count = 80 * count * face_table.shape[1] * face_table.size
        require_memory(byte_count, f"A search from {count:,} starts", "Use fewer starts.")
        zeros = find_zeros(face_table, fitness[states], count)
        if all(zero.hit_count >= MIN_HIT_COUNT for zero in zeros):
            break
    layers = _find_nearest_layers((table - table[face[0]]) @ normal_basis, states) if zeros else []
    for zero in zeros:
        condition = functools.partial(_condition_on_states, table @ tangent_basis @ zero.theta)
        p = condition(states)
        outer_rates = np.array([(condition(layer) - p) @ fitness for layer, _ in layers])
        strict_rates = itertools.compress(outer_rates, [is_strict for _, is_strict in layers])
        rates = np.sort([*zero.rates, *strict_rates])
        index = _compute_morse_index(zero.rates, outer_rates, normal_basis.shape[1])
        yield (p, face, rates, _classify(rates, outer_rates)), index


def _compute_morse_index(
    inner_rates: np.ndarray, outer_rates: np.ndarray, codimension: int
) -> float:
    """The point's term in the Euler characteristic of the polytope; NaN if the rates do not fix it.

    Only a point that attracts from every direction off its face contributes, provided that the
    repelling directions form a contractible set.
    """
    if not inner_rates.all() or (np.abs(outer_rates) < ZERO_TOLERANCE).any():
        return np.nan
    if (outer_rates < 0).all():
        return (-1.0) ** np.count_nonzero(inner_rates > 0)
    return 0.0 if (outer_rates > 0).all() or len(outer_rates) == codimension else np.nan


def _condition_on_states(logits: np.ndarray, states: list[int]) -> np.ndarray:
    p = np.zeros_like(logits)
    p[states] = np.exp(logits[states] - logits[states].max())
    return p / p.sum()


def _classify(rates: np.ndarray, outer_rates: np.ndarray) -> str:
    """`outer_rates` also has the rates of the layers that never dominate strictly."""
    all_rates = np.concatenate([rates, outer_rates])
    if all_rates.max() < -ZERO_TOLERANCE:
        return "attractor"
    if all_rates.min() > ZERO_TOLERANCE:
        return "repeller"
    return "saddle" if rates[0] < -ZERO_TOLERANCE and rates[-1] > ZERO_TOLERANCE else "degenerate"


def _find_nearest_layers(offsets: np.ndarray, face: list[int]) -> list[tuple[list[int], bool]]:
    """The groups of states whose mass can dominate off a face, and whether strictly.

    Near the face, a state's mass is of order exp(−w·offset) for some w that is positive on every
    offset. A linear programme finds the w that maximises a group's margin over the others.
    """
    others = np.setdiff1d(np.arange(len(offsets)), face)
    if not len(others):
        return []
    keys = offsets[others].round(9) + 0.0
    _, first, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    points = offsets[others[first]]
    terms = np.block([[points.T, np.zeros((points.shape[1], 1))], [np.ones(len(points)), -1]])
    layers = []
    for index, point in enumerate(points):
        if nnls(terms, np.append(point, 1.001))[1] < ZERO_TOLERANCE:
            continue  # a product of small masses, with powers that sum to more than 1
        other_points = np.delete(points, index, axis=0)
        solution = linprog(
            np.append(np.zeros_like(point), -1),
            A_ub=np.column_stack([-other_points, np.ones(len(other_points))]),
            b_ub=-np.ones(len(other_points)),
            A_eq=[np.append(point, 0)],
            b_eq=[1],
            bounds=[(None, None)] * len(point) + [(0, 1)],
        )
        if solution.x is not None:
            layers.append((others[group == index].tolist(), solution.x[-1] > EIGENVALUE_TOLERANCE))
    return layers
