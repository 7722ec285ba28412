import re

import jax
import numpy as np
from scipy import stats

from natgrad_jax.kernels.sampling import sample_normal, sample_normal_rows

sample_rows = jax.jit(sample_normal_rows, static_argnums=(2, 3))


def test_noise_is_standard_normal():
    z = np.asarray(sample_normal(jax.random.key(0, impl="threefry4x32"), 20000, 5, np.float32))
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.cov(z.T), np.eye(5), atol=0.04)


def test_long_rows_are_normal_and_independent():
    z = np.asarray(sample_rows(jax.random.key(0), np.arange(8), 20_001, np.float32))
    assert z.shape == (8, 20_001)
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    assert abs(stats.kurtosis(z.ravel())) < 0.05
    # Adjacent entries come from the same random word.
    series = np.vstack([z[:, :-1:2], z[:, 1::2]])
    for moment in (series, series**2):
        assert np.abs(np.corrcoef(moment) - np.eye(16)).max() < 0.04


def test_row_depends_only_on_key_and_index():
    rows, reversed_rows, other_key_rows = (
        np.asarray(sample_rows(jax.random.key(seed), np.arange(8)[::step], 20_001, np.float32))
        for seed, step in [(0, 1), (0, -1), (1, 1)]
    )
    np.testing.assert_array_equal(rows, reversed_rows[::-1])
    assert np.mean(rows == other_key_rows) < 0.001


def test_vmapped_generator_compiles_to_one_kernel():
    def compute_moments(key):
        z = sample_normal(key, 8, 40, np.float32)
        return z @ z.T, z**2

    keys = jax.random.wrap_key_data(np.eye(4, dtype=np.uint32), impl="threefry4x32")
    program = jax.jit(jax.vmap(compute_moments)).lower(keys).compile().as_text()
    kernels = re.split(r"^}", program, flags=re.M)
    assert sum(kernel.count(" xor(") > 20 for kernel in kernels) == 1
