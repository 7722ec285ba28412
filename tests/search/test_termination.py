import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad_jax as ng
from tests.problems import is_all_finite, make_quadratic_args, quadratic, sphere
from tests.search.helpers import minimize_variant

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


def test_float32_state_stays_finite_past_termination(make_method):
    search = ng.Search(np.zeros(3, np.float32), 1.0, method=make_method(3))

    @jax.jit
    def scan_search(args):
        def run_generation(state, _):
            state = search.tell(state, jax.vmap(lambda x: quadratic(x, *args))(search.ask(state)))
            return state, jnp.stack([jnp.isfinite(a).all() for a in jax.tree.leaves(state)]).all()

        state, is_finite = jax.lax.scan(run_generation, search.init(0), length=20000)
        return search.result(state), is_finite.all()

    def run_search(**variant):
        result, is_finite = scan_search(make_quadratic_args(dtype=np.float32, **variant))
        assert is_finite
        return result

    np.testing.assert_allclose(run_search().mean, 1, atol=1e-4)
    np.testing.assert_allclose(run_search(center=0).mean, 0, atol=1e-4)
    assert run_search(height=0).status == ng.Status.FLAT
    assert run_search(height=np.nan).status == ng.Status.NO_FINITE_VALUE
    assert not run_search(height=-1).success


def test_constant_objective_gives_flat_status(make_method):
    result = minimize_variant(make_method, (-9, 0, 0), height=0, left_offset=1, dtype=np.float32)
    assert (result.fun, result.success) == (1, False)
    assert "flat" in result.message and result.nfev < 1000 and is_all_finite(result.state)


def test_all_nan_objective_reports_no_finite_value(make_method):
    result = minimize_variant(make_method, height=np.nan, max_evals=500, dtype=np.float32)
    assert result.nfev <= 500 and not result.success and is_all_finite(result.state)
    assert "no finite value was seen" in result.message.lower()


@pytest.mark.parametrize("variant", [{"height": -1}, {"left_offset": -np.inf}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unbounded_objective_gives_diverged_status(make_method, variant, dtype):
    result = minimize_variant(make_method, dtype=dtype, **variant)
    assert result.status == ng.Status.DIVERGED and is_all_finite(result.state)


def test_each_criterion_sets_success_and_message(make_method):
    def run_search(**criterion):
        return ng.minimize(sphere, np.ones(5), 1, method=make_method(5), **criterion)

    target, budget, converged = run_search(target=1e-3), run_search(max_evals=50), run_search()
    assert [bool(r.success) for r in (target, budget, converged)] == [True, False, True]
    assert "target" in target.message and target.fun <= 1e-3
    assert "max_evals" in budget.message and budget.nfev <= 50
    assert "Converged" in converged.message and converged.fun < 1e-20


def test_undeclared_noise_is_not_success():
    def f(x, key):
        return 1e-9 * sphere(x) + jax.random.normal(key)

    result = ng.minimize(f, np.ones(3), has_key=True, method=ng.snes(), key=range(4))
    assert not result.success.any() and "noisy=True" in result.message
