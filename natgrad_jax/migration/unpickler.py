"""The reader of 0.2.0's pickles. It replaces each class of that release by a stub.

A stub converts itself as soon as its fields have been read, so the containers around it, whatever
their type, receive the current object.
"""

import collections
import copyreg
import functools
import os
import pickle
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from natgrad_jax.families import Binary, ExponentialFamily, Finite, Gaussian
from natgrad_jax.migration import optax, search
from natgrad_jax.search.checkpoint.migration import CLASS_NAMES
from natgrad_jax.transforms.scale_by_fisher import FisherState
from natgrad_jax.transforms.variational import Posterior

# All names are those of 0.2.0, relative to the package.
_NAMED_TUPLE_FIELDS = {
    "methods.cma.CMAState": "mean factor path sigma_path",
    "methods.gaussian.GaussianState": "mean factor",
    "methods.low_rank.Factor": "diagonal rows",
    "methods.pathwise.PathwiseState": "cma trials z",
    "methods.regression.binary.BinaryState": "theta chains fit",
    "methods.regression.binary.Fit": "gram cross slope misfit spread",
    "methods.regression.full.Pool": "z seen values predictions batch share",
    "methods.regression.full.RegressionState": (
        "gaussian points values pool warp error lasting_error started stationary"
    ),
    "methods.regression.graph.GraphState": (
        "cma trials scale shape model misfit doubt failures points values"
    ),
    "methods.regression.graph.Shape": "precision factor correlations",
    "methods.regression.graph_cholesky.Symmetric": "diagonal edges",
    "methods.regression.graph_fit.Quadratic": "gradient hessian",
    "methods.regression.surrogate.Warp": "best unit power",
    "methods.sr_discrete.GibbsState": "theta slope chains",
    "methods.sr_gaussian.SubmodelState": "mean scale precision",
    "methods.trials.Trials": "step length size sigma",
    "search.features.constraints.Lagrangian": "multipliers penalties",
    "search.features.noise.Effort": "share answer",
    "search.features.restarts.Course": "age behind span since",
    "search.features.restarts.Earlier": "runs answer status course credit scouting",
    "search.features.stopping.Watch": "status varied tight level steady records age idle",
    "search.features.wrapper.Answer": "x value violation",
    "search.features.wrapper.Wrapped": "inner own",
    "search.plan.Run": "method seed nit",
    "adapters.optuna._Axis": "distribution",
}
# Named tuples and functions, with the function that receives their arguments.
_ARGUMENT_CONVERTERS: dict[str, Callable[..., Any]] = {
    "search.packing._layout": lambda structure, slots: (structure, slots),
    "search.result.SearchState": search.convert_state,
    "transforms.damping.NGDState": optax.convert_ngd_state,
    "transforms.elbo.VariationalState": optax.unpickle_variational_state,
    "transforms.evolution.EvolveState": search.convert_evolve_state,
    "transforms.fisher.FisherState": FisherState,
    "transforms.bayes.Posterior": Posterior,
}
# Other classes, with the function that receives their attributes.
_ATTRIBUTE_CONVERTERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "adapters.optuna.Sampler": search.convert_sampler,
    "families.binary.Binary": lambda a: Binary(
        _get_size(a),
        a["_interactions"],
        **{name: a[f"_{name}"] for name in ("sweeps", "max_r_hat") if f"_{name}" in a},
    ),
    "families.exponential.ExponentialFamily": lambda a: ExponentialFamily(
        *(a[name] for name in ("_statistics", "_psi", "_sampler", "_phi")),
        **{name: a[f"_{name}"] for name in ("dim", "domain", "interior", "log_base")},
    ),
    "families.finite.Finite": lambda a: Finite(a["_table"]),
    "families.gaussian.Gaussian": lambda a: Gaussian(_get_size(a), a["_edges"]),
    "search.ask_tell.Search": search.convert_search,
    "search.result.Result": search.convert_result,
}
# Prefixes of the classes that occur only inside those above.
_INTERNAL_PREFIXES = (
    "adapters.optuna._",
    "families.patterns.",
    "search.checkpoint.Checkpoint",
    "search.features.",
    "search.packing.",
    "search.plan.",
    "search.space.",
)
_METHOD_CLASS_NAMES = {*CLASS_NAMES.values(), "LowRankCMA"}


