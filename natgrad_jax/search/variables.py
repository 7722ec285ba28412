"""Validation of the arguments that have an entry for each variable."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from natgrad_jax._core.layout import Layout
from natgrad_jax._core.types import ArrayInput, PyTree, Vector
from natgrad_jax._core.validation import get_namespace, is_traced
from natgrad_jax.search.bounds_format import parse_box
from natgrad_jax.search.encodings.logarithm import LogScale, encode_logarithms

MAX_BOX_RATIO = 1e5  # of its width to max(|x0|, 1)


class Validator:
    """Raises for concrete values. The outcome for traced ones accumulates in `is_valid`."""

    def __init__(self) -> None:
        self.is_valid: Any = np.True_

    def require(self, condition: Any, message: str, **values: Any) -> None:
        """The error shows `values` at the first index where `condition` is false."""
        if is_traced(condition):
            self.is_valid = condition.all() & self.is_valid
        elif not np.all(condition):
            index = np.argmin(condition)
            shown = ", ".join(f"{name}={np.ravel(v)[index]!s}" for name, v in values.items())
            location = f" at flat index {index}" if np.size(condition) > 1 else ""
            raise ValueError(f"{message}, got {shown}{location}")


class Variables(NamedTuple):
    """For a variable with a logarithmic scale, the first four fields hold logarithms."""

    x0: Vector
    sigma: Vector
    low: Vector
    high: Vector
    integer_mask: Bool[np.ndarray, " n"]
    category_counts: Int[np.ndarray, " n"]  # 0 for a numeric variable
    log_scale: LogScale | None

    @property
    def discrete_mask(self) -> Bool[np.ndarray, " n"]:
        return self.integer_mask | (self.category_counts > 0)


def parse_variables(validator: Validator, layout: Layout, options: Any) -> Variables:
    """Flatten and validate the arguments in `options` that are like x0."""
    x0 = layout.flatten_argument("x0", options.x0)
    validator.require(get_namespace(x0).isfinite(x0), "x0 must be finite", x0=x0)
    counts = _parse_category_counts(validator, layout, options.categorical, x0)
    integer_mask = _parse_mask("integer", layout, options.integer) & (counts == 0)
    low, high = _parse_bounds(validator, layout, options.bounds, x0, integer_mask, counts)
    discrete_mask, log_scale = integer_mask | (counts > 0), None
    log_mask: Any = _parse_mask("log_scale", layout, options.log_scale)
    if log_mask.any():
        message = "log_scale must mark only continuous variables"
        validator.require(~(log_mask & discrete_mask), message, log_scale=log_mask)
        validator.require(~log_mask | (x0 > 0), "x0 must be positive where log_scale is set", x0=x0)
        log_scale = LogScale(log_mask, low, high)
        x0, low, high = (encode_logarithms(log_mask, array) for array in (x0, low, high))
    sigma = _parse_sigma(validator, layout, options.sigma, x0, low, high, discrete_mask, log_mask)
    return Variables(x0, sigma, low, high, integer_mask, counts, log_scale)


def is_informative_box(x0: Vector, low: Vector, high: Vector) -> Any:
    """Whether two bounds indicate the scale of a variable, rather than stand for infinity."""
    magnitude = get_namespace(x0).maximum(abs(x0), 1)
    return (high > low) & (high / MAX_BOX_RATIO - low / MAX_BOX_RATIO < magnitude)


def _flatten_static(name: str, layout: Layout, value: PyTree, dtype: type) -> np.ndarray:
    if is_traced(value):
        raise TypeError(f"{name} determines array shapes, so it cannot be traced: use NumPy")
    return np.asarray(layout.flatten_argument(name, value, dtype, default=False))


def _is_list_of_scalars(node: PyTree) -> bool:
    return isinstance(node, list | tuple) and all(map(np.isscalar, node))


def _is_mask(array: np.ndarray) -> bool:
    """More than two zeros and ones contain a duplicate, so they cannot be indices."""
    is_binary = array.size > 2 and np.isin(array, (0, 1)).all()
    return bool(array.dtype == bool or is_binary or not array.size)


def _parse_mask(name: str, layout: Layout, value: PyTree) -> np.ndarray:
    if value is None:
        return np.zeros(layout.size, bool)
    mask = _flatten_static(name, layout, value, bool)
    leaves = jax.tree.leaves(value, is_leaf=_is_list_of_scalars)
    if not all(_is_mask(np.asarray(leaf)) for leaf in leaves):
        raise ValueError(
            f"{name} must be a boolean mask like x0, with True or False for each variable and no "
            f"indices, got {value!r}"
        )
    return mask


def _parse_category_counts(
    validator: Validator, layout: Layout, categorical: PyTree, x0: Vector
) -> np.ndarray:
    if categorical is None:
        return np.zeros(layout.size, np.int8)
    counts = _flatten_static("categorical", layout, categorical, float)
    is_count = (counts >= 0) & (counts % 1 == 0)
    validator.require(is_count, "categorical must hold counts of categories", categorical=counts)
    if counts.any():
        is_category = (x0 >= 0) & (x0 < counts) & (x0 % 1 == 0)
        message = "x0 must be a category 0..k−1 where categorical is k"
        validator.require(is_category | (counts == 0), message, x0=x0, k=counts.astype(int))
    return counts.astype(int)


def _parse_bounds(
    validator: Validator,
    layout: Layout,
    bounds: Any,
    x0: Vector,
    integer_mask: np.ndarray,
    counts: np.ndarray,
) -> tuple[ArrayInput, ArrayInput]:
    if bounds is None:
        infinity = np.full(layout.size, np.inf, layout.dtype)
        return -infinity, infinity
    low, high = parse_box(layout, bounds, x0)
    xp = get_namespace(low, high)
    low, high = xp.where(counts > 0, -np.inf, low), xp.where(counts > 0, np.inf, high)
    validator.require(low <= high, "bounds must have low ≤ high, and no NaN", low=low, high=high)
    first = xp.where(integer_mask, xp.ceil(low), low)
    last = xp.where(integer_mask, xp.floor(high), high)
    message = "bounds must contain an integer where integer is set"
    validator.require(first <= last, message, low=low, high=high)
    is_inside = (low <= x0) & (x0 <= high)
    validator.require(is_inside, "x0 must lie within the bounds", x0=x0, low=low, high=high)
    return first, last


def _parse_sigma(
    validator: Validator,
    layout: Layout,
    sigma: PyTree,
    x0: Vector,
    low: Vector,
    high: Vector,
    discrete_mask: np.ndarray,
    log_mask: np.ndarray,
) -> Array:
    xp = get_namespace(sigma, x0, low, high)
    if sigma is None:
        # |x0| indicates the magnitude of a variable, unless it is near 0.
        default = xp.where(log_mask, 1, xp.maximum(xp.abs(x0) / 2, 1))
        return xp.where(is_informative_box(x0, low, high), high / 4 - low / 4, default)
    sigma = layout.flatten_argument("sigma", sigma)
    is_positive = (sigma > 0) & (sigma < np.inf)
    validator.require(is_positive, "sigma must be positive and finite", sigma=sigma)
    is_resolved = discrete_mask | (low == high) | (sigma > np.finfo(layout.dtype).eps * xp.abs(x0))
    message = f"sigma is too small to change x0 in {layout.dtype}"
    validator.require(is_resolved, message, sigma=sigma, x0=x0)
    return sigma
