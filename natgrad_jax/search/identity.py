"""A fingerprint of the problem, which a state carries so that no other problem accepts it."""

from typing import Any

import jax
import numpy as np

from natgrad_jax._core.types import PyTree
from natgrad_jax._core.validation import get_namespace

# What the entries of a fingerprint cover. An entry of 0 is unknown, and matches any other. One more
# entry covers the termination options, which may change.
FINGERPRINT_NAMES = ("maximize", "bounds", "integer, categorical or log_scale", "args")
HASH_MULTIPLIER = 0x9E3779B1  # 2³² divided by the golden ratio


def compute_fingerprint(*parts: PyTree) -> Any:
    """A hash of the numbers in each part, at float32 precision, or 0 for a part that is None."""
    hashes = [np.int32(0) if part is None else _compute_hash(part) for part in parts]
    return get_namespace(hashes).stack(hashes)


def _compute_hash(tree: PyTree) -> Any:
    if isinstance(tree, bool):
        return np.int32(1 + tree)
    kinds = jax.Array | np.ndarray | np.generic | int | float
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, kinds)]
    leaves = [leaf for leaf in leaves if getattr(getattr(leaf, "dtype", 0), "kind", "f") in "biuf"]
    xp = get_namespace(leaves)
    with np.errstate(over="ignore"):
        flat = xp.concatenate(
            [xp.zeros(1, "f"), *(xp.ravel(xp.asarray(a)).astype("f") for a in leaves)]
        )
    words = (flat if xp is np else jax.lax.stop_gradient(flat)).view(np.uint32)
    words = (words ^ words >> 16) * (2 * xp.arange(len(words), dtype=np.uint32) + 1)
    words = words * np.uint32(HASH_MULTIPLIER)
    return ((words ^ words >> 15).sum(dtype=np.uint32) >> 2).astype(np.int32) + np.int32(1)


def compare_fingerprints(first: Any, second: Any) -> Any:
    """Whether each entry that has a name matches."""
    return ((first == second) | (first == 0) | (second == 0))[: len(FINGERPRINT_NAMES)]
