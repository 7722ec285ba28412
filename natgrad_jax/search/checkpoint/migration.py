"""Formats 1 and 2, which releases 0.1.0 and 0.2.0 wrote.

Their keys are paths through a chain of wrappers, each with the fields `inner` and `own`. They
identify a problem by digests of the names of those releases' classes and fields, which are repeated
here as literals.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from natgrad_jax._core.keys import Seed
from natgrad_jax._core.types import PyTree
from natgrad_jax.methods.base import Method
from natgrad_jax.search.checkpoint.format import get_settings
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.runs import Phase

# A wrapper is recognised by a key of its own state. For each: the new keys of its arrays.
_WRAPPER_KEYS = {
    "runs": {
        "runs": "restart.count",
        "answer/x": "run.previous_best.x",
        "answer/value": "run.previous_best.value",
        "answer/violation": "run.previous_best.violation",
        "status": "run.status",
        "course/age": "restart.progress.age",
        "course/behind": "restart.progress.dominated_count",
        "course/span": "restart.progress.reference_range",
        "course/since": "restart.progress.reference_age",
        "credit": "restart.small_run_budget",
        "scouting": "restart.is_small_run",
    },
    "multipliers": {"multipliers": "constraints.multipliers", "penalties": "constraints.penalties"},
    "share": {
        "share": "noise.step_fraction",
        "answer/x": "incumbent.x",
        "answer/value": "incumbent.value",
        "answer/violation": "incumbent.violation",
    },
    "x": {"x": "incumbent.x", "value": "incumbent.value", "violation": "incumbent.violation"},
    "varied": {
        "status": "termination.status",
        "varied": "termination.has_varied",
        "tight": "termination.converged_count",
        "level": "termination.reference_value",
        "steady": "termination.equal_value_count",
        "records": "termination.records",
        "age": "termination.age",
        "idle": "termination.stagnation_count",
    },
    "": {"": "probabilities"},
}
_METHOD_KEYS = {
    "path": "p_c",
    "sigma_path": "p_sigma",
    "size": "step_size",
    "gaussian": "cma",
    "lasting_error": "long_term_error",
    "started": "is_started",
    "stationary": "is_stationary",
    "seen": "is_evaluated",
    "share": "step_fraction",
    "misfit": "error",
    "spread": "value_range",
    "doubt": "poor_fit_count",
    "failures": "failure_count",
}
CLASS_NAMES = {
    "cma": "CMA",
    "nes": "NES",
    "pathwise": "Pathwise",
    "generic_sr": "GenericSR",
    "gaussian_sr": "GaussianSR",
    "submodel_sr": "SubmodelSR",
    "enumerated_sr": "EnumeratedSR",
    "independent_sr": "IndependentSR",
    "gibbs_sr": "GibbsSR",
    "regression": "Regression",
    "graph_regression": "GraphRegression",
    "binary_regression": "BinaryRegression",
    "none": "NoVariables",
}


def migrate_entries(entries: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The `run/…` and `history/…` entries of format 1 or 2, in format 3. They may be batched."""
    arrays = {key.replace("/", "."): a for key, a in entries.items() if key.startswith("history/")}
    arrays |= {"seed": entries["run/seed"], "generation": entries["run/nit"]}
    remaining = _select_subtree(entries, "run/method")
    while remaining and all(key.partition("/")[0] in ("inner", "own") for key in remaining):
        own, remaining = _select_subtree(remaining, "own"), _select_subtree(remaining, "inner")
        new_keys = next((keys for marker, keys in _WRAPPER_KEYS.items() if marker in own), {})
        arrays |= {new_keys[key]: array for key, array in own.items()}
    is_builtin = bool(remaining.keys() & {"sigma_path", "cma/mean", "gaussian/mean", "fit/gram"})
    for key, array in remaining.items():
        parts = [_METHOD_KEYS.get(p, p) if is_builtin else p for p in key.split("/") if p]
        arrays[".".join(["method", *parts])] = array

    if "method.is_started" in arrays:  # format 1 lacks this
        arrays.setdefault("method.long_term_error", np.full_like(arrays["incumbent.value"], 0.5))
    return _add_missing_arrays(arrays)


