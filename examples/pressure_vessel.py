"""Design the cheapest pressure vessel: integer gauges, a categorical steel, and constraints.

The geometry and the costs are those of Sandgren, J. Mech. Des. 112, 1990. The steels are fictional.
"""

import jax
import jax.numpy as jnp

import natgrad_jax as ng

jax.config.update("jax_enable_x64", True)
GAUGE = 0.0625  # inches
STRENGTH, PRICE = jnp.array([0.8, 1.0, 1.2]), jnp.array([0.95, 1.0, 1.5])


def compute_cost(design):
    (shell, head), radius, length = GAUGE * design["gauges"], design["radius"], design["length"]
    material_cost = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
    welding_cost = shell**2 * (3.1661 * length + 19.84 * radius)
    return PRICE[design["steel"]] * (material_cost + welding_cost)


def compute_constraints(design):
    radius, length = design["radius"], design["length"]
    required_thickness = jnp.array([0.0193, 0.00954]) * radius / STRENGTH[design["steel"]]
    volume = jnp.pi * radius**2 * (length + 4 / 3 * radius)
    return required_thickness - GAUGE * design["gauges"], 1_296_000 - volume


result = ng.minimize(
    compute_cost,
    {"gauges": [20, 20], "radius": 50.0, "length": 100.0, "steel": 0},
    bounds=(
        {"gauges": 1, "radius": 10, "length": 10, "steel": 0},
        {"gauges": 99, "radius": 200, "length": 200, "steel": 2},
    ),
    constraints=compute_constraints,
    integer={"gauges": True, "radius": False, "length": False, "steel": False},
    categorical={"gauges": 0, "radius": 0, "length": 0, "steel": 3},
    restarts=3,
)

print(result)
assert result.success and result.fun < 1.01 * 6059.71  # the known optimum, in the second steel
