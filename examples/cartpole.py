"""Balance a pole with `evolve`. The policy only pushes left or right, so it has no gradient."""

import jax
import jax.numpy as jnp
import optax

import natgrad_jax as ng

GRAVITY, POLE_MASS, TOTAL_MASS, HALF_LENGTH, FORCE, TIME_STEP = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02
HORIZON = 500


def step_dynamics(state, force):
    _, velocity, angle, angular_velocity = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    specific_force = (force + POLE_MASS * HALF_LENGTH * angular_velocity**2 * sin) / TOTAL_MASS
    effective_length = HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
    angular_acceleration = (GRAVITY * sin - cos * specific_force) / effective_length
    reaction = POLE_MASS * HALF_LENGTH * angular_acceleration * cos / TOTAL_MASS
    derivative = [velocity, specific_force - reaction, angular_velocity, angular_acceleration]
    return state + TIME_STEP * jnp.stack(derivative)


def compute_episode_length(policy, initial_state):
    """The number of steps before the pole falls or the cart leaves the track."""

    def step(carry, _):
        state, is_running = carry
        action = jnp.sign(jnp.tanh(state @ policy["hidden"]) @ policy["out"])
        state = step_dynamics(state, FORCE * action)
        is_running &= (jnp.abs(state[0]) < 2.4) & (jnp.abs(state[2]) < 0.21)
        return (state, is_running), is_running

    return jax.lax.scan(step, (initial_state, True), length=HORIZON)[1].sum()


@jax.jit
def compute_mean_episode_length(policy, seed):
    initial_states = jax.random.uniform(jax.random.key(seed), (8, 4), minval=-0.1, maxval=0.1)
    return jax.vmap(compute_episode_length, (None, 0))(policy, initial_states).mean()


optimizer = ng.evolve(ng.cma(popsize=32), sigma=1.0)
policy = {"hidden": jnp.zeros((4, 4)), "out": jnp.zeros(4)}
state = optimizer.init(policy)


@jax.jit
def train_step(policy, state, seed):
    updates, state = optimizer.update(
        None, state, policy, value_fn=lambda policy: -compute_mean_episode_length(policy, seed)
    )
    return optax.apply_updates(policy, updates), state


for generation in range(30):
    policy, state = train_step(policy, state, generation)

episode_length = compute_mean_episode_length(policy, 1000)
print(f"from new starts, the pole stays up for {episode_length:.0f} of {HORIZON} steps")
assert episode_length > 0.95 * HORIZON
