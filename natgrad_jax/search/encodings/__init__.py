"""The map from a method's unconstrained real vectors to the user's variables.

A point is decoded in this order: the boundary transformation, rounding, and then the insertion of
the categorical variables.
"""

from typing import Any, NamedTuple

import numpy as np

from natgrad_jax._core.types import Vector
from natgrad_jax.search.encodings.bounds import BoxEncoding
from natgrad_jax.search.encodings.categorical import CategoricalEncoding
from natgrad_jax.search.encodings.integer import IntegerEncoding

CONTINUOUS_VARIABLE_WEIGHT = 25  # neighbours that one continuous variable counts as
MAX_MUTATED_FRACTION = 0.6  # of a population


class Encodings(NamedTuple):
    box: BoxEncoding | None
    integer: IntegerEncoding | None
    categorical: CategoricalEncoding | None

    def count_numeric(self, n: int) -> int:
        return n if self.categorical is None else len(self.categorical.numeric_indices)

    def select_numeric(self, x: Vector) -> Vector:
        """The variables that are not categorical, along the last axis."""
        return x if self.categorical is None else x[..., self.categorical.numeric_indices]

    def encode_point(self, x: Vector) -> Vector:
        x = self.select_numeric(x)
        return x if self.box is None else self.box.encode_point(x)

    def encode_scale(self, scale: Vector) -> Vector:
        scale = self.select_numeric(scale)
        scale = scale if self.integer is None else self.integer.encode_scale(scale)
        return scale if self.box is None else self.box.encode_scale(scale)

    def decode_box(self, y: Vector) -> Vector:
        return y if self.box is None else self.box.decode_point(y)


def count_neighbours(variables: Any) -> int:
    """The number of points that differ from a given one by one step of one discrete variable."""
    other_categories = np.maximum(variables.category_counts - 1, 0)
    return int(2 * variables.integer_mask.sum() + other_categories.sum())


def make_encodings(variables: Any, has_bounds: bool) -> Encodings:
    counts, is_numeric = variables.category_counts, variables.category_counts == 0
    sigma, low, high, integer_mask = (array[is_numeric] for array in variables[1:5])
    # The fewer continuous variables there are to learn, the more points sample a neighbour.
    neighbour_count = count_neighbours(variables)
    weight = neighbour_count + CONTINUOUS_VARIABLE_WEIGHT * int((~variables.discrete_mask).sum())
    probability: Any = np.asarray(
        1 / max(weight, neighbour_count / MAX_MUTATED_FRACTION, 1), np.float32
    )

    box = integer = categorical = None
    if has_bounds and is_numeric.any():
        padding = np.where(integer_mask, 0.5, 0).astype(low.dtype)  # equal intervals for integers
        box = BoxEncoding(low=low - padding, high=high + padding, sigma=sigma)
    if integer_mask.any():
        integer = IntegerEncoding(
            mask=integer_mask, low=low, high=high, mutation_probability=probability
        )
    if counts.any():
        categorical = CategoricalEncoding(
            counts=tuple(counts.tolist()), min_probability=probability
        )
    return Encodings(box, integer, categorical)
