"""The description of a problem in a checkpoint's header, as JSON values."""

import argparse
import dataclasses
import datetime
import enum
import hashlib
import json
import numbers
import os
import types
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad_jax._core.keys import Seed
from natgrad_jax._core.types import PyTree
from natgrad_jax.families import Binary, ExponentialFamily, Finite, Gaussian
from natgrad_jax.methods.base import Method
from natgrad_jax.search.checkpoint.format import get_settings
from natgrad_jax.search.checkpoint.packed import encode_setting
from natgrad_jax.search.config import SearchConfig

MAX_LISTED_SIZE = 16  # a larger array is described by its digest
MAX_LISTED_LENGTH = 4096  # of the description of a container, in characters
# A function is described by its values, under this key. Other hardware may round them differently.
SAMPLES_KEY, SAMPLE_TOLERANCE = "samples", 1e-5
SCHEDULE_BLOCK_ENDS = 2 ** np.arange(18)  # a schedule is averaged over each block of steps
FAMILY_SAMPLE_POINTS = (-2.3, -0.4, 0.3, 0.7, 2.9)


def describe_problem(config: SearchConfig, seed: Seed, args: tuple) -> dict[str, Any]:
    """The arguments that must not change between the calls that share a checkpoint."""
    _, integer, categorical = config.encodings
    return {
        "x0": _describe_data(config.x0),
        "dtype": str(config.layout.dtype),
        "key": int(seed[0]) << 32 | int(seed[1]),
        "maximize": config.sign < 0,
        "method": _describe_setting(config.method, config.layout.size),
        "bounds": _describe_data(config.bounds),
        "integer": None if integer is None else _describe_data(integer.mask),
        "categorical": None
        if categorical is None
        else _describe_data(np.array(categorical.counts)),
        "constraints": config.constraint_count,
        "log_scale": config.log_scale and _describe_data(config.log_scale.mask),
        "noisy": config.noisy,
        "sigma": _describe_data(config.sigma),
        "args": _describe_data(args),
    }


def find_difference(saved: Any, current: Any, name: str = "") -> str | None:
    """The name of the first argument or part of one that differs, with both values."""
    if name.endswith(f".{SAMPLES_KEY}") and _are_samples_close(saved, current):
        return None
    children: list[tuple[Any, Any, str]] = []
    if not name:
        children = [(saved.get(key), value, key) for key, value in current.items()]
    elif isinstance(saved, dict) and isinstance(current, dict) and saved.keys() == current.keys():
        children = [(saved[key], value, f"{name}.{key}") for key, value in current.items()]
    elif _is_nested_list(saved) and _is_nested_list(current) and len(saved) == len(current):
        children = [(saved[i], value, f"{name}[{i}]") for i, value in enumerate(current)]
    elif saved != current:
        return f"{name}: the file has {saved!r}, and this call has {current!r}"
    return next(filter(None, (find_difference(*child) for child in children)), None)


def _is_nested_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)


def _are_samples_close(saved: Any, current: Any) -> bool:
    try:
        first, second = np.array([saved, current], float)
    except (TypeError, ValueError):
        return False
    return np.allclose(first, second, SAMPLE_TOLERANCE, 0, equal_nan=True)


def _describe_setting(value: Any, n: int) -> Any:
    if isinstance(value, Method):
        name, settings = get_settings(value)
        return {"name": name} | {key: _describe_setting(item, n) for key, item in settings.items()}
    if type(value) in (Gaussian, Binary, Finite):
        # `max_r_hat` is the threshold of a diagnostic, and changes no sample.
        return _describe_data({k: v for k, v in encode_setting(value).items() if k != "max_r_hat"})
    if isinstance(value, ExponentialFamily):
        return {
            "family": type(value).__name__,
            SAMPLES_KEY: _list_numbers(_sample_family(value, n)),
        }
    if isinstance(value, jax.tree_util.Partial):
        rates = jax.vmap(value)(np.arange(SCHEDULE_BLOCK_ENDS[-1], dtype=np.int32))
        blocks = np.split(np.asarray(rates, float), SCHEDULE_BLOCK_ENDS[:-1])
        return {SAMPLES_KEY: _list_numbers([block.mean() for block in blocks])}
    return _describe_data(value)


def _sample_family(family: ExponentialFamily, n: int) -> jax.Array:
    """Sums of the statistics, and the log-partition function, at fixed arguments."""
    dim = getattr(family, "dim", None) or jax.eval_shape(family.statistics, np.ones(n)).size
    outcome = jax.eval_shape(lambda: family.sample(0, jnp.zeros(dim)))

    def evaluate(point: jax.Array) -> jax.Array:
        x = (point * np.linspace(1, 1.5, outcome.size)).reshape(outcome.shape).astype(outcome.dtype)
        weights = np.linspace(1, 1.5, dim)
        theta = point * weights
        alternating_theta = theta * (-1) ** np.arange(dim)
        psi = jax.vmap(family.log_partition)(jnp.stack([theta, alternating_theta]))
        return jnp.append(psi, jnp.sum(weights * family.statistics(x)))

    return jax.jit(jax.vmap(evaluate))(np.array(FAMILY_SAMPLE_POINTS)).ravel()


def _describe_data(value: PyTree, ancestors: tuple[int, ...] = ()) -> Any:
    """Values, and containers of them. Any other object may change while the problem does not."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if id(value) not in ancestors and (children := _get_children(value)) is not None:
        items = {key: _describe_data(child, (*ancestors, id(value))) for key, child in children}
        description = (
            list(items.values()) if 0 in items or not items else dict(sorted(items.items()))
        )
        text = json.dumps(description)
        return description if len(text) <= MAX_LISTED_LENGTH else _compute_digest(text.encode())
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if not (hasattr(value, "__array__") or isinstance(value, float)) or isinstance(value, type):
        is_value = isinstance(value, numbers.Number | range | datetime.date | datetime.timedelta)
        return (
            _compute_digest(value)
            if isinstance(value, bytes)
            else str(value)
            if is_value
            else "object"
        )
    array = np.asarray(value)
    if array.dtype.hasobject:
        return _describe_data(array.tolist(), ancestors)
    if array.dtype.kind in "biuf":
        array = array.astype(np.float64)
        if array.size <= MAX_LISTED_SIZE:
            return _list_numbers(array)
    return _compute_digest(str(array.shape).encode() + array.tobytes())


def _get_children(value: Any) -> list[tuple[Any, Any]] | None:
    """The items of a container by name, or by index. None for anything else."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return [(name, getattr(value, name, None)) for name in names]
    if isinstance(value, Mapping | types.SimpleNamespace | argparse.Namespace):
        items = value.items() if isinstance(value, Mapping) else vars(value).items()
        return [(str(_describe_data(key)), item) for key, item in items]
    if isinstance(value, set | frozenset):
        return list(enumerate(sorted(map(_describe_data, value), key=str)))
    if jax.tree_util.all_leaves([value]):
        return None
    return list(enumerate(jax.tree.leaves(value, is_leaf=lambda node: node is not value)))


def _list_numbers(values: Any) -> Any:
    """JSON has neither infinity nor NaN, so they become strings."""
    array = np.asarray(values, float)
    return np.where(np.isfinite(array), array.astype(object), array.astype(str)).tolist()


def _compute_digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
