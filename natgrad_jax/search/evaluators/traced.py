"""An objective that JAX traces, and compiles together with the search."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.closures import Closure, convert_closure
from natgrad_jax._core.types import ArrayInput, Points, PyTree, Record, Scalar, Vector, static
from natgrad_jax._core.validation import is_traced
from natgrad_jax.search.arguments import SearchOptions
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.encodings.logarithm import LogScale, decode_logarithms
from natgrad_jax.search.evaluators.outputs import (
    Keys,
    as_value,
    evaluate_constraints,
    join_constraints,
)
from natgrad_jax.search.evaluators.sharded import replicate_function
from natgrad_jax.search.state import Evaluation


class TracedObjective(Record):
    """f and the constraints as functions of a flat point. All their data are leaves."""

    f: Closure
    g: Closure | None  # returns the values of `constraints` and of `equalities`
    equality_tolerance: ArrayInput
    log_scale: LogScale | None
    arrays: list  # the numbers in `args`
    has_key: bool = static()

    @property
    def constraint_count(self) -> int:
        g, h = (0, 0) if self.g is None else (part.size for part in self.g.output_types)
        return g + 2 * h

    def compute_value(self, point: Vector, key_data: ArrayInput = None) -> Scalar:
        x = decode_logarithms(self.log_scale, point)
        return self.f(x, key_data if self.has_key else None, self.arrays)

    def compute_constraints(self, point: Vector) -> Array | None:
        if self.g is None:
            return None
        g, h = self.g(decode_logarithms(self.log_scale, point), None, self.arrays)
        return join_constraints(g, h, self.equality_tolerance)

    def evaluate(self, points: Points, keys: Keys | None, uses_gradients: bool) -> Evaluation:
        evaluation = evaluate_batch(self.compute_value, uses_gradients, points, keys)
        return evaluation._replace(constraints=jax.vmap(self.compute_constraints)(points))


def evaluate_batch(f: Callable[..., Scalar], uses_gradients: bool, *rows: PyTree) -> Evaluation:
    if not uses_gradients:
        return Evaluation(jax.vmap(f)(*rows))
    values, gradients = jax.vmap(jax.value_and_grad(f))(*rows)
    return Evaluation(values, gradients=gradients)


def trace_objective(f: Callable, options: SearchOptions, config: SearchConfig) -> TracedObjective:
    """Trace f and the constraints with the data that they read now."""
    args, has_key, layout, mesh = options.args, options.has_key, config.layout, config.mesh
    leaves, structure = jax.tree.flatten((f, options.constraints, options.equalities, args))
    is_differentiated = config.method.uses_gradients or is_traced((leaves, config))
    # A Python number inside f may determine a shape. One in `args` is data.
    first_arg_index = len(leaves) - len(jax.tree.leaves(args))
    arrays = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | np.number)
        or (index >= first_arg_index and isinstance(leaf, int | float))
    }

    def call(name: str, point: Vector, key_data: Array | None, values: list) -> PyTree:
        traced = dict(zip(arrays, values, strict=True))
        f, g, h, args = jax.tree.unflatten(
            structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        x = layout.unflatten(point)
        keys = [] if key_data is None else [jax.random.wrap_key_data(key_data, impl="threefry2x32")]
        try:
            if name == "constraints":
                return evaluate_constraints(name, g, x, args), evaluate_constraints(
                    "equalities", h, x, args
                )
            return as_value(f(x, *keys, *args), jnp)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"JAX cannot trace {name}. Write it with jax.numpy, or pass ng.external(f) to have "
                "it called from Python."
            ) from error

    closures: dict[str, Any] = {"constraints": None}

    def trace(point: Vector, key_data: Array | None, values: list) -> None:
        convert = functools.partial(convert_closure, is_differentiated=is_differentiated)
        if options.constraints is not None or options.equalities is not None:
            closures["constraints"] = convert(
                functools.partial(call, "constraints"), point, None, values
            )
        closures["f"] = convert(functools.partial(call, "f"), point, key_data, values)

    key_type = jax.ShapeDtypeStruct((2,), np.uint32) if has_key else None
    examples: Any = jax.ShapeDtypeStruct((layout.size,), layout.dtype), key_type, [*arrays.values()]
    if mesh is None:
        trace(*examples)
    else:  # the types inside a `shard_map` differ from those outside
        jax.eval_shape(replicate_function(mesh, trace), *examples)
    return TracedObjective(
        f=closures["f"],
        g=closures["constraints"],
        equality_tolerance=config.equality_tolerance,
        log_scale=config.log_scale,
        arrays=examples[2],
        has_key=bool(has_key),
    )
