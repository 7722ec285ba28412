"""The BBOB functions in JAX, on the instances that `ioh` has.

bbobax supplies 22 of them. Its two Gallagher functions draw other peaks than the suite's, and draw
them again at each call, so those are written here.
"""

import functools
import itertools

import bbobax
import ioh
import jax
import jax.numpy as jnp
import numpy as np
from bbobax.problem import BBOBParams
from bbobax.transforms import f_pen, transform_osz

MODULUS = 2**31 - 1
GALLAGHER_SETTINGS = {21: (101, 1000**0.5, 5.0), 22: (21, 1000.0, 4.9)}  # see make_peaks


def sample_uniform(seed, count):
    """BBOB's generator: Park–Miller, with a Bays–Durham shuffle table of 32 entries."""
    stream = list(itertools.accumulate([16807] * (40 + count), _multiply_modulo, initial=seed))[1:]
    table, samples = stream[39:7:-1], []
    last = table[0]
    for value in stream[40:]:
        index = last // (2**26 + 1)
        last, table[index] = table[index], value
        samples.append(last / MODULUS)
    return np.array(samples)


def _multiply_modulo(a, b):
    return a * b % MODULUS


def make_rotation(seed, n):
    radius, angle = sample_uniform(seed, 2 * n * n).reshape(2, n, n)
    q, r = np.linalg.qr((np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)).T)
    return q * np.sign(np.diag(r))


def make_parameters(function, instance, n):
    seed = {4: 3, 18: 17}.get(function, function) + 10_000 * instance
    optimum = np.array(ioh.get_problem(function, instance, n, ioh.ProblemClass.BBOB).optimum.x)
    if function in GALLAGHER_SETTINGS:
        return optimum, *make_peaks(seed, n, *GALLAGHER_SETTINGS[function])
    r, q = make_rotation(seed + 1_000_000, n), make_rotation(seed, n)
    if function in (6, 7, 9, 13, 19, 23, 24):  # the suite's code applies these in the other order
        r, q = q, r
    return BBOBParams(None, optimum, 0.0, r, q, None)


def make_peaks(seed, n, count, first_condition, center_range):
    """The rotation, and the logarithm of each peak as a quadratic about the optimum."""
    heights = np.r_[10, np.linspace(1.1, 9.1, count - 1)]
    conditions = np.r_[
        first_condition, 1000 ** (sample_uniform(seed, count - 1).argsort() / (count - 2))
    ]
    orders = np.array([sample_uniform(seed + 1000 * peak, n).argsort() for peak in range(count)])
    curvatures = conditions[:, None] ** (orders / (n - 1) - 0.5) / (2 * n)
    centers = center_range * (2 * sample_uniform(seed, count * n).reshape(count, n) - 1)
    centers[0] *= 0.8
    r = make_rotation(seed, n)
    centers = (centers - centers[0]) @ r.T
    constant = np.log(heights) - (curvatures * centers**2).sum(axis=1)
    return r, constant, 2 * curvatures * centers, curvatures


def gallagher(params, x):
    optimum, r, constant, slopes, curvatures = params
    z = r @ (x - optimum)
    maximum = jnp.exp(jnp.max(constant + slopes @ z - curvatures @ z**2))
    return transform_osz(10 - maximum) ** 2 + f_pen(x)


def make_error_function(function, instances, n):
    """The map from points (instance, row, n) to f − f* at each."""
    problem = list(bbobax.bbob_suite(num_dims=n).values())[function - 1]

    def compute_error(params, x):
        return problem.evaluate(None, x, params).fitness

    instance_parameters = [make_parameters(function, instance, n) for instance in instances]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *instance_parameters)
    evaluate_rows = jax.vmap(
        gallagher if function in GALLAGHER_SETTINGS else compute_error, (None, 0)
    )
    return functools.partial(jax.vmap(evaluate_rows), stacked)
