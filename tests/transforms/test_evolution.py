import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad_jax as ng
from natgrad_jax.search.checkpoint.format import FORMAT
from natgrad_jax.search.checkpoint.packed import load_state
from natgrad_jax.search.runs import Phase

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def run(optimizer, loss, steps):
    def step(_, carry):
        updates, state = optimizer.update(jnp.zeros(2), carry[1], carry[0], value_fn=loss)
        return carry[0] + updates, state

    return jax.lax.fori_loop(0, steps, step, (jnp.zeros(2), optimizer.init(jnp.zeros(2))))


def bowl(x):
    return jnp.where(x[0] < -0.5, jnp.nan, jnp.sum((x - 2) ** 2))


def test_it_takes_the_steps_of_the_search_itself():
    search = ng.Search(jnp.zeros(2), [1.0, 0.5], method=ng.cma())
    # Like a restart, `evolve` evaluates only samples, and not x0 itself.
    arrays = search.init(3).to_arrays() | {"run.phase": np.int32(Phase.RESTART)}
    state = load_state(FORMAT, arrays, None)
    for _ in range(20):
        values = jax.vmap(bowl)(search.ask(state))
        state = search.tell(state, values)
    mean, own = run(ng.evolve(ng.cma(), [1.0, 0.5], key=3), bowl, 20)
    np.testing.assert_allclose(mean, search.result(state).mean, rtol=1e-9)
    np.testing.assert_allclose(own.value, np.nanmin(values), rtol=1e-6)


def test_the_search_follows_a_projection_later_in_the_chain():
    # `state.value` shows where the population is: at x ≤ 0, not at the free optimum (−2, −2).
    optimizer = optax.chain(ng.evolve(ng.snes(sigma_rate=0), 0.01), optax.keep_params_nonnegative())
    mean, state = run(optimizer, lambda x: bowl(-x), 1000)
    np.testing.assert_allclose(mean, 0, atol=0.02)
    np.testing.assert_allclose(state[0].value, 8, atol=0.3)


def test_a_loss_may_be_a_count():
    errors = lambda x: jnp.sum(jnp.abs(x[:, None] - 2) > jnp.linspace(0.1, 4, 40))  # noqa: E731
    mean, state = run(ng.evolve(ng.snes(), 1.0), errors, 60)
    assert state.value == errors(mean) == 0


def test_bad_settings_are_named():
    with pytest.raises(TypeError, match="method must be a method"):
        ng.evolve(ng.cma, 1.0)
    with pytest.raises(ValueError, match="sigma"):
        ng.evolve(ng.cma(), -1.0).init(jnp.zeros(2))
    with pytest.raises(ValueError, match="GiB of memory"):
        ng.evolve(ng.cma(), 1.0).init(np.zeros(200_000))
