"""Search over positive numbers with a family defined by its ψ: the inverse Gaussian."""

import jax
import jax.numpy as jnp

import natgrad_jax as ng


def sample_inverse_gaussian(key, theta, shape):
    """θ = −λ/2·(1/μ², 1), for the mean μ and the shape parameter λ."""
    mean, shape_parameter = jnp.sqrt(theta[1] / theta[0]), -2 * theta[1]
    return shape_parameter * jax.random.wald(key, mean / shape_parameter, shape)


inverse_gaussian = ng.ExponentialFamily(
    statistics=lambda x: jnp.stack([x, 1 / x]),
    log_partition=lambda theta: -2 * jnp.sqrt(theta.prod()) - jnp.log(-2 * theta[1]) / 2,
    sample=sample_inverse_gaussian,
    log_base=lambda x: -jnp.log(2 * jnp.pi * x**3) / 2,
    dim=2,
)

jax.config.update("jax_enable_x64", True)

# The economic order quantity: the batch size that balances ordering cost and holding cost.
result = ng.minimize(lambda size: 18 / size + 2 * size, 1.0, method=ng.sr(inverse_gaussian))
print(result, "exact: 3", sep="\n")
assert jnp.allclose(result.x, 3, atol=1e-3)
