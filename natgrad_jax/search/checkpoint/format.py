"""Format 3: the key of each array of a state, and the name of each method and setting.

These literals are the stored format. They are matched to fields by position, so renaming a class or
a field changes nothing here. Adding, removing or reordering a field needs a new `FORMAT` and a
migration. A user's own classes are stored under their own names.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from natgrad_jax._core.types import PyTree
from natgrad_jax.methods import covariance, gaussian, nes, trials
from natgrad_jax.methods.base import Method
from natgrad_jax.methods.cma import CMA, CMAState
from natgrad_jax.methods.pathwise import Pathwise, PathwiseState
from natgrad_jax.methods.regression import binary, full, graph, graph_cholesky, graph_fit, surrogate
from natgrad_jax.methods.sr import discrete, generic, gibbs
from natgrad_jax.methods.sr import gaussian as sr_gaussian
from natgrad_jax.search import (
    confirmation,
    constraints,
    incumbent,
    noise,
    probing,
    restarts,
    runs,
    state,
    termination,
)
from natgrad_jax.search.encodings.categorical import EmptyMethod

FORMAT = 3
PENDING_PREFIX = "pending."  # of the optional arrays of an interrupted generation

STATE_KEYS: dict[type, str] = {
    state.SearchState: (
        "method probabilities constraints noise incumbent termination run restart probes "
        "confirmation fingerprint seed generation"
    ),
    constraints.Lagrangian: "multipliers penalties",
    noise.NoiseState: "step_fraction variance squared_weight",
    incumbent.Incumbent: "x value violation constraints",
    termination.TerminationState: (
        "status has_varied converged_count reference_value equal_value_count records age "
        "stagnation_count tolerance_count tolerance_point tolerance_value"
    ),
    runs.RunState: (
        "phase status start_generation batches previous_best sigma_ratio scale_ratio initial_range "
        "run_range last_values event"
    ),
    termination.ValueSummary: "best worst",
    probing.ProbeState: "scale rises",
    confirmation.ConfirmationState: "attempt_count tolerance is_narrow scale_factor",
    restarts.RestartState: "count progress small_run_budget",
    restarts.RunProgress: "age dominated_count reference_range reference_age",
    gaussian.GaussianState: "mean factor",
    covariance.LowRankFactor: "diagonal rows",
    CMAState: "mean factor p_c p_sigma",
    sr_gaussian.SubmodelState: "mean scale precision",
    gibbs.GibbsState: "theta slope chains",
    trials.Trials: "step length step_size sigma",
    PathwiseState: "cma trials z",
    full.RegressionState: (
        "cma points values pool warp error long_term_error is_started is_stationary"
    ),
    full.Pool: "z is_evaluated values predictions batch step_fraction",
    surrogate.Warp: "best unit power",
    binary.BinaryState: "theta chains fit",
    binary.Fit: "gram cross slope error value_range",
    graph.GraphState: (
        "cma trials scale shape model error poor_fit_count failure_count points values"
    ),
    graph.Shape: "precision factor correlations",
    graph_fit.Quadratic: "gradient hessian",
    graph_cholesky.Symmetric: "diagonal edges",
}

_GAUSSIAN, _SR = "popsize diagonal mirrored", "family chart popsize weights learning_rate"

METHOD_KEYS: dict[type, tuple[str, str]] = {
    CMA: ("cma", f"{_GAUSSIAN} mean_rate sigma_rate rank_one_rate rank_mu_rate low_rank"),
    nes.NES: ("nes", f"{_GAUSSIAN} mean_rate sigma_rate shape_rate"),
    Pathwise: ("pathwise", "cma popsize shape_rate"),
    generic.GenericSR: ("generic_sr", _SR),
    sr_gaussian.GaussianSR: ("gaussian_sr", f"{_GAUSSIAN} family chart weights learning_rate"),
    sr_gaussian.SubmodelSR: ("submodel_sr", _SR),
    discrete.EnumeratedSR: ("enumerated_sr", _SR),
    discrete.IndependentSR: ("independent_sr", _SR),
    gibbs.GibbsSR: ("gibbs_sr", _SR),
    full.Regression: ("regression", "popsize n cma learning_rate"),
    graph.GraphRegression: ("graph_regression", "cma popsize family learning_rate"),
    binary.BinaryRegression: ("binary_regression", _SR),
    EmptyMethod: ("none", _GAUSSIAN),
}


def get_settings(method: Method) -> tuple[str, dict[str, Any]]:
    """The stored name of `method`, and its settings by their stored names."""
    fields = [field.name for field in dataclasses.fields(method)]  # type: ignore[arg-type]
    name, keys = METHOD_KEYS.get(type(method), (type(method).__name__, " ".join(fields)))
    return name, {key: getattr(method, f) for key, f in zip(keys.split(), fields, strict=True)}


def flatten_state(tree: PyTree) -> dict[str, Any]:
    """The arrays of a state by their keys, such as `incumbent.x`."""
    return dict(zip(_list_keys(tree, ()), jax.tree.leaves(tree), strict=True))


def unflatten_state(arrays: Mapping[str, Any], template: PyTree) -> PyTree:
    """Invert `flatten_state`. Raise `ValueError` unless the arrays are like those of `template`."""
    expected = flatten_state(template)
    stored = {key for key in arrays if not key.startswith(PENDING_PREFIX)}
    for key in sorted(expected.keys() | stored):
        found, needed = _describe_array(arrays.get(key)), _describe_array(expected.get(key))
        if found != needed:
            raise ValueError(
                "state comes from a search with another size, precision, method or features: "
                f"{key} is {found} there, and {needed} here"
            )
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[key] for key in expected])


def _list_keys(node: PyTree, prefix: tuple[str, ...]) -> Iterator[str]:
    if type(node) in STATE_KEYS:
        for key, child in zip(STATE_KEYS[type(node)].split(), node, strict=True):
            yield from _list_keys(child, (*prefix, key))
    else:
        for path, _ in jax.tree.leaves_with_path(node):
            yield ".".join([*prefix, *(jax.tree_util.keystr((p,), simple=True) for p in path)])


def _describe_array(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
