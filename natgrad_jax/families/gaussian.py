"""The Gaussian family. Equation numbers are those of Malagò and Pistone, FOGA 2015."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from natgrad_jax._core.linalg import is_all_finite, nan_unless
from natgrad_jax._core.types import ArrayInput, BoolScalar, Matrix, Scalar, Vector
from natgrad_jax._core.validation import as_count, as_float, require_finite
from natgrad_jax.families.exponential import (
    ExponentialFamily,
    as_outcome_vectors,
    jit_method,
    jit_per_chart,
)
from natgrad_jax.families.indices import as_groups
from natgrad_jax.families.patterns import Complete, Diagonal, Graph, PatternMatrix
from natgrad_jax.families.types import Coordinates, FisherMatrix, Function, Outcomes

LOG_2PI = math.log(2 * math.pi)


class Moments(NamedTuple):
    """μ, Σ and P = Σ⁻¹, with the matrices stored as the family's pattern stores them."""

    mean: Vector
    cov: PatternMatrix
    precision: PatternMatrix


class Gaussian(ExponentialFamily):
    """The Gaussians on ℝⁿ, with T(x) = (xᵢ, xᵢ², 2xᵢxⱼ for each edge i < j).

    With P = Σ⁻¹ and M = Σ + μμᵀ, the three charts are `"theta"` = (Pμ, −Pᵢᵢ/2, −Pᵢⱼ/2),
    `"eta"` = (μ, Mᵢᵢ, 2Mᵢⱼ) and `"mean_cov"` = (μ, Σᵢᵢ, Σᵢⱼ), with the edges in sorted order.

    Args:
        n: The number of variables.
        edges: The pairs at which P may be non-zero: all of them by default, none for `[]`. Off
            the edges, Σ is the completion of its other entries that has the largest determinant.

    Examples:
        >>> ng.Gaussian(1).from_moments([1.0], [[0.25]]).tolist()
        [4.0, -2.0]
        >>> ng.Gaussian(3, [(2, 1), (0, 1), (1, 2)]).edges
        ((0, 1), (1, 2))
    """

    charts = ("theta", "eta", "mean_cov")
    _domain_error = "is outside the family's domain: it has no finite, positive definite covariance"

    def __init__(self, n: int, edges: ArrayInput | None = None) -> None:
        self._outcome_size = n = as_count("n", n)
        self._edges = None if edges is None else tuple(sorted(as_groups("edges", edges, n)))
        for edge in self._edges or ():
            if len(edge) != 2:
                raise ValueError(f"each of edges must be a pair, got {edge}")
        pairs, max_edge_count = np.array(self._edges or (), int), n * (n - 1) // 2
        edge_count = max_edge_count if edges is None else len(pairs)
        self._pattern: Complete
        if edge_count == 0:
            self._pattern = Diagonal(n)
        else:
            self._pattern = Complete(n) if edge_count == max_edge_count else Graph(n, pairs)
        super().__init__(
            self._compute_monomials,
            self._compute_psi,
            self._sample_outcomes,
            self._compute_phi,
            dim=2 * n + edge_count,
            log_base=0,
        )
        self._equality_key = (n, edges is None, pairs.tobytes())

    def __repr__(self) -> str:
        edges = "" if self.edges is None else f", edges={list(self.edges)}"
        return f"Gaussian({self.n}{edges})"

    @property
    def n(self) -> int:
        """The number of variables."""
        return self._outcome_size

    @property
    def edges(self) -> tuple[tuple[int, ...], ...] | None:
        """The sorted pairs i < j of a sub-model, or None for the full family."""
        return self._edges

    def from_moments(self, mean: ArrayInput, cov: ArrayInput) -> Coordinates:
        """θ for a mean and a covariance matrix, which a sub-model matches on its graph."""
        theta = self._from_moments(*self._as_vector_and_matrix(mean=mean, cov=cov))
        return require_finite(theta, "cov must be symmetric and positive definite", cov)

    def moments(self, theta: ArrayInput) -> tuple[Vector, Matrix]:
        """The mean and the n×n covariance matrix at θ."""
        theta = self.as_point(theta, "theta")
        return require_finite(self._moments(theta), f"theta {self._domain_error}", theta)

    @functools.partial(jax.jit, static_argnames=("self", "off_diagonal"))
    def flatten(self, vector: Vector, matrix: Matrix, off_diagonal: float = 1) -> Coordinates:
        """The flat vector (vᵢ, Xᵢᵢ, c·Xᵢⱼ) of a vector v and a symmetric matrix X."""
        vector, matrix = self._as_vector_and_matrix(vector=vector, matrix=matrix)
        return self._join(vector, self._pattern.from_dense(matrix), off_diagonal)

    @functools.partial(jax.jit, static_argnames=("self", "off_diagonal"))
    def unflatten(self, flat: Coordinates, off_diagonal: float = 1) -> tuple[Vector, Matrix]:
        """The inverse of `flatten`, with zeros off the graph."""
        vector, matrix = self._split(self.as_point(flat, "flat"), off_diagonal)
        return vector, self._pattern.to_dense(matrix)

    def _as_vector_and_matrix(self, **arguments: ArrayInput) -> list[Array]:
        """Validate two keyword arguments: a vector of length n, then an n×n matrix."""
        arrays = []
        for rank, (name, value) in enumerate(arguments.items(), 1):
            array, shape = as_float(value), (self.n,) * rank
            if array.shape != shape and (array.size, self.n) != (1, 1):
                raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
            arrays.append(require_finite(array.reshape(shape), f"{name} must be finite", array))
        return arrays

    def _join(self, vector: Vector, matrix: PatternMatrix, off_diagonal: float = 1) -> Coordinates:
        return jnp.concatenate([vector, self._pattern.pack(matrix, off_diagonal)])

    def _split(self, flat: Coordinates, off_diagonal: float = 1) -> tuple[Vector, PatternMatrix]:
        return flat[: self.n], self._pattern.unpack(flat[self.n :], off_diagonal)

    def _decode(self, chart: str, point: Coordinates) -> Moments:
        """The moments at a point of any chart; all NaN if it is outside the family."""
        pattern = self._pattern
        if chart == "theta":
            linear, quadratic = self._split(point)
            precision = -2 * quadratic
            cov = pattern.invert(precision)
            mean = pattern.multiply(cov, linear)  # (10), (11)
        else:
            mean, partial_cov = self._split(point, 2 if chart == "eta" else 1)
            if chart == "eta":
                partial_cov = partial_cov - pattern.outer(mean, mean)
            cov, precision = pattern.complete(partial_cov)
        is_valid = is_all_finite((mean, cov, precision))
        return Moments(*(nan_unless(is_valid, part) for part in (mean, cov, precision)))

    def _encode(self, chart: str, moments: Moments) -> Coordinates:
        mean, cov, precision = moments
        if chart == "theta":
            return self._join(self._pattern.multiply(precision, mean), -precision / 2)  # (21)
        if chart == "eta":
            return self._join(mean, cov + self._pattern.outer(mean, mean), 2)  # (20)
        return self._join(mean, cov)

    def _compute_monomials(self, x: Array) -> Array:
        x = as_outcome_vectors(x, self.n)
        rows, columns = self._pattern.get_edge_indices()
        return jnp.concatenate([x, x**2, 2 * x[..., rows] * x[..., columns]], axis=-1)  # (7)

    def _compute_psi(self, theta: Coordinates) -> Scalar:
        mean, _, precision = self._decode("theta", theta)
        log_det = self._pattern.log_det(precision)
        return (self.n * LOG_2PI + theta[: self.n] @ mean - log_det) / 2  # (12)

    def _compute_phi(self, eta: Coordinates) -> Scalar:
        log_det = self._pattern.log_det(self._decode("eta", eta).cov)
        return -(self.n * (1 + LOG_2PI) + log_det) / 2  # (17)

    def _sample_outcomes(self, key: Array, theta: Coordinates, shape: tuple[int, ...]) -> Outcomes:
        mean, _, precision = self._decode("theta", theta)
        noise = jax.random.normal(key, (math.prod(shape), self.n), theta.dtype)
        return (mean[None] + self._pattern.transform_noise(precision, noise)).reshape(
            *shape, self.n
        )

    @jit_method
    def _from_moments(self, mean: Vector, cov: Matrix) -> Coordinates:
        scale = jnp.sqrt(jnp.outer(jnp.diag(cov), jnp.diag(cov)))
        is_symmetric = jnp.all(jnp.abs(cov - cov.T) <= jnp.finfo(cov.dtype).eps ** 0.5 * scale)
        is_positive_definite = jnp.isfinite(jnp.linalg.cholesky(cov)).all()
        theta = self._from_chart("mean_cov", self.flatten(mean, cov))
        return nan_unless(is_symmetric & is_positive_definite, theta)

    @jit_method
    def _moments(self, theta: Coordinates) -> tuple[Vector, Matrix]:
        mean, cov, _ = self._decode("theta", theta)
        return mean, self._pattern.to_dense(cov)

    @jit_method
    def _contains(self, theta: Coordinates) -> BoolScalar:
        return jnp.isfinite(self._log_partition(theta))

    def _find_interior_point(self, template: Coordinates) -> Coordinates:
        return jnp.zeros_like(template).at[self.n : 2 * self.n].set(-0.5)

    def _to_eta(self, theta: Coordinates) -> Coordinates:
        return self._to_chart("eta", theta)

    def _to_theta(self, eta: Coordinates) -> Coordinates:
        return self._from_chart("eta", eta)

    @jit_per_chart
    def _to_chart(self, chart: str, theta: Coordinates) -> Coordinates:
        if chart == "theta":
            return nan_unless(self._contains(theta), theta)
        return self._encode(chart, self._decode("theta", theta))

    @jit_per_chart
    def _from_chart(self, chart: str, point: Coordinates) -> Coordinates:
        if chart == "theta":
            return self._to_chart(chart, point)
        return self._encode("theta", self._decode(chart, point))

    @jit_per_chart
    def _fisher(self, chart: str, point: Coordinates) -> FisherMatrix:
        # The linear and the central quadratic statistics are uncorrelated. The raw quadratic
        # statistics add `shear`ᵀ times the linear ones: (24)–(44).
        pattern, (mean, cov, precision) = self._pattern, self._decode(chart, point)
        rows, columns, multiplicity = pattern.get_free_entries()
        identity = jnp.eye(self.n, dtype=point.dtype)
        shear = identity[:, rows] * mean[None, columns] + identity[:, columns] * mean[None, rows]
        shear *= multiplicity[None]
        if chart == "theta":
            linear = pattern.to_dense(cov)
            cross = linear @ shear
            quadratic = pattern.quadratic_fisher(cov) + shear.T @ cross
        else:
            linear = pattern.to_dense(precision)
            quadratic = pattern.inverse_quadratic_fisher(cov, precision)
            if chart == "mean_cov":
                return nan_unless(
                    jnp.isfinite(mean[0]),
                    block_diag(linear, quadratic * pattern.get_multiplicity_products()),
                )
            cross = -shear @ quadratic
            linear -= cross @ shear.T
        return jnp.block([[linear, cross], [cross.T, quadratic]])

    @jit_per_chart
    def _fisher_product(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        if chart != "theta":
            return self._solve_statistics_covariance(chart, self._decode(chart, point), vector)
        linear, quadratic = self._split(point)
        apply_cov = self._pattern.make_solver(-2 * quadratic)
        product = self._apply_statistics_covariance(chart, apply_cov(linear), apply_cov, vector)
        return nan_unless(jnp.isfinite(point).all(), product)

    @jit_per_chart
    def _fisher_solve(self, chart: str, point: Coordinates, vector: Coordinates) -> Coordinates:
        moments = self._decode(chart, point)
        if chart == "theta":
            return self._solve_statistics_covariance(chart, moments, vector)
        apply_cov = functools.partial(self._pattern.multiply, moments.cov)
        return self._apply_statistics_covariance(chart, moments.mean, apply_cov, vector)

    def _compute_natural_gradient(
        self, chart: str, moments: Moments, mean_gradient: Vector, cov_gradient: PatternMatrix
    ) -> Coordinates:
        """The natural gradient of a function, from its vanilla gradients in μ and all of Σ."""
        pattern, (mean, cov, precision) = self._pattern, moments
        cov_gradient = (cov_gradient + cov_gradient.T) / 2
        if chart == "theta":
            quadratic = pattern.project(cov, precision, cov_gradient)
            gradient = self._join(mean_gradient - 2 * pattern.multiply(quadratic, mean), quadratic)
            return nan_unless(jnp.isfinite(mean[0]), gradient)
        mean_tangent, cov_tangent = (
            pattern.multiply(cov, mean_gradient),
            2 * pattern.apply_congruence(cov, cov_gradient),
        )
        if chart == "eta":
            return self._join(mean_tangent, cov_tangent + 2 * pattern.outer(mean_tangent, mean), 2)
        return self._join(mean_tangent, cov_tangent)

    def _apply_statistics_covariance(
        self, chart: str, mean: Vector, apply_cov: Function, vector: Coordinates
    ) -> Coordinates:
        """Cov(T, T)·vector, with central statistics in the chart `mean_cov`."""
        linear, quadratic = self._split(vector, 2 if chart == "mean_cov" else 1)
        cov_tangent = apply_cov(apply_cov(quadratic).T)
        if chart == "mean_cov":
            return self._join(apply_cov(linear), 2 * cov_tangent)
        mean_tangent = apply_cov(linear + 2 * self._pattern.multiply(quadratic, mean))
        return self._join(
            mean_tangent, 2 * (cov_tangent + self._pattern.outer(mean_tangent, mean)), 2
        )

    def _solve_statistics_covariance(
        self, chart: str, moments: Moments, vector: Coordinates
    ) -> Coordinates:
        """The inverse of `_apply_statistics_covariance`."""
        pattern, (mean, cov, precision) = self._pattern, moments
        if chart == "mean_cov":
            mean_tangent, cov_tangent = self._split(vector)
            quadratic = pattern.solve_congruence(cov, precision, cov_tangent / 2)
            return self._join(pattern.multiply(precision, mean_tangent), quadratic, 2)
        mean_tangent, second_moment_tangent = self._split(vector, 2)
        quadratic = pattern.solve_congruence(
            cov, precision, second_moment_tangent / 2 - pattern.outer(mean_tangent, mean)
        )
        linear = pattern.multiply(precision, mean_tangent) - 2 * pattern.multiply(quadratic, mean)
        return self._join(linear, quadratic)
