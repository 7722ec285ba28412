"""A sampler for Optuna."""

import dataclasses
import datetime
import math
import threading
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from natgrad_jax._core.packing import pack_tree
from natgrad_jax.methods import Method, cma
from natgrad_jax.search import Search
from natgrad_jax.search.checkpoint.format import FORMAT
from natgrad_jax.search.checkpoint.packed import (
    PackedState,
    check_format,
    decode_setting,
    encode_setting,
)

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
    from optuna.search_space import IntersectionSearchSpace
    from optuna.trial import FrozenTrial, TrialState
except ImportError as error:
    raise ImportError('The sampler needs Optuna: pip install "natgrad_jax[optuna]"') from error

UNLIMITED_RESTARTS = 2**30  # the study decides when to stop

# Trials rank by their tier, and within a tier by a value. That of a pruned trial is minus its last
# step, which is above both of these.
FEASIBLE_TIER, INFEASIBLE_TIER = -math.inf, -1e300

type Outcome = tuple[float, float]  # the tier, and the loss or the constraint violation
type Space = dict[str, BaseDistribution]


class _ParameterEncoding(NamedTuple):
    """One parameter as a variable: a category, a count of steps, or a number or its logarithm."""

    distribution: Any

    @property
    def category_count(self) -> int:
        is_categorical = isinstance(self.distribution, CategoricalDistribution)
        return len(self.distribution.choices) if is_categorical else 0

    @property
    def is_integer(self) -> bool:
        return not (self.category_count or self.distribution.log or self.distribution.step is None)

    @property
    def bounds(self) -> tuple[float, float]:
        if self.category_count:
            return 0, self.category_count - 1
        d = self.distribution
        rounding_margin = 0.5 if d.log and isinstance(d, IntDistribution) else 0
        return self.encode(d.low - rounding_margin), self.encode(d.high + rounding_margin)

    @property
    def center(self) -> float:
        center = sum(self.bounds) / 2
        return math.floor(center) if self.is_integer or self.category_count else center

    def encode(self, value: Any) -> float:
        d = self.distribution
        if self.category_count:
            return d.to_internal_repr(value)
        if self.is_integer:
            return round((value - d.low) / d.step)
        return math.log(value) if d.log else value

    def decode(self, x: float) -> Any:
        d = self.distribution
        if self.category_count:
            return d.to_external_repr(x)
        value = d.low + round(x) * d.step if self.is_integer else math.exp(x) if d.log else x
        value = min(max(value, d.low), d.high)
        return round(value) if isinstance(d, IntDistribution) else float(value)


class _Batch(NamedTuple):
    state: PackedState
    unassigned_rows: list[int]
    outcomes: dict[int, Outcome]  # by row


