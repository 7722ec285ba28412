import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from tests.compilation import record_compilations
from tests.models import SPINS, assert_matches
from tests.reference import cases

pytestmark = pytest.mark.unoptimized

LINE = ng.Gaussian(1)


@pytest.mark.float64
@pytest.mark.parametrize("case", cases("gibbs"))
def test_reference_values(case):
    points = [[t] for t in case["thetas"]]
    if case["kind"] == "finite":
        base = ng.Finite.saturated(len(case["f"]))
        gibbs = ng.gibbs_family(
            case["f"], base, np.log(case["base"][1:] / np.array(case["base"][0]))
        )
        assert_matches(
            case, p=np.exp([[gibbs.log_prob(t, x) for x in base.states] for t in points])
        )
    else:
        f = ng.Polynomial(case["exponents"], case["coefficients"])
        gibbs = ng.gibbs_family(f, LINE, LINE.from_moments(case["mu0"], case["Sigma0"]))
        x = np.linspace(-12, 12, 2401)
        density = np.exp(
            [jax.vmap(gibbs.log_prob, (None, 0))(np.array(t), x[:, None]) for t in points]
        )
        assert_matches(case, mean=np.trapezoid(density * x, x))
        assert_allclose(gibbs.sample(0, points[2], 10_000).mean(), case["mean"][2], atol=0.02)
    assert_matches(
        case,
        psi=[gibbs.log_partition(t) for t in points],
        F=[gibbs.to_eta(t)[0] for t in points],
        variance=[gibbs.fisher(t)[0, 0] for t in points],
    )
    assert_allclose(gibbs.to_eta([-1000]), case["f_min"], atol=1e-3)


@pytest.mark.float64
@pytest.mark.parametrize(("key", "rtol"), [(None, 1e-9), (0, 0.05)])
def test_grid_and_monte_carlo_match_a_closed_form_or_raise(key, rtol):
    plane = ng.Gaussian(2)
    gibbs = ng.gibbs_family(lambda x: jnp.sum(x**2), plane, [0, 0, -0.5, -0.5, 0], key=key)
    assert_allclose(gibbs.log_partition([-1]), -np.log(3), rtol=rtol)
    for t in [-1e5, 2]:  # too narrow to resolve, and divergent
        with pytest.raises(ValueError, match="Gibbs family's domain"):
            gibbs.log_partition([t])


def test_table_on_spins_is_the_statistic():
    gibbs = ng.gibbs_family(np.arange(8), SPINS, np.zeros(SPINS.dim))
    assert gibbs.statistics([-1, -1, 1]).tolist() == [6]
    assert gibbs.sample(0, [-50]).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="f must not be constant"):
        ng.gibbs_family(np.ones(8), SPINS, np.zeros(SPINS.dim))


@pytest.mark.parametrize(
    ("make_objective", "family", "key"),
    [
        (lambda scale: scale * np.arange(8), SPINS, None),
        (lambda scale: ng.Polynomial([2], [scale]), LINE, None),
        (lambda scale: ng.Polynomial([4], [scale]), LINE, None),
        (lambda _: jnp.sum, LINE, 0),
    ],
    ids=["table", "quadratic", "grid", "samples"],
)
def test_new_arrays_do_not_recompile(make_objective, family, key):
    means, counts = [], []
    for scale in (1.0, 2.0):
        with record_compilations() as compilations:
            theta = np.full(family.dim, -scale)
            gibbs = ng.gibbs_family(make_objective(scale), family, theta, key=key)
            means.append(gibbs.to_eta([-0.5]).item())
        counts.append(len(compilations))
    assert counts[0] > 0 == counts[1] and means[0] != means[1]


def test_inverse_chart_and_derivatives_match_a_closed_form():
    # With f = x² and q = N(0, v), η = v / (1 − 2tv) and Var(f) = 2η².
    def make_gibbs(variance):
        return ng.gibbs_family(ng.Polynomial([2], [1]), LINE, jnp.array([0, -0.5 / variance]))

    assert_allclose(make_gibbs(1.0).to_theta([0.25]), [-1.5], rtol=1e-4)
    assert_allclose(make_gibbs(1.0).fisher([0.25], "eta"), [[8]], rtol=1e-4)
    assert_allclose(jax.grad(lambda v: make_gibbs(v).to_theta([0.25])[0])(1.0), -0.5, rtol=1e-4)


@pytest.mark.parametrize(
    ("f", "t"),
    [
        (ng.Polynomial([4], [1]), 1e-4),
        (lambda x: jnp.sin(x[0]) - 300 * (jnp.abs(x[0] - 21) < 1), -1),
    ],
    ids=["divergent", "distant-minimum"],
)
def test_mass_outside_the_grid_raises(f, t):
    gibbs = ng.gibbs_family(f, LINE, [0, -0.5])
    assert_allclose(gibbs.log_partition([0]), 0, atol=1e-5)
    with pytest.raises(ValueError, match="Gibbs family's domain"):
        gibbs.log_partition([t])
