"""Write `fixtures/`. This script runs at commit 7c8192b (natgrad_jax 0.2.0), not at later ones.

    git worktree add ../released 7c8192b
    cp -r tests/migration ../released/tests/ && cd ../released
    python -m tests.migration.write_fixtures OUTPUT_DIRECTORY

Under Python 3.11 it writes only the pickles of `cases.PYTHON311_FIXTURES`, to `python311/`.
In `expected.json` a point is a flat list, in the order of the leaves of `x0`.
"""

import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optuna

from natgrad_jax.adapters.optuna import Sampler
from tests.migration import cases

IS_PYTHON311 = sys.version_info[:2] == (3, 11)
RESUMED_TRIAL_COUNT = 20


def write_pickle(path, value):
    """Return the value as it is read back, so that the expected values come from the file."""
    path.with_suffix(".pkl").write_bytes(pickle.dumps(value))
    return pickle.loads(path.with_suffix(".pkl").read_bytes())


def flatten_to_list(tree, batch_axis_count=0):
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    rows = [leaf.reshape(*leaf.shape[:batch_axis_count], -1) for leaf in leaves]
    return np.concatenate(rows, axis=-1).tolist()


def summarize_result(result):
    summary = {
        name: np.asarray(getattr(result, name)).tolist()
        for name in ("fun", "nfev", "nit", "status", "success")
    }
    for name in ("x", "mean"):
        summary[name] = flatten_to_list(getattr(result, name), np.ndim(result.fun))
    if result.history is not None:
        summary["history"] = {
            name: np.asarray(column).tolist() for name, column in result.history._asdict().items()
        }
    return summary


def get_checkpoint_options(path, case):
    if case.is_batched or IS_PYTHON311:
        return {}
    path.with_suffix(".npz").unlink(missing_ok=True)
    return {"checkpoint": path.with_suffix(".npz")}


def write_search_state(path, case):
    transform = jax.vmap if case.is_batched else lambda function: function
    with jax.enable_x64(case.x64):
        search = case.make_search(**get_checkpoint_options(path, case))
        run_generation = transform(lambda state: case.run_generation(search, state))
        seed = np.array(cases.BATCH_SEEDS) if case.is_batched else cases.SEED
        state = transform(search.init)(seed)
        for _ in range(case.generation_count):
            state = run_generation(state)
        state = write_pickle(path, state)
        search = case.make_search()  # without the checkpoint, which the next tell would overwrite
        ask, get_result = transform(search.ask), transform(search.result)
        next_state = run_generation(state)
        return {
            "result": summarize_result(get_result(state)),
            "points": flatten_to_list(ask(state), 1 + case.is_batched),
            "next_result": summarize_result(get_result(next_state)),
            "next_points": flatten_to_list(ask(next_state), 1 + case.is_batched),
        }


def write_result(path, case):
    with jax.enable_x64(case.x64):
        options = get_checkpoint_options(path, case)
        result = write_pickle(path, case.minimize(max_evals=cases.RESULT_MAX_EVALS, **options))
        expected = {"result": summarize_result(result)}
        if not case.is_batched:
            resumed = case.minimize(max_evals=2 * cases.RESULT_MAX_EVALS, state=result.state)
            expected["resumed_to_twice_max_evals"] = summarize_result(resumed)
        return expected


def write_sampler(path, case):
    sampler = Sampler(case.make_method(), seed=cases.SEED)
    study = optuna.create_study(study_name="fixture", sampler=sampler)
    study.optimize(cases.optuna_objective, n_trials=case.complete_count)
    running_trials = [study.ask() for _ in range(case.running_count)]
    running_values = {trial.number: cases.optuna_objective(trial) for trial in running_trials}
    write_pickle(path, sampler)
    # Without x64, 0.2.0 unpickles the float64 search state as float32 and cannot resume.
    with jax.enable_x64(True):
        study = write_pickle(path.with_name(path.name.replace("sampler", "study")), study)
    for number, value in running_values.items():
        study.tell(number, value)
    study.optimize(cases.optuna_objective, n_trials=RESUMED_TRIAL_COUNT)
    return {
        "running_values": running_values,
        "next_params": [trial.params for trial in study.trials[-RESUMED_TRIAL_COUNT:]],
    }


def write_evolve_state(path, make_optimizer):
    optimizer, parameters = make_optimizer(), cases.make_evolve_parameters()
    state = optimizer.init(parameters)
    for _ in range(cases.GENERATION_COUNT):
        state, parameters = cases.run_evolve_step(optimizer, state, parameters)
    state = write_pickle(path, state)
    if not IS_PYTHON311:
        from flax import serialization

        path.with_suffix(".msgpack").write_bytes(serialization.to_bytes(state))
    return {
        "parameters": flatten_to_list(parameters),
        "next_parameters": flatten_to_list(cases.run_evolve_step(optimizer, state, parameters)[1]),
    }


def write_objects(output_directory):
    (output_directory / "objects.pkl").write_bytes(pickle.dumps(cases.make_objects()))
    state = pickle.loads((output_directory / "evolve_cma.pkl").read_bytes())
    (output_directory / "protocol0.pkl").write_bytes(pickle.dumps(state, 0))


def main(output_directory):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if IS_PYTHON311:
        output_directory /= "python311"
    output_directory.mkdir(parents=True, exist_ok=True)
    expected = {}
    for prefix, write, named_cases in [
        ("sampler", write_sampler, cases.OPTUNA_CASES),
        ("evolve", write_evolve_state, cases.EVOLVE_CASES),
        ("result", write_result, cases.RESULT_CASES),
        ("state", write_search_state, cases.SEARCH_CASES),
    ]:
        for name, case in named_cases.items():
            stem = f"{prefix}_{name}"
            if not IS_PYTHON311 or stem in cases.PYTHON311_FIXTURES:
                print(stem, flush=True)
                expected[stem] = write(output_directory / stem, case)
    if not IS_PYTHON311:
        write_objects(output_directory)
    lines = [f"{json.dumps(stem)}: {json.dumps(values)}" for stem, values in expected.items()]
    (output_directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
