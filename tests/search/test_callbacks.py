import jax
import numpy as np
import pytest

from tests.problems import (
    assert_identical,
)
from tests.search.helpers import minimize_quadratic

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def test_history_has_one_row_per_generation():
    result = minimize_quadratic(history=True, steps=300)
    history = result.history
    assert history.nit.tolist() == list(range(1, 301)) and history.nfev[-1] == result.nfev
    assert (np.diff(history.fun) <= 0).all() and history.fun[-1] == result.fun
    assert_identical(history.mean[-1], result.mean)
    assert history.scale.shape == (300, 3) and (history.scale[-1] < 1e-9 * history.scale[0]).all()

    unrolled = jax.jit(lambda: minimize_quadratic(history=True, steps=25))().history
    np.testing.assert_allclose(unrolled.mean, history.mean[:25], rtol=1e-9)
    preallocated = jax.jit(lambda: minimize_quadratic(history=True, max_evals=7 * 25))().history
    np.testing.assert_allclose(preallocated.mean[:25], history.mean[:25], rtol=1e-9)
    assert (preallocated.nit[25:] == 25).all()


def test_progress_prints_one_bar_for_run_or_batch(capsys):
    for key in (0, range(3)):
        result = minimize_quadratic(max_evals=70, progress=True, key=key)
        jax.effects_barrier()
        output = capsys.readouterr().err
        assert output.count("\n") == 1
        assert "10/10" in output and f"best={result.fun.min():.8g}" in output
