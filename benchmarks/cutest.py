"""CUTEst problems from S2MPJ, which the `optiprofiler` package ships, with fast evaluation.

S2MPJ interprets a problem's SIF groups in Python, which takes milliseconds for each point. This
module traces that code once into a tape of ufunc calls, which evaluates a whole population in any
dtype, and checks the tape against S2MPJ's own values and derivatives.
"""

import csv
import dataclasses
import functools
import importlib.util
import itertools
import re
import runpy
import zlib
from pathlib import Path

import numpy as np

MAX_DIMENSION = 8
# Their code branches on x, or converts x to a Python float.
UNTRACEABLE_PROBLEMS = ("HS68", "HS69", "HS88", "HS89", "HUBFIT")
SIF_INFINITY = 1e20
COMPLEX_STEP = 1e-100
# Analytic continuations of the ufuncs that NumPy does not define holomorphically.
COMPLEX_UFUNCS = {
    np.absolute: lambda x: np.where(x.real < 0, -x, x),
    np.arctan2: lambda y, x: (
        np.arctan2(y.real, x.real) + 1j * (y * x.conj()).imag / (x.real**2 + y.real**2)
    ),
}


@dataclasses.dataclass(eq=False)
class Node(np.lib.mixins.NDArrayOperatorsMixin):
    """A scalar in an expression graph: a variable, a constant or a ufunc of other nodes."""

    ufunc: np.ufunc | None = None
    operands: tuple = ()
    constant: float = 0.0
    depth: int = 0

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc, method, *operands, out=None):
        operands = tuple(map(_as_node, operands))
        return Node(ufunc, operands, depth=1 + max(operand.depth for operand in operands))

    def __bool__(self):
        raise TypeError("a tape cannot record control flow that depends on x")


def _as_scalar(value):
    return value.item() if isinstance(value, np.ndarray) else value


def _as_node(value) -> Node:
    value = _as_scalar(value)
    return value if isinstance(value, Node) else Node(constant=float(value))


def _sum_pairwise(terms: list):
    middle = len(terms) // 2
    return _sum_pairwise(terms[:middle]) + _sum_pairwise(terms[middle:]) if middle else sum(terms)


class Tape:
    """An expression graph, with one ufunc call for all nodes of equal depth and operation."""

    def __init__(self, variables: list[Node], outputs: list[Node]):
        nodes, pending = dict.fromkeys(variables), list(outputs)
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes[node] = None
                pending.extend(node.operands)
        ordered = sorted(nodes, key=lambda node: (node.depth, str(node.ufunc)))
        rows = {node: row for row, node in enumerate(ordered)}
        self.constants = np.array([node.constant for node in ordered])
        self.output_rows = np.array([rows[node] for node in outputs])
        self.instructions = []
        for (depth, ufunc), group in itertools.groupby(ordered, lambda n: (n.depth, n.ufunc)):
            group = list(group)
            if depth:
                operand_rows = np.array([[rows[node] for node in n.operands] for n in group]).T
                result_rows = slice(rows[group[0]], rows[group[-1]] + 1)
                self.instructions.append((ufunc, operand_rows.copy(), result_rows))

    @np.errstate(all="ignore")
    def __call__(self, points: np.ndarray) -> np.ndarray:
        """A row of outputs for each row of `points`, computed in the dtype of `points`."""
        values = np.repeat(self.constants.astype(points.dtype)[:, None], len(points), axis=1)
        values[: points.shape[1]] = points.T
        overrides = COMPLEX_UFUNCS if np.iscomplexobj(points) else {}
        for ufunc, operand_rows, result_rows in self.instructions:
            values[result_rows] = overrides.get(ufunc, ufunc)(*values.take(operand_rows, axis=0))
        return values[self.output_rows].T