@dataclasses.dataclass
class _StudySearch:
    """The search of one study in one space. The field names are the keys of its pickled form."""

    method: dataclasses.InitVar[Method]
    space: Space
    x0: np.ndarray
    study_start: datetime.datetime | None  # distinguishes studies that have the same name
    worst_value: float = -math.inf
    batches: list[_Batch] = dataclasses.field(default_factory=list)
    running: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)  # batch, row

    def __post_init__(self, method: Method) -> None:
        self.batches = [_Batch(*batch) for batch in self.batches]
        self._encodings = encodings = list(map(_ParameterEncoding, self.space.values()))
        low, high = np.array([encoding.bounds for encoding in encodings], float).T
        self._search = Search(
            self.x0,
            method=method,
            bounds=(low, high),
            integer=np.array([encoding.is_integer for encoding in encodings]),
            categorical=np.array([encoding.category_count for encoding in encodings]),
            restarts=UNLIMITED_RESTARTS,
        )

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"batches": list(map(tuple, self.batches))}

    def start(self, seed: int, x0_outcome: Outcome | None) -> None:
        """Sample the first batch. A trial that evaluated `x0` is not repeated."""
        batch = self._add_batch(self._search.init(seed))
        is_x0 = np.isclose(self._search.ask(batch.state), self.x0, rtol=1e-12, atol=0).all(axis=1)
        if x0_outcome is not None and is_x0.any():
            batch.outcomes[batch.unassigned_rows.pop(int(is_x0.argmax()))] = x0_outcome

    def assign_params(self, trial_number: int) -> dict[str, Any]:
        if not any(batch.unassigned_rows for batch in self.batches):
            # More trials run than a generation has points: sample the same distribution again.
            arrays = self.batches[-1].state.to_arrays()
            self._add_batch(PackedState(arrays=pack_tree(arrays | {"seed": arrays["seed"] + 1})))
        index, batch = next(item for item in enumerate(self.batches) if item[1].unassigned_rows)
        self.running[trial_number] = index, (row := batch.unassigned_rows.pop())
        return self._decode_params(batch, row)

    def record_outcome(self, trial: FrozenTrial, outcome: Outcome) -> None:
        if trial.number not in self.running:
            return
        index, row = self.running.pop(trial.number)
        batch = self.batches[index]
        params = self._decode_params(batch, row)
        if any(trial.params.get(name, value) != value for name, value in params.items()):
            batch.unassigned_rows.append(row)  # an enqueued trial fixed some parameters
            return
        batch.outcomes[row] = outcome
        if len(batch.outcomes) == self._search.popsize:
            self.batches, self.running = [], {}
            self._add_batch(self._search.tell(batch.state, self._compute_fitness(batch)))

    def _add_batch(self, state: PackedState) -> _Batch:
        self.batches.append(_Batch(state, list(range(self._search.popsize)), {}))
        return self.batches[-1]

    def _decode_params(self, batch: _Batch, row: int) -> dict[str, Any]:
        point = self._search.ask(batch.state)[row].tolist()
        return dict(
            zip(self.space, map(_ParameterEncoding.decode, self._encodings, point), strict=True)
        )

    def _compute_fitness(self, batch: _Batch) -> np.ndarray:
        """The loss of a feasible trial. Other tiers get values above every such loss so far."""
        tiers, values = np.array([batch.outcomes[row] for row in sorted(batch.outcomes)]).T
        has_loss = tiers == FEASIBLE_TIER
        losses = values[has_loss & np.isfinite(values)]
        self.worst_value = float(losses.max(initial=self.worst_value))
        ranks = np.argsort(np.lexsort((values, tiers)))
        offset = self.worst_value if np.isfinite(self.worst_value) else 0.0
        return np.where(has_loss, values, offset + (abs(offset) or 1) * (1 + ranks))


