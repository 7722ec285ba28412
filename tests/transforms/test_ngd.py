import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets, linear_model

import natgrad_jax as ng
from natgrad_jax.transforms.curvature import solvers
from natgrad_jax.transforms.curvature.fisher import ModelFisher

pytestmark = pytest.mark.unoptimized

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 2))


def fit(optimizer, params, model, loss, batches):
    """The last parameters and state, and the loss before each step."""

    def step(carry, batch):
        params, state = carry
        model_fn, value_fn = (lambda p: model(p, batch)), (lambda p: loss(p, batch))
        value, grads = jax.value_and_grad(value_fn)(params)
        updates, state = optimizer.update(
            grads, state, params, model_fn=model_fn, value_fn=value_fn
        )
        return (optax.apply_updates(params, updates), state), value

    (params, state), values = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    return params, state, values


def init_mlp(sizes):
    random = np.random.default_rng(1)
    pairs = itertools.pairwise(sizes)
    return [(random.normal(size=(m, n)) / m**0.5, np.zeros(n)) for m, n in pairs]


def apply_mlp(layers, x):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


@pytest.mark.float64
def test_the_three_solvers_agree_with_the_explicit_matrix():
    def model(w):
        return jnp.sin(X @ w.reshape(2, 3))

    point, vector = RANDOM.normal(size=(2, 6))
    p, jacobian = jax.nn.softmax(model(point)), jax.jacobian(model)(point)
    matrix = sum(j.T @ (np.diag(p) - np.outer(p, p)) @ j for j, p in zip(jacobian, p, strict=True))

    @jax.jit
    def solve_all():
        fisher = ModelFisher.linearize(
            jnp.asarray(point),
            lambda w: model(w).ravel(),
            lambda theta: jax.nn.logsumexp(theta.reshape(-1, 3), axis=1).sum(),
        )
        uneven_blocks = solvers.MAX_BLOCK_FOOTPRINT // 5
        factorizations = [
            solvers.make_parameter_solver(fisher, fisher.point, uneven_blocks),
            solvers.make_example_solver(fisher, uneven_blocks),
            solvers.make_cg_solver(fisher, 1e-20),
        ]
        return [solver(0.01)(jnp.asarray(vector)) for solver in factorizations]

    for solution in solve_all():
        np.testing.assert_allclose(solution, np.linalg.solve(matrix + 0.01 * np.eye(6), vector))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [pytest.param(np.float64, 1e-9, marks=pytest.mark.float64), (np.float32, 1e-5)],
)
def test_unscaled_logistic_regression_reaches_the_optimum_in_few_steps(dtype, tolerance):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    x, optimum = x.astype(dtype), (reference.coef_[0].astype(dtype), dtype(reference.intercept_[0]))

    def model(params, _):
        return x @ params[0] + params[1]

    def loss(params, _):
        data_loss = optax.sigmoid_binary_cross_entropy(model(params, _), y).sum()
        return (data_loss + params[0] @ params[0] / 2) / len(y)

    start = (jnp.zeros(30, dtype), jnp.zeros((), dtype))
    params, _, values = fit(ng.ngd(ng.Bernoulli()), start, model, loss, jnp.arange(16))
    assert params[0].dtype == dtype
    assert abs(values[-1] - loss(optimum, None)) < tolerance


@pytest.mark.float64
def test_a_custom_log_partition_fits_poisson_regression():
    counts = RANDOM.poisson(np.exp(X @ np.array([1.0, -0.5]) + 1))
    reference = linear_model.PoissonRegressor(alpha=0, tol=1e-12).fit(X, counts)

    def model(w, _):  # not linear, so that ψ is used
        return X @ w[:2] + jnp.sinh(w[2])

    def loss(w, _):
        return jnp.mean(jnp.exp(model(w, _)) - counts * model(w, _))

    w, state, _ = fit(ng.ngd(jnp.exp), jnp.zeros(3), model, loss, jnp.arange(12))
    np.testing.assert_allclose(w, [*reference.coef_, np.arcsinh(reference.intercept_)], rtol=1e-6)
    np.testing.assert_allclose(state.output_weights[0] * state.loss_scale, 1 / len(X), rtol=1e-3)


