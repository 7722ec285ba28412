"""Type aliases for the arrays of an exponential family with `dim` statistics."""

from collections.abc import Callable

import numpy as np
from jax import Array
from jaxtyping import Float, Shaped

type Coordinates = Float[Array, " dim"]  # a point of a chart, or a tangent vector there
type FisherMatrix = Float[Array, "dim dim"]
type Outcomes = Shaped[Array, "*batch_and_outcome"]
type StateValues = Float[Array, " states"]
type StatisticsTable = Float[np.ndarray, "states dim"]

type Function = Callable[[Array], Array]
type Sampler = Callable[[Array, Coordinates, tuple[int, ...]], Outcomes]
