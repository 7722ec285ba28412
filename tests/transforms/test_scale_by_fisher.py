import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad_jax as ng

pytestmark = pytest.mark.unoptimized

GAUSSIAN = ng.Gaussian(1)


@pytest.mark.parametrize(
    ("chart", "natural"), [("theta", [0.01, -0.03]), ("mean_cov", [-0.025, -0.015])]
)
def test_it_gives_the_closed_form_natural_gradient(chart, natural):
    # f = (x − 3x²)/100 at mean 1, variance ½: its coefficients in θ, and (v·E f′, v²·E f″).
    def loss(point):
        eta = GAUSSIAN.to_eta(GAUSSIAN.from_chart(point, chart))
        return (eta[0] - 3 * eta[1]) / 100

    point = GAUSSIAN.to_chart(GAUSSIAN.from_moments([1.0], [[0.5]]), chart)
    optimizer = ng.scale_by_fisher(GAUSSIAN, chart)
    updates, state = optimizer.update(jax.grad(loss)(point), optimizer.init(point), point)
    np.testing.assert_allclose(updates, natural, rtol=1e-4)
    assert state == (0, 0)


def test_a_step_out_of_the_family_is_shortened_and_reported():
    theta = GAUSSIAN.from_moments([0.0], [[1.0]])
    grads = jax.grad(lambda theta: -GAUSSIAN.to_eta(theta)[1])(theta)
    optimizer = optax.chain(ng.scale_by_fisher(GAUSSIAN), optax.sgd(1.0))
    updates, state = optimizer.update(grads, optimizer.init(theta), theta)
    assert 1 < GAUSSIAN.moments(theta + updates)[1].item() <= 2
    assert state[0].shortened == 1

    unguarded = ng.scale_by_fisher(GAUSSIAN, max_learning_rate=0.0)
    np.testing.assert_allclose(unguarded.update(grads, state[0], theta)[0], [0, -1], atol=1e-6)


def test_parameters_outside_the_family_are_skipped_or_raise():
    optimizer, inside, outside = ng.scale_by_fisher(GAUSSIAN), jnp.array([0, -1.0]), jnp.ones(2)
    updates, state = optimizer.update(inside, optimizer.init(inside), outside)
    assert updates.tolist() == [0, 0]
    assert state.skipped == 1
    with pytest.raises(ValueError, match="outside the family"):
        optimizer.init(outside)
    with pytest.raises(ValueError, match=r"params must have shape \(2,\)"):
        optimizer.init(jnp.ones(3))
    with pytest.raises(ValueError, match="grads must have the shapes of params"):
        optimizer.update(jnp.ones(3), state, inside)
