"""Polynomial objectives, and their exact means under a Gaussian."""

import dataclasses
import functools
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from natgrad_jax._core.linalg import matmul
from natgrad_jax._core.types import ArrayInput, Scalar, Vector
from natgrad_jax._core.validation import as_float, is_traced, require_finite
from natgrad_jax.families import Gaussian
from natgrad_jax.families.exponential import as_outcome_vectors
from natgrad_jax.families.indices import pad_rows
from natgrad_jax.families.patterns import PatternMatrix

MAX_DEGREE = 256
MAX_MOMENTS = 2**19

type Monomial = tuple[int, ...]  # its variables in order, each as often as its exponent


class RecursionLevel(NamedTuple):
    """One degree of Stein's recursion E[xᵢ·xᵏ] = μᵢ·E[xᵏ] + ∑ⱼ kⱼ·Σᵢⱼ·E[xᵏ/xⱼ]."""

    first_variables: Int[np.ndarray, " monomials"]  # i
    cofactor_indices: Int[np.ndarray, " monomials"]  # of xᵏ, one level down
    other_variables: Int[np.ndarray, "monomials width"]  # j
    powers: Int[np.ndarray, "monomials width"]  # kⱼ; zero in the padding
    quotient_indices: Int[np.ndarray, "monomials width"]  # of xᵏ/xⱼ, two levels down


@dataclasses.dataclass(frozen=True)
class Terms:
    """The monomials of a polynomial: the static part of its pytree."""

    n: int
    monomials: tuple[Monomial, ...]

    @functools.cached_property
    def degree(self) -> int:
        return max(map(len, self.monomials), default=0)

    @functools.cached_property
    def recursion(self) -> tuple[list[RecursionLevel], Int[np.ndarray, " terms"]]:
        """The levels from degree 1 up, and the index of each term among all their moments."""
        indices: list[dict[Monomial, int]] = [{(): 0}, *({} for _ in range(self.degree))]

        def add_monomial(monomial: Monomial) -> int:
            level = indices[len(monomial)]
            return level.setdefault(monomial, len(level))

        term_indices = [add_monomial(monomial) for monomial in self.monomials]
        levels = []
        for degree in range(self.degree, 0, -1):
            if (moment_count := sum(map(len, indices))) > MAX_MOMENTS:
                raise ValueError(
                    f"the exact mean of f needs at least {moment_count:,} Gaussian moments, above "
                    f"the limit of {MAX_MOMENTS:,}. Pass key= to relax for a Monte Carlo estimate."
                )
            cofactors = [monomial[1:] for monomial in indices[degree]]
            powers = [Counter(cofactor) for cofactor in cofactors]
            quotient_indices = [
                [add_monomial(k[: k.index(j)] + k[k.index(j) + 1 :]) for j in power]
                for k, power in zip(cofactors, powers, strict=True)
            ]
            level = RecursionLevel(
                first_variables=np.array([monomial[0] for monomial in indices[degree]]),
                cofactor_indices=np.array([add_monomial(cofactor) for cofactor in cofactors]),
                other_variables=pad_rows([list(power) for power in powers], 0),
                powers=pad_rows([list(power.values()) for power in powers], 0),
                quotient_indices=pad_rows(quotient_indices, 0),
            )
            # JAX caches the conversion of an int64 array, even if x64 is switched afterwards.
            levels.append(RecursionLevel._make(array.astype(np.int32) for array in level))
        offsets = np.cumsum([0, *map(len, indices)])
        term_offsets = offsets[list(map(len, self.monomials))]
        return levels[::-1], (term_offsets + np.array(term_indices, int)).astype(np.int32)


