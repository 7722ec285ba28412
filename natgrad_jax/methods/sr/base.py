"""The settings, the weights and the step in a chart, which every implementation of `sr` shares."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import BoolScalar, Scalar, Values, static
from natgrad_jax._core.validation import Rate
from natgrad_jax.families import Binary, ExponentialFamily, Gaussian
from natgrad_jax.families.types import Coordinates, Outcomes
from natgrad_jax.methods.base import (
    Feedback,
    Method,
    evaluate_rate,
    get_default_popsize,
)
from natgrad_jax.methods.weights import assign_by_rank, compute_utilities

MAX_STEP_NORM = 0.5  # in the Fisher norm; a Gaussian stays positive definite below 0.54
BACKTRACKING_STEPS = 6  # step lengths 1, ½, ¼, … that are tested against the domain
MAX_DEFAULT_RATE = 0.5
# To second order a step in η reduces the variance, and at the full rate collapses the distribution.
ETA_RATE_DIVISOR = 3
SUPPORT_CHANGING_FEATURES = ("bounds", "categorical", "integer", "noisy")


class SR(Method):
    family: ExponentialFamily = static()
    chart: str = static()
    popsize: int | None = static()
    weights: str = static()
    learning_rate: Rate

    def population(self, n: int) -> int:
        return self.popsize or self._get_default_popsize(self._get_dim(n))

    def outcome_dtype(self, dtype: np.dtype) -> np.dtype:
        if isinstance(self.family, Gaussian | Binary) or not self.family._dim:
            return dtype
        if jnp.issubdtype(self._get_outcome_type(0, dtype).dtype, jnp.integer):
            return jax.dtypes.canonicalize_dtype(int)
        return dtype

    @property
    def starts_anywhere(self) -> bool:
        return isinstance(self.family, Gaussian)

    def _get_outcome_type(self, n: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        theta = jax.ShapeDtypeStruct((self._get_dim(n),), dtype)
        return jax.eval_shape(lambda theta: self.family.sample(0, theta), theta)

    def _get_dim(self, n: int) -> int:
        return self.family._dim or jax.eval_shape(self.family.statistics, jnp.ones(n)).size

    def _get_default_popsize(self, dim: int) -> int:
        return 2 * get_default_popsize(dim)

    def _get_default_rate(self, dim: int, mu_eff: float) -> float:
        """λ, where the sampling error of the direction has the squared Fisher norm dim / mu_eff."""
        rate = MAX_DEFAULT_RATE * min(mu_eff / dim, 1)
        return rate / ETA_RATE_DIVISOR if self.chart == "eta" else rate

    def _get_utilities(self, popsize: int) -> np.ndarray:
        return compute_utilities(popsize)

    def _assign_by_rank(self, utilities: np.ndarray, values: Values, dtype: np.dtype) -> Values:
        return assign_by_rank(utilities, values, dtype)

    def _compute_scores(self, feedback: Feedback) -> Values:
        """Weights that sum to 0, and are higher for better points."""
        utilities, dtype = self._get_utilities(len(feedback.values)), feedback.points.dtype
        if self.weights == "rank":
            return self._assign_by_rank(utilities, feedback.values, dtype)
        return _standardize_values(feedback).astype(dtype) * -float(np.linalg.norm(utilities))

    def _compute_rate(self, feedback: Feedback) -> Scalar | float:
        popsize, n = feedback.points.shape
        utilities = self._get_utilities(popsize)
        default = self._get_default_rate(self._get_dim(n), 1 / float(utilities @ utilities))
        return feedback.share * evaluate_rate(self.learning_rate, default, feedback)

    def _compute_weights(self, feedback: Feedback) -> Values:
        return self._compute_rate(feedback) * self._compute_scores(feedback)

    def _solve_fisher(self, theta: Coordinates, vector: Coordinates) -> Coordinates:
        return self.family.fisher_solve(theta, vector)

    def _is_acceptable(self, theta: Coordinates, trial: Coordinates) -> BoolScalar:
        return self.family.contains(trial)

    def _compute_step(
        self, theta: Coordinates, outcomes: Outcomes, feedback: Feedback
    ) -> tuple[Coordinates, Coordinates]:
        """θ in the method's chart, and the clipped natural-gradient step in that chart."""
        statistics = jax.vmap(self.family.statistics)(outcomes).astype(theta.dtype)
        # Centering keeps a large η from multiplying the rounding error of the weights' zero sum.
        eta_step = matmul(self._compute_weights(feedback), statistics - statistics[:1])
        theta_step = self._solve_fisher(theta, eta_step)
        to_chart = functools.partial(self.family.to_chart, chart=self.chart)
        point, step = jax.jvp(to_chart, (theta,), (theta_step,))
        return point, step * compute_clip_factor(matmul(eta_step, theta_step))

    def _update_theta(
        self, theta: Coordinates, outcomes: Outcomes, feedback: Feedback
    ) -> Coordinates:
        """Backtrack to the longest acceptable step. θ is unchanged if there is none."""
        point, step = self._compute_step(theta, outcomes, feedback)

        def try_step(length: Scalar) -> tuple[Coordinates, BoolScalar]:
            trial = self.family.from_chart(point + length * step, self.chart)
            return trial, self._is_acceptable(theta, trial)

        lengths = 0.5 ** jnp.arange(BACKTRACKING_STEPS, dtype=step.dtype)
        trials, is_accepted = jax.vmap(try_step)(lengths)
        return jnp.where(is_accepted.any(), trials[is_accepted.argmax()], theta)

    def _require_size(self, n: int, size: int) -> None:
        if n != size:
            raise ValueError(f"x0 has {n} entries, but the outcomes of {self.family!r} have {size}")

    def _require_support(self, features: Collection[str]) -> None:
        """Raise for a keyword of `minimize` that would evaluate f outside the family's support."""
        for feature in SUPPORT_CHANGING_FEATURES:
            if feature in features:
                raise ValueError(
                    f"{feature} does not work with family={self.family!r}, which determines the "
                    "support of x. Use ng.sr(ng.Gaussian(n)) or ng.cma()."
                )

    def _require_population_memory(self, n: int, dtype: np.dtype) -> None:
        popsize, dim = self.population(n), self._get_dim(n)
        description = f"A population of {popsize:,} with {dim:,} statistics"
        require_memory(4 * popsize * dim * dtype.itemsize, description, "Decrease popsize.")

    def _require_fisher_memory(self, n: int, dtype: np.dtype) -> None:
        dim, remedy = self._get_dim(n), "Use a family with fewer statistics."
        require_memory(8 * dim**2 * dtype.itemsize, f"A Fisher matrix of {dim:,} rows", remedy)


def compute_clip_factor(squared_norm: Scalar) -> Scalar:
    """The factor that limits a step to `MAX_STEP_NORM`."""
    return MAX_STEP_NORM / jnp.sqrt(jnp.maximum(squared_norm, MAX_STEP_NORM**2))


def derive_default_key(key: Array) -> Array:
    """A key of JAX's default generator, which some of its samplers require."""
    return jax.random.key(jax.random.bits(key, dtype=jnp.uint32))


def _standardize_values(feedback: Feedback) -> Values:
    """Values with mean 0 and norm 1. An invalid value lies one range above the worst valid one."""
    values, is_valid = feedback.values, feedback.is_valid
    # The shift and the scale cancel. The derivative of a minimum is 0/0 if XLA recomputes it with
    # different rounding.
    constant = jax.lax.stop_gradient(values)
    low, high = constant.min(), jnp.max(constant, where=is_valid, initial=constant.min())
    values = (jnp.where(is_valid, values, high) - low) / jnp.where(high > low, high - low, 1)
    values += ~is_valid
    centered = values - values.mean()
    squared_norm = matmul(centered, centered)
    return centered / jnp.sqrt(jnp.where(squared_norm > 0, squared_norm, 1))
