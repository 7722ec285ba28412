import numpy as np
import pytest
import scipy.stats

from natgrad_jax.kernels.ranking import compute_ranks


@pytest.mark.parametrize("size", [9, 300])
def test_ranks_break_ties_by_index(size):
    values = np.random.default_rng(0).integers(0, 5, size).astype(float)
    np.testing.assert_array_equal(
        compute_ranks(values), scipy.stats.rankdata(values, "ordinal") - 1
    )