@jax.tree_util.register_pytree_node_class
class Polynomial:
    """f(x) = ∑ₖ coefficientsₖ·∏ᵢ xᵢ^exponentsₖᵢ, which `relax` averages exactly.

    It is a pytree whose leaf is `coefficients`, so new coefficients do not recompile.

    Args:
        exponents: Non-negative integers, with a row for each term and a column for each variable.
            A vector gives the powers of a single variable.
        coefficients: One number for each term.

    Examples:
        >>> f = ng.Polynomial([[2, 0], [1, 1]], [1, -3])  # x² − 3xy
        >>> f([2, 1]).item()
        -2.0
    """

    def __init__(self, exponents: ArrayInput, coefficients: ArrayInput) -> None:
        if is_traced(exponents):
            raise TypeError("exponents must be concrete, got a tracer")
        powers = np.asarray(exponents)
        powers = powers[:, None] if powers.ndim == 1 else powers
        if powers.ndim != 2 or 0 in powers.shape:
            raise ValueError(f"exponents must have shape (terms, variables), got {powers.shape}")
        if not (np.isfinite(powers).all() and (powers >= 0).all() and (powers % 1 == 0).all()):
            raise ValueError(f"exponents must be non-negative integers, got {np.unique(powers)}")
        if (degree := powers.sum(axis=1).max()) > MAX_DEGREE:
            raise ValueError(f"exponents must sum to at most {MAX_DEGREE} in a term, got {degree}")
        self.coefficients = as_float(coefficients)
        require_finite(self.coefficients, "coefficients must be finite", coefficients)
        if self.coefficients.shape != powers.shape[:1]:
            raise ValueError(
                f"coefficients must have shape {powers.shape[:1]}, got {self.coefficients.shape}"
            )
        variables = np.arange(powers.shape[1])
        monomials = (tuple(np.repeat(variables, row).tolist()) for row in powers.astype(int))
        self._terms = Terms(variables.size, tuple(monomials))

    def __repr__(self) -> str:
        return f"Polynomial(degree {self.degree}, {self.n} variables)"

    def __call__(self, x: ArrayInput) -> Array:
        """f(x), for a vector x or an array of them."""
        return self._evaluate(as_float(x))

    @property
    def n(self) -> int:
        """The number of variables."""
        return self._terms.n

    @property
    def degree(self) -> int:
        """The largest degree of a term."""
        return self._terms.degree

    @property
    def exponents(self) -> Int[np.ndarray, "terms n"]:
        """The exponents, with a row for each term."""
        return np.array([np.bincount([*term, self.n])[:-1] for term in self._terms.monomials])

    def tree_flatten(self) -> tuple[tuple[Array], Terms]:
        return (self.coefficients,), self._terms

    @classmethod
    def tree_unflatten(cls, terms: Terms, leaves: tuple[Array]) -> "Polynomial":
        polynomial = object.__new__(cls)
        polynomial._terms, (polynomial.coefficients,) = terms, leaves
        return polynomial

    @jax.jit
    def _evaluate(self, x: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
        x = as_outcome_vectors(x, self.n)
        extended = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
        factors = extended[..., pad_rows(list(self._terms.monomials), self.n)]
        return matmul(factors.prod(axis=-1), self.coefficients.astype(x.dtype))

    def _reduce_to_multilinear(self) -> "Polynomial":
        """The multilinear polynomial that agrees with this one where every xᵢ² is 1."""
        odd = (
            tuple(variable for variable, power in Counter(monomial).items() if power % 2)
            for monomial in self._terms.monomials
        )
        return self.tree_unflatten(Terms(self.n, tuple(odd)), (self.coefficients,))

    def _compute_gaussian_expectation(
        self, family: Gaussian, mean: Vector, cov: PatternMatrix
    ) -> Scalar:
        """E[f], by a program whose length grows with the degree and not with the terms."""
        levels, term_indices = self._terms.recursion
        moments = [jnp.ones(1, mean.dtype)]
        for i, cofactor_indices, j, powers, quotient_indices in levels:
            moment = mean[i] * moments[-1][cofactor_indices]
            if j.size:
                cov_ij = family._pattern.take(cov, np.broadcast_to(i[:, None], j.shape), j)
                moment += (powers.astype(mean.dtype) * cov_ij * moments[-2][quotient_indices]).sum(
                    1
                )
            moments.append(moment)
        return jnp.concatenate(moments)[term_indices] @ self.coefficients.astype(mean.dtype)
