"""Categorical variables: a categorical family for each, in a product with the method's family.

The Fisher matrix of a product is block diagonal, so each factor takes its own natural-gradient step
from the same ranks. In the chart of the probabilities η, that step is ∑ wₖ(Tₖ − η). A lower bound
on η keeps every category reachable.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.types import Points, PyTree, Record, Scalar, Vector, static
from natgrad_jax.kernels.sampling import sample_uniform
from natgrad_jax.methods.base import Feedback
from natgrad_jax.methods.gaussian import GaussianMethod
from natgrad_jax.methods.weights import assign_by_rank, compute_utilities

MAX_LEARNING_RATE = 0.15  # with a higher one, genetic drift fixes some categories
INITIAL_WEIGHT_RANGE = (0.01, 0.5)  # the probability moved to the categories of x0
INJECTION_WEIGHT = 0.75  # the same for a new mean
RANDOM_STREAM = 2

type Probabilities = Float[Array, "categorical max_count"]
type Categories = Int[Array, "popsize categorical"]


class EmptyMethod(GaussianMethod):
    """The other factor of the product, when every variable is categorical."""

    diagonal: bool = static(default=True)

    def ask(self, state: PyTree, key: Any) -> tuple[Points, None]:
        return jnp.zeros((self.popsize, 0), state.mean.dtype), None

    def tell(self, state: PyTree, sample: PyTree, feedback: Feedback) -> PyTree:
        return state


class CategoricalEncoding(Record):
    counts: tuple[int, ...] = static()  # for every variable; 0 for a numeric one
    min_probability: Scalar

    @property
    def indices(self) -> np.ndarray:
        return np.flatnonzero(self.counts)

    @property
    def numeric_indices(self) -> np.ndarray:
        return np.flatnonzero(np.equal(self.counts, 0))

    @property
    def _category_mask(self) -> np.ndarray:
        """False in the padding of `Probabilities`."""
        return np.arange(max(self.counts)) < np.array(self.counts)[self.indices, None]

    def merge_variables(self, numeric: Array, categorical: Array) -> Array:
        order = np.argsort(np.r_[self.numeric_indices, self.indices])
        return jnp.concatenate([numeric, categorical], axis=-1, dtype=numeric.dtype)[..., order]

    def _encode_one_hot(self, categories: Array, dtype: np.dtype) -> Array:
        return jax.nn.one_hot(categories.astype(jnp.int32), max(self.counts), dtype=dtype)

    def move_probabilities(
        self, eta: Probabilities, point: Vector, weight: Array | float
    ) -> Probabilities:
        """Move the fraction `weight` of the probability to the categories of `point`."""
        return eta + weight * (self._encode_one_hot(point[self.indices], eta.dtype) - eta)

    def init_probabilities(self, mean: Vector, scale: Vector) -> Probabilities:
        mask = self._category_mask
        uniform = jnp.asarray(mask / mask.sum(axis=1, keepdims=True), mean.dtype)
        weight = jnp.clip(1 - scale[self.indices, None], *INITIAL_WEIGHT_RANGE)
        return self.move_probabilities(uniform, mean, weight)

    def sample_categories(self, eta: Probabilities, popsize: int, key: Array) -> Categories:
        draws = sample_uniform(key, RANDOM_STREAM, (popsize, len(eta), 1))
        is_exceeded = draws >= jnp.cumsum(eta, axis=1)[None, :, :-1]
        return (is_exceeded & self._category_mask[None, :, 1:]).sum(axis=2, dtype=jnp.int32)

    def update_probabilities(
        self, eta: Probabilities, categories: Categories, feedback: Feedback
    ) -> Probabilities:
        # The weights sum to 0, so η drops out of the natural gradient.
        weights = assign_by_rank(compute_utilities(len(categories)), feedback.values, eta.dtype)
        statistics = self._encode_one_hot(categories, eta.dtype).reshape(len(categories), -1)
        rate = feedback.share * min(sum(self.counts) ** -0.5, MAX_LEARNING_RATE)
        eta += rate * matmul(weights, statistics).reshape(eta.shape)
        eta = jnp.where(self._category_mask, jnp.maximum(eta, self.min_probability), 0)
        return eta / eta.sum(axis=1, keepdims=True)
