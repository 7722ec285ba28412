import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from natgrad_jax._core.keys import as_key, as_seed, as_seeds
from tests.problems import sphere


def test_every_form_of_one_key_gives_same_seed():
    keys = [3, np.int64(3), np.uint32(3), jnp.int32(3), jax.random.PRNGKey(3)]
    for key in [*keys, jax.random.key(3), jax.random.key(3, impl="rbg")]:
        assert as_seeds(key).tolist() == jax.jit(as_seeds)(key).tolist() == [0, 3]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_every_form_of_batch_gives_one_seed_for_each_entry(count):
    seeds = np.arange(count)
    batches = [range(count), list(seeds), list(seeds.astype(np.uint32)), seeds, jnp.asarray(seeds)]
    for impl in ("threefry2x32", "rbg"):
        typed = jax.vmap(lambda seed, impl=impl: jax.random.key(seed, impl=impl))(seeds)
        batches += [typed, jax.random.key_data(typed), list(np.array(jax.random.key_data(typed)))]
    for batch in batches:
        assert as_seeds(batch).tolist() == [[0, seed] for seed in seeds]


def test_ambiguous_key_raises_only_where_batch_is_accepted():
    for key in (np.array([0, 3], np.uint32), jax.random.PRNGKey(3, impl="rbg")):
        with pytest.raises(TypeError, match=rf"ambiguous.*wrap_key_data.*{len(key)} seeds"):
            ng.minimize(sphere, [1.0], key=key)
        assert as_seed(key).tolist() == [0, 3] and as_key(key) == jax.random.key(3)


def test_raw_key_of_default_generator_is_one_key():
    with jax.default_prng_impl("rbg"):
        assert as_seeds(jax.random.PRNGKey(3)).tolist() == [0, 3]


@pytest.mark.parametrize("key", [None, 1.0, True, "0", [], np.zeros(2), np.zeros(0, int)])
def test_invalid_key_raises(key):
    with pytest.raises((TypeError, ValueError), match="key must"):
        as_seeds(key)
