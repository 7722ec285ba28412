"""Compiled programs that are released with the user's function, as under `jax.jit`."""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

MAX_PROGRAMS_PER_FUNCTION = 32  # a function has several if it reads Python numbers that change
MAX_RECENT_PROGRAMS = 2  # that outlive their function, for a new lambda with an equal program


class Executables:
    """The jitted drivers of one traced objective."""

    def __init__(self) -> None:
        self._functions: dict[Callable, Callable] = {}

    def jit(self, function: Callable, *static_argnames: str) -> Callable:
        if function not in self._functions:
            # JAX's caches are keyed weakly by the function object, so a copy can be released.
            copy = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
            self._functions[function] = jax.jit(copy, static_argnames=static_argnames)
        return self._functions[function]


_by_program: weakref.WeakValueDictionary[Hashable, Executables] = weakref.WeakValueDictionary()
_by_owner: dict[int, collections.deque[Executables]] = {}
_recent: collections.deque[Executables] = collections.deque(maxlen=MAX_RECENT_PROGRAMS)


def get_executables(function: Any, program: Hashable) -> Executables:
    """The executables of `program`, which stay alive as long as `function` does."""
    executables = _by_program.setdefault(program, Executables())
    owner = _find_owner(function)
    if id(owner) not in _by_owner:
        _by_owner[id(owner)] = collections.deque(maxlen=MAX_PROGRAMS_PER_FUNCTION)
        weakref.finalize(owner, _by_owner.pop, id(owner), None)
    for references in (_by_owner[id(owner)], _recent):
        if executables not in references:
            references.append(executables)
    return executables


def _find_owner(function: Any) -> Any:
    """Bound methods, partial applications and pytrees are often rebuilt for each call."""
    if isinstance(function, functools.partial):
        return _find_owner(function.func)
    owner = getattr(function, "__self__", function)
    is_leaf = jax.tree_util.all_leaves([owner])
    return owner if is_leaf and type(owner).__weakrefoffset__ else type(owner)
