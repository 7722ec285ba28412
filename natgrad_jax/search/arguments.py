"""From the arguments of `minimize` and `Search` to a `SearchConfig`."""

import dataclasses
from typing import Any, Self

import numpy as np
from jax import Array
from jax.sharding import Mesh

from natgrad_jax._core.layout import Layout
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import PyTree
from natgrad_jax._core.validation import as_count, get_namespace, is_traced, require_positive
from natgrad_jax.methods.base import Method
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.encodings import count_neighbours, make_encodings
from natgrad_jax.search.encodings.categorical import EmptyMethod
from natgrad_jax.search.identity import compute_fingerprint
from natgrad_jax.search.variables import Validator, parse_variables

MAX_EVALUATION_COUNT = 2**31 - 2**10  # counts are 32-bit
EQUALITY_TOLERANCES = {"float32": 1e-5, "float64": 1e-8}
DEFAULT_BUDGET_FACTOR = 2000  # times (n + 5)², for each run


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """The arguments that define a search, as the user gave them. `minimize` documents them."""

    x0: PyTree
    sigma: PyTree
    method: Method
    max_evals: Any = None
    target: Any = None
    steps: int | None = None
    bounds: Any = None
    constraints: Any = None
    equalities: Any = None
    equality_tolerance: Any = None
    log_scale: PyTree = None
    xtol: PyTree = None
    ftol: Any = None
    integer: PyTree = None
    categorical: PyTree = None
    restarts: Any = 0
    noisy: bool = False
    maximize: bool = False
    args: tuple = ()
    has_key: bool = False
    mesh: Mesh | None = None

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Select the options among the `locals()` of a public function."""
        return cls(**{name: arguments[name] for name in cls.__annotations__ if name in arguments})


def make_config(
    options: SearchOptions,
    dtype: type | None = None,
    allow_chunks: bool = False,
) -> SearchConfig:
    """`dtype` replaces that of x0. The caller adds the counts of the constraints."""
    method, restarts = options.method, options.restarts
    if not isinstance(method, Method):
        raise TypeError(f"method must be a method such as ng.cma(), got {method!r}")
    if not isinstance(options.mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {options.mesh!r}")
    if not isinstance(options.args, tuple):
        kind = type(options.args).__name__
        raise TypeError(f"args must be a tuple, such as args=(value,), got {kind}")
    validator, layout = Validator(), Layout.from_tree(options.x0, dtype)
    variables = parse_variables(validator, layout, options)
    layout = layout.promote_integers(variables.discrete_mask, method.outcome_dtype)
    n, numeric_count = layout.size, int((variables.category_counts == 0).sum())
    restarts = restarts if is_traced(restarts) else as_count("restarts", restarts, 0)

    is_used = {
        "bounds": options.bounds is not None,
        "integer": variables.integer_mask.any(),
        "categorical": numeric_count < n,
        "constraints": options.constraints is not None or options.equalities is not None,
        "log_scale": variables.log_scale is not None,
        "noisy": options.noisy,
        "restarts": is_traced(restarts) or restarts > 0,
    }
    if numeric_count:
        method.check(numeric_count, layout.dtype, [name for name in is_used if is_used[name]])
    elif not method.starts_anywhere:
        raise ValueError(f"categorical does not work with the family of {method!r}")
    else:
        method = EmptyMethod(popsize=method.population(n))
    # Discrete variables and the extra point of a noisy search need the whole population at once.
    allow_chunks &= not (variables.discrete_mask.any() or options.noisy)
    chunk_count = method.chunks(n) if allow_chunks else 1
    popsize = method.population(numeric_count) + bool(options.noisy)
    require_memory(
        4 * popsize // chunk_count * n * layout.dtype.itemsize,
        f"A population of {popsize:,} for n={n:,}",
        'Decrease popsize, or pass ng.snes() or ng.cma("diagonal") to minimize, which chunks them.',
    )

    max_evals, target, steps = options.max_evals, options.target, options.steps
    if max_evals is None:
        default_budget = DEFAULT_BUDGET_FACTOR * (n + 5.0) ** 2 * (1 + restarts)
        max_evals = default_budget if steps is None else np.inf
    max_evals = _as_scalar("max_evals", max_evals)
    message = f"max_evals must be at least popsize={popsize}"
    validator.require(max_evals >= popsize, message, max_evals=max_evals)
    max_evals = get_namespace(max_evals).minimum(max_evals, MAX_EVALUATION_COUNT)
    if target is not None:
        target = _as_scalar("target", target).astype(layout.dtype)
        validator.require(target == target, "target must be a number", target=target)
    restarts = get_namespace(restarts).asarray(restarts, np.int32)
    xtol, ftol = options.xtol, options.ftol
    if xtol is not None:
        xtol = layout.flatten_argument("xtol", xtol, default=np.inf)
        validator.require(xtol > 0, "xtol must be positive", xtol=xtol)
    if ftol is not None:
        ftol = _as_scalar("ftol", ftol).astype(layout.dtype)
        validator.require(
            (ftol > 0) & (ftol < np.inf), "ftol must be positive and finite", ftol=ftol
        )
    tolerance = options.equality_tolerance
    tolerance = EQUALITY_TOLERANCES[layout.dtype.name] if tolerance is None else tolerance
    require_positive("equality_tolerance", tolerance)
    log_mask = variables.log_scale.mask if variables.log_scale else np.zeros(n, bool)
    kinds = variables.category_counts + 0.5 * variables.integer_mask - log_mask
    fingerprint = compute_fingerprint(
        bool(options.maximize),
        options.bounds is not None and (variables.low, variables.high),
        bool(kinds.any()) and kinds,
        # The values of a deterministic objective show whether its `args` have changed.
        options.args if options.args and (options.noisy or options.has_key) else None,
        steps is None if xtol is ftol is None else (steps is None, xtol, ftol),
    )
    return SearchConfig(
        method=method,
        encodings=make_encodings(variables, options.bounds is not None),
        x0=variables.x0,
        sigma=variables.sigma,
        bounds=(variables.low, variables.high) if is_used["bounds"] else None,
        discrete_mask=variables.discrete_mask,
        is_valid=validator.is_valid,
        max_generations=(max_evals // popsize).astype(np.int32),
        steps=None if steps is None else np.int32(as_count("steps", steps)),
        target=target,
        restarts=restarts if is_used["restarts"] else None,
        xtol=xtol,
        ftol=ftol,
        equality_tolerance=_as_scalar("equality_tolerance", tolerance).astype(layout.dtype),
        has_default_sigma=np.bool_(options.sigma is None),  # type: ignore[arg-type]
        log_scale=variables.log_scale,
        fingerprint=fingerprint,
        layout=layout,
        sign=-1 if options.maximize else 1,
        noisy=bool(options.noisy),
        constraint_count=0,
        equality_count=0,
        neighbour_count=count_neighbours(variables),
        chunk_count=chunk_count,
        mesh=options.mesh,
    )


def _as_scalar(name: str, value: Any) -> Array:
    array = get_namespace(value).asarray(value)
    if array.shape or array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be one number, got {value!r}")
    return array
