"""Conversion of the data that natgrad_jax 0.2.0 stored. Checkpoint files need no call."""

from natgrad_jax.migration.optax import restore_optax_state
from natgrad_jax.migration.unpickler import load_pickle

__all__ = ["load_pickle", "restore_optax_state"]
