"""The Gibbs family of an objective: exp(t·f − ψ(t))·q, with one parameter t."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from natgrad_jax._core.linalg import jit_precise
from natgrad_jax._core.types import ArrayInput, BoolScalar, Scalar
from natgrad_jax._core.validation import as_count, require_finite
from natgrad_jax.families import ExponentialFamily, Gaussian
from natgrad_jax.families.discrete import Discrete
from natgrad_jax.families.exponential import as_family, jit_method
from natgrad_jax.families.types import Coordinates, Outcomes
from natgrad_jax.gradients.natural import natural_grad
from natgrad_jax.gradients.polynomial import Polynomial
from natgrad_jax.gradients.relaxation import (
    DEFAULT_SAMPLES,
    Objective,
    as_pytree,
    evaluate_objective,
    relax,
)

# For each number of variables: the node count of an axis, and its radius in standard deviations.
GRIDS = {1: (32769, 16), 2: (641, 10), 3: (101, 8)}
# A grid resolves a distribution if these three masses are small enough.
MAX_SUBGRID_ERROR, MAX_EDGE_MASS, MAX_SLICE_MASS = 1e-4, 1e-10, 0.3
# The tails are probed on coarse copies of the grid, each twice as wide as the last.
TAIL_GRID_COUNT, TAIL_GRID_SIZE = 16, 4096
MIN_EFFECTIVE_SAMPLE_SIZE = 30

type NodeValues = Float[Array, " nodes"]


class GibbsFamily(ExponentialFamily):
    """A family whose functions are `Partial`s, so that new arrays in them do not recompile it."""

    _domain_error = (
        "is outside the Gibbs family's domain, or so far from 0 that the grid or the samples of q "
        "do not resolve exp(t·f)·q"
    )

    def __init__(self, *functions: Any) -> None:
        statistic, log_base, psi, sampler, domain = self._functions = functions
        super().__init__(statistic, psi, sampler, domain=domain, interior=[0], log_base=log_base)

    def tree_flatten(self) -> tuple[tuple, None]:
        return self._functions, None

    @classmethod
    def tree_unflatten(cls, _: None, functions: tuple) -> "GibbsFamily":
        return cls(*functions)

    @jit_method
    def _to_theta(self, eta: Coordinates) -> Coordinates:
        # The derivative rule of `solve_legendre` cannot close over the traced arrays of `self`.
        return jax.lax.custom_root(
            lambda t: self._to_eta(t) - eta,
            ExponentialFamily._to_theta(*jax.lax.stop_gradient((self, eta))),
            lambda _, solution: solution,
            lambda linear_map, vector: vector / linear_map(jnp.ones_like(vector)),
        )


def gibbs_family(
    f: Objective | ArrayInput,
    family: ExponentialFamily,
    theta: ArrayInput,
    *,
    key: int | Array | None = None,
    samples: int = DEFAULT_SAMPLES,
) -> ExponentialFamily:
    """The family exp(t·f − ψ(t))·q, where q is the member of `family` at `theta`.

    Its one statistic is f, so `to_eta([t])` is E[f] and `fisher([t])` is Var(f). As t → −∞ it
    concentrates on the minima of f.

    It is exact on finite families, and for a quadratic `Polynomial` under a Gaussian. For any
    other f, a Gaussian in up to three variables is integrated on a grid, and with a `key` any q is
    replaced by `samples` samples. `sample` then draws from those points, and a t that they do not
    resolve counts as outside the family.

    Examples:
        >>> gibbs = ng.gibbs_family([3, 1, 2], ng.Finite.saturated(3), [0, 0])
        >>> gibbs.to_eta([0]).round(4).tolist(), gibbs.to_eta([-50]).round(4).tolist()
        ([2.0], [1.0])
    """
    theta = as_family(family).to_chart(theta, "theta")
    log_base = Partial(type(family).log_prob, family, theta)
    if key is None and isinstance(family, Discrete):
        values = family.tabulate(f)
        statistic = as_pytree(f) if callable(f) else Partial(_look_up_value, family, values)
        log_weights = _compute_log_probabilities(family, theta)
        return _make_weighted_family(statistic, log_base, family.states, values, log_weights)
    if not callable(f):
        raise TypeError(f"f must be a function of one outcome, got {f!r}")
    is_resolved: Callable[[NodeValues, Coordinates], BoolScalar]
    if key is not None:
        samples = as_count("samples", samples, MIN_EFFECTIVE_SAMPLE_SIZE)
        nodes, log_weights = family.sample(key, theta, samples), jnp.full(samples, -np.log(samples))
        is_resolved = Partial(_is_resolved_by_samples)
    elif isinstance(family, Gaussian) and isinstance(f, Polynomial) and f.degree <= 2:
        return _make_quadratic_family(f, log_base, family, theta)
    elif isinstance(family, Gaussian) and family.n in GRIDS:
        nodes, log_weights, tail_nodes, tail_log_weights = _make_grid(family, theta)
        tail_values = evaluate_objective(as_pytree(f), tail_nodes)
        is_resolved = Partial(_is_resolved_by_grid, family, tail_values, tail_log_weights)
    else:
        raise ValueError(f"the Gibbs family over {family!r} needs key=, for a Monte Carlo estimate")
    values = evaluate_objective(as_pytree(f), nodes)
    require_finite(values, "f must be finite wherever q has mass", values)
    domain = Partial(_is_in_domain, is_resolved, values, log_weights)
    return _make_weighted_family(as_pytree(f), log_base, nodes, values, log_weights, domain)


def _make_weighted_family(
    statistic: Callable,
    log_base: Callable,
    nodes: Outcomes,
    values: NodeValues,
    log_weights: NodeValues,
    domain: Callable | None = None,
) -> GibbsFamily:
    """The Gibbs family over a q with finitely many points."""
    _require_nonconstant(jnp.ptp(values))
    psi = Partial(_compute_weighted_psi, values, log_weights)
    sampler = Partial(_sample_nodes, nodes, values, log_weights)
    return GibbsFamily(statistic, log_base, psi, sampler, domain)


def _compute_weighted_psi(values: NodeValues, log_weights: NodeValues, t: Coordinates) -> Scalar:
    # Centring f on its value at the mode avoids cancellation in a small Var(f).
    mode = values[jnp.argmax(log_weights + t[0] * values)]
    return t[0] * mode + jax.nn.logsumexp(log_weights + t[0] * (values - mode))


def _sample_nodes(
    nodes: Outcomes, values: NodeValues, log_weights: NodeValues, key: Array, t: Array, shape: tuple
) -> Outcomes:
    weights = jax.nn.softmax(log_weights + t[0] * values)
    return nodes[jax.random.choice(key, len(nodes), shape, p=weights)]


def _is_in_domain(
    is_resolved: Callable, values: NodeValues, log_weights: NodeValues, t: Coordinates
) -> BoolScalar:
    return is_resolved(log_weights + t[0] * values, t)


def _look_up_value(family: Discrete, values: NodeValues, x: Outcomes) -> Array:
    return values[family._get_state_index(x)]


@jit_precise
def _compute_log_probabilities(family: Discrete, theta: Coordinates) -> NodeValues:
    return jax.nn.log_softmax(family._compute_logits(theta))


def _make_quadratic_family(
    f: Polynomial, log_base: Callable, family: Gaussian, theta: Coordinates
) -> GibbsFamily:
    """The Gibbs family of f = c₀ + c·T, which is the line θ + t·c of the full Gaussian family."""
    full = Gaussian(family.n)
    origin = full.flatten(*family.unflatten(theta))
    slope = natural_grad(relax(f, full), full)(origin)
    _require_nonconstant(jnp.abs(slope).max())
    psi = Partial(_compute_quadratic_psi, f, origin, slope)
    return GibbsFamily(f, log_base, psi, Partial(_sample_on_line, full, origin, slope), None)


def _compute_quadratic_psi(f: Polynomial, origin: Array, slope: Array, t: Coordinates) -> Scalar:
    psi = Gaussian(f.n)._log_partition
    return psi(origin + t[0] * slope) - psi(origin) + t[0] * f(jnp.zeros(f.n, t.dtype))


def _sample_on_line(
    family: Gaussian, origin: Array, slope: Array, key: Array, t: Coordinates, shape: tuple
) -> Outcomes:
    return family._sample(shape, key, origin + t[0] * slope)


def _require_nonconstant(spread: Scalar) -> None:
    require_finite(1 / spread, "f must not be constant: it is the statistic of the Gibbs family")


@jit_precise
def _make_grid(family: Gaussian, theta: Coordinates) -> tuple[Array, Array, Array, Array]:
    """The nodes and log-weights of the trapezoidal rule, and the same for probes of the tails."""
    n, (node_count, radius) = family.n, GRIDS[family.n]
    mean, _, precision = family._decode("theta", theta)

    def make_cube(count: int) -> Float[Array, "nodes n"]:
        axes = jnp.meshgrid(*[jnp.linspace(-radius, radius, count, dtype=theta.dtype)] * n)
        return jnp.stack(axes, axis=-1).reshape(-1, n)

    def to_nodes(z: Float[Array, "nodes n"]) -> Outcomes:
        return mean[None] + family._pattern.transform_noise(precision, z)

    z, coarse_z = make_cube(node_count), make_cube(round(TAIL_GRID_SIZE ** (1 / n)) + 1)
    tail_z = jnp.vstack([2.0 ** (level + 1) * coarse_z for level in range(TAIL_GRID_COUNT)])
    logits, tail_logits = (-(points**2).sum(axis=1) / 2 for points in (z, tail_z))
    tail_logits = jnp.where(jnp.abs(tail_z).max(axis=1) > radius, tail_logits, -jnp.inf)
    log_sum = jax.nn.logsumexp(logits)
    return to_nodes(z), logits - log_sum, to_nodes(tail_z), tail_logits - log_sum


def _is_resolved_by_grid(
    family: Gaussian, tail_values: Array, tail_log_weights: Array, logits: NodeValues, t: Array
) -> BoolScalar:
    """Whether the edges and tails have no mass, and every second node gives the same sum."""
    n = family.n
    weights = jax.nn.softmax(logits).reshape((GRIDS[n][0],) * n)
    subgrid_mass = 2**n * weights[(slice(None, None, 2),) * n].sum()
    slice_masses = jnp.stack(
        [jnp.moveaxis(weights, i, 0).reshape(len(weights), -1).sum(1) for i in range(n)]
    )
    tail_masses = jnp.exp(tail_log_weights + t[0] * tail_values - jax.nn.logsumexp(logits))
    # `nanmax`, since f may be undefined in the tails.
    edge_mass = jnp.nanmax(jnp.append(slice_masses[:, [0, -1]], tail_masses))
    # A peak midway between two nodes would pass the comparison by symmetry.
    is_smooth = jnp.abs(subgrid_mass - 1) < MAX_SUBGRID_ERROR
    return is_smooth & (slice_masses.max() < MAX_SLICE_MASS) & (edge_mass < MAX_EDGE_MASS)


def _is_resolved_by_samples(logits: NodeValues, t: Coordinates) -> BoolScalar:
    return MIN_EFFECTIVE_SAMPLE_SIZE * (jax.nn.softmax(logits) ** 2).sum() <= 1
