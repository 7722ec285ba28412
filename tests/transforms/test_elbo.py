import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import natgrad_jax as ng
from natgrad_jax.transforms.elbo import sample_noise

pytestmark = pytest.mark.unoptimized


def test_the_hashed_noise_is_normal_and_independent():
    mean = jnp.zeros(500)
    state = ng.variational(data_size=1).init(mean)
    draw = jax.jit(jax.vmap(lambda count: sample_noise(state._replace(count=count), 1, mean)[0]))
    z = np.asarray(draw(jnp.arange(2000, dtype=jnp.int32)))
    assert stats.kstest(z.ravel(), "norm").statistic < 0.005
    np.testing.assert_allclose([np.mean(z**k) for k in (2, 4, 6)], [1, 3, 15], rtol=0.03)
    for rows in (z, z.T):  # between steps, then between coordinates
        scores = np.corrcoef(rows)[np.triu_indices(len(rows), 1)] * rows.shape[1] ** 0.5
        assert abs(scores.std() - 1) < 0.02
        assert np.abs(scores).max() < 6
