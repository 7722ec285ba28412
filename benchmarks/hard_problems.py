"""Problems on which a small step size does not imply convergence, each with its true optimum.

The optima come from closed forms or from SciPy. The data are NumPy arrays and importing this module
changes no JAX option, so a problem runs in float32 or float64 as `jax_enable_x64` selects.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import natgrad_jax as ng

RELATIVE_TOLERANCE = 1e-3
ROUNDING_TOLERANCE = 16  # in units in the last place of the optimal value
VIOLATION_TOLERANCE = 1e-5
NOISY_MAX_EVALS = 30_000
ROSENBROCK_10_LOCAL_MINIMUM = 3.9865791123471


@dataclasses.dataclass(frozen=True)
class HardProblem:
    """The arguments of `ng.minimize`, and the criterion for an accurate result."""

    objective: Callable
    x0: np.ndarray
    optimum: float
    tolerance: float | None = None  # on f; by default RELATIVE_TOLERANCE · |optimum|
    options: dict = dataclasses.field(default_factory=dict)
    expected_objective: Callable | None = None  # the mean of a noisy objective
    local_optima: tuple[float, ...] = ()  # other values at which success is correct

    def minimize(self, key, **options) -> ng.Result:
        return ng.minimize(self.objective, self.x0, key=key, **self.options | options)

    def compute_value(self, x) -> float:
        """The noise-free value at `x`, in float64."""
        with jax.enable_x64(True):
            return float((self.expected_objective or self.objective)(np.asarray(x, np.float64)))

    def compute_violation(self, x) -> float:
        if "constraints" not in self.options:
            return 0.0
        with jax.enable_x64(True):
            values = self.options["constraints"](np.asarray(x, np.float64))
        return float(np.max(np.asarray(values), initial=0))

    def is_optimal(self, x) -> bool:
        """Whether one point is feasible and within the tolerance of an optimum."""
        x = np.asarray(x)
        tolerance = max(
            self.tolerance or RELATIVE_TOLERANCE * abs(self.optimum),
            ROUNDING_TOLERANCE * float(np.spacing(x.dtype.type(abs(self.optimum)))),
        )
        errors = np.abs(self.compute_value(x) - np.array([self.optimum, *self.local_optima]))
        return bool(errors.min() <= tolerance and self.compute_violation(x) <= VIOLATION_TOLERANCE)


def _cast_like(constant, x):
    """A copy: JAX 0.12.2 reuses the float32 form of a traced NumPy array after x64 is enabled."""
    return np.array(constant, x.dtype)


def squared_distance(x, center):
    return jnp.sum((x - _cast_like(center, x)) ** 2)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _multiply(matrix, x):
    return jnp.matmul(_cast_like(matrix, x), x, precision="highest")


def _make_rotation(n):
    return np.linalg.qr(np.random.default_rng(n).standard_normal((n, n)))[0]


def make_active_constraints(n):
    """All n constraints are active at the optimum, x = 1."""
    options = {"constraints": lambda x: x - 1}
    return HardProblem(lambda x: squared_distance(x, 2), np.zeros(n), n, options=options)


def make_linear_program(seed, n=20, constraint_count=60):
    """The origin is feasible. A cost in the cone of the constraint normals bounds the optimum."""
    generator = np.random.default_rng(seed)
    matrix = generator.standard_normal((constraint_count, n))
    limits = generator.uniform(0.5, 1.5, constraint_count)
    cost = -generator.uniform(0, 1, constraint_count) @ matrix
    optimum = scipy.optimize.linprog(cost, matrix, limits, bounds=(None, None)).fun
    options = {"constraints": lambda x: _multiply(matrix, x) - _cast_like(limits, x)}
    return HardProblem(
        lambda x: jnp.sum(_cast_like(cost, x) * x), np.zeros(n), optimum, options=options
    )


def make_curved_constraints():
    """The optimum is at (0, 1). There both constraints are active."""

    def constraints(x):
        return jnp.stack([x[1] - (1 - x[0]) ** 3, 1 - x[0] ** 2 / 5 - x[1]])

    options = {"sigma": 1.0, "bounds": (-3, 3), "constraints": constraints}
    return HardProblem(lambda x: x[1] - 3 * x[0], np.array([-1.0, 2.0]), 1.0, options=options)


def make_aggregated_constraint(n=30):
    """One nonsmooth constraint stands for n active bounds."""
    options = {"constraints": lambda x: -3 - jnp.min(x, keepdims=True)}
    return HardProblem(jnp.sum, np.zeros(n), -3.0 * n, options=options)


def make_spectral_line_fit(x0):
    """The line's width is 0.3% of its position, and f is flat where the line misses the data."""
    wavelengths, parameters = np.linspace(600, 700, 200), np.array([800, 656.3, 2, 50])

    def predict(p, exp):
        return p[0] * exp(-(((_cast_like(wavelengths, p) - p[1]) / p[2]) ** 2) / 2) + p[3]

    counts = predict(parameters, np.exp) + np.random.default_rng(0).normal(0, 5, len(wavelengths))
    fit = scipy.optimize.least_squares(lambda p: predict(p, np.exp) - counts, parameters)
    return HardProblem(
        lambda p: squared_distance(predict(p, jnp.exp), counts), np.array(x0, float), 2 * fit.cost
    )


