import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax.methods.base import Feedback
from natgrad_jax.methods.regression.graph_cholesky import Elimination, Symmetric
from natgrad_jax.methods.regression.graph_fit import Quadratic, update_quadratic

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]

N = 9
CHAIN = list(itertools.pairwise(range(N)))
GRID = sorted([(i, j) for i, j in CHAIN if j % 3] + [(i, i + 3) for i in range(6)])


def to_dense(matrix, edges):
    upper = np.zeros((N, N))
    upper[*np.reshape(edges, (-1, 2)).astype(int).T] = matrix.edges
    return np.diag(matrix.diagonal) + upper + upper.T


def make_precision(edges):
    rng = np.random.default_rng(0)
    graph = Elimination(N, np.reshape(edges, (-1, 2)).astype(int))
    return graph, Symmetric(rng.uniform(4, 5, N), rng.uniform(-1, 1, len(edges)))


@pytest.mark.parametrize("edges", [[], GRID], ids=["diagonal", "grid"])
def test_sparse_linear_algebra_matches_dense(edges):
    graph, matrix = make_precision(edges)

    @jax.jit
    def apply_operations(matrix, x):
        factor = graph.factorize(matrix)
        rows = jax.vmap(graph.transform_noise, (None, 0))(factor, jnp.eye(N))
        whitened = graph.whiten(factor, graph.transform_noise(factor, x))
        negated = graph.factorize(matrix._replace(diagonal=matrix.diagonal.at[4].set(-1)))
        return rows, whitened, graph.solve(factor, x), graph.invert_on_graph(factor), negated

    x, cov = np.arange(N) - 2.5, np.linalg.inv(to_dense(matrix, edges))
    rows, whitened, solved, inverse, negated = jax.device_get(apply_operations(matrix, x))
    assert_allclose(rows.T @ rows, cov, atol=1e-14)
    assert_allclose([whitened, solved], [x, cov @ x])
    assert_allclose(to_dense(inverse, edges), cov * (to_dense(matrix, edges) != 0), atol=1e-14)
    assert not np.isfinite(negated).all()


def test_permuted_trees_and_bands_have_no_fill_in():
    n, rng = 500, np.random.default_rng(0)
    permutation = rng.permutation(n)
    tree = [(rng.integers(i), i) for i in range(1, n)]
    band = [(i, i + k) for k in (1, 2, 3) for i in range(n - k)]
    assert [Elimination(n, permutation[np.array(edges)]).width for edges in (tree, band)] == [2, 4]


def test_fit_recovers_quadratic_despite_duplicates_and_nan():
    graph, hessian = make_precision(GRID)
    rng = np.random.default_rng(1)
    gradient, y = rng.normal(size=N), rng.normal(size=(150, N))
    y[:20] = y[20]
    differences = y @ gradient + ((y @ to_dense(hessian, GRID)) * y).sum(axis=1) / 2
    differences[30:40] = np.nan

    @jax.jit
    def fit_quadratic():
        model = jax.tree.map(jnp.zeros_like, Quadratic(gradient, hessian))
        shape = graph.factorize(hessian), jnp.linspace(-0.5, 0.9, len(GRID))

        def run_step(_, model):
            return update_quadratic(graph, model, *shape, y, differences, np.isfinite(differences))

        return jax.lax.fori_loop(0, 5, run_step, model)

    model = fit_quadratic()
    assert_allclose(model.gradient, gradient, atol=1e-6)
    assert_allclose(to_dense(model.hessian, GRID), to_dense(hessian, GRID), atol=1e-6)


def springs(x, is_permuted):
    """A chain of springs, through the variables in their own order or in another."""
    x = x[::-1][[3, 7, 0, 5, 1, 8, 2, 6, 4]] if is_permuted else x
    return np.arange(1, N + 1) @ (np.diff(x, prepend=0) - 1) ** 2


@pytest.mark.parametrize(("is_permuted", "budget"), [(False, 250), (True, 3000)])
def test_correct_and_wrong_graph_reach_target_within_budget(is_permuted, budget):
    options = {"method": ng.regression(ng.Gaussian(N, CHAIN)), "target": 1e-8, "max_evals": budget}
    result = ng.minimize(ng.external(springs), np.zeros(N), 1, args=(is_permuted,), **options)
    assert result.status == ng.Status.TARGET


def test_precision_stays_positive_definite_under_indefinite_hessian():
    method = ng.regression(ng.Gaussian(N, GRID))
    i, j = np.transpose(GRID)

    def run_step(state, key):
        points, sample = method.ask(state, key)
        values = jnp.sum((points**2 - 9) ** 2, axis=1) + 20 * (points[:, i] * points[:, j]).sum(1)
        feedback = Feedback(values, points, values[:, None][:, :0], None, 0)
        state = method.tell(state, sample, feedback)
        return state, (state.shape.precision, state.model.hessian, state.trials.is_active)

    start = method.init(jnp.zeros(N), jnp.full(N, 0.01))
    _, rows = jax.lax.scan(run_step, start, jax.random.split(jax.random.key(0), 60))
    precisions, hessians, is_trusted = jax.device_get(rows)

    def compute_eigenvalues(matrices):
        return np.linalg.eigvalsh(
            [to_dense(Symmetric(*m), GRID) for m in zip(*matrices, strict=True)]
        )

    assert (is_trusted & (compute_eigenvalues(hessians)[:, 0] < 0)).sum() > 5
    assert compute_eigenvalues(precisions).min() > 0
    covariance = np.linalg.inv(to_dense(Symmetric(*(part[-1] for part in precisions)), GRID))
    assert_allclose(np.diag(covariance), 1)


def test_state_size_is_linear_in_n():
    def count_entries(n):
        method = ng.regression(ng.Gaussian(n, itertools.pairwise(range(n))))
        state = jax.eval_shape(method.init, np.zeros(n), np.ones(n))
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    assert count_entries(2000) <= 4 * count_entries(500)


def test_size_mismatch_and_oversized_archive_raise():
    with pytest.raises(ValueError, match="x0 has 2 continuous entries, but the family has 9"):
        ng.minimize(jnp.sum, np.zeros(2), method=ng.regression(ng.Gaussian(N, CHAIN)))
    with pytest.raises(ValueError, match=r"archive of 200,000 points.*GiB.*diagonal"):
        method = ng.regression(ng.Gaussian(N, CHAIN), popsize=10**5)
        ng.minimize(jnp.sum, np.zeros(N), method=method)
