import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized


def make_chain(n):
    return tuple(itertools.pairwise(range(n)))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.parametrize(("n", "edge_count"), [(1, 0), (2, 1), (7, 21), (50, 0), (300, 300)])
def test_random_graph_is_found_and_evaluations_are_counted(n, edge_count):
    rng, points = np.random.default_rng(n), []
    pairs = np.transpose(np.triu_indices(n, 1))
    pairs = pairs[np.sort(rng.permutation(len(pairs))[:edge_count])]
    weights = 10 ** rng.uniform(-3, 3, edge_count)

    def f(x):
        points.append(x)
        return weights @ np.cos(x[pairs[:, 0]] - x[pairs[:, 1]]) + np.exp(x).sum()

    edges = ng.find_edges(ng.external(f), np.ones(n), 0.5)
    assert ng.Gaussian(n, edges).edges == edges == tuple(map(tuple, pairs))
    assert edges.nfev == len(points) < 40 + 20 * n
    assert np.abs(np.array(points) - 1).max() <= 0.5
    assert pickle.loads(pickle.dumps(edges)).nfev == edges.nfev


@pytest.mark.float64
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("factor", [1e-30, 1, 1e30])
def test_chain_takes_linear_evaluations_at_any_scale(dtype, factor):
    edges = ng.find_edges(scaled_rosenbrock, np.zeros(64, dtype), 1, args=(factor,))
    assert edges == make_chain(64)
    assert edges.nfev < 7 * 64


def scaled_rosenbrock(x, factor):
    return factor * rosenbrock(x)


def test_pytree_is_indexed_by_leaf_and_ternary_term_is_triangle():
    def f(x):
        return x["a"] * x["b"][0, 1] * x["b"][1, 1] + jnp.sum(x["b"] ** 2)

    x0, sigma = {"a": 0.0, "b": np.zeros((2, 2))}, {"a": 1e-3, "b": 10.0}
    assert ng.find_edges(f, x0, sigma, jax.random.key(1)) == ((0, 2), (0, 4), (2, 4))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: rosenbrock(x.astype(np.float32)),
        lambda x: (rosenbrock(x) + 1e9) - 1e9,
        lambda x: round(rosenbrock(x), 3),
    ],
    ids=["single precision inside", "cancellation", "printed to three decimals"],
)
def test_rounding_inside_f_adds_no_edges(f):
    with ThreadPoolExecutor(1) as pool:
        assert ng.find_edges(ng.external(f, pool.map), np.zeros(20), 1) == make_chain(20)


def make_contact(radius):
    return lambda d: np.maximum(radius - np.abs(d), 0) ** 2


LOCAL_TERMS = {
    "hinge": lambda d: np.maximum(d - 1.2, 0),
    "corner hinge": lambda d: np.maximum(d - 1.85, 0),
    "contact": make_contact(0.3),
    "narrow contact": make_contact(0.05),
    "contact away from x0": lambda d: make_contact(0.2)(d - 0.8),
}


def measure_success_rate(f, n, expected, key_count=20, **options):
    keys = range(key_count)
    found = [ng.find_edges(ng.external(f), np.zeros(n), 1, key, **options) for key in keys]
    assert all(set(edges) <= set(expected) for edges in found)
    return np.mean([set(edges) == set(expected) for edges in found])


@pytest.mark.parametrize("term", LOCAL_TERMS.values(), ids=LOCAL_TERMS)
def test_chain_of_local_terms_is_found_by_default(term):
    assert measure_success_rate(lambda x: term(np.diff(x)).sum(), 20, make_chain(20), 5) == 1


@pytest.mark.parametrize(
    ("name", "repeats"), [("hinge", 1), ("contact", 1), ("contact away from x0", 3)]
)
def test_one_local_term_is_found_beside_smooth_chain(name, repeats):
    def f(x):
        return rosenbrock(x) + LOCAL_TERMS[name](x[3] - x[14])

    assert measure_success_rate(f, 20, [*make_chain(20), (3, 14)], repeats=repeats) >= 0.9


def test_constant_has_no_edges():
    assert ng.find_edges(ng.external(lambda x: 3), np.zeros(5), 1) == ()


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda x: x[0] if x[0] > 0 else np.nan, {}, "f must be finite"),
        (lambda x: x.prod() + np.random.default_rng(abs(hash(x[0]))).normal(), {}, "errors of f"),
        (lambda x: x, {}, "one real number"),
        (np.sum, {"sigma": 0}, "sigma must be positive"),
        (np.sum, {"repeats": 0}, "repeats must be"),
    ],
)
def test_invalid_input_raises(f, options, message):
    with pytest.raises(ValueError, match=message):
        ng.find_edges(ng.external(f), np.zeros(3), **options)
