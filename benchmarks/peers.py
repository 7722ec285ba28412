"""evosax in a compiled scan, as its own documentation runs it."""

import jax


def make_evosax_run(algorithm, f, x0, popsize, steps, **settings):
    """Return a function that maps a key to the state after `steps` generations."""
    strategy = algorithm(population_size=popsize, solution=x0)
    params = strategy.default_params.replace(**settings)

    def run_generation(state, key):
        ask_key, tell_key = jax.random.split(key)
        points, state = strategy.ask(ask_key, state, params)
        return strategy.tell(tell_key, points, jax.vmap(f)(points), state, params)[0], None

    def run(key):
        init_key, key = jax.random.split(key)
        state = strategy.init(init_key, x0, params)
        return jax.lax.scan(run_generation, state, jax.random.split(key, steps))[0]

    return run


class EvosaxSearch:
    """An evosax algorithm for a loop that evaluates the points itself, as with `ng.Search`."""

    def __init__(self, algorithm, x0, sigma, popsize):
        self.strategy, self.x0, self.popsize = algorithm(popsize, x0), x0, popsize
        self.params = self.strategy.default_params.replace(std_init=sigma)

    def _sample_population(self, key, state):
        key, ask_key = jax.random.split(key)
        return key, *self.strategy.ask(ask_key, state, self.params)

    def init(self, key):
        return self._sample_population(key, self.strategy.init(key, self.x0, self.params))

    def ask(self, state):
        return state[1]

    def tell(self, state, values):
        key, points, state = state
        return self._sample_population(
            key, self.strategy.tell(key, points, values, state, self.params)[0]
        )
