"""Three solvers of (F + λI)·x = b, for a Fisher matrix F that is given by its products."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, lu_factor, lu_solve

from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import Matrix, Scalar, Vector
from natgrad_jax.transforms.curvature.fisher import Function, ModelFisher

type Solver = Callable[[Scalar], Function]  # λ ↦ (b ↦ x)

SOLVERS = ("auto", "parameter", "example", "cg")
MAX_BLOCK_FOOTPRINT = 2**19  # array entries that one block of a matrix's columns may compute
MAX_CG_ITERATIONS = 250


def validate_solver(solver: str) -> None:
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {SOLVERS}, got {solver!r}")


def select_solver(solver: str, parameter_count: int, output_count: int, max_row_count: int) -> str:
    """Resolve `"auto"` to the smaller matrix, or to `"cg"` if it exceeds `max_row_count`."""
    row_counts = {"parameter": parameter_count, "example": output_count}
    if solver == "auto":
        solver = min(row_counts, key=row_counts.__getitem__)
        solver = solver if row_counts[solver] <= max_row_count else "cg"
    if rows := row_counts.get(solver):
        require_memory(32 * rows**2, f"solver={solver!r} with {rows:,} rows", "Use solver='cg'.")
    return solver


def make_parameter_solver(product: Function, point: Vector, footprint: int) -> Solver:
    """Cholesky factorization of a matrix with one row for each parameter."""
    matrix = _materialize_matrix(product, point, footprint)
    jitter = jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)

    def factorize(damping: Scalar) -> Function:
        factor = jnp.linalg.cholesky(matrix + jnp.diag(damping + jitter))
        return lambda vector: cho_solve((factor, True), vector)

    return factorize


def make_example_solver(fisher: ModelFisher, footprint: int) -> Solver:
    """The Woodbury identity (JᵀHJ + λ)⁻¹ = (1 − Jᵀ(HJJᵀ + λ)⁻¹HJ)/λ, which needs no root of H."""
    forward, backward = fisher.apply_weighted_jacobian, fisher.apply_jacobian_transpose
    matrix = _materialize_matrix(lambda u: forward(backward(u)), fisher.outputs, footprint)

    def factorize(damping: Scalar) -> Function:
        factors = lu_factor(matrix + damping * jnp.eye(len(matrix), dtype=matrix.dtype))
        return lambda vector: (vector - backward(lu_solve(factors, forward(vector)))) / damping

    return factorize


def make_cg_solver(product: Function, tolerance: Scalar | float) -> Solver:
    """Conjugate gradients with Nash's stopping rule for truncated Newton methods.

    It stops when iteration i reduces the quadratic model by less than `tolerance`/i of the total.
    """

    def solve(damping: Scalar, vector: Vector) -> Vector:
        def iterate(carry: tuple) -> tuple:
            x, residual, direction, squared_norm, total_reduction, _, count = carry
            image = product(direction) + damping * direction
            length = jnp.where(squared_norm > 0, squared_norm / (direction @ image), 0)
            x, residual = x + length * direction, residual - length * image
            reduction, new_squared_norm = length * squared_norm, residual @ residual
            direction = residual + new_squared_norm / squared_norm * direction
            total_reduction += reduction
            return x, residual, direction, new_squared_norm, total_reduction, reduction, count + 1

        def should_continue(carry: tuple) -> Array:
            *_, total_reduction, reduction, count = carry
            is_improving = count * reduction > tolerance * total_reduction
            return (count == 0) | (is_improving & (count < MAX_CG_ITERATIONS))

        zero = jnp.zeros_like(vector, shape=())
        initial = (jnp.zeros_like(vector), vector, vector, vector @ vector, zero, zero, 0)
        return jax.lax.while_loop(should_continue, iterate, initial)[0]

    return lambda damping: functools.partial(solve, damping)


def _materialize_matrix(product: Function, example: Vector, footprint: int) -> Matrix:
    """The matrix of a linear map, built in equal blocks of columns to bound the memory."""
    size = example.size
    block_count = min(size, 1 + size * footprint // MAX_BLOCK_FOOTPRINT)
    width = -(-size // block_count)
    indices = jnp.arange(-(-size // width) * width).reshape(-1, width)
    compute_block = jax.vmap(lambda i: product(jax.nn.one_hot(i, size, dtype=example.dtype)))
    return jax.lax.map(compute_block, indices).reshape(-1, size)[:size].T
