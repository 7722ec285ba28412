"""Preparation of the user's functions, for either evaluator."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax

from natgrad_jax._core.packing import PackedTree, pack_tree
from natgrad_jax._core.programs import Executables, get_executables
from natgrad_jax._core.validation import is_traced
from natgrad_jax.search.arguments import SearchOptions, make_config
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.evaluators.external import External, ExternalObjective, Task, external
from natgrad_jax.search.evaluators.outputs import join_constraints
from natgrad_jax.search.evaluators.traced import TracedObjective, trace_objective


class Problem(NamedTuple):
    config: SearchConfig
    packed_config: PackedTree
    objective: TracedObjective | ExternalObjective
    executables: Executables

    def set_precision(self) -> contextlib.AbstractContextManager:
        """The context of the search's own computations: float64 for an external objective."""
        is_external = isinstance(self.objective, ExternalObjective)
        return jax.enable_x64(is_external or jax.enable_x64.value)


def make_problem(f: Callable, options: SearchOptions) -> Problem:
    """Validate all arguments, and only then call or trace the user's functions."""
    functions = {"f": f, "constraints": options.constraints, "equalities": options.equalities}
    for name, function in functions.items():
        if not callable(function) and (function is not None or name == "f"):
            raise TypeError(f"{name} must be a function, got {function!r}")
    if any(isinstance(function, External) for function in functions.values()):
        return _make_external_problem(f if isinstance(f, External) else external(f), options)
    config = make_config(options, allow_chunks=True)
    objective = trace_objective(f, options, config)
    if objective.g is not None:
        config = config.with_constraint_counts(*(part.size for part in objective.g.output_types))
    return Problem(
        config, pack_tree(config), objective, get_executables(f, jax.tree.structure(objective))
    )


def _make_external_problem(f: External, options: SearchOptions) -> Problem:
    with jax.enable_x64(True):
        config = make_config(options, float)
    if is_traced(config):
        raise TypeError("ng.external runs in Python: it takes no jit, vmap or grad")
    if options.mesh is not None or (config.method.uses_gradients and f.gradient is None):
        raise TypeError("ng.external supports neither a mesh nor a method that needs gradients")
    g, h = (
        c.f if isinstance(c, External) else c for c in (options.constraints, options.equalities)
    )
    task = Task(f.f, f.gradient, g, h, config.equality_tolerance, options.args, f.on_error)
    parts = task.evaluate_constraint_parts(config.to_user(config.x0))
    config = config.with_constraint_counts(*(part.size for part in parts))
    at_x0 = join_constraints(parts[0], parts[1], config.equality_tolerance)
    return Problem(
        config,
        pack_tree(config),
        ExternalObjective(task, f.map, bool(options.has_key), at_x0),
        Executables(),
    )
