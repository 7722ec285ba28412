"""First and later times of each public call: `python -m benchmarks.calls [name_filter]`.

Many programs in a first call show code that runs op by op. Any in a later call, which gets new
values, show code that recompiles.
"""

import functools
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optuna
import scipy.optimize
from matplotlib.figure import Figure

import natgrad_jax as ng
from benchmarks.report import wall_time, write_table
from benchmarks.structure import make_band_edges
from natgrad_jax import plot, toric
from natgrad_jax.adapters.optuna import Sampler

jax.config.update("jax_enable_x64", True)
optuna.logging.set_verbosity(optuna.logging.ERROR)

STEPS = 30
CASES = {}  # each maps a size to a function of a seed


def register_case(name, sizes=(7, 70)):
    return lambda make_call: CASES.setdefault(name, (make_call, sizes))


def sample_values(seed, *shape):
    return np.random.default_rng(seed).uniform(0.1, 0.9, shape)


def spring_energy(x):
    return ((x[1:] - x[:-1] - 0.1) ** 2).sum() + x[0] ** 2


def upper_limit_constraints(x):
    return x[:3] - 1


def make_minimize_call(n, f=spring_energy, **keywords):
    return lambda seed: ng.minimize(f, sample_values(seed, n), key=seed, steps=STEPS, **keywords).x


METHODS = {
    "cma": lambda n: ng.cma(),
    "diagonal": lambda n: ng.cma("diagonal"),
    "low_rank": lambda n: ng.cma("low_rank"),
    "xnes": lambda n: ng.xnes(),
    "snes": lambda n: ng.snes(),
    "pathwise": lambda n: ng.pathwise(),
    "sr": lambda n: ng.sr(ng.Gaussian(n)),
    "sr on a chain": lambda n: ng.sr(ng.Gaussian(n, make_band_edges(n))),
    "sr on bits": lambda n: ng.sr(ng.Binary(n, make_band_edges(n))),
    "regression": lambda n: ng.regression(),
    "regression on a chain": lambda n: ng.regression(ng.Gaussian(n, make_band_edges(n))),
    "regression on bits": lambda n: ng.regression(ng.Binary(n, make_band_edges(n))),
}
for name, method in METHODS.items():
    sizes = (3, 30) if name == "regression" else (7, 70)
    register_case(f"`minimize`, {name}", sizes)(
        lambda n, method=method: make_minimize_call(n, method=method(n))
    )


def make_all_features_call(n):
    discrete_masks = {"integer": np.arange(n) == 1, "categorical": 3 * (np.arange(n) == 2)}
    keywords = {
        "bounds": (-3, 3),
        "constraints": upper_limit_constraints,
        "noisy": True,
        "restarts": 3,
    }
    return lambda seed: ng.minimize(
        spring_energy,
        np.zeros(n),
        key=seed,
        steps=STEPS,
        history=True,
        **discrete_masks,
        **keywords,
    )


def make_checkpoint_call(n):
    def call(seed):
        with tempfile.TemporaryDirectory() as directory:
            return make_minimize_call(
                n, ng.external(spring_energy), checkpoint=f"{directory}/run.npz"
            )(seed)

    return call


def shifted_spring_energy(x, center):
    return spring_energy(x - center)


def sum_minimizer(center):
    return ng.minimize(
        shifted_spring_energy, np.zeros(len(center)), args=(center,), target=1e-6
    ).x.sum()


register_case("`minimize`, every feature")(make_all_features_call)
register_case("`minimize`, external")(
    lambda n: make_minimize_call(n, ng.external(spring_energy), restarts=2)
)
register_case("`minimize`, external and checkpoint")(make_checkpoint_call)
register_case("`minimize`, 13 keys")(
    lambda n: (
        lambda seed: ng.minimize(spring_energy, np.ones(n), key=np.arange(13) + seed, steps=STEPS)
    )
)
register_case("`minimize` under `grad`", (3, 30))(
    lambda n: lambda seed: jax.grad(sum_minimizer)(sample_values(seed, n))
)


@register_case("`minimize`, a pytree of n leaves")
def _(n):
    def f(tree):
        return spring_energy(jnp.stack(list(tree.values())))

    return lambda seed: ng.minimize(f, dict(enumerate(sample_values(seed, n))), steps=STEPS).x


