import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from natgrad_jax.transforms._closures import trace

pytestmark = pytest.mark.unoptimized

W = np.array([1.0, -2.0])


def test_a_new_closure_compiles_only_if_its_program_differs():
    traces = []

    @jax.jit
    def call(closure):
        traces.append(None)
        return closure(W)

    def assert_traces(function, trace_count):
        np.testing.assert_allclose(call(trace("f", function, W)), function(W), rtol=1e-6)
        assert len(traces) == trace_count

    def on_batch(w):
        return jax.nn.relu(batch @ w).sum()

    for seed in range(3):
        batch = np.random.default_rng(seed).normal(size=(4, 2))
        assert_traces(on_batch, 1)
    assert_traces(lambda w: jnp.tanh(batch @ w).sum(), 2)
    assert_traces(lambda w: w[0] - w[1], 3)
    assert_traces(lambda w: w[1] - w[0], 4)
    # Arrays that an inner `jit` closes over, and numbers, must not be confused either.
    for other in (jnp.array(W), jnp.array(2 * W), 3.0, 4.0):
        inner = jax.jit(lambda w, other=other: (w * other).sum())
        np.testing.assert_allclose(call(trace("f", inner, W)), inner(W))


@pytest.mark.parametrize(
    ("function", "linear"),
    [
        (lambda w: jnp.tanh(W) * w + 1, True),
        (jax.jit(lambda w: w[0] * W + w[1]), True),
        (lambda w: w[0] * w, False),
        (jax.nn.relu, False),
    ],
)
def test_linear_models_are_recognised(function, linear):
    assert trace("f", function, W).is_linear(W) == linear


def test_a_function_that_needs_masked_leaves_gets_a_note():
    with pytest.raises(TypeError, match="Restore them: value_fn="):
        trace("value_fn", lambda p: p[0] @ p[1], [W, optax.MaskedNode()])


def test_custom_jvp_rule_keeps_its_own_closure():
    @jax.jit
    def get_gradient(closure):
        return jax.grad(closure)(W)

    def make_function(slope):
        function = jax.custom_jvp(lambda w: w.sum())
        function.defjvp(lambda w, tangent: (w[0].sum(), slope * tangent[0].sum()))
        return function

    for slope in (1.0, -5.0):
        np.testing.assert_allclose(get_gradient(trace("f", make_function(slope), W)), slope)
