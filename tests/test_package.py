import subprocess
import sys

WITHOUT_EXTRAS = """
import sys, jax, optax
sys.modules.update(dict.fromkeys(["matplotlib", "optuna", "sympy"]))  # as if not installed
settings = dict(jax.config.values)
import natgrad_jax as ng
assert all(jax.config.values[name] == value for name, value in settings.items())
assert not {"diffrax", "equinox", "scipy.optimize", "tqdm"} & set(sys.modules)
assert ng.minimize(lambda x: ((x - 1) ** 2).sum(), [0, 0]).success

for extra, use in {
    "plot": "from natgrad_jax import plot; plot.polytope(ng.Finite([[0, 0], [0, 1], [1, 0]]))",
    "optuna": "import natgrad_jax.adapters.optuna",
    "toric": "from natgrad_jax import toric; toric.invariants([[0], [1], [2]])",
}.items():
    try:
        exec(use)
    except ImportError as error:
        assert f"natgrad_jax[{extra}]" in str(error), error
    else:
        raise AssertionError(extra)
"""


def test_import_is_lazy_changes_no_setting_and_names_missing_extras():
    run = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