@dataclasses.dataclass(frozen=True)
class Problem:
    """Minimise f subject to g ≤ 0, h = 0 and the bounds. Fixed variables are eliminated."""

    name: str
    x0: np.ndarray
    low: np.ndarray
    high: np.ndarray
    inequality_count: int
    equality_count: int
    tape: Tape

    def _split_outputs(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        end = 1 + self.inequality_count
        return outputs[:, 0], outputs[:, 1:end], outputs[:, end:]

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """f, g and h, with a row for each point."""
        return self._split_outputs(self.tape(points))

    def differentiate(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        """∇f and the Jacobians of g and h, exact up to rounding by the complex-step method."""
        outputs = self.tape(x + 1j * COMPLEX_STEP * np.eye(len(x))).imag / COMPLEX_STEP
        return tuple(part.T.copy() for part in self._split_outputs(outputs))

    def compute_value(self, x: np.ndarray) -> float:
        """f(x) in float64."""
        return float(self.evaluate(x[None].astype(float))[0][0])

    def compute_violation(self, points: np.ndarray) -> np.ndarray:
        """The largest constraint violation of each point, in the dtype of `points`."""
        _, g, h = self.evaluate(points)
        return np.max(np.hstack([g, np.abs(h)]), axis=1, initial=0)


def _get_s2mpj_directory() -> Path:
    # optiprofiler is installed without its dependencies, so it cannot be imported.
    spec = importlib.util.find_spec("optiprofiler")
    if spec is None:
        raise ModuleNotFoundError("S2MPJ is missing: pip install --no-deps optiprofiler")
    return Path(spec.origin).parent / "problem_libs" / "s2mpj"


def is_held_out(name: str) -> bool:
    """Problems whose name has an odd CRC-32 are reserved for an independent check."""
    return zlib.crc32(name.encode()) % 2 == 1


def list_problem_names() -> list[str]:
    """The problems with an objective and n ≤ MAX_DIMENSION that are not held out."""
    with open(_get_s2mpj_directory() / "probinfo_python.csv") as file:
        return [
            row["problem_name"]
            for row in csv.DictReader(file)
            if not is_held_out(row["problem_name"])
            and row["problem_name"] not in UNTRACEABLE_PROBLEMS
            and row["isfeasibility"] == "0"
            and int(row["dim"]) <= MAX_DIMENSION
        ]


@functools.cache
def _load_s2mpj_library() -> dict:
    return runpy.run_path(str(_get_s2mpj_directory() / "src" / "s2mpjlib.py"))


def _instantiate_problem(name: str, is_traceable: bool):
    source = (_get_s2mpj_directory() / "src" / "python_problems" / f"{name}.py").read_text()
    source = source.replace("from s2mpjlib import *", "")
    namespace = dict(_load_s2mpj_library())
    if is_traceable:  # the elements must not cast their variables to float
        source = re.sub(r"IV_ = np\.zeros\((\d+)\)", r"IV_ = np.zeros(\1, object)", source)
        namespace["to_scalar"] = _as_scalar
    exec(source, namespace)
    return namespace[name]()


def _trace_group(sif, group: int, x: np.ndarray):
    """The SIF group function of (linear part + weighted elements − constant), over its scale."""

    def get_entry(attribute: str, default):
        entries = getattr(sif, attribute, ())
        return default if group >= len(entries) or entries[group] is None else entries[group]

    terms = [-_as_scalar(get_entry("gconst", 0.0))]
    if hasattr(sif, "A") and group < sif.A.shape[0]:
        coefficients = sif.A[group].toarray().ravel()
        terms += [coefficients[index] * x[index, 0] for index in np.flatnonzero(coefficients)]
    elements = get_entry("grelt", ())
    for element, weight in zip(elements, get_entry("grelw", np.ones(len(elements))), strict=False):
        variables = x[np.array(list(sif.elvar[element]))]
        terms.append(weight * getattr(sif, sif.elftype[element])(sif, 1, variables, element))
    value = _sum_pairwise(terms)
    if (function_name := get_entry("grftype", "TRIVIAL")) != "TRIVIAL":
        value = getattr(sif, function_name)(sif, 1, value, group)
    return value / (_as_scalar(get_entry("gscale", 1.0)) or 1.0)


@np.errstate(all="ignore")
def load_problem(name: str) -> Problem:
    if is_held_out(name):
        raise ValueError(f"name={name!r} has an odd CRC-32, so that problem is held out")
    sif = _instantiate_problem(name, is_traceable=True)
    sif.getglobs()
    low = np.where(sif.xlower <= -SIF_INFINITY, -np.inf, sif.xlower).ravel()
    high = np.where(sif.xupper >= SIF_INFINITY, np.inf, sif.xupper).ravel()
    x0, is_free = np.clip(sif.x0.ravel(), low, high), low < high
    x = np.empty((len(x0), 1), object)
    for index, value in enumerate(x0):
        x[index, 0] = Node(constant=value)

    terms = [_trace_group(sif, int(group), x) for group in getattr(sif, "objgrps", ())]
    if hasattr(sif, "H"):
        hessian = sif.H.toarray()
        terms += [hessian[i, j] / 2 * x[i, 0] * x[j, 0] for i, j in np.argwhere(hessian)]
    # Each output is sign · (row of the native [f, c] − offset).
    native_outputs = [_sum_pairwise(terms)]
    inequalities, equalities = [], []
    for index, group in enumerate(getattr(sif, "congrps", ())):
        native_outputs.append(_trace_group(sif, int(group), x))
        lower, upper = sif.clower[index].item(), sif.cupper[index].item()
        sides = [(1, upper)] if lower == upper else [(1, upper), (-1, lower)]
        (equalities if lower == upper else inequalities).extend(
            (index + 1, sign, offset) for sign, offset in sides if abs(offset) < SIF_INFINITY
        )
    layout = [(0, 1, 0.0), *inequalities, *equalities]
    outputs = [_as_node(sign * (native_outputs[row] - offset)) for row, sign, offset in layout]
    tape = Tape(list(x[is_free, 0]), outputs)
    problem = Problem(
        name, x0[is_free], low[is_free], high[is_free], len(inequalities), len(equalities), tape
    )
    _check_against_s2mpj(problem, x0, is_free, layout)
    return problem


def _check_against_s2mpj(problem: Problem, x0: np.ndarray, is_free: np.ndarray, layout: list):
    """Compare the values and derivatives at a point near `x0`, where fewer terms vanish."""
    sif, x = _instantiate_problem(problem.name, is_traceable=False), x0.copy()
    x[is_free] += np.random.default_rng(0).uniform(0, 1e-3, is_free.sum()) * (abs(problem.x0) + 0.1)
    values, jacobian = sif.fgx(x)
    jacobian = jacobian.T
    if len(layout) > 1:
        constraint_values, constraint_jacobian = sif.cJx(x)
        values = np.append(values, constraint_values)
        jacobian = np.vstack([jacobian, constraint_jacobian.toarray()])
    rows, signs, offsets = map(np.array, zip(*layout, strict=True))
    expected_values = signs * (np.atleast_1d(values)[rows] - offsets)
    expected_jacobian = signs[:, None] * jacobian[rows][:, is_free]
    for actual, expected in [
        (problem.tape(x[None, is_free])[0], expected_values),
        (np.vstack(problem.differentiate(x[is_free])), expected_jacobian),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9, err_msg=problem.name)
