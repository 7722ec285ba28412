import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import natgrad_jax as ng
from natgrad_jax.transforms.curvature import factors

pytestmark = pytest.mark.unoptimized

RANDOM = np.random.default_rng(0)


def get_covariance(factor):
    basis = linalg.block_diag(*factor.eigenvectors[0])
    return basis.T @ np.diag(factor.eigenvalues[0]) @ basis


def make_covariance(eigenvalues):
    basis = stats.ortho_group.rvs(len(eigenvalues), random_state=RANDOM)
    return basis.T @ np.diag(eigenvalues) @ basis


@pytest.mark.float64
def test_the_update_is_the_natural_gradient_that_autodiff_of_psi_gives():
    eigenvalues, basis = np.linalg.eigh(covariance := make_covariance([0.3, 0.9, 1.8]))
    rows = factors.Factor(eigenvalues[None], basis.T[None, None])
    columns = factors.Factor(np.ones((1, 5)), None)
    sample = RANDOM.normal(size=(3, 5))
    sample /= np.sqrt(np.mean(sample**2))  # the scale is not fitted
    rate = 1e-6

    rotated = factors.rotate(sample[None], rows, columns)
    new_rows = factors.update_eigenvalues(rotated, rows, columns, np.full((1, 1, 1), rate))[0]
    whitened = rotated / np.sqrt(eigenvalues)[:, None]
    new_basis = factors.update_eigenvectors(whitened, rows, rate, damping=1e-12).eigenvectors
    direction = (get_covariance(new_rows._replace(eigenvectors=new_basis)) - covariance) / rate

    # The columns are samples of N(0, A), whose sufficient statistics are the entries of xxᵀ.
    upper = np.triu_indices(3)

    def log_partition(theta):
        matrix = jnp.zeros((3, 3)).at[upper].set(theta)
        return -jnp.linalg.slogdet(-matrix - matrix.T)[1] / 2

    def log_likelihood(theta):
        return theta @ (sample @ sample.T / 5)[upper] - log_partition(theta)

    theta = (-np.linalg.inv(covariance) * (1 - np.eye(3) / 2))[upper]
    natural = np.linalg.solve(jax.hessian(log_partition)(theta), jax.grad(log_likelihood)(theta))
    expected = jax.jvp(jax.grad(log_partition), (theta,), (natural,))[1]
    np.testing.assert_allclose(direction[upper], expected, atol=1e-4)


def test_the_fixed_point_whitens_a_kronecker_covariance():
    """With b1=0 the momentum is the gradient, so the updates must be white."""
    left, right = (
        make_covariance(np.geomspace(1, 1e3, 12)),
        make_covariance(np.geomspace(1, 1e2, 10)),
    )
    noise = RANDOM.normal(size=(2000, 12, 10))
    gradients = linalg.sqrtm(left) @ noise @ linalg.sqrtm(right)
    optimizer = ng.scale_by_kronecker(b1=0)
    take_step = lambda state, gradient: optimizer.update(gradient, state)[::-1]  # noqa: E731
    state, updates = jax.lax.scan(take_step, optimizer.init(gradients[0]), gradients)

    updates, noise = np.asarray(updates[500:]), noise[500:]
    for matrices in (updates, updates.mT):
        assert np.linalg.cond((matrices @ matrices.mT).mean(0)) < 2
    # Of all whitening transformations, only the symmetric roots return the noise itself.
    assert np.corrcoef(updates.ravel(), noise.ravel())[0, 1] > 0.9
    basis = state.preconditioners["12x10"].rows.eigenvectors[0, 0]
    np.testing.assert_allclose(basis @ basis.T, np.eye(12), atol=1e-3)
