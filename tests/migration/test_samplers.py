"""The Optuna samplers and studies that 0.2.0 pickled resume without x64."""

import pickle

import optuna
import pytest

from tests.migration import cases
from tests.migration.helpers import EXPECTED, list_fixtures, load_fixture

pytestmark = pytest.mark.unoptimized

optuna.logging.set_verbosity(optuna.logging.ERROR)


def stop_when_solved(study, trial):
    if trial.value < 0.01:
        study.stop()


@pytest.mark.parametrize("kind", ["sampler", "study"])
@pytest.mark.parametrize(("stem", "name"), list_fixtures("sampler"))
def test_study_resumes_to_solution(kind, stem, name):
    study, expected = load_fixture(stem.replace("sampler", "study")), EXPECTED[stem]
    if kind == "sampler":  # also stored again, in the current format
        study.sampler = pickle.loads(pickle.dumps(load_fixture(stem)))
    for number, value in expected["running_values"].items():
        study.tell(int(number), value)
    if name != "unused":  # which has no search to continue
        study.optimize(cases.optuna_objective, n_trials=len(expected["next_params"]))
        for trial, params in zip(study.trials[::-1], expected["next_params"][::-1], strict=False):
            assert trial.params == pytest.approx(params)
    study.optimize(cases.optuna_objective, n_trials=1000, callbacks=[stop_when_solved])
    assert study.best_value < 0.01


def test_plain_pickle_error_names_load_pickle():
    with pytest.raises(ValueError, match="load_pickle"):
        pickle.loads((cases.FIXTURE_DIRECTORY / "sampler_unused.pkl").read_bytes())
