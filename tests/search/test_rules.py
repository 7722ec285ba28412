"""The termination, restart, constraint and noise rules, each on inputs with a known outcome."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import natgrad_jax as ng
from natgrad_jax.search import confirmation, constraints, noise, probing, restarts, termination
from natgrad_jax.search.arguments import SearchOptions, make_config
from natgrad_jax.search.incumbent import Incumbent
from natgrad_jax.search.runs import Phase
from natgrad_jax.search.state import Evaluation
from natgrad_jax.search.step import init_search
from natgrad_jax.search.termination import PopulationSummary, ValueSummary

pytestmark = pytest.mark.unoptimized

EPS = np.finfo(np.float32).eps


def summarize(best=1.0, worst=2.0, spread=1e-6):
    return PopulationSummary(*map(jnp.float32, (best, worst, spread)))


def make_values(best, worst):
    return ValueSummary(jnp.float32(best), jnp.float32(worst))


def make_search(best_value=0.0, phase=Phase.INITIAL, **options):
    """A state in two variables, whose earlier runs found `best_value` at (1, 1)."""
    config = make_config(SearchOptions(np.zeros(2), 1.0, ng.cma(), **options))
    state = init_search(config, np.zeros(2, np.uint32))
    best = Incumbent(jnp.ones(2), jnp.float32(best_value), jnp.float32(0), jnp.zeros(0))
    return config, state._replace(
        run=state.run._replace(previous_best=best, phase=jnp.int32(phase))
    )


def test_tol_fun_is_relative_and_stricter_for_a_wide_search():
    for unit in (1e-20, 1, 1e20):
        assert termination.meets_tol_fun(summarize(unit, unit * (1 + 4 * EPS)))
        assert not termination.meets_tol_fun(summarize(unit, unit * (1 + 32 * EPS)))
    assert not termination.meets_tol_fun(summarize(1, 1 + 4 * EPS, spread=0.1))


@pytest.mark.parametrize(
    ("spread", "sigma", "is_range_negligible", "expected"),
    [
        (1e-13, 1, True, True),
        (1e-11, 1, True, False),
        (1e-13, 1e3, True, False),
        (1e-13, 1, False, False),
        (0, 1, False, True),
        (0, 0, True, False),  # every variable is discrete
    ],
)
def test_tol_x(spread, sigma, is_range_negligible, expected):
    summary, sigmas = summarize(spread=spread), jnp.full(2, sigma, jnp.float32)
    assert termination.meets_tol_x(summary, sigmas, is_range_negligible) == expected


def test_tol_x_up():
    assert termination.meets_tol_x_up(summarize(spread=1e15))
    assert not termination.meets_tol_x_up(summarize(spread=1e12))


def test_criteria_that_count_generations():
    state = termination.init_termination(jnp.zeros(4))
    assert termination.meets_equal_fun_values(state._replace(equal_value_count=20), 20)
    assert not termination.meets_equal_fun_values(state._replace(equal_value_count=19), 20)
    stagnant = state._replace(stagnation_count=150)
    assert termination.meets_stagnation(stagnant, 20, 4)
    assert not termination.meets_stagnation(stagnant._replace(age=1000), 20, 4)
    flat = state._replace(converged_count=30)
    assert termination.meets_flat_fitness(flat, summarize())
    assert not termination.meets_flat_fitness(flat._replace(has_varied=1), summarize())


@pytest.mark.parametrize(
    ("worst", "phase", "expected"),
    [(5.001, Phase.RESTART, True), (5.1, Phase.RESTART, False), (5.001, Phase.CONFIRMATION, False)],
)
def test_run_that_converges_to_a_worse_value_is_abandoned(worst, phase, expected):
    config, state = make_search(phase=phase, restarts=2)
    decisions = []
    for _ in range(5):
        restart, is_abandoned = restarts.update_restarts(
            config, state, jnp.eye(2), make_values(5, worst)
        )
        state = state._replace(restart=restart)
        decisions.append(bool(is_abandoned))
    assert decisions == [False] * 4 + [expected]


@pytest.mark.parametrize(("budget", "count", "batches", "scale"), [(0, 3, 8, 1), (9, 2, 1, 0.25)])
def test_restart_doubles_the_population_unless_a_small_run_is_due(budget, count, batches, scale):
    config, state = make_search(restarts=9, bounds=(-30, 30))
    state = state._replace(restart=state.restart._replace(count=2, small_run_budget=budget))
    restart, plan = restarts.plan_restart(config, state, make_values(5, 5), jax.random.key(0))
    assert (restart.count, plan.batches, plan.scale[0]) == (count, batches, scale)
    assert 2 < np.abs(plan.mean).max() <= 30


@pytest.mark.parametrize(
    ("f", "expected"),
    [(lambda d: d @ d, True), (lambda d: d @ d + abs(d.sum()), False), (lambda d: d[0] ** 4, True)],
)
def test_probes_distinguish_a_smooth_minimum_from_a_kink(f, expected):
    config, state = make_search(phase=Phase.PROBING)
    state = state._replace(probes=probing.init_probes(jnp.full(2, 1e-4)))
    for generation in range(3):
        state = state._replace(generation=jnp.int32(generation))
        points = probing.make_probes(config, state, jnp.arange(6))
        assert ((points != 1).sum(axis=1) <= 1).all()
        state = state._replace(probes=probing.update_probes(config, state, jax.vmap(f)(points - 1)))
    assert (
        probing.is_last_probe_batch(config, state) and probing.is_smooth(state.probes) == expected
    )


@pytest.mark.parametrize(("value", "expected"), [(3.05, True), (3.2, False), (2.8, False)])
def test_only_an_equal_value_confirms_a_result(value, expected):
    _, state = make_search(3.0, Phase.CONFIRMATION)
    state = state._replace(confirmation=state.confirmation._replace(tolerance=0.1))
    assert confirmation.is_reproduced(state, *make_values(value, value)) == expected


@pytest.mark.parametrize("active_count", [10, 40])
def test_margin_keeps_a_fixed_fraction_of_the_points_feasible(active_count):
    config = make_config(SearchOptions(np.zeros(50), 1.0, ng.cma())).with_constraint_counts(50, 0)
    multipliers = (jnp.arange(50) < active_count) * 1.0
    margin = constraints._compute_margin(config, multipliers, jnp.ones(50))[0]
    assert scipy.stats.norm.cdf(margin) ** active_count == pytest.approx(0.05, rel=1e-3)


def test_multiplier_converges_to_that_of_a_linear_problem():
    """f = −3x subject to x ≤ 0 has the multiplier 3. The population is where the margin puts it."""
    config = make_search()[0].with_constraint_counts(1, 0)
    x = jnp.linspace(-1, 1, 11)
    x -= constraints.MIN_FEASIBILITY_MARGIN * x.std()
    evaluation, is_valid = Evaluation(-3 * x, x[:, None]), jnp.ones(11, bool)

    def update(_, lagrangian):
        return constraints.assign_fitness(config, lagrangian, evaluation, is_valid, 1.0, 1.0)[1]

    lagrangian = jax.lax.fori_loop(0, 100, update, constraints.init_lagrangian(1, jnp.float32))
    np.testing.assert_allclose(lagrangian.multipliers, 3, rtol=1e-3)


@pytest.mark.parametrize(
    ("fitness", "is_noisy"), [([1, -1, 1, -1, 0], True), ([1, 2, 3, 4, 0], False)]
)
def test_noise_shortens_the_step_and_widens_the_search(fitness, is_noisy):
    state = noise.init_noise(jnp.float32)._replace(step_fraction=0.5)
    new, factors = noise.update_noise(state, jnp.float32(fitness), 0.5, jnp.array([1.0, 9.0]))
    assert (new.step_fraction < 0.5) == (factors[0] > 1) == is_noisy
    assert factors[1] <= 1  # already at the largest scale


@pytest.mark.parametrize(("variance", "expected"), [(1.0, False), (0.01, True)])
def test_noisy_target_needs_a_margin_of_standard_errors(variance, expected):
    _, state = make_search(noisy=True)
    state = state._replace(
        incumbent=state.incumbent._replace(value=-0.2),
        noise=state.noise._replace(variance=variance, squared_weight=0.01),
        generation=50,
    )
    assert noise.is_target_supported(state, 0.0) == expected
