import csv

import ioh
import jax
import numpy as np
import pytest

from benchmarks import batch, bbob_jax
from benchmarks.bbob import FUNCTIONS

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def test_quick_option_writes_csv_and_plot(tmp_path):
    batch.main(["--quick", "--output", str(tmp_path)])
    assert (tmp_path / "batch.png").read_bytes().startswith(b"\x89PNG")
    with (tmp_path / "batch.csv").open() as file:
        rows = list(csv.DictReader(file))
    for method in ("cma", "CMA_ES"):
        sphere_scores = [
            float(r["share"]) for r in rows if (r["method"], r["function"]) == (method, "1")
        ]
        assert sphere_scores == sorted(sphere_scores)
        assert sphere_scores[0] < 0.5 < 0.9 < sphere_scores[-1]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_jax_functions_match_ioh(function):
    n, instances = 10, (1, 2)
    problems = [ioh.get_problem(function, i, n, ioh.ProblemClass.BBOB) for i in instances]
    steps = np.geomspace(1e-3, 6, 20)[:, None] * np.random.default_rng(0).standard_normal((20, n))
    points = np.array([problem.optimum.x + steps for problem in problems])
    expected = [
        np.subtract(p(x.tolist()), p.optimum.y) for p, x in zip(problems, points, strict=True)
    ]
    # On the lowest plateau of f7, ioh gives 0 where bbobax keeps a slope that stays under 5e-7.
    atol = 5e-7 if function == 7 else 1e-9
    values = jax.jit(bbob_jax.make_error_function(function, instances, n))(points)
    np.testing.assert_allclose(values, expected, rtol=1e-6, atol=atol)
