"""Ways to run a search that several test modules use."""

import jax
import jax.numpy as jnp
import numpy as np

import natgrad_jax as ng
from tests.problems import make_quadratic_args, quadratic, sphere


class CountingSphere:
    """A host objective that counts its calls, and raises `error` in call number `failing_call`."""

    def __init__(self, failing_call=None, error=RuntimeError):
        self.call_count, self.failing_call, self.error = 0, failing_call, error

    def __call__(self, x):
        self.call_count += 1
        if self.call_count == self.failing_call:
            raise self.error("the simulator failed")
        return float(sphere(x))


def minimize_briefly(f, **options):
    """20 generations of 10 points, unless `options` override them."""
    return ng.minimize(f, np.ones(4), 1, **{"method": ng.cma(popsize=10), "steps": 20} | options)


def minimize_quadratic(**options):
    return ng.minimize(quadratic, **{"x0": np.zeros(3), "args": make_quadratic_args()} | options)


def minimize_variant(
    make_method, x0=(0, 0, 0), sigma=1.0, *, max_evals=None, dtype=np.float64, **variant
):
    """Minimize the quadratic that `make_quadratic_args(**variant)` defines."""
    x0, args = np.array(x0, dtype), make_quadratic_args(dtype=dtype, **variant)
    return ng.minimize(quadratic, x0, sigma, method=make_method(3), args=args, max_evals=max_evals)


def scan_generations(search, f, generation_count, g=None):
    """Ask and tell in a scan. Return the result, the points, and whether all states were finite."""

    def run_generation(state, _):
        points = search.ask(state)
        state = search.tell(state, jax.vmap(f)(points), g and jax.vmap(g)(points))
        is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)])
        return state, (points, is_finite.all())

    @jax.jit
    def run_search():
        state = search.init(0)
        state, (points, is_finite) = jax.lax.scan(run_generation, state, length=generation_count)
        return search.result(state), points.reshape(-1, points.shape[-1]), is_finite.all()

    return jax.device_get(run_search())
