"""The product of exponential families, whose factors are independent."""

from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from natgrad_jax._core.linalg import nan_unless
from natgrad_jax._core.types import ArrayInput, BoolScalar, Scalar, Vector
from natgrad_jax.families.exponential import (
    ExponentialFamily,
    as_family,
    as_outcome_vectors,
    jit_method,
    jit_per_chart,
    log_indicator,
)
from natgrad_jax.families.types import Coordinates, FisherMatrix, Outcomes


class Product(ExponentialFamily):
    """Independent variables from several families, as one family with the charts θ and η.

    θ, η and T are those of the factors, concatenated. An outcome is one floating vector that
    concatenates the flattened outcomes of the factors, and `split` separates them again.

    Args:
        *factors: Families that have a `dim` and a sampler.

    Examples:
        >>> family = ng.Product(ng.Dirichlet(3), ng.VonMises(), ng.Gaussian(2))
        >>> family.dim, [part.shape for part in family.split(jnp.zeros(6))]
        (10, [(3,), (), (2,)])
    """

    def __init__(self, *factors: ExponentialFamily) -> None:
        if not factors:
            raise ValueError("factors must hold at least one family, got none")
        self._outcome_types = [_get_outcome_type(as_family(factor)) for factor in factors]
        self._outcome_size = sum(outcome.size for outcome in self._outcome_types)
        self._factors = factors
        super().__init__(
            self._concatenate_statistics,
            self._compute_psi,
            self._sample_outcomes,
            dim=sum(factor.dim for factor in factors),
        )
        self._equality_key = factors
        self._sampling_hint = "".join(factor._sampling_hint for factor in factors)

    def __repr__(self) -> str:
        return f"Product({', '.join(map(repr, self.factors))})"

    @property
    def factors(self) -> tuple[ExponentialFamily, ...]:
        """The families, in the order of θ and of an outcome."""
        return self._factors

    def split(self, x: ArrayInput) -> tuple[Outcomes, ...]:
        """Each factor's part of an outcome or an array of them, with that factor's shape and kind.

        The part of a family of integers is rounded to an integer array.
        """
        parts = zip(self._split_floats(x), self._outcome_types, strict=True)
        return tuple(jnp.round(x).astype(int) if _is_integer(kind) else x for x, kind in parts)

    def _split_floats(self, x: ArrayInput) -> list[Outcomes]:
        x = as_outcome_vectors(x, self._outcome_size)
        offsets = np.cumsum([outcome.size for outcome in self._outcome_types])[:-1]
        parts = zip(jnp.split(x, offsets, axis=-1), self._outcome_types, strict=True)
        return [part.reshape(x.shape[:-1] + outcome.shape) for part, outcome in parts]

    def _zip_factors(self, *vectors: Coordinates) -> Iterator[tuple]:
        """Each factor, with its slice of each vector."""
        offsets = np.cumsum([factor.dim for factor in self.factors])[:-1]
        return zip(self.factors, *(jnp.split(vector, offsets) for vector in vectors), strict=True)

    def _concatenate(self, parts: Iterable[Array]) -> Array:
        """Join the factors' results, all NaN if one factor is outside its domain."""
        joined = jnp.concatenate(list(parts), axis=-1)
        return nan_unless(jnp.isfinite(joined).all(), joined)

    def _compute_psi(self, theta: Coordinates) -> Scalar:
        return jnp.array([f._log_partition(part) for f, part in self._zip_factors(theta)]).sum()

    def _concatenate_statistics(self, x: Outcomes) -> Array:
        def compute_statistics(x: Vector) -> Coordinates:
            parts = zip(self.factors, self.split(x), strict=True)
            return jnp.concatenate([f._compute_statistics(part) for f, part in parts])

        return jnp.vectorize(compute_statistics, signature="(n)->(dim)")(x)

    def _sample_outcomes(self, key: Array, theta: Coordinates, shape: tuple[int, ...]) -> Outcomes:
        keys = jax.random.split(key, len(self.factors))
        parts = [
            factor._sample(shape, key, part).reshape(*shape, outcome.size).astype(theta.dtype)
            for (factor, part), key, outcome in zip(
                self._zip_factors(theta), keys, self._outcome_types, strict=True
            )
        ]
        return nan_unless(jnp.isfinite(theta).all(), jnp.concatenate(parts, axis=-1))

    @jit_method
    def _log_prob(self, theta: Coordinates, x: Outcomes) -> Array:
        def compute_log_prob(x: Vector) -> Scalar:
            parts = zip(self._zip_factors(theta), self.split(x), self._split_floats(x), strict=True)
            return jnp.array(
                [
                    factor._log_prob(theta, part) + log_indicator((part == unrounded).all())
                    for (factor, theta), part, unrounded in parts
                ]
            ).sum()

        return jnp.vectorize(compute_log_prob, signature="(n)->()")(x)

    @jit_method
    def _contains(self, theta: Coordinates) -> BoolScalar:
        return jnp.array([f._contains(part) for f, part in self._zip_factors(theta)]).all()

    def _find_interior_point(self, template: Coordinates) -> Coordinates:
        return self._concatenate(f._find_interior_point(x) for f, x in self._zip_factors(template))

    def _negative_entropy(self, eta: Coordinates) -> Scalar:
        return jnp.array([f._negative_entropy(part) for f, part in self._zip_factors(eta)]).sum()

    @jit_per_chart
    def _to_chart(self, chart: str, theta: Coordinates) -> Coordinates:
        return self._concatenate(f._to_chart(chart, part) for f, part in self._zip_factors(theta))

    def _to_eta(self, theta: Coordinates) -> Coordinates:
        return self._to_chart("eta", theta)

    @jit_method
    def _to_theta(self, eta: Coordinates) -> Coordinates:
        return self._concatenate(f._to_theta(part) for f, part in self._zip_factors(eta))

    @jit_per_chart
    def _fisher(self, chart: str, point: Coordinates) -> FisherMatrix:
        fisher = block_diag(*(f._fisher(chart, part) for f, part in self._zip_factors(point)))
        return nan_unless(jnp.isfinite(fisher).all(), fisher)

    @jit_per_chart
    def _fisher_product(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        parts = self._zip_factors(point, vector)
        return self._concatenate(f._fisher_product(chart, *args) for f, *args in parts)

    @jit_per_chart
    def _fisher_solve(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        parts = self._zip_factors(point, vector)
        return self._concatenate(f._fisher_solve(chart, *args) for f, *args in parts)


def _get_outcome_type(factor: ExponentialFamily) -> jax.ShapeDtypeStruct:
    if factor._dim is None or factor._sampler is None:
        raise ValueError(f"each of factors needs dim= and sample=, got {factor!r}")
    return jax.eval_shape(lambda: factor._sample((), jax.random.key(0), jnp.zeros(factor.dim)))


def _is_integer(outcome: jax.ShapeDtypeStruct) -> bool:
    return not jnp.issubdtype(outcome.dtype, jnp.inexact)
