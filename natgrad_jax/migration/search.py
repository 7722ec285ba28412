"""Conversion of 0.2.0's search objects, from the stubs that the unpickler reads them into."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from natgrad_jax._core.layout import Layout
from natgrad_jax._core.types import PyTree
from natgrad_jax.methods import Method
from natgrad_jax.search import Result, Search
from natgrad_jax.search.checkpoint.format import FORMAT
from natgrad_jax.search.checkpoint.migration import CLASS_NAMES, migrate_entries
from natgrad_jax.search.checkpoint.packed import PackedState, load_state, make_method
from natgrad_jax.transforms.evolution import EvolveState

_MAX_PACKED_SIZE = 2048  # in 0.2.0, a larger array had a buffer of its own


def convert_state(packed: Any, candidates: PyTree = None) -> PackedState:
    structure, slots = packed.layout

    def read_leaf(index: int, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        buffer, size = np.asarray(packed.buffers[index]), math.prod(shape)
        if size > _MAX_PACKED_SIZE:
            return buffer
        return buffer[..., offset : offset + size].reshape(buffer.shape[:-1] + shape)

    arrays = _migrate_run(structure.unflatten([read_leaf(*slot) for slot in slots]))
    return load_state(FORMAT, arrays, jax.device_get(candidates))


def convert_result(attributes: dict[str, Any]) -> Result:
    return Result(**attributes)


def convert_method(class_name: str, settings: dict[str, Any]) -> Method:
    if class_name == "LowRankCMA":
        return make_method("cma", settings | {"low_rank": True})
    return make_method(next(k for k, name in CLASS_NAMES.items() if name == class_name), settings)


def convert_search(attributes: dict[str, Any]) -> Search:
    """Call the constructor with the arguments that the chain of wrappers holds."""
    if "_plan" not in attributes:  # a later release wrote it
        return _restore_object(Search, attributes)
    plan, wrappers = attributes["_plan"], {}
    method, layout = plan.method, Layout(**vars(plan.space))
    while not isinstance(method, Method) and hasattr(method, "inner"):
        wrappers[type(method).__name__], method = method, method.inner

    def unflatten(flat: Any, dtype: Any = layout.dtype) -> PyTree:
        dtypes = (np.dtype(dtype),) * len(layout.dtypes)
        return Layout(layout.structure, layout.shapes, dtypes, layout.dtype).unflatten(
            np.asarray(flat)
        )

    counts = np.array(wrappers["Labelled"].counts if "Labelled" in wrappers else [0] * layout.size)
    options = {
        "args": attributes["_args"],
        "max_evals": int(plan.max_nit) * attributes["popsize"],
        "target": None if plan.target is None else float(plan.target),
        "steps": None if plan.steps is None else int(plan.steps),
        "bounds": plan.bounds and tuple(map(unflatten, plan.bounds)),
        "constraints": attributes["_g"] or attributes["_constraint_count"] or None,
        "integer": unflatten(np.asarray(plan.discrete) & (counts == 0), bool),
        "categorical": unflatten(counts, int),
        "restarts": int(wrappers["Restarted"].restarts) if "Restarted" in wrappers else 0,
        "noisy": "Noisy" in wrappers,
        "checkpoint": attributes["_path"],
        "maximize": plan.sign < 0,
    }
    if isinstance(method, Method):  # there is none if every variable is categorical
        options["method"] = method
    with jax.enable_x64(layout.dtype == np.float64):
        x0 = layout.unflatten(np.asarray(plan.x0))
        x0 = x0 if attributes["_wants_numpy"] else jax.device_put(x0)
        return Search(x0, unflatten(plan.sigma), **options)


def convert_sampler(attributes: dict[str, Any]) -> Any:
    # Optuna is an optional dependency, and Python 3.12 ignores `__lazy_modules__`.
    from natgrad_jax.adapters.optuna import Sampler

    if "format" not in attributes:
        runs = {name: _convert_study_search(run) for name, run in attributes["_runs"].items()}
        attributes = {
            "format": FORMAT,
            "method": attributes["_method"],
            "seed": int(attributes["_generator"].integers(2**63)),
            "searches": runs,
        }
    sampler = Sampler.__new__(Sampler)
    sampler.__setstate__(attributes)
    return sampler


def _convert_study_search(run: Any) -> dict[str, Any]:
    batch_indices = {id(batch): index for index, batch in enumerate(run.batches)}
    return {
        "space": run.space,
        "x0": np.asarray(run.search._options.x0),
        "study_start": None,
        "worst_value": run.worst,
        "batches": [(batch.state, batch.free, batch.outcomes) for batch in run.batches],
        "running": {n: (batch_indices[id(batch)], row) for n, (batch, row) in run.running.items()},
    }


def convert_evolve_state(
    count: Any, skipped: Any, value: Any, expected: Any, search: Any, seed: Any
) -> EvolveState:
    if not optax.tree.size(expected):  # there are no parameters
        search = np.zeros(0, np.float32)
    elif not isinstance(search, Mapping) or "inner" in search:
        arrays = _migrate_run({"method": search, "seed": seed, "nit": count})
        keys = [key for key in arrays if key.partition(".")[0] == "method"]
        search = {key.partition(".")[2]: arrays[key] for key in keys}
    return EvolveState(count, skipped, value, expected, search, seed)


def _migrate_run(run: PyTree) -> dict[str, np.ndarray]:
    """The arrays of format 3. The paths of the leaves of `run` are the keys of format 2."""
    entries = {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path({"run": run})
    }
    return migrate_entries(entries)


def _restore_object[T](cls: type[T], attributes: dict[str, Any]) -> T:
    instance = cls.__new__(cls)
    vars(instance).update(attributes)
    return instance
