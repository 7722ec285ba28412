import math
import pickle

import numpy as np
import optuna
import pytest

from natgrad_jax.adapters.optuna import Sampler

optuna.logging.set_verbosity(optuna.logging.ERROR)


def make_study(**options):
    return optuna.create_study(sampler=Sampler(seed=0), **options)


def quadratic(trial):
    return (trial.suggest_float("x", -5, 5) - 2) ** 2 + (trial.suggest_float("y", -5, 5) + 1) ** 2


def test_every_parameter_type_is_optimized():
    def objective(trial):
        return -(
            (trial.suggest_float("x", -5, 5) - 2) ** 2
            + math.log10(trial.suggest_float("rate", 1e-8, 1, log=True) / 1e-6) ** 2
            + (trial.suggest_float("drop", 0.1, 0.9, step=0.2) - 0.7) ** 2
            + (trial.suggest_int("depth", 3, 30, step=3) - 22) ** 2 / 9
            + math.log2(trial.suggest_int("width", 1, 1000, log=True) / 8) ** 2
            + (trial.suggest_categorical("kind", ["a", None, 3, "d"]) is not None)
            + trial.suggest_int("fixed", 4, 4)
        )

    study = make_study(direction="maximize")
    study.optimize(objective, n_trials=900)
    expected = {"x": 2, "rate": 1e-6, "drop": 0.7, "depth": 21, "width": 8, "fixed": 4}
    actual = dict(study.best_params)
    assert actual.pop("kind") is None and actual == pytest.approx(expected, rel=0.03)


def test_search_leaves_failed_and_pruned_regions():
    def objective(trial):
        value = quadratic(trial)
        if trial.params["y"] > 0:
            raise RuntimeError
        if value > 0.5:  # nearly everywhere: only the reported values rank these trials
            trial.report(value, 0)
            raise optuna.TrialPruned
        return value

    study = make_study()
    study.enqueue_trial({"x": -4, "y": -4})
    study.tell(first := study.ask(), quadratic(first))
    study.optimize(objective, n_trials=300, catch=RuntimeError)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED", "FAIL"}
    assert study.best_value < 1e-4


def test_parallel_trials_are_distinct_and_unfinished_ones_do_not_block():
    study = make_study()
    study.optimize(quadratic, n_trials=10)
    assert len({quadratic(study.ask()) for _ in range(15)}) == 15
    study.optimize(quadratic, n_trials=400, n_jobs=2)
    assert study.best_value < 1e-3


def test_pickled_study_resumes_exactly():
    study = make_study()
    study.optimize(quadratic, n_trials=15)
    copy = pickle.loads(pickle.dumps(study))
    for resumed in (study, copy):
        resumed.optimize(quadratic, n_trials=20)
    assert [trial.params for trial in copy.trials] == [trial.params for trial in study.trials]


def test_enqueued_and_conditional_parameters_do_not_bias_search():
    def objective(trial):
        if trial.number % 2:
            trial.suggest_float("sometimes", 0, 1)
        return quadratic(trial)

    study = make_study()
    for _ in range(60):
        study.enqueue_trial({"x": 2.0})  # a value that must not be credited to the proposed x
        study.optimize(objective, n_trials=5)
    assert np.median([trial.value for trial in study.trials[-20:]]) < 1e-3


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="method"):
        Sampler("cma")
    with pytest.raises(ValueError, match="multi-objective"):
        make_study(directions=["minimize"] * 2).ask()


def test_hyperband_brackets_share_one_search():
    def objective(trial):
        value = quadratic(trial)
        for step in range(9):
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = make_study(study_name="hyperband", pruner=optuna.pruners.HyperbandPruner(1, 9))
    study.optimize(objective, n_trials=250)
    assert any(trial.state.name == "PRUNED" for trial in study.trials) and study.best_value < 1e-3


def test_constraint_is_honored_after_infeasible_first_trial():
    def objective(trial):
        value = quadratic(trial)
        trial.set_constraint("x", trial.params["x"] - 1)
        return value

    study = make_study()
    study.enqueue_trial({"x": 4, "y": 0})
    study.optimize(objective, n_trials=400)
    assert study.best_value == pytest.approx(1, abs=0.01)
    assert np.median([trial.params["x"] for trial in study.trials[-30:]]) < 1.1


@pytest.mark.parametrize("is_storage_shared", [False, True])
def test_new_study_with_old_name_starts_new_search(is_storage_shared):
    sampler, storage, params = Sampler(seed=0), optuna.storages.InMemoryStorage(), []
    for _ in range(2):
        storage = storage if is_storage_shared else optuna.storages.InMemoryStorage()
        study = optuna.create_study(study_name="name", sampler=sampler, storage=storage)
        study.optimize(quadratic, n_trials=30)
        params.append([trial.params for trial in study.trials])
        optuna.delete_study(study_name="name", storage=storage)
    assert params[0] == params[1]


def test_pickled_sampler_resumes_on_database(tmp_path):
    expected, options = make_study(), {"study_name": "name", "storage": f"sqlite:///{tmp_path}/db"}
    expected.optimize(quadratic, n_trials=16)
    study = make_study(**options)
    study.optimize(quadratic, n_trials=8)
    resumed = optuna.load_study(sampler=pickle.loads(pickle.dumps(study.sampler)), **options)
    resumed.optimize(quadratic, n_trials=8)
    assert [trial.params for trial in resumed.trials] == [trial.params for trial in expected.trials]
    for opened in (study, resumed):
        opened._storage._backend.engine.dispose()


def test_new_samplers_with_one_seed_repeat_no_trial():
    study = make_study()
    for _ in range(20):
        study.sampler = Sampler(seed=0)
        study.optimize(lambda trial: quadratic(trial) + 0 * sample_conditional(trial), n_trials=5)
    values = [trial.value for trial in study.trials]
    assert len(set(values)) == 100 and min(values) < min(values[:5]) / 2
    assert len({trial.params["conditional"] for trial in study.trials[1::2]}) == 50


def sample_conditional(trial):
    return trial.suggest_float("conditional", 0, 1) if trial.number % 2 else 0
