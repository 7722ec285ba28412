"""Test problems with bounds, constraints, integer and categorical variables, for NumPy or JAX.

G6, G7, G9 and G10 are the problems of those names in the CEC 2006 constrained suite.
"""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Problem:
    f: Callable
    x0_bounds: tuple[np.ndarray, np.ndarray]  # the box from which each seed draws its start
    sigma: np.ndarray
    target: float
    keywords: dict

    def start(self, seed: int) -> np.ndarray:
        x0 = np.random.default_rng(seed).uniform(*self.x0_bounds)
        return np.where(self.keywords.get("categorical", 0), np.floor(x0), x0)


def ellipsoid(x):
    """Condition 10⁶."""
    return (np.logspace(0, 6, len(x)) * x**2).sum()


def _make_distant_start_problem(f: Callable, n: int, target: float, **keywords) -> Problem:
    return Problem(f, (np.full(n, 1.0), np.full(n, 3.0)), np.ones(n), target, keywords)


def make_bounded_problem(n: int) -> Problem:
    """Every second variable has an active bound at the optimum, with a nonzero gradient."""
    low = np.where(np.arange(n) % 2, 0.1, -5)
    target = ellipsoid(np.maximum(low, 0)) + 1e-8
    return _make_distant_start_problem(ellipsoid, n, target, bounds=(low, np.full(n, 5.0)))


def make_mixed_integer_problem(n: int, integer_mask: np.ndarray) -> Problem:
    return _make_distant_start_problem(ellipsoid, n, 1e-10, integer=integer_mask)


def make_mixed_categorical_problem(n: int, category_count: int) -> Problem:
    """The last n/2 variables are categorical: any category but 0 costs the ellipsoid's weight."""

    def f(x):
        return ellipsoid(x[: n // 2]) + ellipsoid(x[n // 2 :] != 0)

    counts = np.repeat([0, category_count], n // 2)
    x0_bounds = np.where(counts, 0, 1.0), np.where(counts, category_count, 3.0)
    return Problem(f, x0_bounds, np.ones(n), 1e-10, {"categorical": counts})


def _make_constrained_problem(
    f: Callable, g: Callable, low: list, high: list, optimum: float
) -> Problem:
    box = np.array(low, float), np.array(high, float)
    target = optimum + 1e-6 * abs(optimum)
    return Problem(f, box, (box[1] - box[0]) / 4, target, {"bounds": box, "constraints": g})


def _g6_constraints(x):
    return [100 - (x[0] - 5) ** 2 - (x[1] - 5) ** 2, (x[0] - 6) ** 2 + (x[1] - 5) ** 2 - 82.81]


def _g7(x):
    weights, center = np.array([1, 4, 1, 2, 5, 7, 2, 1]), np.array([10, 5, 3, 1, 0, 11, 10, 7])
    first = x[0] ** 2 + x[1] ** 2 + x[0] * x[1] - 14 * x[0] - 16 * x[1]
    return first + (weights * (x[2:] - center) ** 2).sum() + 45


def _g7_constraints(x):
    a, b, c, d, e, f, g, h, i, j = x
    return [
        4 * a + 5 * b - 3 * g + 9 * h - 105,
        10 * a - 8 * b - 17 * g + 2 * h,
        -8 * a + 2 * b + 5 * i - 2 * j - 12,
        3 * (a - 2) ** 2 + 4 * (b - 3) ** 2 + 2 * c**2 - 7 * d - 120,
        5 * a**2 + 8 * b + (c - 6) ** 2 - 2 * d - 40,
        a**2 + 2 * (b - 2) ** 2 - 2 * a * b + 14 * e - 6 * f,
        (a - 8) ** 2 / 2 + 2 * (b - 4) ** 2 + 3 * e**2 - f - 30,
        -3 * a + 6 * b + 12 * (i - 8) ** 2 - 7 * j,
    ]


def _g9(x):
    a, b, c, d, e, f, g = x
    first = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6
    return first + 7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g


def _g9_constraints(x):
    a, b, c, d, e, f, g = x
    return [
        2 * a**2 + 3 * b**4 + c + 4 * d**2 + 5 * e - 127,
        7 * a + 3 * b + 10 * c**2 + d - e - 282,
        23 * a + b**2 + 6 * f**2 - 8 * g - 196,
        4 * a**2 + b**2 - 3 * a * b + 2 * c**2 + 5 * f - 11 * g,
    ]


def _g10_constraints(x):
    a, b, c, d, e, f, g, h = x
    return [
        0.0025 * (d + f) - 1,
        0.0025 * (e + g - d) - 1,
        0.01 * (h - e) - 1,
        -a * f + 833.33252 * d + 100 * a - 83333.333,
        -b * g + 1250 * e + b * d - 1250 * d,
        -c * h + 1250000 + c * e - 2500 * e,
    ]


CONSTRAINED = {
    "G6": _make_constrained_problem(
        lambda x: (x[0] - 10) ** 3 + (x[1] - 20) ** 3,
        _g6_constraints,
        [13, 0],
        [100, 100],
        -6961.81387558015,
    ),
    "G7": _make_constrained_problem(_g7, _g7_constraints, [-10] * 10, [10] * 10, 24.30620906818),
    "G9": _make_constrained_problem(_g9, _g9_constraints, [-10] * 7, [10] * 7, 680.630057374402),
    "G10": _make_constrained_problem(
        lambda x: x[:3].sum(),
        _g10_constraints,
        [100, 1000, 1000] + [10] * 5,
        [10000] * 3 + [1000] * 5,
        7049.24802052867,
    ),
}
