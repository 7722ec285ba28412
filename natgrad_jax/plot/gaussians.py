"""Gaussians as ellipses."""

from typing import Any

import numpy as np

from natgrad_jax._core.types import ArrayInput
from natgrad_jax._core.validation import require_positive
from natgrad_jax.plot.axes import Axes, as_axes, merge_style
from natgrad_jax.plot.fields import flows

SYMMETRY_TOLERANCE = 1e-5  # relative to the largest eigenvalue
UNIT_CIRCLE = np.stack([f(np.linspace(0, 2 * np.pi, 121)) for f in (np.cos, np.sin)])


def ellipses(
    means: ArrayInput,
    covs: ArrayInput,
    *,
    coordinates: tuple[int, int] = (0, 1),
    radius: float = 1.0,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw Gaussians along a path: the line of their means, and an ellipse for each.

    Args:
        means: One mean, or a row for each Gaussian. Those that are NaN, as after a flow has
            stopped, are left out.
        covs: A covariance matrix for each mean, or a row of variances.
        coordinates: The two variables whose marginal distribution is drawn.
        radius: The size of an ellipse, in standard deviations.
        ax: The axes to draw on; by default, those of a new figure.
        **style: For `Axes.plot`.

    Examples:
        >>> from natgrad_jax import plot
        >>> ax = plot.ellipses([0, 0], [[4, 0], [0, 1]])
        >>> ax.lines[-1].get_xydata().max(axis=0).tolist()
        [2.0, 1.0]
    """
    means, covs = np.asarray(means, float), np.asarray(covs, float)
    if means.ndim == 1:
        means, covs = means[None], covs[None]
    if means.ndim != 2 or covs.shape not in [means.shape, means.shape + means.shape[1:]]:
        raise ValueError(
            "means must have shape (count, n) and covs (count, n, n) or (count, n), "
            f"got {means.shape} and {covs.shape}"
        )
    pair = list(coordinates)
    if len(pair) != 2 or len(set(pair) & set(range(means.shape[1]))) != 2:
        raise ValueError(f"coordinates must be two of the {means.shape[1]} variables, got {pair}")
    require_positive("radius", radius)
    blocks = covs[:, pair, None] * np.eye(2) if covs.ndim == 2 else covs[:, pair][:, :, pair]
    is_finite = np.isfinite(means[:, pair]).all(axis=1) & np.isfinite(blocks).all(axis=(1, 2))
    centres, blocks = means[is_finite][:, pair], blocks[is_finite]
    variances, eigenvectors = np.linalg.eigh(blocks)
    reconstructed = (eigenvectors * np.abs(variances)[:, None]) @ eigenvectors.mT
    if (
        not is_finite.any()
        or (np.abs(reconstructed - blocks) > SYMMETRY_TOLERANCE * variances[:, 1:, None]).any()
    ):
        raise ValueError(f"covs must be finite, symmetric and positive semi-definite, got {covs}")

    ax = flows(centres, ax=as_axes(ax), **style)
    style = merge_style(style, color=ax.lines[-1].get_color(), linewidth=0.8, alpha=0.7)
    outlines = radius * (eigenvectors * np.sqrt(np.abs(variances))[:, None]) @ UNIT_CIRCLE
    for centre, outline in zip(centres, outlines, strict=True):
        ax.plot(*(centre[:, None] + outline), **style | {"label": None, "marker": ""})
    return ax
