"""Chromatic Gibbs sampling of ±1 variables, vectorized over chains, with Swendsen–Wang moves."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from natgrad_jax._core.linalg import nan_unless
from natgrad_jax._core.memory import require_memory
from natgrad_jax._core.types import BoolScalar, IntScalar, Scalar
from natgrad_jax.families.indices import pad_rows
from natgrad_jax.families.types import Coordinates

CLUSTER_MOVE_PROBABILITY = 1 / 16  # after each sweep; one cluster move costs several sweeps
BLOCK_COST_FACTOR = 1.25  # the maximum cost of a block, relative to the mean cost of a colour class
POINTER_JUMP_COUNT = 3  # in each iteration of the connected-components loop

MIN_CHAIN_COUNT, MIN_SWEEP_COUNT = 32, 4  # for a meaningful R̂
MAX_SWEEP_DOUBLINGS = 4
# Added to the within-chain variance in R̂, so that about 0.2% of the chains may be frozen.
VARIANCE_FLOOR = 0.02

type Spins = Int[Array, "n_plus_1 chains"]  # the last row is padding, and is +1


class Schedule(NamedTuple):
    """Blocks of variables that share no interaction, padded to one size along the second axis.

    An incidence is a pair of a variable and one of its interactions. The index n is padding.
    """

    variables: Int[np.ndarray, "blocks block_size"]
    owners: Int[np.ndarray, "blocks incidences"]  # the variable's index within its block
    terms: Int[np.ndarray, "blocks incidences"]  # the interaction's index
    neighbours: Int[np.ndarray, "blocks incidences others"]  # the interaction's other variables
    interactions: Int[np.ndarray, "interactions order"]  # the variables of each interaction


def make_schedule(n: int, interactions: tuple[tuple[int, ...], ...]) -> Schedule:
    """Colour the graph greedily, and split the colour classes into blocks of about equal cost."""
    incident: list[list[int]] = [[] for _ in range(n)]
    for term, group in enumerate(interactions):
        for variable in group:
            incident[variable].append(term)
    colours = [-1] * n
    for variable in range(n):
        used = {colours[other] for term in incident[variable] for other in interactions[term]}
        colours[variable] = next(colour for colour in itertools.count() if colour not in used)

    # Bounding the cost of a block limits the padding to a constant factor on any graph.
    max_cost = BLOCK_COST_FACTOR * (n + sum(map(len, incident))) / (max(colours) + 1)
    blocks: list[list[int]] = []
    cost = 0
    for variable in sorted(range(n), key=colours.__getitem__):
        cost += 1 + len(incident[variable])
        if not blocks or colours[variable] != colours[blocks[-1][0]] or cost > max_cost:
            blocks.append([])
            cost = 1 + len(incident[variable])
        blocks[-1].append(variable)

    variables = pad_rows(blocks, n)
    owners = pad_rows([[i for i, v in enumerate(b) for _ in incident[v]] for b in blocks], 0)
    terms = pad_rows([[term for v in block for term in incident[v]] for block in blocks], -1)
    groups = pad_rows([*interactions, ()], n)
    members = groups[terms]
    owner_variables = np.take_along_axis(variables, owners, axis=1)[..., None]
    neighbours = np.sort(np.where(members == owner_variables, n, members), axis=-1)[..., :-1]
    return Schedule(variables, owners, terms, neighbours, groups[:-1])


def run_chains(
    schedule: Schedule,
    key: Array,
    theta: Coordinates,
    x: Float[Array, "chains n"],
    betas: Float[Array, " sweeps"],
) -> Float[Array, "chains n"]:
    """Sweep each row of `x` once for each inverse temperature in `betas`."""
    run_sweep = _make_sweep(schedule, theta)
    spins = jnp.vstack([x.T, jnp.ones((1, len(x)), x.dtype)]).astype(jnp.int8)
    steps = (jax.random.split(key, len(betas)), betas)
    spins, _ = jax.lax.scan(lambda spins, step: (run_sweep(spins, *step), None), spins, steps)
    return spins[:-1].T.astype(x.dtype)


def sample_until_mixed(
    schedule: Schedule,
    key: Array,
    theta: Coordinates,
    sample_count: int,
    sweep_count: int,
    max_r_hat: float,
) -> Float[Array, "samples n"]:
    """The last states of independent annealed chains; NaN if the chains do not mix.

    The inverse temperature rises from 0 to 1 over the first half of the sweeps, and the second
    half gives each statistic's R̂. If one exceeds `max_r_hat`, the chains restart with twice the
    sweeps.
    """
    theta = jax.lax.stop_gradient(theta)
    run_sweep, chain_count = _make_sweep(schedule, theta), max(sample_count, MIN_CHAIN_COUNT)
    description = f"Gibbs sampling of {chain_count:,} chains with {theta.size:,} statistics"
    require_memory(16 * chain_count * theta.size, description, "Use fewer samples.")
    initial_spins = jnp.ones((theta.size - len(schedule.interactions) + 1, chain_count), jnp.int8)

    def add_statistics(sums: Array, spins: Spins) -> Array:
        products = spins[schedule.interactions].prod(axis=1, dtype=spins.dtype)
        return sums + jnp.vstack([spins[:-1], products])

    def run_attempt(carry: tuple) -> tuple:
        attempt = carry[0]
        length = max(sweep_count, MIN_SWEEP_COUNT) << attempt
        annealing_length, attempt_key = length // 2, jax.random.fold_in(key, attempt)

        def update_chains(index: IntScalar, chains: tuple[Spins, Array]) -> tuple[Spins, Array]:
            beta = jnp.minimum(index / annealing_length, 1).astype(theta.dtype)
            spins = run_sweep(chains[0], jax.random.fold_in(attempt_key, index), beta)
            is_monitored = index > annealing_length
            return spins, jax.lax.cond(
                is_monitored, add_statistics, lambda x, _: x, chains[1], spins
            )

        sums = jnp.zeros((theta.size, chain_count), jnp.int32)
        spins, sums = jax.lax.fori_loop(0, length + 1, update_chains, (initial_spins, sums))
        return attempt + 1, spins, compute_r_hat(sums, length - annealing_length).max() <= max_r_hat

    def should_retry(carry: tuple) -> BoolScalar:
        attempt, _, is_mixed = carry
        return ~is_mixed & (attempt <= MAX_SWEEP_DOUBLINGS)

    initial = (jnp.zeros((), int), initial_spins, jnp.array(False))
    _, spins, is_mixed = jax.lax.while_loop(should_retry, run_attempt, initial)
    return nan_unless(is_mixed, spins[:-1, :sample_count].T.astype(theta.dtype))


def compute_r_hat(sums: Int[Array, "dim chains"], length: IntScalar) -> Float[Array, " dim"]:
    """Gelman and Rubin's R̂ (1992) of each ±1 statistic, from its sum over `length` sweeps."""
    means = sums / length
    within_variance = (1 - means**2).mean(axis=1) * length / (length - 1) + VARIANCE_FLOOR
    return jnp.sqrt((length - 1) / length + means.var(axis=1, ddof=1) / within_variance)