class Sampler(optuna.samplers.BaseSampler):
    """Search all float, int and categorical parameters together, with restarts.

    Feasible trials rank first, then infeasible ones by their violation, then pruned ones, and
    failed trials last. A parameter that some complete trial lacks is sampled at random. This object
    holds the search: pickle it to resume exactly. A new sampler on an existing study starts from
    the study's best trial.

    Args:
        method: A method that needs no gradients.
        seed: Makes a sequential study reproducible.

    Examples:
        >>> study = optuna.create_study(sampler=Sampler(seed=0))
        >>> study.optimize(lambda trial: (trial.suggest_int("k", -50, 50) - 7) ** 2, n_trials=80)
        >>> study.best_params
        {'k': 7}
    """

    def __init__(self, method: Method = cma(), *, seed: int | None = None) -> None:  # noqa: B008
        if not isinstance(method, Method) or method.uses_gradients:
            raise TypeError(f"method must be one without gradients, like ng.cma(), got {method!r}")
        self._method, self._seed = method, np.random.SeedSequence(seed).entropy
        self._searches: dict[str, _StudySearch] = {}  # by the name of the study
        self._intersections: dict[tuple, IntersectionSearchSpace] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        own_names = ("_method", "_seed", "_searches", "_intersections", "_lock")
        return {
            "format": FORMAT,
            "method": encode_setting(self._method),
            "seed": self._seed,
            "searches": {name: search.to_dict() for name, search in self._searches.items()},
            "attributes": {k: value for k, value in vars(self).items() if k not in own_names},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" not in state:
            raise ValueError("0.2.0 wrote this pickle: use natgrad_jax.migration.load_pickle")
        check_format(state["format"])
        Sampler.__init__(self, decode_setting(state["method"]), seed=state["seed"])
        vars(self).update(state.get("attributes", {}))
        with jax.enable_x64(True):
            for name, fields in state["searches"].items():
                self._searches[name] = _StudySearch(self._method, **fields)

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._raise_error_if_multi_objective(study)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Space:
        study = _get_whole_study(study)
        key = (study.study_name, study._study_id, _get_study_start(study))
        with self._lock:
            space = self._intersections.setdefault(key, IntersectionSearchSpace()).calculate(study)
        return {name: space[name] for name in space if not space[name].single()}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: Space
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        study = _get_whole_study(study)
        with self._lock, jax.enable_x64(True):
            search = self._find_search(study)
            if search is None or search.space != search_space:
                search = self._start_search(study, trial, search_space)
                self._searches[study.study_name] = search
            return search.assign_params(trial.number)

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        sampler = optuna.samplers.RandomSampler(self._derive_seed(trial, param_name))
        return sampler.sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        with self._lock, jax.enable_x64(True):
            if search := self._find_search(_get_whole_study(study)):
                search.record_outcome(trial, _get_outcome(study, trial, state, values))

    def _find_search(self, study: optuna.Study) -> _StudySearch | None:
        search, study_start = self._searches.get(study.study_name), _get_study_start(study)
        if search is None or search.study_start not in (None, study_start):
            return None
        search.study_start = study_start
        return search

    def _start_search(self, study: optuna.Study, trial: FrozenTrial, space: Space) -> _StudySearch:
        def get_outcome(other: FrozenTrial) -> Outcome:
            return _get_outcome(study, other, other.state, other.values)

        # The center of the space is a better start than one random trial.
        candidates = [
            other
            for other in study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
            if space.keys() <= other.params.keys()
            and (trial.number > 1 or "fixed_params" in other.system_attrs)
        ]
        best = min(candidates, key=get_outcome, default=None)
        encodings = {name: _ParameterEncoding(space[name]) for name in space}
        x0 = [
            encoding.center
            if best is None
            else np.clip(encoding.encode(best.params[name]), *encoding.bounds)
            for name, encoding in encodings.items()
        ]
        search = _StudySearch(self._method, space, np.array(x0, float), _get_study_start(study))
        search.start(self._derive_seed(trial, ""), None if best is None else get_outcome(best))
        return search

    def _derive_seed(self, trial: FrozenTrial, name: str) -> int:
        """It depends on the trial's number, so that samplers with one seed repeat no trial."""
        sequence = np.random.SeedSequence(
            self._seed, spawn_key=(trial.number, zlib.crc32(name.encode()))
        )
        return int(sequence.generate_state(1)[0]) >> 1


def _get_whole_study(study: optuna.Study) -> optuna.Study:
    """`HyperbandPruner` passes a view with the trials of one bracket, but all share one search."""
    return getattr(study, "_study", study)


def _get_study_start(study: optuna.Study) -> datetime.datetime | None:
    trial_id = study._storage.get_trial_id_from_study_id_trial_number(study._study_id, 0)
    return study._storage.get_trial(trial_id).datetime_start


def _get_outcome(
    study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
) -> Outcome:
    sign = -1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else 1
    if state == TrialState.PRUNED:
        step = -1 if trial.last_step is None else trial.last_step
        return -step, sign * trial.intermediate_values.get(step, math.nan)
    if state != TrialState.COMPLETE or not values:
        return FEASIBLE_TIER, math.nan  # NaN ranks last
    violation = sum(max(value, 0) for value in trial.constraints.values())
    return (INFEASIBLE_TIER, violation) if violation else (FEASIBLE_TIER, sign * values[0])
