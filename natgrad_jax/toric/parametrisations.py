"""Rational charts that can be derived from a table of integer statistics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.validation import as_count
from natgrad_jax.families.discrete import Discrete
from natgrad_jax.families.types import Coordinates, StateValues
from natgrad_jax.toric.algebra import monomials
from natgrad_jax.toric.chart import Chart
from natgrad_jax.toric.tables import IntegerTable, Model, as_finite, as_integer_table


def monomial_chart(model: Model) -> Chart:
    """The chart ζ of `monomials`. The model is ζ > 0; at a zero p vanishes, and then p < 0.

    Examples:
        >>> from natgrad_jax import toric
        >>> toric.monomial_chart([[0], [1], [2]]).probabilities([-1.0]).tolist()
        [1.0, -1.0, 1.0]
    """
    return _make_monomial_chart(as_finite(model))


def ruled_chart(model: Model, along: int | None = None) -> Chart:
    """Coordinates (α, t) in which p is linear in t, for a model with a two-valued statistic.

    That statistic splits the states into two layers, and the model is a union of segments from one
    layer to the other. t is the mass of the layer where it is lower. Each other statistic has an
    αⱼ = −ζⱼ/(1 + ζⱼ), with ζ as in `monomials`. The model is −1 < α < 0 and 0 < t < 1, and every
    real (α, t) gives a signed probability that satisfies the invariants. This is equation (45) of
    Malagò and Pistone, Entropy 2015, for any table of the kind.

    Args:
        model: A finite family or its table.
        along: The column of the two-valued statistic; by default, the last such column.

    Examples:
        >>> from natgrad_jax import toric
        >>> chart = toric.ruled_chart([[0, 0], [0, 1], [1, 0], [2, 1]])
        >>> chart.probabilities([-0.5, 1.5]).tolist()
        [0.75, -0.25, 0.75, -0.25]
    """
    family = as_finite(model)
    columns = [j for j, column in enumerate(as_integer_table(family).T) if len(set(column)) == 2]
    if not columns:
        raise ValueError(
            f"model={family!r} has no statistic with exactly two values: use monomial_chart, or "
            "give toric.Chart a parametrisation"
        )
    along = columns[-1] if along is None else as_count("along", along, 0)
    if along not in columns:
        raise ValueError(f"along must be a column with two values, one of {columns}, got {along}")
    return _make_ruled_chart(family, along)


# A chart owns its compiled programs, so equal requests share one.
@functools.lru_cache(maxsize=32)
def _make_monomial_chart(family: Discrete) -> Chart:
    exponents, steps = monomials(family)
    return Chart(
        family,
        lambda zeta: _evaluate_monomials(zeta, exponents),
        lambda theta: jnp.exp(steps.astype(theta.dtype) * theta),
    )


@functools.lru_cache(maxsize=32)
def _make_ruled_chart(family: Discrete, along: int) -> Chart:
    exponents, steps = monomials(family)
    exponents, level = np.delete(exponents, along, axis=1), as_integer_table(family)[:, along]
    is_lower = level == level.min()
    # Within a layer, the monomials in ζ = −α/(1 + α) with denominators and common factors cleared.
    min_exponents, max_exponents = (
        np.where(
            is_lower[:, None],
            reduce(exponents[is_lower], axis=0),
            reduce(exponents[~is_lower], axis=0),
        )
        for reduce in (np.min, np.max)
    )
    homogeneous = np.hstack([exponents - min_exponents, max_exponents - exponents])

    def parametrisation(point: Coordinates) -> StateValues:
        alpha, t = point[:-1], point[-1]
        weights = _evaluate_monomials(jnp.concatenate([-alpha, 1 + alpha]), homogeneous)
        totals = jnp.where(is_lower, weights.sum(where=is_lower), weights.sum(where=~is_lower))
        return jnp.where(is_lower, t, 1 - t) * weights / totals

    def from_theta(theta: Coordinates) -> Coordinates:
        alpha = -jax.nn.sigmoid(jnp.delete(steps.astype(theta.dtype) * theta, along))
        p = jax.nn.softmax(as_integer_table(family).astype(theta.dtype) @ theta)
        return jnp.append(alpha, p.sum(where=is_lower))

    return Chart(family, parametrisation, from_theta)


def _evaluate_monomials(bases: Array, exponents: IntegerTable) -> StateValues:
    """∏ⱼ basesⱼ^exponents[x, j]. By repeated squaring, which stays smooth where a base is zero."""
    powers = jnp.ones_like(bases, shape=exponents.shape)
    for bit in range(int(exponents.max(initial=1)).bit_length()):
        powers = jnp.where(exponents >> bit & 1 > 0, bases[None] * powers, powers)
        bases = bases * bases
    return powers.prod(axis=1)
