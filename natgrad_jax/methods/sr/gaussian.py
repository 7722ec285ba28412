"""Stochastic relaxation on Gaussians, in coordinates where the Fisher matrix is well scaled."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from natgrad_jax._core.linalg import jit_precise, matmul
from natgrad_jax._core.types import (
    Points,
    Vector,
    static,
)
from natgrad_jax.families import Gaussian
from natgrad_jax.families.types import Coordinates
from natgrad_jax.kernels.sampling import sample_normal
from natgrad_jax.methods.base import Feedback
from natgrad_jax.methods.gaussian import GaussianMethod, GaussianState
from natgrad_jax.methods.samples import Sample
from natgrad_jax.methods.sr.base import SR, compute_clip_factor

PRECISION_MARGIN = 0.1  # below 1/√eps, at which the Fisher matrix becomes singular


class GaussianSR(SR, GaussianMethod):
    """The step on the full Gaussian, taken in z. Each of its charts commutes with x ↦ z."""

    family: Gaussian = static()

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        self._require_size(n, self.family.n)
        super().check(n, dtype, features)

    def tell(self, state: GaussianState, sample: Sample, feedback: Feedback) -> GaussianState:
        z, weights = sample.z, self._compute_weights(feedback)
        mean_step, cov_step = matmul(weights, z), matmul(z.T, weights[:, None] * z)
        clip_factor = compute_clip_factor(matmul(mean_step, mean_step) + (cov_step**2).sum() / 2)
        mean_step, cov_step = clip_factor * mean_step, clip_factor * cov_step
        identity = jnp.eye(len(mean_step), dtype=z.dtype)
        if self.chart == "theta":  # update the precision, then the mean with the new covariance
            root = jnp.linalg.cholesky(identity - cov_step)
            solved = solve_triangular(root, jnp.column_stack([mean_step, state.factor]), lower=True)
            return GaussianState(state.mean + matmul(solved[:, 0], solved[:, 1:]), solved[:, 1:])
        if self.chart == "eta":
            cov_step -= jnp.outer(mean_step, mean_step)
        factor = matmul(jnp.linalg.cholesky(identity + cov_step).T, state.factor)
        return GaussianState(state.mean + matmul(mean_step, state.factor), factor)


class SubmodelState(NamedTuple):
    mean: Vector
    scale: Vector
    precision: Float[Array, " entries"]  # of u = (x − mean) / scale: its diagonal, then its edges


class SubmodelSR(SR):
    """The step on a graph, taken in u. Standardization preserves the graph and the charts."""

    family: Gaussian = static()

    def check(self, n: int, dtype: np.dtype, features: Collection[str]) -> None:
        self._require_size(n, self.family.n)
        self._require_population_memory(n, dtype)
        if self.family.edges:
            self.family._pattern.require_dense()

    def init(self, mean: Vector, scale: Vector) -> SubmodelState:
        edges = jnp.zeros(self.family.dim - 2 * len(mean), mean.dtype)
        return SubmodelState(mean, scale, jnp.concatenate([jnp.ones_like(mean), edges]))

    def ask(self, state: SubmodelState, key: Array) -> tuple[Points, Points]:
        n, pattern = len(state.mean), self.family._pattern
        z = sample_normal(key, self.population(n), n, state.mean.dtype)
        u = pattern.transform_noise(pattern.unpack(state.precision), z)
        return state.mean[None] + state.scale[None] * u, u

    def tell(self, state: SubmodelState, sample: Points, feedback: Feedback) -> SubmodelState:
        theta = jnp.concatenate([jnp.zeros_like(state.mean), -state.precision / 2])
        point, step = self._compute_step(theta, sample, feedback)
        mean, scale, precision = _standardize_point(self.family, self.chart, point + step)
        updated = SubmodelState(state.mean + state.scale * mean, state.scale * scale, precision)
        # The clipped step keeps Σ positive definite, except for rounding errors.
        return optax.tree.where(jnp.isfinite(precision).all(), updated, state)

    def mean(self, state: SubmodelState) -> Vector:
        return state.mean

    def scale(self, state: SubmodelState) -> Vector:
        return state.scale

    def recenter(self, state: SubmodelState, mean: Vector) -> SubmodelState:
        return state._replace(mean=mean)

    def rescale(self, state: SubmodelState, factors: Vector) -> SubmodelState:
        return state._replace(scale=state.scale * factors)


@functools.partial(jit_precise, static=(0, 1))
def _standardize_point(family: Gaussian, chart: str, point: Coordinates) -> SubmodelState:
    pattern, n = family._pattern, family.n
    mean, cov, precision = family._decode(chart, point)
    scale = jnp.sqrt(pattern.pack(cov)[:n])
    precision = pattern.pack(precision * pattern.outer(scale, scale))
    # The condition number of the Fisher matrix is the square of that of the precision.
    max_precision = PRECISION_MARGIN / jnp.sqrt(jnp.finfo(point.dtype).eps)
    ridge = jnp.where(precision[:n].max() > max_precision, PRECISION_MARGIN / max_precision, 0)
    return SubmodelState(mean, scale, precision.at[:n].multiply(1 + ridge))
