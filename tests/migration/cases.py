"""The problems behind the files in `fixtures/`, which natgrad_jax 0.2.0 wrote.

This module uses only the documented API and Python 3.11 syntax, so that both 0.2.0 and the current
version import it. A change to a case invalidates its fixtures.

| File in `fixtures/` | Content | Cases |
|---|---|---|
| `state_NAME.pkl` | A `Search` state after `GENERATION_COUNT` generations | `SEARCH_CASES` |
| `state_NAME.npz` | The format-2 checkpoint of that state, unless it is batched | `SEARCH_CASES` |
| `result_NAME.pkl` | A `Result` of `minimize` that ended at `max_evals` | `RESULT_CASES` |
| `result_NAME.npz` | The format-2 checkpoint of that run, unless it is batched | `RESULT_CASES` |
| `sampler_NAME.pkl` | An Optuna `Sampler` | `OPTUNA_CASES` |
| `study_NAME.pkl` | The study that holds that sampler | `OPTUNA_CASES` |
| `evolve_NAME.pkl`, `.msgpack` | An optax state: pickle, `flax.serialization` | `EVOLVE_CASES` |
| `objects.pkl` | Methods, families and searches in a user's containers | `make_objects` |
| `protocol0.pkl` | `evolve_cma.pkl` in pickle's text protocol | |
| `v1_NAME.npz`, `v2_NAME.npz` | Checkpoints of the sphere in formats 1 and 2 | test_searches.py |
| `expected.json` | By file stem, what 0.2.0 returns when it resumes from the file | |

`fixtures/python311/` has the `PYTHON311_FIXTURES`, written under Python 3.11 with jax 0.10.2.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import gammaln

import natgrad_jax as ng
from natgrad_jax.methods.gaussian import GaussianMethod, GaussianState

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
PYTHON311_FIXTURES = ("state_all_features", "result_history", "sampler_cma", "evolve_chain")
SEED = 7
BATCH_SEEDS = (7, 8, 9)
GENERATION_COUNT = 5
RESULT_MAX_EVALS = 70
CENTER = np.array([0.3, 2.9, 1.2], np.float32)
FINITE_VALUES = np.array([3, 1, 4, 1.5, 9, 0.5, 6, 5], np.float32)


class CrossEntropy(GaussianMethod):
    """The user-defined method of docs/architecture.md."""

    rate: float

    def tell(self, state, sample, feedback):
        elite = sample.steps[jnp.argsort(feedback.values)[: self.popsize // 4]]
        rate = self.rate * feedback.share
        variance = (1 - rate) * state.factor**2 + rate * jnp.mean(elite**2, axis=0)
        return GaussianState(state.mean + rate * elite.mean(axis=0), jnp.sqrt(variance))


def flatten_point(x):
    return ravel_pytree(x)[0]


def quadratic(x, center=CENTER):
    return jnp.sum(np.array([1, 2, 3], np.float32) * (flatten_point(x) - center) ** 2)


def negated_quadratic(x):
    return -quadratic(x)


def numpy_quadratic(x):
    return float(np.sum([1, 2, 3] * (x - CENTER) ** 2))


def linear_constraint(x):
    return flatten_point(x)[:2].sum(keepdims=True) - 2


def ring_energy(x):
    """For an even n the minimum is −n, at the two alternating vectors of ±1."""
    return jnp.sum(x * jnp.roll(x, 1)).astype(float)


def linear_energy(x):
    return jnp.sum(x * (-1) ** np.arange(len(x))).astype(float)


def finite_objective(x):
    return jnp.asarray(FINITE_VALUES)[x]


def scalar_quadratic(x):
    return jnp.sum((x - 3) ** 2)


def make_ring_family(n):
    return ng.Binary(n, [(i, (i + 1) % n) for i in range(n)])


def make_gamma_family():
    """The user-defined family of docs/families.md."""
    return ng.ExponentialFamily(
        statistics=lambda x: jnp.stack([jnp.log(x), x]),
        log_partition=lambda theta: gammaln(theta[0] + 1) - (theta[0] + 1) * jnp.log(-theta[1]),
        sample=lambda key, theta, shape: jax.random.gamma(key, theta[0] + 1, shape) / -theta[1],
        domain=lambda theta: theta[0] > -1,
        dim=2,
    )


@dataclasses.dataclass(frozen=True)
class Case:
    """A problem with its optimal value. Build and run it under `jax.enable_x64(case.x64)`."""

    make_method: Callable[[], Any] = ng.cma
    options: dict = dataclasses.field(default_factory=dict)
    objective: Callable = quadratic
    x0: Any = dataclasses.field(default_factory=lambda: np.ones(3))
    sigma: Any = 0.5
    optimum: float = 0.0
    x64: bool = False
    is_batched: bool = False  # one run for each of BATCH_SEEDS
    is_external: bool = False
    generation_count: int = GENERATION_COUNT

    def make_search(self, **options):
        return ng.Search(self.x0, self.sigma, method=self.make_method(), **self.options | options)

    def minimize(self, **options):
        objective = ng.external(self.objective) if self.is_external else self.objective
        options = {"key": list(BATCH_SEEDS) if self.is_batched else SEED} | self.options | options
        return ng.minimize(objective, self.x0, self.sigma, method=self.make_method(), **options)

    def run_generation(self, search, state):
        """Ask, evaluate and tell once, for an unbatched state."""
        points = search.ask(state)
        feedback = {}
        if self.make_method().uses_gradients:
            feedback["gradients"] = jax.vmap(jax.grad(self.objective))(points)
        if "constraints" in self.options:
            feedback["constraints"] = jax.vmap(linear_constraint)(points)
        return search.tell(state, jax.vmap(self.objective)(points), **feedback)


METHOD_FACTORIES = {
    "cma": ng.cma,
    "diagonal": lambda: ng.cma("diagonal"),
    "low_rank": lambda: ng.cma("low_rank"),
    "xnes": ng.xnes,
    "snes": ng.snes,
    "sr": lambda: ng.sr(ng.Gaussian(3)),
    "graph_sr": lambda: ng.sr(ng.Gaussian(3, [(0, 1)])),
    "regression": ng.regression,
    "graph_regression": lambda: ng.regression(ng.Gaussian(3, [(0, 1)])),
    "pathwise": ng.pathwise,
    "cross_entropy": lambda: CrossEntropy(popsize=40, diagonal=True, rate=0.5),
}
FEATURES = {
    "bounds": (-2, 2.5),
    "constraints": linear_constraint,
    "integer": np.array([False, True, False]),
    "categorical": np.array([0, 0, 3]),
    "restarts": 2,
    "noisy": True,
}
FEATURE_OPTIMA = {"bounds": 0.32, "constraints": 0.96, "integer": 0.02, "categorical": 0.12}
DETERMINISTIC_FEATURES = {name: value for name, value in FEATURES.items() if name != "noisy"}
ALL_FEATURES_OPTIMUM = 1.83  # at (0, 2, 1)
PYTREE_X0 = {"bias": 1.0, "weights": (np.ones(2), None)}


def _make_binary_case(n, make_method, objective=ring_energy):
    return Case(make_method, objective=objective, x0=np.ones(n), sigma=None, optimum=-n)


SEARCH_CASES = {
    **{name: Case(factory) for name, factory in METHOD_FACTORIES.items()},
    **{
        name: Case(options={name: value}, optimum=FEATURE_OPTIMA.get(name, 0.0))
        for name, value in FEATURES.items()
    },
    "sr_independent": _make_binary_case(6, lambda: ng.sr(ng.Binary(6)), linear_energy),
    "sr_enumerated": _make_binary_case(6, lambda: ng.sr(make_ring_family(6))),
    "sr_gibbs": _make_binary_case(14, lambda: ng.sr(make_ring_family(14))),
    "binary_regression": _make_binary_case(6, lambda: ng.regression(make_ring_family(6))),
    "sr_finite": Case(
        lambda: ng.sr(ng.Finite.saturated(8)),
        objective=finite_objective,
        x0=0,
        sigma=None,
        optimum=0.5,
    ),
    "sr_generic": Case(lambda: ng.sr(make_gamma_family()), objective=scalar_quadratic, x0=2.0),
    "deterministic_features": Case(options=DETERMINISTIC_FEATURES, optimum=ALL_FEATURES_OPTIMUM),
    "all_features": Case(options=FEATURES, optimum=ALL_FEATURES_OPTIMUM),
    "all_categorical": Case(options={"categorical": np.array([4, 4, 3])}, optimum=0.23),
    "regression_features": Case(
        ng.regression, {"bounds": FEATURES["bounds"], "restarts": 2}, optimum=0.32
    ),
    "after_restart": Case(options={"restarts": 2}, generation_count=150),
    "maximize": Case(options={"maximize": True}, objective=negated_quadratic),
    "pytree": Case(x0=PYTREE_X0),
    "batch": Case(is_batched=True),
    "cma_float64": Case(x64=True),
    "regression_float64": Case(ng.regression, x64=True),
    "all_features_float64": Case(options=FEATURES, optimum=ALL_FEATURES_OPTIMUM, x64=True),
}
RESULT_CASES = {
    "compiled": Case(),
    "external": Case(objective=numpy_quadratic, is_external=True),
    "history": Case(options={"history": True}),
    "args": Case(ng.snes, {"args": (CENTER + 1,)}, x0=PYTREE_X0),
    "features": Case(options=DETERMINISTIC_FEATURES, optimum=ALL_FEATURES_OPTIMUM, x64=True),
    "batch": Case(is_batched=True),
}


@dataclasses.dataclass(frozen=True)
class OptunaCase:
    """A study of `complete_count` trials and then `running_count` asked but untold trials."""

    make_method: Callable[[], Any]
    complete_count: int
    running_count: int


OPTUNA_CASES = {
    "cma": OptunaCase(ng.cma, 23, 0),
    "running": OptunaCase(ng.cma, 23, 3),
    "oversubscribed": OptunaCase(ng.cma, 12, 14),  # more running trials than popsize
    "snes": OptunaCase(ng.snes, 14, 0),
    "unused": OptunaCase(ng.cma, 0, 0),
}


def optuna_objective(trial):
    """The minimum is 0."""
    activation = trial.suggest_categorical("activation", ["relu", "tanh", "gelu"])
    return (
        (trial.suggest_float("shift", -5, 5) - 1) ** 2
        + (np.log10(trial.suggest_float("rate", 1e-5, 1, log=True)) + 3) ** 2
        + (trial.suggest_int("depth", 1, 9) - 4) ** 2
        + (trial.suggest_float("dropout", 0, 1, step=0.25) - 0.25) ** 2
        + (activation != "tanh")
    )


# Each minimises `quadratic` from `make_evolve_parameters()`, in float32.
EVOLVE_CASES = {
    "cma": lambda: ng.evolve(ng.cma(), 0.5, SEED),
    "snes": lambda: ng.evolve(ng.snes(), 0.5, SEED),
    "regression": lambda: ng.evolve(ng.regression(), 0.5, SEED),
    "pathwise": lambda: ng.evolve(ng.pathwise(), 0.5, SEED),
    "chain": lambda: optax.chain(ng.evolve(ng.snes(), 0.5, SEED), optax.ema(0.3)),
}


def make_evolve_parameters():
    return {"bias": jnp.ones(()), "weights": jnp.ones(2)}


def run_evolve_step(optimizer, state, parameters):
    updates, state = optimizer.update(None, state, parameters, value_fn=quadratic)
    return state, optax.apply_updates(parameters, updates)


PICKLED_SEARCHES = ("deterministic_features", "maximize", "pytree", "all_categorical")


class UserRecord(NamedTuple):
    search: Any
    state: Any


@dataclasses.dataclass(frozen=True, slots=True)
class UserContainer:
    methods: dict
    records: dict
    aliases: tuple  # two references to one method
    float64_array: Any
    structure: Any


def make_methods():
    return {
        name: case.make_method() for name, case in SEARCH_CASES.items() if name != "sr_generic"
    } | {
        "settings": ng.cma(popsize=12, mean_rate=0.5),
        "schedule": ng.cma(mean_rate=compute_rate),
        "sweeps": ng.sr(ng.Binary(14, [(0, 1)], sweeps=9)),
        "user_family": ng.sr(
            ng.ExponentialFamily(flatten_point, quadratic, sample_outcomes, dim=3)
        ),
    }


def compute_rate(step):
    return 1 / (1 + step)


def sample_outcomes(key, theta, shape):
    return theta + jax.random.normal(key, (*shape, 3))


def make_objects():
    methods, records = make_methods(), {}
    for name in PICKLED_SEARCHES:
        search = SEARCH_CASES[name].make_search(max_evals=700)
        state = search.init(SEED)
        for _ in range(GENERATION_COUNT):
            state = SEARCH_CASES[name].run_generation(search, state)
        records[name] = UserRecord(search, state)
    with jax.enable_x64(True):
        float64_array = jnp.array([1 + 2.0**-40])
    structure = jax.tree.structure(PYTREE_X0)
    return UserContainer(methods, records, (methods["cma"],) * 2, float64_array, structure)