@register_case("`Search`")
def _(n):
    def call(seed):
        search = ng.Search(
            sample_values(seed, n), bounds=(-3, 3), constraints=upper_limit_constraints, steps=STEPS
        )
        state = search.include(search.init(seed), np.zeros(n), spring_energy(np.zeros(n)))
        while not search.done(state):
            state = search.tell(state, list(map(spring_energy, search.ask(state))))
        return search.result(state)

    return call


@register_case("`scipy_method`")
def _(n):
    keywords = {"method": ng.scipy_method, "bounds": [(-3, 3)] * n, "options": {"maxiter": STEPS}}
    return lambda seed: scipy.optimize.minimize(spring_energy, sample_values(seed, n), **keywords).x


@register_case("Optuna `Sampler`, 60 trials", (3, 30))
def _(n):
    def f(trial):
        return spring_energy(np.array([trial.suggest_float(f"x{i}", -3, 3) for i in range(n)]))

    return lambda seed: optuna.create_study(sampler=Sampler(seed=seed)).optimize(f, 60)


register_case("`find_edges`")(
    lambda n: lambda seed: ng.find_edges(spring_energy, sample_values(seed, n), key=seed)
)

OPTIMIZERS = {
    "`ngd`": ng.ngd(ng.Bernoulli()),
    "`variational`": ng.variational(data_size=1),
    '`variational("full")`': ng.variational(data_size=1, covariance="full"),
    "`evolve`": ng.evolve(ng.cma(), 0.1),
}


def make_training_call(optimizer, n):
    """Outside `jit`, with new closures in each call."""

    def call(seed):
        x, params = jnp.asarray(sample_values(seed, 130, n)), jnp.asarray(sample_values(seed, n))
        state = optimizer.init(params)
        functions = {"model_fn": lambda w: x @ w, "value_fn": lambda w: jnp.mean((x @ w) ** 2)}
        for _ in range(STEPS):
            updates, state = optimizer.update(params, state, params, **functions)
        return updates

    return call


for name, optimizer in OPTIMIZERS.items():
    register_case(name)(functools.partial(make_training_call, optimizer))


def sample_theta(family, seed):
    if isinstance(family, ng.Gaussian):
        return family.from_moments(
            sample_values(seed, family.n), np.diag(sample_values(seed, family.n))
        )
    return -sample_values(seed, family.dim)


@register_case("`scale_by_fisher`")
def _(n):
    family = ng.Gaussian(n)
    optimizer = optax.chain(ng.scale_by_fisher(family), optax.sgd(0.1))

    def call(seed):
        theta = sample_theta(family, seed)
        return optimizer.update(theta, optimizer.init(theta), theta)

    return call


def make_exponential_family(n):
    def sample(key, theta, shape):
        return jax.random.exponential(key, (*shape, n)) / jnp.broadcast_to(-theta, (*shape, n))

    return ng.ExponentialFamily(lambda x: x, lambda theta: -jnp.log(-theta).sum(), sample, dim=n)


def make_family_operations_call(make_family, size):
    family = make_family(size)

    def call(seed):
        theta, other = sample_theta(family, seed), sample_theta(family, seed + 1)
        eta, x = family.to_eta(theta), family.sample(seed, theta)
        charts = family.to_theta(eta), family.negative_entropy(eta), family.kl(theta, other)
        return charts, family.log_prob(theta, x), family.fisher_solve(theta, eta)

    return call


FAMILIES = {
    "`Gaussian`": (ng.Gaussian, (7, 70)),
    "`Gaussian` on a chain": (lambda n: ng.Gaussian(n, make_band_edges(n)), (7, 70)),
    "`Binary`": (lambda n: ng.Binary(n, make_band_edges(n)), (7, 14)),
    "`Finite`": (lambda states: ng.Finite(sample_values(0, states, 5)), (70, 700)),
    "`Categorical`": (ng.Categorical, (7, 70)),
    "a family from ψ": (make_exponential_family, (7, 70)),
}
for name, (make_family, sizes) in FAMILIES.items():
    register_case(f"Seven operations of {name}", sizes)(
        functools.partial(make_family_operations_call, make_family)
    )


def make_quartic(n, seed):
    return ng.Polynomial(
        np.vstack([4 * np.eye(n, dtype=int), np.eye(n)]), sample_values(seed, 2 * n)
    )


