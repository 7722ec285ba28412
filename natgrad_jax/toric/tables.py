"""A model is a finite family, or its table of statistics."""

from collections.abc import Callable

import numpy as np
from jax import Array
from jaxtyping import Int

from natgrad_jax._core.types import ArrayInput
from natgrad_jax.families import ExponentialFamily, Finite
from natgrad_jax.families.discrete import Discrete

type IntegerTable = Int[np.ndarray, "states dim"]
type Model = Discrete | ArrayInput
type Objective = Callable[[Array], Array] | ArrayInput


def as_finite(model: Model) -> Discrete:
    """The family itself, or the family of a table."""
    if isinstance(model, ExponentialFamily) and not isinstance(model, Discrete):
        raise ValueError(f"model must be a finite family or its table, got {model!r}")
    return model if isinstance(model, Discrete) else Finite(model)


def as_integer_table(model: Model, name: str = "model") -> IntegerTable:
    """The statistics as integers. Those of a bare table may be dependent, as a design matrix is."""
    table = np.asarray(as_finite(model).table if isinstance(model, ExponentialFamily) else model)
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or not len(table):
        raise ValueError(f"{name} must have shape (states, statistics), got {table.shape}")
    if table.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold integers, got dtype {table.dtype}")
    is_integer = (np.abs(table) < 2.0**53) & (np.floor(table) == table)
    if not is_integer.all():
        raise ValueError(f"{name} must hold integers below 2**53, got {table[~is_integer][0]}")
    return table.astype(np.int64)
