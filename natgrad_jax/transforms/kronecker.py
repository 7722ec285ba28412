"""Kronecker-factored whitening of the momentum, for networks on minibatches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from natgrad_jax._core.linalg import is_all_finite
from natgrad_jax._core.types import BoolScalar, IntScalar, PyTree, Scalar
from natgrad_jax._core.validation import is_traced, require_positive
from natgrad_jax.transforms._arguments import require_leaf_type
from natgrad_jax.transforms._matrices import Stack, stack_matrices, unstack_matrices
from natgrad_jax.transforms._skipping import make_counter
from natgrad_jax.transforms._vectors import get_working_dtype, require_shapes
from natgrad_jax.transforms.curvature import factors
from natgrad_jax.transforms.curvature.factors import Factor, PerMatrix

DEFAULT_B1 = 0.97
# The momentum averages over INITIAL_MOMENTUM_LENGTH + MOMENTUM_LENGTH_GROWTH·count steps, up to b1.
INITIAL_MOMENTUM_LENGTH, MOMENTUM_LENGTH_GROWTH = 5, 0.2
EIGENVALUE_RATE, ROTATION_RATE = 0.25, 0.4
ROTATION_INTERVAL, ROTATION_WARMUP_STEP_COUNT = 5, 20
UPDATE_RMS = 0.4  # with which the best learning rate is near AdamW's
MAX_GRADIENT_RATIO = 10  # of a gradient's norm to its moving average, and of the inverse
GRADIENT_NORM_RATE = 0.03
MAX_CONSECUTIVE_SKIPS = 100


class Preconditioner(NamedTuple):
    """The state of one stack of matrices."""

    rows: Factor
    columns: Factor
    gradient_rms: PerMatrix  # a geometric moving average; 0 before the first nonzero gradient


class KroneckerState(NamedTuple):
    count: IntScalar  # type: ignore[assignment]
    skipped: IntScalar  # steps with a non-finite gradient
    consecutive_skipped: IntScalar
    momentum: PyTree  # in units of `gradient_rms`
    preconditioners: dict[str, Preconditioner]  # by the shape of the matrices


def kronecker(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    *,
    b1: float = DEFAULT_B1,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """A replacement for `optax.adamw`: `scale_by_kronecker`, weight decay and a learning rate.

    Args:
        learning_rate: A number or a schedule. Start from AdamW's. The size of a step does not
            shrink with the gradient, so use a schedule that decays.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        b1: The decay rate of the momentum.
        mask: The leaves to which `weight_decay` applies, as for `optax.adamw`.

    Examples:
        >>> optimizer, w = ng.kronecker(optax.linear_schedule(0.1, 0, 200)), jnp.zeros((4, 4))
        >>> state, loss = optimizer.init(w), lambda w: jnp.sum((w - jnp.eye(4)) ** 2)
        >>> for _ in range(200):
        ...     updates, state = optimizer.update(jax.grad(loss)(w), state, w)
        ...     w += updates
        >>> bool(loss(w) < 1e-3)
        True
    """
    for name, value in {"learning_rate": learning_rate, "weight_decay": weight_decay}.items():
        if not callable(value):
            require_positive(name, value, allow_zero=True)
    return optax.chain(
        scale_by_kronecker(b1),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_kronecker(b1: float = DEFAULT_B1) -> optax.GradientTransformationExtraArgs:
    """Whiten the Nesterov momentum M of each weight matrix: the result is A^(−1/2)·M·B^(−1/2).

    A ⊗ B is the covariance of a Gaussian that is fitted to recent values of M by natural gradient.
    The result is therefore not the natural gradient F⁻¹g of the loss, but a relative of Shampoo
    (Gupta et al. 2018), PSGD (Li 2018) and SOAP (Vyas et al. 2024). It is rescaled to a root mean
    square of 0.4, or less where that would exceed the spectral norm of a random matrix.

    A step with a non-finite gradient gives zeros, and `state.skipped` counts it. From the 100th
    such step in a row the result is NaN, so that training does not stall unnoticed.

    Args:
        b1: The decay rate of the momentum. It rises to this value from 0.8.
    """
    require_positive("b1", b1, allow_zero=True)
    if not is_traced(b1) and b1 >= 1:
        raise ValueError(f"b1 must be less than 1, got {b1!r}")

    def update(
        updates: PyTree, state: KroneckerState, params: PyTree = None, **extras: Any
    ) -> tuple[PyTree, KroneckerState]:
        return _update(b1, updates, state)

    return optax.GradientTransformationExtraArgs(_init, update)  # type: ignore[arg-type]


@jax.jit
def _init(params: PyTree) -> KroneckerState:
    require_leaf_type(params)
    dtype = get_working_dtype(params)
    preconditioners: Any = {
        key: Preconditioner(*factors.init_factors(stack), jnp.zeros((len(stack), 1, 1), dtype))
        for key, stack in stack_matrices(params, dtype).items()
    }
    if not jax.tree.leaves(params):
        # `optax.tree.map_params` needs a prefix of the state from a placeholder without leaves.
        preconditioners = make_counter()
    counters = make_counter(), make_counter(), make_counter()
    return KroneckerState(*counters, optax.tree.zeros_like(params, dtype), preconditioners)


@jax.jit
def _update(b1: Scalar, grads: PyTree, state: KroneckerState) -> tuple[PyTree, KroneckerState]:
    require_shapes("grads", grads, state.momentum)
    if not optax.tree.size(grads):
        return grads, state
    dtype = get_working_dtype(state.momentum)
    gradients, momenta = stack_matrices(grads, dtype), stack_matrices(state.momentum, dtype)
    norms = {key: _get_safe_rms(gradient) for key, gradient in gradients.items()}
    is_finite = is_all_finite(norms)
    consecutive_skipped = jnp.where(is_finite, 0, state.consecutive_skipped + 1)
    update_rms = jnp.where(consecutive_skipped < MAX_CONSECUTIVE_SKIPS, UPDATE_RMS, jnp.nan)
    length = INITIAL_MOMENTUM_LENGTH + MOMENTUM_LENGTH_GROWTH * state.count.astype(dtype)
    momentum_rate = jnp.maximum(1 / length, 1 - jnp.asarray(b1, dtype))
    should_rotate = (state.count < ROTATION_WARMUP_STEP_COUNT) | (
        state.count % ROTATION_INTERVAL == 0
    )

    updates, preconditioners = {}, {}
    for key, preconditioner in state.preconditioners.items():
        # A matrix with a zero gradient, like every matrix of a skipped step, keeps its state.
        is_active = is_finite & (norms[key] > 0)
        gradient, gradient_rms = _normalize_gradient(
            gradients[key], norms[key], preconditioner.gradient_rms, is_active
        )
        rate = jnp.where(is_active, momentum_rate, 0)
        momenta[key] += rate * (gradient - momenta[key])
        nesterov = is_active * (momenta[key] + rate * (gradient - momenta[key]))
        updates[key], rows, columns = _precondition(
            nesterov, preconditioner, is_active, should_rotate & is_finite, update_rms
        )
        preconditioners[key] = Preconditioner(rows, columns, gradient_rms)
    return unstack_matrices(updates, grads), KroneckerState(
        count=state.count + is_finite,
        skipped=state.skipped + ~is_finite,
        consecutive_skipped=consecutive_skipped,
        momentum=unstack_matrices(momenta, state.momentum),
        preconditioners=preconditioners,
    )


def _get_safe_rms(stack: Stack) -> PerMatrix:
    """The root mean square, without overflow or underflow of the squares."""
    tiny = jnp.finfo(stack.dtype).tiny
    largest = jnp.clip(jnp.abs(stack).max(axis=(1, 2), keepdims=True), tiny, 1 / tiny)
    return largest * factors.get_rms(stack * (1 / largest))


def _normalize_gradient(
    gradient: Stack, rms: PerMatrix, average_rms: PerMatrix, is_active: PerMatrix
) -> tuple[Stack, PerMatrix]:
    """The gradient in units of `average_rms`, clipped in norm, and the next `average_rms`.

    With the norm clipped from both sides, no single gradient dominates the momentum for long.
    """
    reference = jnp.where(average_rms > 0, average_rms, rms)
    ratio = jnp.clip(rms / reference, 1 / MAX_GRADIENT_RATIO, MAX_GRADIENT_RATIO)
    return (
        jnp.where(is_active, gradient / rms * ratio, 0),
        jnp.where(is_active, reference * ratio**GRADIENT_NORM_RATE, average_rms),
    )


def _precondition(
    momentum: Stack,
    preconditioner: Preconditioner,
    is_active: PerMatrix,
    should_rotate: BoolScalar,
    update_rms: Scalar,
) -> tuple[Stack, Factor, Factor]:
    """The whitened and rescaled `momentum`, and the next factors."""
    rows, columns, _ = preconditioner
    rotated = factors.rotate(momentum, rows, columns)
    rate = jnp.where(is_active, EIGENVALUE_RATE, 0).astype(momentum.dtype)
    rows, columns = factors.update_eigenvalues(rotated, rows, columns, rate)
    whitened = factors.whiten(rotated, rows, columns)
    _, row_count, column_count = momentum.shape
    if column_count == 1:
        return update_rms * whitened, rows, columns

    def update_bases() -> tuple[Factor, Factor]:
        return (
            factors.update_eigenvectors(whitened, rows, ROTATION_RATE),
            factors.update_eigenvectors(whitened.mT, columns, ROTATION_RATE),
        )

    # While the bases lag, the direction has low rank, and so a large effect on the layer's outputs.
    excess = factors.estimate_spectral_norm(whitened) / (row_count**0.5 + column_count**0.5)
    scaled = update_rms / jnp.maximum(excess, 1) * whitened
    direction = factors.unrotate(scaled, rows, columns, momentum.shape)
    rows, columns = jax.lax.cond(should_rotate, update_bases, lambda: (rows, columns))
    return direction, rows, columns
