import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import (
    CONTINUOUS_METHODS,
    GAUSSIAN_METHODS,
    sphere,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def assert_matches_differences(function, point):
    point = np.asarray(point, float)
    direction = np.random.default_rng(0).standard_normal(point.shape)
    value_and_gradient = jax.jit(jax.value_and_grad(function))
    forward, backward = (value_and_gradient(point + sign * 1e-7 * direction)[0] for sign in (1, -1))
    derivative = np.vdot(value_and_gradient(point)[1], direction)
    assert derivative != 0 and derivative == pytest.approx(
        float(forward - backward) / 2e-7, rel=1e-4
    )


@pytest.mark.parametrize(("method", "n"), [(ng.cma(), 20), (ng.cma(), 50), (ng.xnes(), 20)])
def test_ask_tell_gradient_by_x0_and_sigma_matches_differences(method, n):
    def loss(start):
        search = ng.Search(start[1:], start[0], method=method)

        def run_generation(_, state):
            return search.tell(state, jax.vmap(sphere)(search.ask(state)))

        return sphere(search.result(jax.lax.fori_loop(0, 5, run_generation, search.init(0))).mean)

    assert_matches_differences(loss, np.ones(n + 1))


@pytest.mark.parametrize("name", [*GAUSSIAN_METHODS, "low_rank", "pathwise"])
def test_bounded_steps_gradient_by_x0_and_sigma_matches_differences(name):
    def loss(start):
        result = ng.minimize(
            sphere,
            start[1:],
            start[0],
            method=CONTINUOUS_METHODS[name](3),
            steps=9,
            bounds=(0.5, None),
        )
        return sphere(result.mean) + result.fun

    assert_matches_differences(loss, np.ones(4))


def test_steps_gradient_by_learning_rates_matches_differences():
    def loss(rates):
        names = ("mean_rate", "sigma_rate", "rank_one_rate", "rank_mu_rate")
        method = ng.cma(**dict(zip(names, rates, strict=True)))
        return sphere(ng.minimize(sphere, np.ones(3), method=method, steps=9).mean)

    assert_matches_differences(loss, [0.9, 0.3, 0.05, 0.04])


def test_smooth_weights_gradient_by_args_matches_differences():
    def loss(center):
        method = ng.sr(ng.Gaussian(2), weights="smooth")
        options = {"method": method, "steps": 9, "args": (center,)}
        return ng.minimize(lambda x, c: sphere(x - c), np.zeros(2), **options).mean.sum()

    assert_matches_differences(loss, [1.0, 2.0])


def test_gradient_memory_grows_with_square_root_of_steps():
    def measure_temporary_bytes(steps):
        gradient = jax.grad(lambda x0: sphere(ng.minimize(sphere, x0, 1, steps=steps).mean))
        return jax.jit(gradient).lower(np.ones(20)).compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(10_000) < 12 * measure_temporary_bytes(100)


def test_implicit_gradient_matches_ridge_solution_for_args_and_closures():
    rng = np.random.default_rng(0)
    inputs, targets = rng.standard_normal((8, 3)), rng.standard_normal(8)

    def loss(w, penalty):
        return sphere(inputs @ w - targets) + penalty * sphere(w)

    def solve_exactly(penalty):
        w = jnp.linalg.solve(inputs.T @ inputs + penalty * np.eye(3), inputs.T @ targets)
        return w.sum() + loss(w, penalty)

    def solve_with_args(penalty):
        result = ng.minimize(loss, np.zeros(3), args=(penalty,))
        return result.x.sum() + result.fun

    def solve_with_closure(penalty):
        result = ng.maximize(lambda w: -loss(w, penalty), np.zeros(3))
        return result.mean.sum() - result.fun

    expected = pytest.approx(float(jax.grad(solve_exactly)(2.0)), rel=1e-6)
    assert float(jax.grad(jax.jit(solve_with_args))(2.0)) == expected
    assert float(jax.grad(solve_with_closure)(2.0)) == expected
    second_derivative = float(jax.jit(jax.hessian(solve_with_args))(2.0))
    assert second_derivative == pytest.approx(float(jax.hessian(solve_exactly)(2.0)), rel=1e-5)


def test_implicit_jacobian_is_exact_with_active_bound_constraint_and_integer():
    def solve_by_search(p):
        center, radius, upper_bound, fixed = p
        result = ng.minimize(
            lambda x: sphere(x - center * np.array([3, 4, 2, 1, 2.2, 0])),
            jnp.zeros(6).at[5].set(fixed),
            1.0,
            constraints=lambda x: jnp.stack([sphere(x[:2]) - radius**2, x[3] - 9]),
            bounds=([-9, -9, -9, -9, -9, fixed], [9, np.inf, upper_bound, 9, 9, fixed]),
            integer=np.arange(6) == 4,
        )
        return jnp.append(result.x, result.fun)

    def solve_exactly(p):
        center, radius, upper_bound, fixed = p
        x = jnp.array([0.6 * radius, 0.8 * radius, upper_bound, center, 2, fixed])
        return jnp.append(x, sphere(x - center * np.array([3, 4, 2, 1, 2.2, 0])))

    p = jnp.array([1.0, 2.0, 0.5, 0.25])
    np.testing.assert_allclose(
        jax.jit(jax.jacrev(solve_by_search))(p), jax.jacrev(solve_exactly)(p), atol=1e-4
    )


def test_value_derivative_with_large_variables_matches_closed_form():
    def solve(limit):
        options = {"constraints": lambda x: x[0] / 1e6 - limit}
        return ng.minimize(lambda x: sphere(x / 1e6 - 3), jnp.zeros(2), 1e6, **options).fun

    with jax.enable_x64(False):
        assert jax.jit(jax.grad(solve))(1.0) == pytest.approx(-4, rel=1e-3)


def compute_lasso_loss(x, penalty):
    return sphere(x - np.array([2, 0.2, -0.1])) / 2 + penalty * jnp.abs(x).sum()


def solve_lasso(penalty, max_evals=10_000, target=-1.0):
    options = {"args": (penalty,), "max_evals": max_evals, "target": target}
    return ng.minimize(compute_lasso_loss, jnp.ones(3), **options).x.sum()


@pytest.mark.parametrize(
    ("penalty", "options", "message"),
    [
        (0.5, {}, "not twice differentiable"),
        (0.05, {"max_evals": 21}, "not close to the optimum.*max_evals"),
        (0.05, {"target": 0.5}, "not close to the optimum.*Reached the target"),
    ],
)
def test_invalid_derivative_raises_and_is_nan_under_jit(penalty, options, message):
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match=message):
            jax.grad(solve_lasso)(penalty, **options)
        assert jax.grad(solve_lasso)(0.05) == pytest.approx(-1, rel=1e-3)
        if not options:
            derivatives = jax.jit(jax.vmap(jax.grad(solve_lasso)))(jnp.array([penalty, 0.05]))
            np.testing.assert_allclose(derivatives, [np.nan, -1], rtol=1e-3)