@pytest.mark.parametrize("solver", ["example", "cg"])
@pytest.mark.float64
def test_a_network_is_fitted_at_any_scale_of_the_loss(solver):
    y = jnp.sin(X[:, :1] * X[:, 1:])

    @jax.jit
    def run(scale):
        def loss(layers, _):
            return scale * jnp.mean((apply_mlp(layers, X) - y) ** 2)

        optimizer = ng.ngd(ng.UnitGaussian(), solver=solver)
        return fit(
            optimizer, init_mlp([2, 8, 1]), lambda p, _: apply_mlp(p, X), loss, jnp.arange(40)
        )

    for scale in (0.5, 1.0, 12.0, 1e-200, 1e200):
        values = run(scale)[2] / scale
        assert values[-1] < 1e-12
        assert (np.diff(values) <= 1e-14).all()


def test_a_float32_loss_may_have_any_scale():
    @jax.jit
    def run(scale):
        def loss(w, _):
            return scale * jnp.mean((jnp.tanh(X @ w) - np.tanh(X[:, 0])) ** 2)

        optimizer, model = ng.ngd(ng.UnitGaussian()), lambda w, _: jnp.tanh(X @ w)
        return fit(optimizer, jnp.zeros(2), model, loss, jnp.arange(100))

    for scale in (1e-20, 1e-12, 1.0, 1e14, 1e25):
        w, state, _ = run(scale)
        np.testing.assert_allclose(w, [1, 0], atol=1e-5)
        assert state.skipped == 0


def test_minibatches_of_a_classifier_never_diverge():
    pixels, labels = datasets.load_digits(return_X_y=True)
    x, y = jnp.asarray(pixels / 16), jnp.asarray(labels)

    def loss(layers, batch):
        logits = apply_mlp(layers, x[batch])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[batch]).mean()

    def model(layers, batch):
        return apply_mlp(layers, x[batch])

    batches = RANDOM.integers(len(y), size=(1000, 16))
    layers, _, values = fit(
        ng.ngd(ng.Categorical(10)), init_mlp([64, 16, 10]), model, loss, batches
    )
    assert values[100:].reshape(-1, 50).mean(1).max() < 0.6
    assert loss(layers, jnp.arange(len(y))) < 0.1


def test_noisy_minibatches_approach_least_squares():
    # As many parameters as a batch has rows: undamped steps would be unbounded.
    x = RANDOM.normal(size=(2000, 8)) * np.logspace(-2, 2, 8)
    y = x @ np.logspace(2, -2, 8) + RANDOM.normal(size=2000)
    minimum = np.linalg.lstsq(x, y)[1].item() / len(y)
    x, y = jnp.asarray(x), jnp.asarray(y)

    def loss(w, batch):
        return jnp.mean((x[batch] @ w - y[batch]) ** 2)

    batches = RANDOM.integers(len(y), size=(3000, 8))
    w, *_ = fit(ng.ngd(ng.UnitGaussian()), jnp.zeros(8), lambda w, b: x[b] @ w, loss, batches)
    assert loss(w, jnp.arange(len(y))) < 2 * minimum  # 8 times at the start


def update(optimizer, params, grads, **functions):
    return optimizer.update(grads, optimizer.init(params), params, **functions)


def test_a_failed_solve_is_counted_and_a_zero_gradient_is_not():
    functions = {"model_fn": lambda w: X @ w, "value_fn": lambda w: jnp.sum((X @ w) ** 2)}
    optimizer, w = ng.ngd(ng.UnitGaussian()), jnp.ones(2)
    negated_gradient = -jax.grad(functions["value_fn"])(w)
    for params, grads, skipped in [(w, negated_gradient, 1), (0 * w, 0 * w, 0)]:
        updates, state = update(optimizer, params, grads, **functions)
        assert updates.tolist() == [0, 0]
        assert state.skipped == skipped
        assert all(np.isfinite(leaf).all() for leaf in state)


