"""The `value_fn` and `model_fn` of a transform, converted to arguments of a compiled step."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core
from jax.interpreters import partial_eval

from natgrad_jax._core import closures
from natgrad_jax._core.types import PyTree
from natgrad_jax._core.validation import as_float


class Closure(closures.Closure):
    """A traced function of the parameters."""

    @property
    def footprint(self) -> int:
        """The number of array entries that one call computes, intermediate ones included."""
        results = _walk_results(self.program.jaxpr)
        return sum(getattr(aval, "size", 0) * count for aval, count in results)

    @property
    def coarsest_eps(self) -> float:
        """The largest machine epsilon among the arrays that one call computes."""
        avals = [aval for aval, _ in _walk_results(self.program.jaxpr)] + [self.output_types]
        return max(float(jnp.finfo(a.dtype).eps) for a in avals if _has_dtype(a, jnp.floating))

    def is_linear(self, params: PyTree) -> bool:
        """Whether the derivative can be computed without the parameters."""
        jvp = jax.make_jaxpr(lambda p, v: jax.jvp(self.__call__, (p,), (v,))[1])(params, params)
        is_used = partial_eval.dce_jaxpr(jvp.jaxpr, [True] * len(jvp.out_avals))[1]
        leaf_count = len(jax.tree.leaves(params))
        return not any(is_used[-2 * leaf_count : -leaf_count])


def trace(
    name: str, function: Callable[[PyTree], Any], params: PyTree, kind: type = jnp.floating
) -> Closure:
    """Trace the argument called `name`, which must return arrays whose dtype is `kind`."""
    examples = jax.tree.map(
        lambda x: x if _has_dtype(x, jnp.complexfloating) else as_float(x), params
    )
    try:
        closure = closures.convert_closure(function, examples)
    except Exception as error:
        if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
            error.add_note(
                f"optax.masked hides the frozen leaves from {name}. Restore them: {name}=lambda "
                "free: f(jax.tree.map(lambda m, new, old: new if m else old, mask, free, params))"
            )
        raise
    outputs = jax.tree.leaves(closure.output_types)
    if not outputs or not all(_has_dtype(output, kind) for output in outputs):
        raise TypeError(f"{name} must return floating-point arrays, got {closure.output_types}")
    return Closure(constants=closure.constants, program=closure.program)


def trace_loss(value_fn: Callable[[PyTree], Any], params: PyTree) -> Closure:
    loss = trace("value_fn", lambda params: jax.tree.map(as_float, value_fn(params)), params)
    if getattr(loss.output_types, "shape", None) != ():
        raise ValueError(
            f"value_fn must return a scalar, got {loss.output_types}. "
            "Pass value_fn=lambda params: losses(params, batch).mean()"
        )
    return loss


def _has_dtype(value: Any, kind: type) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, kind)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _walk_results(jaxpr: core.Jaxpr, count: int = 1) -> Iterator[tuple[Any, int]]:
    """The type of every result in `jaxpr`, with the number of times that scans compute it."""
    for equation in jaxpr.eqns:
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk_results(inner, count * equation.params.get("length", 1))
        yield from ((result.aval, count) for result in equation.outvars)