def _make_sweep(schedule: Schedule, theta: Coordinates) -> Callable[[Spins, Array, Scalar], Spins]:
    """The function `run_sweep(spins, key, beta)`, which updates every variable once."""
    n = theta.size - len(schedule.interactions)
    fields = jnp.append(theta[:n], 0)[schedule.variables]
    couplings = jnp.append(theta[n:], 0)[schedule.terms]
    blocks = (schedule.variables, schedule.owners, schedule.neighbours, fields, couplings)

    def run_sweep(spins: Spins, key: Array, beta: Scalar) -> Spins:
        noise_key, move_key, cluster_key = jax.random.split(key, 3)
        noise = jax.random.uniform(noise_key, spins.shape, jnp.float32, -1, 1)

        def update_block(spins: Spins, block: tuple) -> tuple[Spins, None]:
            variables, owners, neighbours, field, coupling = block
            summands = coupling[:, None] * spins[neighbours].prod(axis=1, dtype=spins.dtype)
            local_field = field[:, None] + jax.ops.segment_sum(summands, owners, len(variables))
            is_positive = noise[variables] < jnp.tanh((beta * local_field).astype(jnp.float32))
            is_positive |= (variables == n)[:, None]
            return spins.at[variables].set(jnp.where(is_positive, 1, -1).astype(spins.dtype)), None

        def flip_clusters(spins: Spins) -> Spins:
            tempered_theta = (beta * theta).astype(jnp.float32)
            return _flip_clusters(schedule.interactions, cluster_key, tempered_theta, spins)

        spins, _ = jax.lax.scan(update_block, spins, blocks)
        has_cluster_move = jax.random.bernoulli(move_key, CLUSTER_MOVE_PROBABILITY)
        return jax.lax.cond(has_cluster_move, flip_clusters, lambda spins: spins, spins)

    return run_sweep


def _flip_clusters(groups: np.ndarray, key: Array, theta: Coordinates, spins: Spins) -> Spins:
    """The Swendsen–Wang move (1987), which flips domains that single-site updates rarely do."""
    n, chain = len(spins) - 1, jnp.arange(spins.shape[1])[None]
    noise = jax.random.uniform(key, (n + len(groups), chain.size), jnp.float32)
    energies = theta[n:, None] * spins[groups].prod(axis=1, dtype=spins.dtype)
    is_bonded = noise[n:] < -jnp.expm1(-2 * energies)
    roots = _find_components(n, np.where(groups == n, groups[:, :1], groups), is_bonded)
    fields = jnp.zeros_like(noise[:n]).at[roots, chain].add(theta[:n, None] * spins[:n])
    # A flip would negate a bonded interaction of odd order, so its cluster is fixed.
    odd = np.flatnonzero((groups < n).sum(axis=1) % 2)
    fields = fields.at[roots[groups[odd, 0]], chain].add(jnp.where(is_bonded[odd], jnp.inf, 0))
    is_flipped = jnp.take_along_axis(noise[:n] < jax.nn.sigmoid(-2 * fields), roots, axis=0)
    return spins.at[:n].set(jnp.where(is_flipped, -spins[:n], spins[:n]))


def _find_components(
    n: int, groups: np.ndarray, is_bonded: Bool[Array, "interactions chains"]
) -> Int[Array, "n chains"]:
    """The lowest index in each variable's connected component, with bonded groups as edges."""
    chain = jnp.arange(is_bonded.shape[1])[None, None]

    def merge_components(carry: tuple[Array, BoolScalar]) -> tuple[Array, BoolScalar]:
        old_roots, _ = carry
        member_roots = old_roots[groups]
        lowest = jnp.where(is_bonded, member_roots.min(axis=1), n)[:, None]
        roots = old_roots.at[member_roots, chain].min(jnp.broadcast_to(lowest, member_roots.shape))
        for _ in range(POINTER_JUMP_COUNT):
            roots = jnp.take_along_axis(roots, roots, axis=0)
        return roots, (roots != old_roots).any()

    singletons = jnp.broadcast_to(jnp.arange(n, dtype=jnp.int32)[:, None], (n, chain.size))
    initial = (singletons, jnp.array(True))
    return jax.lax.while_loop(lambda carry: carry[1], merge_components, initial)[0]