def load_pickle(file: str | os.PathLike | IO[bytes]) -> Any:
    """Like `pickle.load`, for a pickle that natgrad_jax 0.2.0 or a later release wrote.

    It converts each `Search`, search state, `Result`, method, family, Optuna sampler and optax
    state, also inside other objects. A 64-bit JAX array becomes a NumPy array while x64 is
    disabled, so that it keeps its precision. A pickle can run arbitrary code: load only trusted
    files.

    Args:
        file: A path, or a file that is open for reading in binary mode.
    """
    if isinstance(file, str | os.PathLike):
        with Path(file).expanduser().open("rb") as opened_file:
            return load_pickle(opened_file)
    if not hasattr(file, "read") or not isinstance(file.read(0), bytes):
        raise TypeError(f"file must be a path or a binary file, got {file!r:.80}")
    return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, path = f"{module}.{name}".partition(".")
        if package == "natgrad_jax" and (stub := _make_stub(path)):
            return stub
        found = super().find_class(module, name)
        if found is PyTreeDef:
            return _TreeStructure
        if (package, name) == ("jax", "_reconstruct_array"):
            return functools.partial(_reconstruct_array, found)
        return _reconstruct_object if found is copyreg._reconstructor else found  # type: ignore[attr-defined]


class _Stub:
    """An object that holds its pickled attributes, or becomes the result of `convert` on them."""

    path: str
    convert: Callable[[dict[str, Any]], Any] | None

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if self.convert is None:
            vars(self).update(attributes)
        else:  # in place, since the unpickler already holds references to this object
            converted = self.convert(attributes)
            vars(self).update(vars(converted))
            self.__class__ = type(converted)


class _FamilyStub(_Stub):
    def __getattr__(self, name: str) -> None:
        """A family's pickle looks up its own bound methods, which the conversion discards."""


class _TreeStructure(PyTreeDef):
    """JAX accepts only registered node types. The structure of an old `Plan` is not needed."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        registry, nodes = state
        if _make_stub("search.plan.Plan") in nodes[-1]:  # the last node is the root
            nodes = jax.tree.structure(None).__getstate__()[1]  # type: ignore[attr-defined]
        super().__setstate__((registry, [tuple(map(_resolve_stub, node)) for node in nodes]))
        self.__class__ = PyTreeDef  # type: ignore[assignment]


@functools.cache
def _make_stub(path: str) -> type | None:
    """The replacement of a class or a function of 0.2.0, or None if it needs none."""
    name = path.rpartition(".")[2]
    if path in _NAMED_TUPLE_FIELDS:
        return collections.namedtuple(name, _NAMED_TUPLE_FIELDS[path])
    if path in _ARGUMENT_CONVERTERS:
        return type(name, (), {"__new__": lambda _, *args: _ARGUMENT_CONVERTERS[path](*args)})
    convert = _ATTRIBUTE_CONVERTERS.get(path)
    if path.startswith("methods.") and name in _METHOD_CLASS_NAMES:
        convert = functools.partial(search.convert_method, name)
    if convert is None and not path.startswith(_INTERNAL_PREFIXES):
        return None
    base = _FamilyStub if path.startswith("families.") else _Stub
    return type(name, (base,), {"path": path, "convert": convert and staticmethod(convert)})


def _get_size(attributes: dict[str, Any]) -> int:
    """The number of variables of a family, under its name in 0.2.0 or in later releases."""
    return attributes.get("_n") or attributes["_outcome_size"]


def _resolve_stub(value: Any) -> Any:
    is_stub = isinstance(value, type) and issubclass(value, _Stub)
    return pkgutil.resolve_name(f"natgrad_jax.{value.path}") if is_stub else value


def _reconstruct_array(
    reconstruct: Callable[..., Any], function: Any, args: tuple, state: Any, *rest: Any
) -> Any:
    array: np.ndarray = function(*args)
    array.__setstate__(state)
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return reconstruct(function, args, state, *rest)


def _reconstruct_object(cls: Any, base: type, state: Any) -> Any:
    """Protocols 0 and 1 bypass the `__new__` of a named tuple, in which its stub converts it."""
    if base is tuple and not issubclass(cls, tuple):
        return cls(*state)
    return copyreg._reconstructor(cls, base, state)  # type: ignore[attr-defined]
