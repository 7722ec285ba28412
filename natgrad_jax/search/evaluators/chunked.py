"""A population that is too large to store, evaluated one chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad_jax._core.types import PyTree, Vector
from natgrad_jax.methods.samples import Chunk
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.evaluators.outputs import Keys
from natgrad_jax.search.evaluators.sharded import map_sharded, sum_sharded
from natgrad_jax.search.evaluators.traced import TracedObjective
from natgrad_jax.search.state import Evaluation, Proposal, SearchState, derive_key
from natgrad_jax.search.step import propose_points


@dataclasses.dataclass(frozen=True)
class _LazyPoints:
    """Replaces the array of points: a row is sampled again when it is read."""

    sample_row: Callable[[Array], Vector]
    shape: tuple[int, int]
    dtype: np.dtype

    def __getitem__(self, index: Array | int) -> Vector:
        return self.sample_row(jnp.asarray(index) % self.shape[0])


def evaluate_in_chunks(
    config: SearchConfig, objective: TracedObjective, state: SearchState, keys: Keys | None
) -> tuple[Proposal, Evaluation]:
    """Each chunk holds some rows of the first half of the population, and then their mirrors."""
    popsize, device_count = config.popsize, 1 if config.mesh is None else config.mesh.size
    pair_count = (popsize + 1) // 2
    chunk_count = -(config.chunk_count // -device_count) * device_count
    chunk_size = -(pair_count // -chunk_count)

    def get_pair_indices(chunk_index: Array) -> Array:
        return chunk_index.astype(jnp.int32) * chunk_size + jnp.arange(chunk_size, dtype=jnp.int32)

    def sum_over_chunks(compute_term: Callable[[Array], PyTree]) -> PyTree:
        return sum_sharded(config.mesh, chunk_count, lambda i: compute_term(get_pair_indices(i)))

    def propose_pairs(indices: Array) -> Proposal:
        return propose_points(config, state, Chunk(derive_key(state), indices, sum_over_chunks))

    def evaluate_chunk(chunk_index: Array) -> Evaluation:
        indices = get_pair_indices(chunk_index)
        chunk_keys = None if keys is None else keys[jnp.append(indices, indices + pair_count)]
        return objective.evaluate(propose_pairs(indices).points, chunk_keys, uses_gradients=False)

    def restore_order(chunks: Array) -> Array:
        shape = chunks.shape[2:]
        halves = chunks.reshape(chunk_count, 2, chunk_size, *shape).swapaxes(0, 1)
        halves = halves.reshape(2, chunk_count * chunk_size, *shape)
        return jnp.concatenate(halves[:, :pair_count])[:popsize]

    def sample_row(index: Array) -> Vector:
        half, pair_index = jnp.divmod(index.astype(jnp.int32), pair_count)
        return propose_pairs(pair_index[None]).points[half]

    evaluate_chunks = functools.partial(jax.lax.map, evaluate_chunk)
    evaluations = map_sharded(config.mesh, evaluate_chunks, jnp.arange(chunk_count))
    points: Any = _LazyPoints(sample_row, (popsize, config.layout.size), config.layout.dtype)
    proposal = propose_pairs(get_pair_indices(jnp.int32(0)))._replace(points=points)
    return proposal, jax.tree.map(restore_order, evaluations)
