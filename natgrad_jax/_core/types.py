"""Type aliases, pytree records and status codes."""

import dataclasses
import enum
import operator
from typing import Any, Self, dataclass_transform

import jax
from jax import Array
from jaxtyping import Bool, Float, Int

type PyTree = Any
type ArrayInput = Any  # a number, nested lists, a NumPy array or a JAX array

type Scalar = Float[Array, ""]
type IntScalar = Int[Array, ""]
type BoolScalar = Bool[Array, ""]
type Vector = Float[Array, " n"]
type Matrix = Float[Array, "n n"]
type Points = Float[Array, "popsize n"]
type Values = Float[Array, " popsize"]


class StatusCode(enum.IntEnum):
    """An integer that passes through `jit`. Calling the class on the array returns the member."""

    @classmethod
    def _missing_(cls, value: Any) -> Any:
        return cls._value2member_map_.get(operator.index(value))


def static(**options: Any) -> Any:
    """Declare a field of a `Record` that is part of the compilation key instead of a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Record:
    """Every subclass is a frozen dataclass and a pytree.

    JAX flattens a registered dataclass in C++. An `equinox.Module` is flattened in Python, which
    adds to every compiled call.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]