def test_a_large_model_forms_no_matrix():
    def step(optimizer, w):
        model_fn, value_fn = jnp.tanh, lambda w: jnp.tanh(w).sum()
        return update(optimizer, w, w, model_fn=model_fn, value_fn=value_fn)

    w = jax.ShapeDtypeStruct((10**6,), np.float32)
    program = jax.jit(functools.partial(step, ng.ngd(ng.UnitGaussian()))).lower(w).compile()
    assert program.memory_analysis().temp_size_in_bytes < 50 * 4 * w.size
    with pytest.raises(ValueError, match=r"GiB of memory.*solver='cg'"):
        jax.eval_shape(functools.partial(step, ng.ngd(ng.UnitGaussian(), solver="example")), w)


@pytest.mark.parametrize(
    ("model_fn", "value_fn", "error", "message"),
    [
        (lambda w: X * w, jnp.sum, ValueError, r"shape \(12, 2\).*needs \(examples, 3\)"),
        (lambda w: (w, w > 0), jnp.sum, TypeError, "model_fn must return floating-point arrays"),
        (lambda w: [w] * 33, jnp.sum, ValueError, "returned 33 arrays, but at most 32"),
        (lambda w: w, lambda w: w, ValueError, "value_fn must return a scalar"),
        (X, jnp.sum, TypeError, "model_fn must be a function"),
    ],
)
def test_invalid_functions_raise(model_fn, value_fn, error, message):
    with pytest.raises(error, match=message):
        update(ng.ngd(ng.Categorical(3)), X[0], X[0], model_fn=model_fn, value_fn=value_fn)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="likelihood must be a family"):
        ng.ngd(ng.Bernoulli)
    with pytest.raises(ValueError, match="learning_rate must be"):
        ng.ngd(ng.Bernoulli(), -1.0)
    with pytest.raises(ValueError, match="solver must be one of"):
        ng.ngd(ng.Bernoulli(), solver="lu")
    with pytest.raises(ValueError, match="damping must be a finite positive number, got 0"):
        ng.ngd(ng.Bernoulli(), damping=0)


def test_a_fixed_damping_gives_the_damped_newton_step():
    functions = {"model_fn": lambda w: X @ w, "value_fn": lambda w: 50 * jnp.sum((X @ w) ** 2)}
    hessian, w = 100 * X.T @ X, np.ones(2)
    updates, state = update(ng.ngd(ng.UnitGaussian(), damping=700.0), w, hessian @ w, **functions)
    expected = -np.linalg.solve(hessian + 700 * np.eye(2), hessian @ w)
    np.testing.assert_allclose(updates, expected, rtol=1e-5)
    assert state.damping == 700


def test_a_model_that_computes_in_bfloat16_converges():
    x = np.linspace(-2, 2, 50)[:, None]

    def model(layers, _):
        outputs = apply_mlp(optax.tree.cast(layers, jnp.bfloat16), jnp.asarray(x, jnp.bfloat16))
        return outputs.astype(jnp.float32)

    def loss(layers, _):
        return jnp.mean((model(layers, _) - np.sin(3 * x)) ** 2)

    layers = jax.tree.map(jnp.asarray, init_mlp([1, 12, 12, 1]))
    _, state, values = fit(ng.ngd(ng.UnitGaussian()), layers, model, loss, jnp.arange(100))
    assert state.skipped <= 2
    assert values[-1] < 2e-3


def test_each_output_leaf_of_a_pinn_gets_its_own_weight():
    x, ends = np.linspace(0, 1, 40)[:, None], np.array([[0.0], [1.0]])

    def model(layers, _):
        second_derivative = jax.vmap(jax.hessian(lambda x: apply_mlp(layers, x)[0]))(x)
        interior = second_derivative[:, 0] + np.pi**2 * np.sin(np.pi * x)
        return {"boundary": apply_mlp(layers, ends), "interior": interior}

    @jax.jit
    def solve(weight):
        def loss(layers, _):
            residuals = model(layers, _)
            return jnp.mean(residuals["interior"] ** 2) + weight * jnp.sum(
                residuals["boundary"] ** 2
            )

        return fit(ng.ngd(ng.UnitGaussian()), init_mlp([1, 24, 1]), model, loss, jnp.arange(80))

    for weight in (0.01, 100.0):
        layers, state, _ = solve(weight)
        measured = state.output_weights[:2] * state.loss_scale
        np.testing.assert_allclose(measured, [2 * weight, 2 / len(x)], rtol=0.1)
        np.testing.assert_allclose(apply_mlp(layers, x), np.sin(np.pi * x), atol=1e-3)
