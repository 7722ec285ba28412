"""A search method: an immutable record of settings, with pure functions of its state."""

import abc
import math
from collections.abc import Collection
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import (
    BoolScalar,
    IntScalar,
    Points,
    PyTree,
    Record,
    Scalar,
    Values,
    Vector,
)
from natgrad_jax._core.validation import Rate, as_count


class Feedback(NamedTuple):
    """The outcome of one batch of points.

    After a restart, a population consists of several batches, so that shapes stay fixed. A method
    computes its rates for `batches` batches together, and takes the fraction `share` of that step.
    """

    values: Values  # the fitness to rank by, lowest first; the largest float where not `is_valid`
    points: Points  # as f received them, without the categorical variables
    constraints: Float[Array, "popsize m"]  # m = 0 without constraints
    gradients: Points | None  # of the objective, for a method that `uses_gradients`
    index: IntScalar  # type: ignore[assignment]  # of this batch: the argument of schedules
    batches: Scalar | float = 1.0
    share: Scalar | float = 1.0

    @property
    def is_valid(self) -> Array:
        """False where the value was NaN or +∞."""
        return is_valid_value(self.values)


def get_invalid_value(dtype: np.dtype) -> np.floating:
    """What replaces NaN and +∞ in a search: it ranks last, and keeps every state finite."""
    return jnp.finfo(dtype).max


def is_valid_value(values: Array) -> Array:
    return values < get_invalid_value(values.dtype)


class Method(Record, abc.ABC):
    """A search on flat vectors: sample, weight, follow the natural gradient.

    A method must supply `init`, `ask`, `tell`, `mean` and `scale`. The other members have
    defaults. Learning rates are leaves of the pytree, so `jax.grad` and `jax.vmap` reach them.

    Attributes:
        uses_gradients: Whether `tell` needs `feedback.gradients`.
        differentiable: Whether a step has a derivative, with its ranks held fixed.
        evaluates_mean: Whether the first point of a run is its mean. Otherwise the search
            replaces that point by the mean, and gives it the value of the second.
    """

    uses_gradients: ClassVar[bool] = False
    differentiable: ClassVar[bool] = True
    evaluates_mean: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, mean: Vector, scale: Vector) -> PyTree:
        """The state of a distribution with this mean and these standard deviations."""

    @abc.abstractmethod
    def ask(self, state: PyTree, key: Array) -> tuple[Points, PyTree]:
        """The points to evaluate, and the sample: the data about them that `tell` receives."""

    @abc.abstractmethod
    def tell(self, state: PyTree, sample: PyTree, feedback: Feedback) -> PyTree:
        """The state after one step."""

    @abc.abstractmethod
    def mean(self, state: PyTree) -> Vector:
        """The mean of the distribution."""

    @abc.abstractmethod
    def scale(self, state: PyTree) -> Vector:
        """The standard deviation of each coordinate."""

    def population(self, n: int) -> int:
        """The number of points that `ask` returns, for n variables."""
        return get_default_popsize(n)

    def recenter(self, state: PyTree, mean: Vector) -> PyTree:
        """Move the distribution to a new mean."""
        return self.init(mean, self.scale(state))

    def rescale(self, state: PyTree, factors: Vector) -> PyTree:
        """Multiply each coordinate's deviation from the mean by its factor."""
        return self.init(self.mean(state), factors * self.scale(state))

    def restart(self, state: PyTree, mean: Vector, scale: Vector) -> PyTree:
        """The state of a new run, which may keep the data about f in `state`."""
        return self.init(mean, scale)

    def include(self, state: PyTree, point: Vector, value: Scalar, is_best: BoolScalar) -> PyTree:
        """Inject a solution that was evaluated elsewhere."""
        return self.recenter(state, jnp.where(is_best, point, self.mean(state)))

    def converged(self, state: PyTree) -> BoolScalar | bool:
        """The method's own termination criterion, if it has one."""
        return False

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        """Raise `ValueError` for an unsupported size, or keyword of `minimize` in `features`."""

    def chunks(self, n: int) -> int:
        """The number of parts in which `ask` returns the population when its key is a `Chunk`."""
        return 1

    def outcome_dtype(self, dtype: np.dtype) -> np.dtype:
        """The type in which f receives an entry of x0 that has the floating type `dtype`."""
        return dtype

    @property
    def learns_correlations(self) -> bool:
        """Whether the method follows a valley of any direction, which shortens confirmation."""
        return False

    @property
    def starts_anywhere(self) -> bool:
        """Whether any real vector can be the mean of a new run."""
        return True


def get_default_popsize(n: int) -> int:
    return 4 + int(3 * math.log(n))


def as_popsize(popsize: int | None) -> int | None:
    return None if popsize is None else as_count("popsize", popsize, 2)


def evaluate_rate(rate: Rate, default: Scalar | float, feedback: Feedback) -> Scalar | float:
    """The value of a learning rate or a schedule for this batch."""
    if rate is None:
        return default
    return jnp.asarray(rate(feedback.index) if callable(rate) else rate, feedback.points.dtype)
