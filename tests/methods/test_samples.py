import jax
import jax.numpy as jnp
import numpy as np
import pytest

from natgrad_jax.methods.samples import MirroredSample, add_mirrored_steps, append_mirrors

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


@pytest.mark.parametrize("popsize", [5, 6])
def test_sums_over_mirrored_pairs_equal_sums_over_all_rows(popsize):
    rng = np.random.default_rng(0)
    half, mean, weights = rng.normal(size=(3, 4)), rng.normal(size=4), rng.normal(size=popsize)
    z = np.vstack([half, -half])[:popsize]

    @jax.jit
    def compute_sums(half, weights):
        sample = MirroredSample(append_mirrors(half, popsize), append_mirrors(2 * half, popsize))
        total = sample.sum_terms(
            lambda z, steps, odd, even: (odd @ steps, even @ z**2), *[weights] * 2
        )
        return jnp.stack(total), add_mirrored_steps(mean, half, popsize)

    total, points = compute_sums(half, weights)
    np.testing.assert_allclose(total, [weights @ (2 * z), weights @ z**2])
    np.testing.assert_allclose(points, mean + z)
