"""Stochastic relaxation: ξ ← ξ − λ·Fisher⁻¹·∇E[f], in any chart of any family.

See Malagò, Matteucci and Pistone (2011), "Towards the geometry of estimation of distribution
algorithms based on the exponential family".
"""

from typing import Literal

from natgrad_jax._core.validation import Rate, as_rate
from natgrad_jax.families import Binary, ExponentialFamily, Finite, Gaussian
from natgrad_jax.methods.base import Method, as_popsize
from natgrad_jax.methods.sr.discrete import EnumeratedSR, IndependentSR
from natgrad_jax.methods.sr.gaussian import GaussianSR, SubmodelSR
from natgrad_jax.methods.sr.generic import GenericSR
from natgrad_jax.methods.sr.gibbs import GibbsSR

MAX_ENUMERATED_VARIABLES = 12  # of a `Binary` family; Gibbs sampling is faster for more


def sr(
    family: ExponentialFamily,
    chart: str = "theta",
    *,
    popsize: int | None = None,
    learning_rate: Rate = None,
    weights: Literal["rank", "smooth"] = "rank",
) -> Method:
    """Stochastic relaxation: follow the natural gradient of E[f] over a family.

    The search starts from the member that best matches `x0` and `sigma`. Each step is bounded, and
    stays in the family's domain. Under `Binary` f sees vectors of ±1; under `Finite`, `x0` is one
    state and f sees an integer. Both start uniform; a `sigma` below 1 biases them toward `x0`.

    Args:
        family: Any exponential family with a sampler. Its outcomes are the flattened `x0`.
        chart: The coordinates in which the step is a straight line.
        popsize: Points in a generation; by default 8 + 2⌊3 ln(family.dim)⌋, and more for a
            discrete family.
        learning_rate: λ, a number or an optax schedule. The default decreases with `family.dim`.
        weights: `"rank"` uses only the order of the values. `"smooth"` uses the standardised
            values themselves, so that a run with `steps=` is differentiable in `args`.

    Examples:
        >>> method = ng.sr(ng.Gaussian(2), chart="eta")
        >>> result = ng.minimize(lambda x: jnp.sum((x - 2) ** 2), [0.0, 0.0], method=method)
        >>> result.x.round(4).tolist()
        [2.0, 2.0]
    """
    if not isinstance(family, ExponentialFamily):
        raise TypeError(f"family must be an ExponentialFamily, got {family!r}")
    if weights not in ("rank", "smooth"):
        raise ValueError(f'weights must be "rank" or "smooth", got {weights!r}')
    settings = {
        "family": family,
        "chart": family.as_chart(chart),
        "popsize": as_popsize(popsize),
        "weights": weights,
        "learning_rate": as_rate("learning_rate", learning_rate),
    }
    if isinstance(family, Gaussian):
        if family.dim == family.n * (family.n + 3) // 2:
            return GaussianSR(diagonal=False, **settings)
        return SubmodelSR(**settings)
    if isinstance(family, Binary):
        if not family.interactions:
            return IndependentSR(**settings)
        if chart == "theta" and family.n > MAX_ENUMERATED_VARIABLES:
            return GibbsSR(**settings)
        if not family.exact:
            raise ValueError(
                f'chart must be "theta" for {family!r}, got {chart!r}: a step in η needs '
                "θ(η), and there are too many states to enumerate"
            )
    return (
        EnumeratedSR(**settings) if isinstance(family, Binary | Finite) else GenericSR(**settings)
    )
