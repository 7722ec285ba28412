"""The state that users hold, and methods, in the terms of the stored format and without classes."""

import dataclasses
from typing import Any

import jax
import numpy as np

from natgrad_jax._core.packing import PackedTree, pack_tree
from natgrad_jax._core.types import PyTree, Record
from natgrad_jax._core.validation import get_namespace
from natgrad_jax.families import Binary, Finite, Gaussian
from natgrad_jax.methods.base import Method
from natgrad_jax.search.checkpoint.format import (
    FORMAT,
    METHOD_KEYS,
    PENDING_PREFIX,
    flatten_state,
    get_settings,
    unflatten_state,
)
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.state import Proposal, SearchState
from natgrad_jax.search.step import init_search, propose_points

_FAMILY_CLASSES = {"gaussian": Gaussian, "binary": Binary, "finite": Finite}


class PackedState(Record):
    """Everything that changes in a search. `to_arrays` shows it by name."""

    arrays: PackedTree
    candidates: PyTree = None  # the next points, stored by `tell` so that `ask` computes nothing

    def to_arrays(self) -> dict[str, Any]:
        return self.arrays.unpack()

    def has_pending_values(self) -> bool:
        """Whether it holds the completed evaluations of a generation that raised an exception."""
        return f"{PENDING_PREFIX}values" in self.arrays.slots.structure.node_data()[1]

    def __reduce__(self) -> tuple:
        state = jax.device_get(self)
        return load_state, (FORMAT, state.to_arrays(), state.candidates)


def load_state(version: int, arrays: dict[str, np.ndarray], candidates: PyTree) -> PackedState:
    """Pickles refer to this function, so its module and its name are part of the format."""
    check_format(version)
    return PackedState(arrays=pack_tree(arrays, arrays["generation"].shape), candidates=candidates)


def check_format(version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"this pickle has format {version}, and the installed natgrad_jax reads formats up to "
            f"{FORMAT}: upgrade natgrad_jax"
        )


def pack_state(state: SearchState, candidates: PyTree = None) -> PackedState:
    return PackedState(arrays=pack_tree(flatten_state(state)), candidates=candidates)


def pack_with_candidates(config: SearchConfig, state: SearchState) -> PackedState:
    return pack_state(state, config.to_user(propose_points(config, state).points))


def restore_proposal(config: SearchConfig, state: SearchState, packed: PackedState) -> Proposal:
    """Sample the batch again, but keep exactly the points that f received."""
    proposal = propose_points(config, state)
    if packed.candidates is None or config.log_scale is not None:
        return proposal
    return proposal._replace(points=config.layout.flatten_batch(packed.candidates))


def convert_precision(tree: PyTree, dtype: type) -> PyTree:
    """Convert the floating arrays of a state. The largest float, which marks NaN, stays so."""

    def convert(array: Any) -> Any:
        if array.dtype.kind != "f" or array.dtype == dtype:
            return array
        xp, limit = get_namespace(array), np.finfo(dtype).max
        with jax.enable_x64(True), np.errstate(over="ignore"):
            array = xp.asarray(array)
            is_limit = abs(array) >= np.finfo(np.float32).max
            return xp.where(is_limit, xp.sign(array).astype(dtype) * limit, array.astype(dtype))

    return jax.tree.map(convert, tree)


def require_state(state: Any) -> None:
    if not isinstance(state, PackedState):
        raise TypeError(f"state must come from a Search or a Result, got {type(state).__name__}")


def unpack_state(config: SearchConfig, state: PackedState) -> SearchState:
    """Raise unless `state` comes from a search like that of `config`."""
    arrays = state.to_arrays()
    if config.layout.dtype == np.float32:
        # Without x64, `jit` converts NumPy float64, in which the largest float overflows.
        limit = np.finfo(np.float32).max
        arrays |= {
            key: get_namespace(array).clip(array, -limit, limit)
            for key, array in arrays.items()
            if array.dtype == np.float32 and array.ndim < 2
        }
    return unflatten_state(arrays, get_state_template(config))


def get_state_template(config: SearchConfig) -> SearchState:
    return jax.eval_shape(init_search, config, np.zeros(2, np.uint32))


def encode_setting(value: Any) -> Any:
    """A built-in method or family as a dictionary of its arguments; any other value unchanged."""
    if type(value) in METHOD_KEYS:
        name, settings = get_settings(value)
        return {"method": name} | {key: encode_setting(item) for key, item in settings.items()}
    if type(value) is Gaussian:
        return {"family": "gaussian", "n": value.n, "edges": value.edges}
    if type(value) is Binary:
        arguments = {"n": value.n, "interactions": value.interactions, "sweeps": value._sweeps}
        return {"family": "binary", "max_r_hat": value._max_r_hat} | arguments
    if type(value) is Finite:
        return {"family": "finite", "table": np.asarray(value.table)}
    return value


def decode_setting(value: Any) -> Any:
    """Invert `encode_setting`."""
    if not isinstance(value, dict):
        return value
    arguments = {key: decode_setting(item) for key, item in value.items()}
    if "method" in arguments:
        return make_method(arguments.pop("method"), arguments)
    return _FAMILY_CLASSES[arguments.pop("family")](**arguments)


def make_method(name: str, settings: dict[str, Any]) -> Method:
    """Invert `get_settings` for a built-in method. An absent setting takes its default."""
    cls, keys = next((cls, keys) for cls, (stored, keys) in METHOD_KEYS.items() if stored == name)
    fields = zip(keys.split(), dataclasses.fields(cls), strict=True)
    return cls(**{field.name: settings[key] for key, field in fields if key in settings})
