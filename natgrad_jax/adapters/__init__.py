"""The search behind the interfaces of other libraries. Optuna's is in `adapters.optuna`."""

from natgrad_jax.adapters.scipy import scipy_method

__all__ = ["scipy_method"]
