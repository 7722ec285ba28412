"""Format 3, as literals. Once it is released, a change to them needs a new format number."""

import io
import pickle

import jax
import optuna
import pytest

import natgrad_jax as ng
from natgrad_jax.adapters.optuna import Sampler
from natgrad_jax.search.checkpoint.format import FORMAT, METHOD_KEYS
from natgrad_jax.search.checkpoint.packed import decode_setting, encode_setting
from tests.migration import cases
from tests.migration.helpers import load_fixture
from tests.problems import assert_identical

pytestmark = pytest.mark.unoptimized


def join_keys(prefix, keys):
    return " ".join(f"{prefix}.{key}" for key in keys.split()) + " "


COMMON_KEYS = (
    "generation seed fingerprint "
    + join_keys("incumbent", "x value violation constraints")
    + join_keys("termination", "status has_varied converged_count reference_value records age")
    + join_keys("termination", "equal_value_count stagnation_count")
    + join_keys("termination", "tolerance_count tolerance_point tolerance_value")
    + join_keys("run", "phase status start_generation batches sigma_ratio scale_ratio event")
    + join_keys("run", "initial_range run_range last_values.best last_values.worst")
    + join_keys("run.previous_best", "x value violation constraints")
    + join_keys("restart", "count small_run_budget")
    + join_keys("restart.progress", "age dominated_count reference_range reference_age")
    + join_keys("probes", "scale rises")
    + join_keys("confirmation", "attempt_count tolerance is_narrow scale_factor")
)
FEATURE_KEYS = {
    "bounds": "",
    "constraints": "constraints.multipliers constraints.penalties",
    "integer": "",
    "categorical": "probabilities",
    "restarts": "",
    "noisy": join_keys("noise", "step_fraction variance squared_weight"),
}
GAUSSIAN, CMA, TRIALS = "mean factor", "mean factor p_c p_sigma", "step length step_size sigma"
METHOD_STATE_KEYS = {  # below `method`; None where that key itself is the only array
    "cma": CMA,
    "diagonal": CMA,
    "low_rank": "mean factor.diagonal factor.rows p_c p_sigma",
    "xnes": GAUSSIAN,
    "snes": GAUSSIAN,
    "sr": GAUSSIAN,
    "graph_sr": "mean scale precision",
    "regression": (
        join_keys("cma", CMA)
        + join_keys("pool", "z is_evaluated values predictions batch step_fraction")
        + join_keys("warp", "best unit power")
        + "points values error long_term_error is_started is_stationary"
    ),
    "graph_regression": (
        join_keys("cma", CMA)
        + join_keys("trials", TRIALS)
        + join_keys("shape", "precision.diagonal precision.edges factor correlations")
        + join_keys("model", "gradient hessian.diagonal hessian.edges")
        + "scale error poor_fit_count failure_count points values"
    ),
    "pathwise": join_keys("cma", CMA) + join_keys("trials", TRIALS) + "z",
    "cross_entropy": GAUSSIAN,
    "sr_independent": None,
    "sr_enumerated": None,
    "sr_finite": None,
    "sr_gibbs": "theta slope chains",
    "sr_generic": "0 1",
    "binary_regression": join_keys("fit", "gram cross slope error value_range") + "theta chains",
    "all_categorical": GAUSSIAN,
}


def list_keys(name):
    search = cases.SEARCH_CASES[name].make_search()
    return sorted(jax.eval_shape(lambda seed: search.init(seed).to_arrays(), 0))


@pytest.mark.parametrize("name", [*METHOD_STATE_KEYS, *FEATURE_KEYS, "all_features"])
def test_state_keys_equal_table(name):
    method_keys = METHOD_STATE_KEYS.get(name, CMA)
    expected = [COMMON_KEYS, join_keys("method", method_keys) if method_keys else "method"]
    expected += [FEATURE_KEYS[feature] for feature in cases.SEARCH_CASES[name].options]
    assert FORMAT == 3 and list_keys(name) == sorted(" ".join(expected).split())


def test_table_covers_every_method():
    covered = {type(cases.SEARCH_CASES[name].make_method()) for name in METHOD_STATE_KEYS}
    assert {METHOD_KEYS[cls][0] for cls in METHOD_KEYS.keys() - covered} == {"none"}


def list_library_names(value):
    """The names in JAX and in this package that the pickle of `value` refers to."""
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if name.startswith(("jax", "natgrad_jax"))}


LOAD_STATE = "natgrad_jax.search.checkpoint.packed.load_state"


@pytest.mark.parametrize("name", ["history", "features", "batch"])
def test_pickled_result_refers_only_to_loaders(name):
    result = load_fixture(f"result_{name}")
    with jax.enable_x64(True):
        result = jax.device_put(result)
    assert list_library_names(result) == {LOAD_STATE, "natgrad_jax.search.result.load_result"}
    assert_identical(pickle.loads(pickle.dumps(result)), jax.device_get(result))


def test_pickled_study_refers_only_to_sampler_and_loader():
    study = load_fixture("study_running")
    assert list_library_names(study) == {LOAD_STATE, "natgrad_jax.adapters.optuna.Sampler"}
    study = optuna.create_study(sampler=Sampler(ng.regression(ng.Gaussian(3, [(0, 1)]))))
    assert list_library_names(study) == {"natgrad_jax.adapters.optuna.Sampler"}


def test_builtin_methods_are_encoded_without_classes():
    for name, method in cases.make_methods().items():
        if name not in ("cross_entropy", "schedule", "user_family"):
            assert decode_setting(encode_setting(method)) == method
            assert not list_library_names(encode_setting(method))


def test_newer_pickle_raises_with_upgrade_message():
    result = load_fixture("result_compiled")
    for value in (result, result.state):
        load, (_, *args) = value.__reduce__()
        with pytest.raises(ValueError, match=f"format {FORMAT + 1}.*upgrade"):
            load(FORMAT + 1, *args)
    with pytest.raises(ValueError, match="upgrade"):
        Sampler().__setstate__({"format": FORMAT + 1})
