"""The validated, immutable description of one search."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from natgrad_jax._core.layout import Layout
from natgrad_jax._core.types import (
    ArrayInput,
    BoolScalar,
    IntScalar,
    PyTree,
    Record,
    Scalar,
    Vector,
    static,
)
from natgrad_jax.methods.base import Method
from natgrad_jax.search.encodings import Encodings
from natgrad_jax.search.encodings.logarithm import LogScale, decode_logarithms
from natgrad_jax.search.variables import is_informative_box


class SearchConfig(Record):
    """A feature that is not used is None, and adds nothing to the compiled program."""

    method: Method
    encodings: Encodings
    x0: Vector
    sigma: Vector
    bounds: tuple[Vector, Vector] | None
    discrete_mask: ArrayInput  # of the integer and categorical variables
    is_valid: BoolScalar  # the outcome of validating the traced arguments
    max_generations: IntScalar  # that max_evals allows
    steps: ArrayInput | None
    target: Scalar | None
    restarts: Any  # an `IntScalar`, or None
    xtol: Vector | None
    ftol: Scalar | None
    equality_tolerance: ArrayInput
    has_default_sigma: BoolScalar
    log_scale: LogScale | None
    fingerprint: ArrayInput
    layout: Layout = static()
    sign: int = static()  # −1 to maximise
    noisy: bool = static()
    constraint_count: int = static()
    equality_count: int = static()  # `constraint_count` includes two inequalities for each
    neighbour_count: int = static()  # of a point, by one change to one discrete variable
    chunk_count: int = static()  # the parts in which a compiled run evaluates a population
    mesh: Mesh | None = static(default=None)

    @property
    def popsize(self) -> int:
        """The size of a batch. A noisy search also evaluates its mean."""
        return self.method.population(self.encodings.count_numeric(self.layout.size)) + self.noisy

    @property
    def is_verified(self) -> bool:
        """Whether sigma is calibrated and the result is confirmed, which compare single values."""
        return self.steps is None and not self.noisy

    @property
    def has_several_runs(self) -> bool:
        return self.is_verified or self.restarts is not None

    def with_constraint_counts(self, inequality_count: int, equality_count: int) -> "SearchConfig":
        count = inequality_count + 2 * equality_count
        return self.replace(constraint_count=count, equality_count=equality_count)

    def has_informative_bounds(self) -> Any:
        return is_informative_box(self.x0, *self.get_box())

    def to_user(self, points: ArrayInput) -> PyTree:
        """Flat points of the search, as f receives them."""
        return self.layout.unflatten(decode_logarithms(self.log_scale, points))

    def get_box(self) -> tuple[Any, Any]:
        """The bounds, which are infinite where none were given."""
        infinity = np.full(self.layout.size, np.inf, self.layout.dtype)
        return self.bounds or (-infinity, infinity)