def register_gaussian_case(name, sizes, function):
    def make_call(n):
        family = ng.Gaussian(n)
        return lambda seed: function(family, sample_theta(family, seed), seed)

    register_case(name, sizes)(make_call)


register_gaussian_case("`fisher`", (3, 30), lambda family, theta, seed: family.fisher(theta))
register_gaussian_case(
    "`natural_grad` of a `Polynomial`",
    (7, 70),
    lambda family, theta, seed: ng.natural_grad(
        ng.relax(make_quartic(family.n, seed), family), family
    )(theta),
)
register_gaussian_case(
    "`natural_grad` by Monte Carlo",
    (7, 70),
    lambda family, theta, seed: ng.natural_grad(
        ng.relax(spring_energy, family, key=seed, samples=900), family
    )(theta),
)
register_gaussian_case(
    "`fit_natural_grad`",
    (3, 30),
    lambda family, theta, seed: ng.fit_natural_grad(
        family, family.sample(seed, theta, 900), sample_values(seed, 900)
    ),
)
register_gaussian_case(
    "`gibbs_family`",
    (7, 70),
    lambda family, theta, seed: ng.gibbs_family(spring_energy, family, theta, key=seed).to_eta(
        [-0.01]
    ),
)
register_gaussian_case(
    "`flow`",
    (3, 30),
    lambda family, theta, seed: ng.flow(
        ng.relax(make_quartic(family.n, seed), family), family, theta, [0, 0.5, 1]
    ),
)
register_case("`walsh`", (2**10, 2**14))(
    lambda size: lambda seed: ng.walsh(sample_values(seed, size))
)


def register_polygon_case(name, function, sizes=(7, 70)):
    """The model's states are points of a parabola, and f has a value for each."""

    def make_call(states):
        table = np.arange(states)[:, None] ** [1, 2]
        return lambda seed: function(table, sample_values(seed, states))

    register_case(name, sizes)(make_call)


def make_axes():
    return Figure().subplots()


def compute_interior_point(table, f):
    return f @ table / f.sum()


def compute_chart_gradient(table, f):
    return toric.monomial_chart(table).gradient(f)(1 + f[:2] / len(f) ** 2)


def plot_mixture_field(table, f):
    return plot.vector_field(
        toric.mixture_field(f, table), (0, len(f)), (0, len(f) ** 2), ax=make_axes()
    )


register_polygon_case(
    "`toric.probabilities`",
    lambda table, f: toric.probabilities(table, compute_interior_point(table, f)),
)
register_polygon_case("`toric.critical_points`", lambda table, f: toric.critical_points(f, table))
register_polygon_case("`toric.Chart.gradient`", compute_chart_gradient)
register_polygon_case("`toric.invariants`", lambda table, f: toric.invariants(table), (5, 9))
register_polygon_case("`plot.polytope`", lambda table, f: plot.polytope(table, ax=make_axes()))
register_polygon_case("`plot.vector_field`", plot_mixture_field)


@register_case("`plot.convergence` and `plot.scales`")
def _(n):
    run = ng.minimize(spring_energy, np.ones(n), steps=300, history=True)
    return lambda seed: (plot.convergence(run, ax=make_axes()), plot.scales(run, ax=make_axes()))


def main(name_filter=""):
    compile_durations = []

    def record_compilation(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compile_durations.append(seconds)

    def measure_call(call, seed):
        compile_durations.clear()
        return wall_time(lambda: call(seed)), len(compile_durations)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    rows = []
    for name, (make_call, sizes) in CASES.items():
        if name_filter in name:
            calls = [
                [measure_call(call, seed) for seed in range(3)] for call in map(make_call, sizes)
            ]
            first = [f"{runs[0][0]:.1f} ({runs[0][1]})" for runs in calls]
            later = [f"{1e3 * min(runs[1:])[0]:,.1f}" for runs in calls]
            recompile_count = sum(compiled for runs in calls for _, compiled in runs[1:])
            rows.append(
                [name, *(" / ".join(map(str, c)) for c in (sizes, first, later)), recompile_count]
            )
            print(*rows[-1], sep=" | ", file=sys.stderr)
    if not name_filter:
        header = ["Call", "Sizes", "First, s (programs)", "Later, ms", "Recompiled"]
        write_table("calls", header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
