"""Natural-gradient optimization on exponential families, in JAX."""

from natgrad_jax import migration
from natgrad_jax._core.memory import get_memory_limit, set_memory_limit
from natgrad_jax.adapters import scipy_method
from natgrad_jax.families import (
    Bernoulli,
    Beta,
    Binary,
    Categorical,
    Dirichlet,
    ExponentialFamily,
    Finite,
    Gamma,
    Gaussian,
    Poisson,
    Product,
    UnitGaussian,
    VonMises,
    walsh,
)
from natgrad_jax.flows import Flow, FlowStatus, flow
from natgrad_jax.gradients import Polynomial, fit_natural_grad, gibbs_family, natural_grad, relax
from natgrad_jax.methods import Method, cma, pathwise, regression, snes, sr, xnes
from natgrad_jax.search import (
    History,
    Result,
    Search,
    Status,
    external,
    find_edges,
    maximize,
    minimize,
)
from natgrad_jax.transforms import evolve, ngd, posterior, scale_by_fisher, variational

__all__ = [
    "Bernoulli",
    "Beta",
    "Binary",
    "Categorical",
    "Dirichlet",
    "ExponentialFamily",
    "Finite",
    "Flow",
    "FlowStatus",
    "Gamma",
    "Gaussian",
    "History",
    "Method",
    "Poisson",
    "Polynomial",
    "Product",
    "Result",
    "Search",
    "Status",
    "UnitGaussian",
    "VonMises",
    "cma",
    "evolve",
    "external",
    "find_edges",
    "fit_natural_grad",
    "flow",
    "get_memory_limit",
    "gibbs_family",
    "maximize",
    "migration",
    "minimize",
    "natural_grad",
    "ngd",
    "pathwise",
    "posterior",
    "regression",
    "relax",
    "scale_by_fisher",
    "scipy_method",
    "set_memory_limit",
    "snes",
    "sr",
    "variational",
    "walsh",
    "xnes",
]
