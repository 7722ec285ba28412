"""Families that several test modules use, so that they share compiled programs."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import natgrad_jax as ng

TOY = ng.Finite([[0, 0], [0, 1], [1, 0], [2, 1]])
CHAIN = ng.Gaussian(3, [(0, 1), (1, 2)])
CYCLE = ng.Gaussian(4, [(0, 1), (1, 2), (2, 3), (0, 3)])
SPINS = ng.Binary(3, [(0, 1), (0, 1, 2)])


def random_theta(family, rng):
    if not isinstance(family, ng.Gaussian):
        return 0.6 * rng.normal(size=family.dim)
    n = family.n
    coupling = rng.uniform(-1, 1, family.dim - 2 * n) / n
    return np.concatenate([rng.normal(size=n), -rng.uniform(1, 2, n), coupling])


def assert_matches(case, **computed):
    """Compare each named value with the reference value of that name."""
    for name, value in computed.items():
        assert_allclose(value, case[name], rtol=1e-8, atol=1e-10, err_msg=name)


def assert_potentials_match(family, case):
    theta, eta = case["theta"], case["eta"]
    assert_matches(
        case,
        theta=family.to_theta(eta),
        eta=family.to_eta(theta),
        psi=family.log_partition(theta),
        phi=family.negative_entropy(eta),
        fisher_theta=family.fisher(theta),
        fisher_eta=family.fisher(eta, "eta"),
    )


def assert_gradients_match(f, family, case):
    F, theta = ng.relax(f, family), np.array(case["theta"])
    value, vanilla = jax.value_and_grad(F)(theta)
    natural = ng.natural_grad(F, family)(theta)
    assert_matches(case, F=value, vanilla_theta=vanilla, natural_theta=natural)
