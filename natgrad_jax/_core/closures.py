"""Closure conversion, so that a compiled function can take any Python function as an argument.

As a static argument, a new lambda would compile again, and an old one would keep the data that it
first closed over. It is traced on each call instead: the program is compared by structure, and the
arrays that it closes over become ordinary arguments.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core, linear_util

from natgrad_jax._core.types import PyTree, Record, static
from natgrad_jax._core.validation import is_traced

MAX_NESTING_DEPTH = 12  # of closures in a host callback; deeper ones are compared by identity


@dataclasses.dataclass(frozen=True)
class Program:
    """Two programs are equal if they compute the same function."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    output_structure: Any
    signature: Hashable = dataclasses.field(hash=False)
    signature_hash: int


class Closure(Record):
    constants: list[Array]
    program: Program = static()

    def __call__(self, *args: PyTree) -> PyTree:
        inputs = [*self.constants, *jax.tree.leaves(args)]
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, [], *inputs)
        return self.program.output_structure.unflatten(outputs)

    @property
    def output_types(self) -> PyTree:
        """The shape and the dtype of each output."""
        avals = [variable.aval for variable in self.program.jaxpr.outvars]
        return self.program.output_structure.unflatten(avals)


def convert_closure(
    function: Callable[..., PyTree], *examples: PyTree, is_differentiated: bool = True
) -> Closure:
    """Trace `function` for arguments like `examples`.

    Comparing custom derivative rules takes a trace of each. With `is_differentiated=False`, that
    is skipped unless the function closes over a tracer.
    """
    # The lambda bypasses JAX's cache of traces, which would miss a rebound global variable.
    closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    # The program outlives this call in JAX's cache, so it must not reference the constants.
    body = closed.jaxpr
    inputs, names = [*body.constvars, *body.invars], body.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr([], inputs, body.outvars, body.eqns, body.effects, names)
    visited_rules = frozenset[str]() if is_differentiated or is_traced(closed.consts) else None
    signature = _describe_jaxpr(jaxpr, visited_rules)
    program = Program(jaxpr, jax.tree.structure(outputs), signature, hash(signature))
    return Closure(constants=list(closed.consts), program=program)


type _Rules = frozenset[str] | None  # the custom derivatives being described; None skips them all


def _describe_jaxpr(jaxpr: Any, rules: _Rules) -> Hashable:
    constants = tuple(map(_describe_array, getattr(jaxpr, "consts", ())))
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = inputs + [result for equation in jaxpr.eqns for result in equation.outvars]
    indices = {variable: index for index, variable in enumerate(variables)}

    def describe_atoms(atoms: list) -> tuple:
        return tuple(
            (atom.aval, _describe_array(atom.val))
            if isinstance(atom, core.Literal)
            else indices[atom]
            for atom in atoms
        )

    equations = tuple(
        (equation.primitive, describe_atoms(equation.invars), _describe_parameters(equation, rules))
        for equation in jaxpr.eqns
    )
    return tuple(v.aval for v in inputs), constants, equations, describe_atoms(jaxpr.outvars)


def _describe_parameters(equation: core.JaxprEqn, rules: _Rules) -> Hashable:
    parameters = equation.params
    thunks = [value for value in parameters.values() if isinstance(value, linear_util.WrappedFun)]
    if not thunks:
        return _describe_value(tuple(parameters.items()), rules)
    # A custom derivative is wrapped again by each trace. Its rule may call the function itself.
    source = thunks[0].debug_info.func_src_info
    body = _describe_value(tuple(core.jaxprs_in_params(parameters)), rules)
    if rules is None or source in rules:
        return source, body

    def differentiate(*args: Array) -> PyTree:
        jaxpr = core.Jaxpr([], variables, equation.outvars, [equation], equation.effects, debug)
        outputs, pullback = jax.vjp(functools.partial(jax.core.eval_jaxpr, jaxpr, []), *args)
        return pullback(jax.tree.map(_make_cotangent, outputs))

    variables = list(dict.fromkeys(v for v in equation.invars if not isinstance(v, core.Literal)))
    debug = thunks[0].debug_info.with_unknown_names()
    try:
        derivative = jax.make_jaxpr(differentiate)(*(variable.aval for variable in variables))
    except Exception:  # a rule may raise by design; it raises again if it is needed
        return source, body
    return source, body, _describe_jaxpr(derivative, rules | {source})


def _make_cotangent(output: Array) -> Any:
    is_inexact = jax.dtypes.issubdtype(output.dtype, np.inexact)
    return output if is_inexact else np.zeros(output.shape, jax.dtypes.float0)


def _describe_value(value: Any, rules: _Rules, depth: int = 0) -> Hashable:
    """Host callbacks are new objects in each trace, so they are compared by code and contents."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _describe_jaxpr(value, rules)
    if isinstance(value, tuple):
        return tuple(_describe_value(item, rules, depth) for item in value)
    parts: Any = None
    if isinstance(value, types.FunctionType):
        cells = [_read_cell(cell) for cell in value.__closure__ or ()]
        parts = (value.__code__, id(value.__globals__), value.__defaults__, *cells)
    elif isinstance(value, functools.partial):
        parts = (value.func, value.args, *value.keywords.items())
    elif callable(value) and dataclasses.is_dataclass(value) and isinstance(value, Hashable):
        parts = (type(value), *(getattr(value, field.name) for field in dataclasses.fields(value)))
    if parts is not None and depth < MAX_NESTING_DEPTH:
        return _describe_value(parts, rules, depth + 1)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def _read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not yet assigned
        return None


def _describe_array(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and (value.ndim or is_traced(value) or _is_key(value)):
        return _Identity(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _is_key(value: Array) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


class _Identity:
    """Compares an object by identity, and keeps it alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value
