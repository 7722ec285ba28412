"""Objectives and methods that many tests share, so that they share compiled programs too."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import natgrad_jax as ng

# Each value takes the number of variables that are not categorical.
GAUSSIAN_METHODS = {
    "cma": lambda n: ng.cma(),
    "diagonal": lambda n: ng.cma("diagonal"),
    "xnes": lambda n: ng.xnes(),
    "snes": lambda n: ng.snes(),
    "sr": lambda n: ng.sr(ng.Gaussian(n)),
}
CONTINUOUS_METHODS = GAUSSIAN_METHODS | {
    "low_rank": lambda n: ng.cma("low_rank"),
    "graph_regression": lambda n: ng.regression(ng.Gaussian(n, [(0, 1)])),
    "graph_sr": lambda n: ng.sr(ng.Gaussian(n, [(0, 1)])),
    "regression": lambda n: ng.regression(),
    "pathwise": lambda n: ng.pathwise(),
}

GAMMA_FAMILY = ng.ExponentialFamily(
    statistics=lambda x: jnp.stack([jnp.log(x), x]),
    log_partition=lambda theta: gammaln(theta[0] + 1) - (theta[0] + 1) * jnp.log(-theta[1]),
    sample=lambda key, theta, shape: jax.random.gamma(key, theta[0] + 1, shape) / -theta[1],
    domain=lambda theta: theta[0] > -1,
    dim=2,
)
# Methods whose family determines the support of x, each with its x0. The support contains 1.
FIXED_SUPPORT_METHODS = {
    "independent_sr": (ng.sr(ng.Binary(6)), -np.ones(6)),
    "enumerated_sr": (ng.sr(ng.Binary(4, [(0, 1)])), -np.ones(4)),
    "gibbs_sr": (ng.sr(ng.Binary(13, [(0, 1)])), -np.ones(13)),
    "finite_sr": (ng.sr(ng.Finite(np.eye(5)[:, 1:])), np.array([3])),
    "generic_sr": (ng.sr(GAMMA_FAMILY), np.array([3.0])),
    "binary_regression": (ng.regression(ng.Binary(6, [(0, 1)])), -np.ones(6)),
}


def sphere(x):
    return (x**2).sum()


def quadratic(x, center, units, height, left_offset):
    """`left_offset` is added where x[0] < 0."""
    return height * (((x - center) / units) ** 2).sum() + jnp.where(x[0] < 0, left_offset, 0)


def make_quadratic_args(center=1.0, units=1.0, height=1.0, left_offset=0.0, dtype=np.float64):
    center, units = (np.full(3, value, dtype) for value in (center, units))
    return center, units, dtype(height), dtype(left_offset)


def ellipsoid(x, matrix):
    return (jnp.matmul(x, matrix, precision="highest") ** 2).sum()


def make_ellipsoid_matrix(n, condition, rotated=True):
    rotation = np.linalg.qr(np.random.default_rng(n).standard_normal((n, n)))[0]
    return (rotation if rotated else np.eye(n)) * condition ** np.linspace(0, 0.5, n)


def is_all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def assert_identical(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)
