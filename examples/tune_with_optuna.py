"""Tune a support-vector classifier of wines, with natgrad_jax as Optuna's sampler."""

import optuna
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from natgrad_jax.adapters.optuna import Sampler

features, labels = load_wine(return_X_y=True)


def compute_accuracy(trial):
    classifier = SVC(
        C=trial.suggest_float("C", 1e-3, 1e3, log=True),
        gamma=trial.suggest_float("gamma", 1e-4, 10, log=True),
        degree=trial.suggest_int("degree", 2, 4),
        kernel=trial.suggest_categorical("kernel", ["rbf", "poly", "sigmoid"]),
    )
    return cross_val_score(make_pipeline(StandardScaler(), classifier), features, labels).mean()


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(direction="maximize", sampler=Sampler())
study.optimize(compute_accuracy, n_trials=60)

print(f"Accuracy {study.best_value:.3f} with {study.best_params}")
assert study.best_value > 0.98
