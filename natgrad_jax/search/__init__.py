"""The loop that drives any method."""

from natgrad_jax.search.ask_tell import Search
from natgrad_jax.search.edges import find_edges
from natgrad_jax.search.evaluators.external import external
from natgrad_jax.search.minimize import maximize, minimize
from natgrad_jax.search.result import History, Result
from natgrad_jax.search.status import Status

__all__ = [
    "History",
    "Result",
    "Search",
    "Status",
    "external",
    "find_edges",
    "maximize",
    "minimize",
]
