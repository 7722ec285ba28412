"""The base of the methods that do a line search along the step of a local model of f.

The first point of a batch is the mean. While the model is trusted, the next three are multiples of
its step: the mean moves to the best of these four, and the step size adapts to the length of that
move. Otherwise all points but the first are random, and the method is CMA.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import (
    BoolScalar,
    IntScalar,
    Points,
    PyTree,
    Scalar,
    Values,
    Vector,
    static,
)
from natgrad_jax._core.validation import as_count
from natgrad_jax.methods.base import Feedback, Method
from natgrad_jax.methods.cma import CMAState
from natgrad_jax.methods.samples import Sample

STEP_MULTIPLES = (0, 0.5, 1, 2)
TRIAL_COUNT = len(STEP_MULTIPLES)  # the remaining rows of a batch are always random
MIN_RANDOM_POINTS = 2
MAX_SCALE_RATIO = 10  # to sigma, along a direction in which f has no curvature


class Trials(NamedTuple):
    step: Vector
    length: Scalar  # of the step in z; 0 if there is no step
    step_size: Scalar  # the product of all changes to the step size
    sigma: Vector  # the initial standard deviations

    @classmethod
    def from_sigma(cls, sigma: Vector) -> Self:
        return cls(jnp.zeros_like(sigma), jnp.zeros_like(sigma[0]), jnp.ones_like(sigma[0]), sigma)

    @property
    def is_active(self) -> BoolScalar:
        return self.length > 0

    @property
    def max_scale(self) -> Vector:
        """The limit of the standard deviations along directions without curvature."""
        return MAX_SCALE_RATIO * jnp.maximum(self.step_size, 1) * self.sigma

    def clear_step(self) -> Self:
        return self._replace(step=jnp.zeros_like(self.step), length=jnp.zeros_like(self.length))

    def assemble_steps(self, random_steps: Float[Array, "popsize-1 n"]) -> Points:
        """The step from the mean to each point of a batch."""
        trials = jnp.outer(jnp.asarray(STEP_MULTIPLES, random_steps.dtype), self.step)
        leading = jnp.where(self.is_active, trials[1:], random_steps[: TRIAL_COUNT - 1])
        return jnp.vstack([trials[0], leading, random_steps[TRIAL_COUNT - 1 :]])

    def select_best(self, values: Values) -> tuple[IntScalar, Scalar]:
        """The row to which the mean moves, and its multiple of the step."""
        row = jnp.where(self.is_active, values[:TRIAL_COUNT].argmin(), 0)
        return row, jnp.asarray(STEP_MULTIPLES, self.step.dtype)[row]


class TrialMethod(Method):
    """The state has the fields `cma`, whose mean is the method's, and `trials`."""

    cma: Method
    popsize: int | None = static()

    evaluates_mean = True

    @property
    def learns_correlations(self) -> bool:
        return self.cma.learns_correlations

    def mean(self, state: PyTree) -> Vector:
        return state.cma.mean

    def _make_fallback(self, n: int) -> Method:
        """CMA for all rows but the first. Mirrored points would measure each curvature twice."""
        return self.cma.replace(popsize=self.population(n) - 1, mirrored=False)

    def _update_fallback(self, state: PyTree, sample: Sample, feedback: Feedback) -> CMAState:
        """CMA's step, whose length is 0 if the batch contained trial steps."""
        random_rows = jax.tree.map(lambda field: field[1:] if jnp.ndim(field) else field, feedback)
        share = jnp.where(state.trials.is_active, 0, feedback.share)
        fallback = self._make_fallback(len(state.cma.mean))
        return fallback.tell(state.cma, sample, random_rows._replace(share=share))


def as_trial_popsize(popsize: int | None) -> int | None:
    minimum = TRIAL_COUNT + MIN_RANDOM_POINTS
    return None if popsize is None else as_count("popsize", popsize, minimum)


def compute_norm(vector: Vector) -> Scalar:
    """The Euclidean norm, with a finite derivative at 0."""
    square = (vector**2).sum()
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
