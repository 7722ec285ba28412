"""Gaussian samples, and weighted sums over them.

A method writes its sums as `compute_terms(z, steps, odd, even)`. `odd` holds the weights of terms
that change sign with z, and `even` those of terms that do not. The type of the sample decides which
rows are computed: all, one of each mirrored pair, or one chunk at a time.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from natgrad_jax._core.types import Points, PyTree, Values, Vector

type Terms = Callable[[Array, Array, Array, PyTree], PyTree]
type SumOverChunks = Callable[[Callable[[Array], PyTree]], PyTree]  # of a function of pair indices


class Sample(NamedTuple):
    z: Float[Array, "popsize noise"]
    steps: Points  # zA

    def sum_terms(self, compute_terms: Terms, odd: Values, even: PyTree) -> PyTree:
        return compute_terms(self.z, self.steps, odd, even)


class MirroredSample(Sample):
    """The second half of the rows negates the first; an odd population omits the last row."""

    def sum_terms(self, compute_terms: Terms, odd: Values, even: PyTree) -> PyTree:
        count = (len(self.z) + 1) // 2
        return compute_terms(self.z[:count], self.steps[:count], *_combine_pairs(odd, even))


class InjectedSample(Sample):
    """One injected row, followed by a mirrored sample."""

    def sum_terms(self, compute_terms: Terms, odd: Values, even: PyTree) -> PyTree:
        def sum_rows(kind: type[Sample], rows: slice) -> PyTree:
            z, steps, *weights = jax.tree.map(lambda array: array[rows], (*self, odd, even))
            return kind(z, steps).sum_terms(compute_terms, *weights)

        first, rest = sum_rows(Sample, slice(1)), sum_rows(MirroredSample, slice(1, None))
        return jax.tree.map(jnp.add, first, rest)


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Passed to `ask` in place of a key, to get some pairs of a population too large to store."""

    key: Array
    pair_indices: Int[Array, " pairs"]
    sum_over_chunks: SumOverChunks


@dataclasses.dataclass(frozen=True)
class ChunkedSample:
    """A mirrored sample that is not stored: its sums regenerate each chunk."""

    sample_pairs: Callable[[Array], tuple[Array, Array]]
    sum_over_chunks: SumOverChunks

    def sum_terms(self, compute_terms: Terms, odd: Values, even: PyTree) -> PyTree:
        all_weights = _combine_pairs(odd, even)

        def sum_chunk(indices: Array) -> PyTree:
            # The last chunks may extend past the end of the population.
            weights = jax.tree.map(
                lambda array: array.at[indices].get(mode="fill", fill_value=0), all_weights
            )
            return compute_terms(*self.sample_pairs(indices), *weights)

        return self.sum_over_chunks(sum_chunk)


def _combine_pairs(odd: Values, even: PyTree) -> tuple[Array, PyTree]:
    def split_halves(weights: Values) -> Array:
        return jnp.pad(weights, (0, len(weights) % 2)).reshape(2, -1)

    sums = jax.tree.map(lambda weights: jnp.add(*split_halves(weights)), even)
    return jnp.subtract(*split_halves(odd)), sums


def append_mirrors(rows: Array, row_count: int) -> Array:
    return jnp.concatenate([rows, -rows[: row_count - len(rows)]])


def add_mirrored_steps(mean: Vector, steps: Array, row_count: int) -> Points:
    """`mean + append_mirrors(steps, row_count)`, in one pass over memory."""
    signs = np.array([1, -1], steps.dtype)[:, None, None]
    return (mean[None, None] + signs * steps[None]).reshape(-1, len(mean))[:row_count]
