"""Plots of runs, flows and models. Each takes `ax=` and returns it. Needs matplotlib."""

from natgrad_jax.plot.fields import contours, critical_points, flows, vector_field
from natgrad_jax.plot.gaussians import ellipses
from natgrad_jax.plot.runs import convergence, scales
from natgrad_jax.plot.shapes import polytope, rulings, simplex_corners, surface

__all__ = [
    "contours",
    "convergence",
    "critical_points",
    "ellipses",
    "flows",
    "polytope",
    "rulings",
    "scales",
    "simplex_corners",
    "surface",
    "vector_field",
]
