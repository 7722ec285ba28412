"""The natural gradient as a least-squares fit of f to an archive of evaluations.

See Malagò, Matteucci and Pistone (2013), "Natural gradient, fitness modelling and model selection:
a unifying perspective".
"""

from natgrad_jax._core.validation import Rate, as_rate
from natgrad_jax.families import Binary, ExponentialFamily, Gaussian
from natgrad_jax.methods.base import Method, as_popsize
from natgrad_jax.methods.cma import cma
from natgrad_jax.methods.regression.binary import BinaryRegression
from natgrad_jax.methods.regression.full import Regression
from natgrad_jax.methods.regression.graph import GraphRegression
from natgrad_jax.methods.trials import as_trial_popsize

DEFAULT_BATCH_SIZE = 2
MAX_FULL_FALLBACK_SIZE = 256  # variables, above which a graph falls back to diagonal CMA


def regression(
    family: ExponentialFamily | None = None,
    *,
    popsize: int | None = None,
    learning_rate: Rate = None,
) -> Method:
    """Natural gradient as least squares on an archive of evaluations: for expensive f.

    The natural gradient is the least-squares fit of f on the family's statistics, so evaluations
    can be reused. The method validates its fit on each new value, and uses only ranks while the
    fit is poor.

    Args:
        family: The family on whose statistics f is fitted. By default the full Gaussian, which
            keeps about n² evaluations and suits up to a few dozen variables. `Gaussian(n, edges)`
            suits more, if few of them interact; `Binary(n, interactions)` is for ±1.
        popsize: Points that are evaluated together. The full Gaussian's default is 2, which needs
            the fewest evaluations; increase it to the number that can run in parallel.
        learning_rate: A number or an optax schedule. For a Gaussian, how fast the precision follows
            the fitted Hessian; by default 0.3, and less on a large graph. For `Binary`, the
            Fisher norm of a step; by default up to 1, as the fit improves.

    Examples:
        >>> result = ng.minimize(lambda x: jnp.sum((x - 2) ** 2), [0.0, 0.0], target=1e-10,
        ...                      method=ng.regression())
        >>> result.x.round(4).tolist(), bool(result.nfev < 40)
        ([2.0, 2.0], True)
    """
    rate = as_rate("learning_rate", learning_rate)
    if isinstance(family, Binary):
        popsize = as_popsize(popsize)
        return BinaryRegression(
            family=family, chart="theta", weights="smooth", popsize=popsize, learning_rate=rate
        )
    if isinstance(family, Gaussian) and family.dim < family.n * (family.n + 3) // 2:
        fallback = cma("full" if family.n <= MAX_FULL_FALLBACK_SIZE else "diagonal")
        popsize = as_trial_popsize(popsize)
        return GraphRegression(cma=fallback, family=family, popsize=popsize, learning_rate=rate)
    if family is not None and not isinstance(family, Gaussian):
        raise TypeError(f"family must be a Gaussian, a Binary or None, got {family!r}")
    n = None if family is None else family.n
    popsize = as_popsize(popsize) or DEFAULT_BATCH_SIZE
    return Regression(popsize=popsize, n=n, cma=cma(), learning_rate=rate)