def test_singular_hessian_raises_for_x_but_not_for_fun():
    def solve(a):
        return ng.minimize(lambda x, a: (x.sum() - a) ** 2 + 3 * a, jnp.zeros(2), args=(a,))

    assert jax.grad(lambda a: solve(a).fun)(1.0) == pytest.approx(3)
    with pytest.raises(ValueError, match="Hessian of f is singular"):
        jax.grad(lambda a: solve(a).x[0])(1.0)


def test_steps_with_rank_weights_raise_for_x_but_not_for_fun():
    def solve(center):
        return ng.minimize(lambda x, c: sphere(x - c), np.zeros(2), args=(center,), steps=3)

    for transform in (jax.grad, lambda f: jax.jit(jax.jacfwd(f))):
        with pytest.raises(ValueError, match=r'Omit steps=.*weights="smooth"'):
            transform(lambda center: solve(center).x[0])(1.0)
    assert_matches_differences(lambda center: solve(center).fun, 1.0)


def test_noisy_optimum_has_approximate_derivative():
    def solve(center):
        def f(x, key):
            return sphere(x - center - 0.1 * jax.random.normal(key, (2,)))

        return ng.minimize(f, jnp.zeros(2), has_key=True, noisy=True, max_evals=3000).x

    np.testing.assert_allclose(jax.jit(jax.jacfwd(solve))(2.0), 1, rtol=1e-6)


def test_optimum_on_mesh_has_derivative_by_args_and_bounds():
    def solve(p):
        options = {"bounds": (None, [p[1], 9]), "mesh": mesh}
        x = ng.minimize(lambda x, c: sphere(x - c), np.zeros(2), args=(p[0],), **options).x
        return 2 * x[0] + 3 * x[1]

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("devices",))
    np.testing.assert_allclose(jax.grad(solve)(jnp.array([2.0, 1])), [3, 2])
