"""The history of a run of `minimize` or `maximize`."""

from typing import Any

import numpy as np

from natgrad_jax.plot.axes import Axes, as_axes, draw_lines, merge_style
from natgrad_jax.search import History, Result


def convergence(
    run: Result | History, *, optimum: float | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw the best value so far against the evaluations, with a line for each run of a batch.

    The scale is logarithmic unless a value is negative; a value of zero is not drawn.

    Args:
        run: A result made with `history=True`, or its history.
        optimum: The best possible value. With it, the distance to it is drawn.
        ax: The axes to draw on; by default, those of a new figure.
        **style: For `Axes.plot`.

    Examples:
        >>> from natgrad_jax import plot
        >>> result = ng.minimize(lambda x: x @ x, jnp.ones(3), steps=20, history=True)
        >>> plot.convergence(result).get_yscale()
        'log'
    """
    history = _as_history(run)
    if optimum is not None and not np.isfinite(optimum):
        raise ValueError(f"optimum must be finite, got {optimum!r}")
    values = history.fun if optimum is None else np.abs(history.fun - optimum)
    ax = draw_lines(np.stack([history.nfev, values], axis=-1), as_axes(ax), style)
    _set_y_scale(ax)
    ax.set(xlabel="evaluations", ylabel="best value" if optimum is None else "gap to the optimum")
    return ax


def scales(run: Result | History, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the standard deviation of each coordinate against the evaluations.

    The lines diverge as the search adapts to the scales of the coordinates. The arguments
    are those of `convergence`.
    """
    history = _as_history(run)
    nfev, deviations = np.broadcast_arrays(history.nfev[..., None, :], history.scale.mT)
    style = merge_style(style, linewidth=0.8)
    ax = draw_lines(np.stack([nfev, deviations], axis=-1), as_axes(ax), style)
    _set_y_scale(ax)
    ax.set(xlabel="evaluations", ylabel="standard deviation")
    return ax


def _as_history(run: Result | History) -> History:
    history = run.history if isinstance(run, Result) else run
    if not isinstance(history, History):
        raise ValueError(
            f"run must be the result of a run with history=True, or its history, got {history!r}"
        )
    return History._make(np.asarray(column, float) for column in history)


def _set_y_scale(ax: Axes) -> None:
    """Choose the scale from all lines of `ax`, so that it hides no value of an earlier run."""
    values = np.concatenate([line.get_ydata() for line in ax.lines])
    ax.set_yscale("log" if (values > 0).any() and not (values < 0).any() else "linear")