def make_decay_fit():
    """An amplitude of 1e-3 and a time constant of 1e-9. The tolerance is 1e-6 of f(x0)."""
    times = np.linspace(0, 5e-9, 50)
    signal = 1.3e-3 * np.exp(-times / 1.6e-9)
    return HardProblem(
        lambda p: squared_distance(p[0] * jnp.exp(_cast_like(-times, p) / p[1]), signal),
        np.array([1e-3, 1e-9]),
        optimum=0.0,
        tolerance=1e-6 * np.sum((1e-3 * np.exp(-times / 1e-9) - signal) ** 2),
    )


def make_narrow_well():
    """`x0` lies in a narrow well beside a wide bowl. By symmetry the optimum is on the diagonal."""
    diagonal_minimum = scipy.optimize.minimize_scalar(
        lambda t: 0.03 * (t + 3) ** 2 - 5 * np.exp(-150 * (t - 2) ** 2), bounds=(1.9, 2.1)
    )
    return HardProblem(
        lambda x: 0.01 * squared_distance(x, -3) - 5 * jnp.exp(-50 * squared_distance(x, 2)),
        np.full(3, 2.02),
        diagonal_minimum.fun,
        options={"bounds": (-10, 10)},
    )


def make_wide_bounds(low, high):
    return HardProblem(rosenbrock, np.zeros(2), 0.0, 1e-6, {"bounds": (low, high)})


def make_sharp_ridge(n=10):
    rotation = _make_rotation(n)

    def objective(x):
        z = _multiply(rotation, x - 1)
        return z[0] ** 2 + 100 * jnp.linalg.norm(z[1:])

    return HardProblem(objective, np.zeros(n), 0.0, 1e-3)


