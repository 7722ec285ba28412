import math

import numpy as np
import pytest

import natgrad_jax as ng


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"sigma": 0}, "sigma"),
        ({"sigma": -1}, "sigma"),
        ({"sigma": [1, 0, 1]}, "sigma"),
        ({"sigma": [1, 1]}, "sigma"),
        ({"sigma": np.inf}, "sigma"),
        ({"sigma": 1, "x0": [1e20, 0]}, "sigma"),
        ({"x0": np.zeros(0)}, "x0"),
        ({"x0": [1, np.nan]}, "x0"),
        ({"x0": "start"}, "x0"),
        ({"x0": [1j]}, "x0"),
        ({"max_evals": 3}, "max_evals"),
        ({"max_evals": "many"}, "max_evals"),
        ({"target": np.nan}, "target"),
        ({"steps": 0}, "steps"),
        ({"steps": 1.5}, "steps"),
        ({"key": 0.5}, "key"),
        ({"args": 1.0}, "args"),
        ({"method": ng.cma}, "method"),
        ({"method": "cma"}, "method"),
        ({"restarts": -1}, "restarts"),
    ],
)
def test_invalid_argument_is_named_before_evaluation(options, name):
    def f(x):
        raise AssertionError("f was called")

    with pytest.raises((TypeError, ValueError), match=name):
        ng.minimize(f, **{"x0": np.ones(3)} | options)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x**2, "one real number"),
        (lambda x: None, "one real number"),
        (lambda x: (x.sum(), x), "one real number"),
        (lambda x: 1j * x.sum(), "one real number"),
        (lambda x: np.linalg.norm(x), "ng.external"),
        (lambda x: math.sin(x[0]), "ng.external"),
        (lambda x: x[0] if x[0] > 0 else 0.0, "ng.external"),
    ],
)
def test_invalid_objective_raises_with_remedy(f, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ng.minimize(f, np.ones(3))
