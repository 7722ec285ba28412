"""The base of the Gaussian methods: x = m + zA, with z standard normal and Σ = AᵀA.

In z the Fisher matrix is a multiple of the identity. The natural gradient of a weighted sample is
therefore ∑ wₖzₖ for the mean and ∑ wₖ(zₖᵀzₖ − I) for the covariance, with no linear solve.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import Points, PyTree, Vector, static
from natgrad_jax.kernels.sampling import sample_normal, sample_normal_rows
from natgrad_jax.methods import covariance
from natgrad_jax.methods.base import Method, get_default_popsize
from natgrad_jax.methods.samples import (
    Chunk,
    ChunkedSample,
    MirroredSample,
    Sample,
    add_mirrored_steps,
    append_mirrors,
)

MAX_UNCHUNKED_ENTRIES = 2**23  # of a population that is stored at once
CHUNK_ENTRIES = 2**20  # of noise in each chunk of a larger one, unless one row has more
MIN_LONG_ROW_SIZE = 512  # from which `sample_normal_rows` draws the noise
MIN_MIRRORED_POPSIZE = 4  # one pair gives the sign of a slope, and no curvature


class GaussianState(NamedTuple):
    mean: Vector
    factor: covariance.Factor  # A, including the step size: a matrix, or its diagonal


def can_mirror(popsize: int | None) -> bool:
    return popsize is None or popsize >= MIN_MIRRORED_POPSIZE


class GaussianMethod(Method):
    """A method whose state has the fields of `GaussianState`. Subclasses supply `tell`."""

    popsize: int | None = static()
    diagonal: bool = static()
    mirrored: bool = static(default=False)  # mirrored sampling: pair each z with −z

    @property
    def learns_correlations(self) -> bool:
        return not self.diagonal

    def population(self, n: int) -> int:
        return self.popsize or get_default_popsize(n)

    def chunks(self, n: int) -> int:
        if not (self.diagonal and self.mirrored) or self.population(n) * n <= MAX_UNCHUNKED_ENTRIES:
            return 1
        return -((self.population(n) + 1) // 2 // -max(CHUNK_ENTRIES // n, 1))

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        if not self.diagonal:
            remedy = (
                'Use ng.cma(covariance="diagonal"), ng.cma(covariance="low_rank") or ng.snes(), '
                "which are linear in n."
            )
            require_memory(4 * n**2 * dtype.itemsize, f"A full covariance for n={n:,}", remedy)

    def init(self, mean: Vector, scale: Vector) -> PyTree:
        return GaussianState(mean, scale if self.diagonal else jnp.diag(scale))

    def ask(self, state: PyTree, key: Array | Chunk) -> tuple[Points, Any]:
        n, dtype = len(state.mean), state.mean.dtype
        popsize, noise_size = self.population(n), covariance.get_noise_size(state.factor)
        row_count = (popsize + 1) // 2 if self.mirrored else popsize
        base_key = key.key if isinstance(key, Chunk) else key

        def sample_rows(indices: Array) -> tuple[Array, Array]:
            if n >= MIN_LONG_ROW_SIZE or self.chunks(n) > 1:
                indices = jnp.minimum(indices, row_count - 1)
                z = sample_normal_rows(base_key, indices, noise_size, dtype)
            else:
                z = sample_normal(base_key, row_count, noise_size, dtype)
            return z, covariance.transform_noise(z, state.factor)

        if isinstance(key, Chunk):
            _, steps = sample_rows(key.pair_indices)
            points = add_mirrored_steps(state.mean, steps, 2 * len(steps))
            return points, ChunkedSample(sample_rows, key.sum_over_chunks)
        z, steps = sample_rows(jnp.arange(row_count, dtype=jnp.int32))
        if not self.mirrored:
            return state.mean[None] + steps, Sample(z, steps)
        sample = MirroredSample(append_mirrors(z, popsize), append_mirrors(steps, popsize))
        return add_mirrored_steps(state.mean, steps, popsize), sample

    def mean(self, state: PyTree) -> Vector:
        return state.mean

    def scale(self, state: PyTree) -> Vector:
        return covariance.compute_standard_deviations(state.factor)

    def recenter(self, state: PyTree, mean: Vector) -> PyTree:
        return state._replace(mean=mean)

    def rescale(self, state: PyTree, factors: Vector) -> PyTree:
        return state._replace(factor=covariance.scale_columns(state.factor, factors))