def make_total_variation(n=20):
    """Rudin–Osher–Fatemi denoising. Its dual is a least-squares problem with bounds."""
    signal = 2.0 * (np.arange(n) >= n // 2) + np.random.default_rng(0).normal(0, 0.3, n)
    differences = np.diff(np.eye(n), axis=0)
    dual = scipy.optimize.lsq_linear(differences.T, signal, bounds=(-1, 1), method="bvls")
    return HardProblem(
        lambda x: squared_distance(x, signal) / 2 + jnp.abs(jnp.diff(x)).sum(),
        np.zeros(n),
        signal @ signal / 2 - dual.cost,
    )


def make_step_ellipsoid(n=10):
    """Piecewise constant, with condition 100. Every plateau but the lowest has f ≥ 1."""
    rotation, weights = _make_rotation(n), np.logspace(0, 2, n)
    return HardProblem(
        lambda x: jnp.sum(_cast_like(weights, x) * jnp.round(_multiply(rotation, x - 3)) ** 2),
        np.zeros(n),
        optimum=0.0,
        tolerance=0.5,
    )


def make_rotated_ellipsoid(method, n=5):
    """Condition 1e6."""
    matrix = np.logspace(0, 3, n)[:, None] * _make_rotation(n)
    return HardProblem(
        lambda x: jnp.sum(_multiply(matrix, x - 1) ** 2), np.zeros(n), 0.0, 1e-3, {"method": method}
    )


def make_bernoulli_reward(n=5):
    """f is −1 with a probability that peaks at 0.9, and otherwise 0."""

    def compute_probability(x):
        return 0.9 * jnp.exp(-squared_distance(x, 1) / 2)

    return HardProblem(
        lambda x, key: -jax.random.bernoulli(key, compute_probability(x)).astype(x.dtype),
        np.zeros(n),
        optimum=-0.9,
        tolerance=0.1,
        options={"has_key": True, "noisy": True, "max_evals": NOISY_MAX_EVALS},
        expected_objective=lambda x: -compute_probability(x),
    )


def make_noisy_target(n=5):
    """Noise of variance 1 puts single values below `target` far from the optimum."""
    return HardProblem(
        lambda x, key: squared_distance(x, 0) + jax.random.normal(key, dtype=x.dtype),
        np.full(n, 3.0),
        optimum=0.0,
        tolerance=0.1,
        options={"has_key": True, "noisy": True, "max_evals": NOISY_MAX_EVALS, "target": 0.0},
        expected_objective=lambda x: squared_distance(x, 0),
    )


HARD_PROBLEMS = {
    **{f"active_constraints_{n}": make_active_constraints(n) for n in (20, 30, 100)},
    **{f"linear_program_{seed}": make_linear_program(seed) for seed in (0, 1)},
    "curved_constraints": make_curved_constraints(),
    "aggregated_constraint": make_aggregated_constraint(),
    "spectral_line_from_truth": make_spectral_line_fit([800, 656.3, 2, 50]),
    "spectral_line_from_guess": make_spectral_line_fit([700, 655, 3, 40]),
    "nanosecond_decay": make_decay_fit(),
    "tiny_x0": HardProblem(
        lambda x: squared_distance(x, np.array([3.0, -2.0])), np.full(2, 1e-9), 0.0, 1e-6
    ),
    "narrow_well": make_narrow_well(),
    **{f"bounds_1e{k}": make_wide_bounds(-(10.0**k), 10.0**k) for k in (10, 30, 300)},
    "bounds_float32_max": make_wide_bounds(0.0, float(np.finfo(np.float32).max)),
    "bounds_float64_max": make_wide_bounds(0.0, float(np.finfo(np.float64).max)),
    "tiny_optimum": HardProblem(
        lambda x: jnp.sum(jnp.log(x / 1e-15) ** 2),
        np.full(3, 0.5),
        optimum=0.0,
        tolerance=1e-3,
        options={"bounds": (1e-20, 1)},
    ),
    "offset_rosenbrock": HardProblem(
        lambda x: rosenbrock(x) + 1e6,
        np.zeros(10),
        optimum=1e6,
        tolerance=1e-6,  # in float32, ROUNDING_TOLERANCE applies instead
        local_optima=(1e6 + ROSENBROCK_10_LOCAL_MINIMUM,),
    ),
    "sharp_ridge": make_sharp_ridge(),
    "total_variation": make_total_variation(),
    "step_ellipsoid": make_step_ellipsoid(),
    "snes_rotated_ellipsoid": make_rotated_ellipsoid(ng.snes()),
    "bernoulli_reward": make_bernoulli_reward(),
    "noisy_target": make_noisy_target(),
}