def _add_missing_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The run continues as one after a restart. If it had converged, it is now confirmed."""
    x, zero = arrays["incumbent.x"], np.zeros_like(arrays["incumbent.value"])
    integer_zero, invalid = np.zeros_like(arrays["generation"]), zero + np.finfo(zero.dtype).max
    unknown_constraints = np.nan * arrays.get("constraints.multipliers", x[..., :0])
    doublings = np.minimum(arrays.get("restart.count", integer_zero), 9)
    is_small_run = arrays.pop("restart.is_small_run", zero) > 0
    zeros = (
        "restart.progress.age restart.progress.dominated_count restart.progress.reference_age "
        "restart.small_run_budget termination.tolerance_count termination.tolerance_value "
        "confirmation.tolerance confirmation.is_narrow run.last_values.best run.last_values.worst"
    )
    ones = "run.initial_range run.run_range confirmation.scale_factor"
    integer_zeros = "restart.count run.start_generation run.event confirmation.attempt_count"
    defaults = {
        **dict.fromkeys(zeros.split(), zero),
        **dict.fromkeys(ones.split(), zero + 1),
        **dict.fromkeys(integer_zeros.split(), integer_zero),
        **dict.fromkeys(["run.sigma_ratio", "run.scale_ratio"], np.ones_like(x)),
        **dict.fromkeys(["termination.tolerance_point", "probes.scale"], np.zeros_like(x)),
        "incumbent.constraints": unknown_constraints,
        "run.previous_best.constraints": unknown_constraints,
        "run.previous_best.x": x,
        "run.previous_best.value": invalid,
        "run.previous_best.violation": invalid,
        "run.phase": np.full_like(integer_zero, Phase.RESTART),
        "run.batches": np.where(is_small_run, 1, 2**doublings).astype(zero.dtype),
        "restart.progress.reference_range": invalid,
        "probes.rises": np.zeros((*zero.shape, 2), zero.dtype),
        "fingerprint": np.zeros((*zero.shape, 5), np.int32),
    }
    if "noise.step_fraction" in arrays:
        defaults |= {"noise.variance": zero, "noise.squared_weight": zero + 1}
        # The variance is yet to be measured.
        defaults["run.start_generation"] = arrays["generation"]
    arrays = defaults | arrays | {"run.status": integer_zero}
    return {key: np.asarray(array) for key, array in arrays.items()}


def _select_subtree(entries: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    keys = [key for key in entries if f"{key}/".startswith(f"{prefix}/")]
    return {key[len(prefix) + 1 :]: entries[key] for key in keys}


def compute_digest(tree: PyTree) -> str:
    """Of the numbers and the text in `tree`."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | str):
            array = np.asarray(leaf)
            if array.dtype.kind in "biuf":
                array = array.astype(np.float64)
            if not array.dtype.hasobject:
                digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()


def find_difference(
    entries: Mapping[str, np.ndarray], config: SearchConfig, seed: Seed, args: tuple
) -> str | None:
    """The first argument whose digest differs from the saved one."""
    if config.has_default_sigma:  # which followed even the widest bounds
        low, high = config.get_box()
        with np.errstate(over="ignore"):
            sigma = np.where(np.isfinite(high - low) & (high > low), (high - low) / 4, config.sigma)
        encodings, box = config.encodings, config.encodings.box
        box = box and box.replace(sigma=encodings.select_numeric(sigma))  # type: ignore[arg-type]
        config = config.replace(sigma=sigma, encodings=encodings._replace(box=box))
    parts = {
        "x0": config.x0,
        "sigma": config.sigma,
        "key": np.asarray(seed).astype(np.int32),
        "args": args,
        "direction": config.sign,
        "precision": str(config.layout.dtype),
        "method or features": _list_settings(config, "run/method/own/runs" in entries),
    }
    for name, part in parts.items():
        if str(entries.get(f"problem/{name}")) != compute_digest(part):
            return f"{name} (formats 1 and 2 store only a digest of it)"
    return None


def _list_settings(config: SearchConfig, has_restarts: bool) -> list:
    """The class names from the outermost wrapper inwards, then their fields in reverse."""
    (box, integer, categorical), sigma, discrete = (
        config.encodings,
        config.sigma,
        config.discrete_mask,
    )
    settings = _list_method_settings(config.method)

    def wrap(name: str, **fields: Any) -> list:
        return [name, *settings, *(item for item in fields.items() if item[1] is not None)]

    if box is not None:
        settings = wrap("Bounded", low=box.low, high=box.high, sigma=box.sigma)
    if integer is not None:
        chance = integer.mutation_probability
        settings = wrap(
            "Rounded", mask=integer.mask, low=integer.low, high=integer.high, chance=chance
        )
    if categorical is not None:
        settings = wrap("Labelled", counts=categorical.counts, chance=categorical.min_probability)
    settings = wrap(
        "Stopping",
        sigma=np.where(discrete, np.inf, sigma),
        expects_progress=not config.noisy,
        neighbours=config.neighbour_count,
    )
    settings = wrap("Noisy", sigma=sigma) if config.noisy else wrap("Best")
    if config.constraint_count:
        mask = discrete if discrete.any() else None
        settings = wrap("Constrained", discrete=mask, count=config.constraint_count)
    if has_restarts:
        is_numeric = np.equal(categorical.counts if categorical else 0 * discrete, 0)
        roams, (low, high) = is_numeric & config.method.starts_anywhere, config.get_box()
        settings = wrap("Restarted", x0=config.x0, sigma=sigma, low=low, high=high, roams=roams)
    return settings


def _list_method_settings(method: Method) -> list:
    name, fields = get_settings(method)
    is_low_rank = name == "cma" and fields.pop("low_rank")
    settings: list = ["LowRankCMA" if is_low_rank else CLASS_NAMES.get(name, name)]
    for key, value in fields.items():
        if isinstance(value, Method):
            settings += _list_method_settings(value)
        elif value is not None:
            settings += [key, value]
    return settings
