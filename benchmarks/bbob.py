"""BBOB problems through `ioh`, scored by the fraction of targets that an optimizer reached."""

import ioh
import numpy as np

FUNCTIONS = range(1, 25)
TARGETS = np.logspace(2, -8, 51)
SIGMA = 2.0


class Problem:
    """Evaluates f − f* at one point or at each row, and appends the values to `errors`."""

    def __init__(self, function: int, instance: int, n: int) -> None:
        self._problem = ioh.get_problem(function, instance, n, ioh.ProblemClass.BBOB)
        self.x0 = np.random.default_rng([function, instance, n]).uniform(-4, 4, n)
        self._optimal_value = self._problem.optimum.y
        self.errors: list[float] = []

    def __call__(self, x: np.ndarray) -> float | np.ndarray:
        error = np.subtract(self._problem(np.asarray(x, float).tolist()), self._optimal_value)
        self.errors += error.ravel().tolist()
        return error if error.ndim else float(error)

    def compute_target_fraction(self, evaluation_count: int) -> float:
        return float(np.mean(np.nanmin(self.errors[:evaluation_count]) <= TARGETS))
