"""Access to the fixtures, and comparison with what 0.2.0 computed from them."""

import json
import shutil

import jax
import numpy as np

from natgrad_jax.migration import load_pickle
from tests.migration.cases import FIXTURE_DIRECTORY

EXPECTED = {
    prefix + stem: values
    for prefix in ("", "python311/")
    for stem, values in json.loads(
        (FIXTURE_DIRECTORY / f"{prefix}expected.json").read_text()
    ).items()
}
TOLERANCE = 1e-4  # of f, above its minimum


def list_fixtures(kind):
    """The stems of the pickles of one kind, with the name of the case of each."""
    paths = sorted(FIXTURE_DIRECTORY.rglob(f"{kind}_*.pkl"))
    stems = [path.relative_to(FIXTURE_DIRECTORY).with_suffix("").as_posix() for path in paths]
    return [(stem, stem.partition(f"{kind}_")[2]) for stem in stems]


def load_fixture(stem):
    return load_pickle(FIXTURE_DIRECTORY / f"{stem}.pkl")


def copy_checkpoint(stem, directory):
    return shutil.copy(FIXTURE_DIRECTORY / f"{stem}.npz", directory)


def flatten_points(tree, batch_axis_count=0):
    leaves = map(np.asarray, jax.tree.leaves(tree))
    return np.concatenate([a.reshape(*a.shape[:batch_axis_count], -1) for a in leaves], axis=-1)


def assert_result_matches(result, expected, rtol=1e-6):
    for name in ("fun", "nfev", "nit"):
        np.testing.assert_allclose(getattr(result, name), expected[name], rtol, err_msg=name)
    for name in ("x", "mean"):
        actual = flatten_points(getattr(result, name), np.ndim(result.fun))
        np.testing.assert_allclose(actual, expected[name], rtol, rtol, err_msg=name)


def assert_checkpoint_is_migrated(stem, state):
    """Each array of the old file is in the state, with its dtype."""
    arrays = jax.device_get(state).to_arrays().values()
    with np.load(FIXTURE_DIRECTORY / f"{stem}.npz") as file:
        for key, old in file.items():
            # The status of an earlier run is withdrawn, because that run was never confirmed.
            if key.startswith("run/") and key != "run/method/own/status":
                assert any(a.dtype == old.dtype and np.array_equal(a, old) for a in arrays), key


def run_until_solved(search, state, run_generation, optimum, tolerance=TOLERANCE):
    """Return the first result that is within `tolerance` of `optimum`."""
    for _ in range(60):
        for _ in range(10):
            state = run_generation(state)
        result = search.result(state)
        if np.all(np.abs(result.fun - optimum) < tolerance):
            return result
    raise AssertionError(f"fun={result.fun} after nit={result.nit}, expected {optimum}")
