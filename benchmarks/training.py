"""The optax transforms against Adam and L-BFGS. Run as `python -m benchmarks.training`."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree
from sklearn import datasets

import natgrad_jax as ng
from benchmarks import training_tasks as tasks
from benchmarks.report import best_time, write_table

RATES = (1e-2, 3e-3, 3e-2, 1e-3, 1e-1, 3e-4, 3e-1)  # the likeliest first: each limits the next
ADAM_TIMEOUT = 1.5  # seconds that one run of Adam may take
SEEDS = range(5)


def compile_timed(function, *args):
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    return program, time.perf_counter() - start


def format_cell(seconds, steps, compile_seconds, note=""):
    return f"{1e3 * seconds:,.1f} ms, {steps:,.0f} steps{note} ({compile_seconds:.1f} s)"


def run_to_target(task, name, rate, limit):
    """The loss and the number of steps on reaching the target, or `limit`."""
    optimizer = {"ngd": ng.ngd(task.likelihood), "adam": optax.adam(rate), "lbfgs": optax.lbfgs()}
    optimizer = optimizer[name]

    def evaluate(params, state):
        if name == "lbfgs":  # reuses the line search's last gradient
            return optax.value_and_grad_from_state(task.loss)(params, state=state)
        return jax.value_and_grad(task.loss)(params)

    def step(carry):
        params, state, value, grads, count = carry
        extras = {"model_fn": task.model} if name == "ngd" else {"value": value, "grad": grads}
        updates, state = optimizer.update(grads, state, params, value_fn=task.loss, **extras)
        params = optax.apply_updates(params, updates)
        return params, state, *evaluate(params, state), count + 1

    start = (
        task.initial_params,
        optimizer.init(task.initial_params),
        *jax.value_and_grad(task.loss)(task.initial_params),
        0,
    )
    end = jax.lax.while_loop(lambda c: (c[2] > task.target) & (c[4] < limit), step, start)
    return end[2], end[4]


def time_to_target(task, name, rates=(1.0,)):
    """The best time to the target and its cell. If no run reaches it, the time is a lower bound."""
    run, compile_seconds = compile_timed(functools.partial(run_to_target, task, name), 1.0, 1)
    best, limit = None, 50_000
    if name == "adam":
        limit = int(200 * ADAM_TIMEOUT / best_time(lambda: run(rates[0], 200)))
    for rate in rates:
        start = time.perf_counter()
        value, steps = run(rate, limit)
        if value <= task.target:
            best, limit, seconds = rate, int(steps), time.perf_counter() - start
    if best is None:
        assert name != "ngd", "ngd did not reach the target"
        seconds = time.perf_counter() - start
        return seconds, "over " + format_cell(seconds, limit, compile_seconds)
    seconds = min(seconds, best_time(lambda: run(best, limit), 10 if seconds < 0.2 else 1))
    return seconds, format_cell(
        seconds, limit, compile_seconds, f" at {best:g}" if len(rates) > 1 else ""
    )


def measure_full_batches():
    for title, task in tasks.list_full_batch_tasks():
        ours, *peers = (
            time_to_target(task, "ngd"),
            time_to_target(task, "adam", RATES),
            time_to_target(task, "lbfgs"),
        )
        ratios = [
            f"{'over ' * ('over' in text)}{seconds / ours[0]:,.1f}×" for seconds, text in peers
        ]
        yield title, ours[1], peers[0][1], peers[1][1], *ratios


def make_bayesian_logistic():
    """The negative log joint, and a Gaussian's exact distance in nats from the best ELBO."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = jnp.column_stack([tasks.standardize(x), np.ones(len(x))]) * (2 * y - 1)[:, None]
    nodes, weights = np.polynomial.hermite_e.hermegauss(32)

    def energy(w):
        return jax.nn.softplus(-x @ w).sum() + w @ w / 2

    def negative_elbo(mean, factor):
        margins = (x @ mean)[:, None] + jnp.linalg.norm(x @ factor, axis=1)[:, None] * nodes
        data_loss = jnp.sum(jax.nn.softplus(-margins) @ weights) / weights.sum()
        return data_loss + (mean @ mean + jnp.sum(factor**2)) / 2 - jnp.linalg.slogdet(factor)[1]

    flat, unravel = ravel_pytree((jnp.zeros(31), jnp.eye(31) / 10))
    objective = jax.jit(jax.value_and_grad(lambda flat: negative_elbo(*unravel(flat))))
    best = scipy.optimize.minimize(objective, flat, jac=True, method="L-BFGS-B", tol=1e-10).fun
    return energy, lambda mean, factor: negative_elbo(mean, factor) - best


def make_natural_inference(energy, setting, key):
    """The initial carry, one step, and the function that returns (mean, factor)."""
    optimizer, mean = ng.variational(data_size=1, covariance="full", key=key), jnp.zeros(31)

    def step(count, carry):
        updates, state = optimizer.update(None, carry[1], carry[0], value_fn=energy)
        return carry[0] + updates, state

    return (mean, optimizer.init(mean)), step, lambda c: tuple(ng.posterior(c[1], c[0]))


def make_adam_inference(samples, energy, setting, key):
    """Adam on a Cholesky factor, with the same paired samples and the exact entropy."""
    rate, decay_steps = setting
    optimizer = optax.adam(lambda count: rate / (1 + count / decay_steps))
    params = (jnp.zeros(31), jnp.zeros((31, 31)), jnp.full(31, np.log(0.1)))

    def moments(params):
        return params[0], jnp.tril(params[1], -1) + jnp.diag(jnp.exp(params[2]))

    def loss(params, z):
        mean, factor = moments(params)
        return jax.vmap(energy)(mean + z @ factor.T).mean() - params[2].sum()

    def step(count, carry):
        z = jax.random.normal(jax.random.fold_in(key, count), (samples // 2, 31), jnp.float32)
        grads = jax.grad(loss)(carry[0], jnp.concatenate([z, -z]).astype(float))
        updates, state = optimizer.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    return (params, optimizer.init(params)), step, lambda carry: moments(carry[0])


def time_inference(build, get_elbo_gap, settings):
    """The median steps to 0.1 nat at the best setting; their time without the checks."""

    @jax.jit
    def count_steps(setting, key, limit):
        start, step, moments = build(setting, key)

        def advance(state):
            count, carry = state
            end = count + 1 + count // 30
            return end, jax.lax.fori_loop(count, end, step, carry)

        def should_continue(state):
            return (state[0] < limit) & ~(get_elbo_gap(*moments(state[1])) <= 0.1)

        return jax.lax.while_loop(should_continue, advance, (0, start))[0]

    def run(setting, key, steps):
        start, step, moments = build(setting, key)
        return moments(jax.lax.fori_loop(0, steps, step, start))

    keys, best, limit = [jax.random.key(seed) for seed in SEEDS], None, 6000
    for setting in settings:
        if (steps := int(count_steps(setting, keys[0], limit))) < limit:
            best, limit = setting, steps
    steps = int(np.median([count_steps(best, key, 20_000) for key in keys]))
    program, compile_seconds = compile_timed(run, best, keys[0], steps)
    return best, steps, best_time(lambda: program(best, keys[0], steps), 2), compile_seconds


def measure_full_covariance():
    energy, get_elbo_gap = make_bayesian_logistic()
    _, our_steps, ours, compile_seconds = time_inference(
        functools.partial(make_natural_inference, energy), get_elbo_gap, [None]
    )
    yield "`variational`, 62 samples", format_cell(ours, our_steps, compile_seconds), "", ""
    settings = [
        *itertools.product((0.1, 0.03, 0.3), (30.0, 300.0)),
        (0.01, np.inf),
        (0.003, np.inf),
    ]
    for samples in (62, 16):
        build = functools.partial(make_adam_inference, samples, energy)
        (rate, decay_steps), steps, seconds, compile_seconds = time_inference(
            build, get_elbo_gap, settings
        )
        note = f" at {rate:g}" + f"/(1 + t/{decay_steps:g})" * (decay_steps < np.inf)
        ratios = f"{steps / our_steps:.1f}×", f"{seconds / ours:.1f}×"
        yield (
            f"Adam, {samples} samples",
            format_cell(seconds, steps, compile_seconds, note),
            *ratios,
        )


class DigitsTrainer:
    """A 64-64-10 ReLU classifier on minibatches, in float32."""

    epochs = 40

    def __init__(self, make_optimizer, batch):
        (self.x, self.y), self.test = tasks.split_digits()
        self.make_optimizer, self.batch = make_optimizer, batch
        self.starts = [
            tasks.init_mlp([64, 64, 10], jax.random.key(seed), jnp.float32) for seed in SEEDS
        ]
        order = np.random.default_rng(0).permuted(
            np.tile(np.arange(1280), (self.epochs, 1)), axis=1
        )
        self.order = jnp.asarray(order.reshape(-1, batch))
        self.timed, self.compile_seconds = compile_timed(self.train, 0.1, self.starts[0], 1)
        self.traced = jax.jit(self.test_losses)

    @staticmethod
    def loss(params, x, y):
        logits = tasks.apply_mlp(params, x, jax.nn.relu)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(self, optimizer, count, carry):
        params, state = carry
        x, y = self.x[self.order[count]], self.y[self.order[count]]
        loss = functools.partial(self.loss, x=x, y=y)
        model = functools.partial(tasks.apply_mlp, x=x, activation=jax.nn.relu)
        grads = jax.grad(loss)(params)
        updates, state = optimizer.update(grads, state, params, model_fn=model, value_fn=loss)
        return optax.apply_updates(params, updates), state

    def train(self, rate, params, steps):
        optimizer = self.make_optimizer(jnp.float32(rate))
        step = functools.partial(self.step, optimizer)
        return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]

    def test_losses(self, rate, params):
        optimizer = self.make_optimizer(jnp.float32(rate))

        def step(carry, count):
            carry = self.step(optimizer, count, carry)
            return carry, self.loss(carry[0], *self.test)

        return jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(len(self.order)))[1]

    def compute_curves(self, rate=0.1):
        """The test log-loss after each step, for each seed."""
        return np.array([self.traced(rate, start) for start in self.starts])

    def time_steps(self, rate, steps):
        return best_time(lambda: self.timed(rate, self.starts[0], int(steps)), 5)


def count_steps_to(curves, level=0.1):
    reached = curves <= level
    return np.median(np.where(reached.any(1), reached.argmax(1) + 1, np.inf))


def measure_minibatches():
    def format_row(title, run, rate, curves):
        steps, total = count_steps_to(curves), curves.shape[1]
        seconds, step_seconds = run.time_steps(rate, steps), run.time_steps(rate, total) / total
        last = curves[:, -1]
        final = f"{last.mean():.3f} ± {last.std(ddof=1) / len(last) ** 0.5:.3f}"
        worst = f"{curves[:, total // 2 :].max():.2f}"
        return (
            title,
            run.batch,
            f"{1e6 * step_seconds:.0f} µs",
            format_cell(seconds, steps, run.compile_seconds),
            final,
            worst,
        )

    for batch in (64, 256):
        adam = DigitsTrainer(optax.adam, batch)
        sweep = {rate: adam.compute_curves(rate) for rate in (1e-2, 2e-2, 3e-2, 6e-2, 1e-1)}
        fastest_rate = min(sweep, key=lambda rate: count_steps_to(sweep[rate]))
        lowest_loss_rate = min(sweep, key=lambda rate: sweep[rate][:, -1].mean())
        for rate in sorted({fastest_rate, lowest_loss_rate}):
            yield format_row(f"Adam at {rate:g}", adam, rate, sweep[rate])
        ours = {"`ngd`": lambda _: ng.ngd(ng.Categorical(10))}
        if batch == 64:
            ours["`variational`"] = lambda _: ng.variational(data_size=1280)
            ours["`variational`, unit prior"] = lambda _: ng.variational(
                data_size=1280, prior_precision=1.0
            )
        for title, make_optimizer in ours.items():
            run = DigitsTrainer(make_optimizer, batch)
            yield format_row(title, run, 0.1, run.compute_curves())


def main():
    jax.config.update("jax_enable_x64", True)
    header = ["Task", "`ngd`", "Adam", "L-BFGS", "Adam / `ngd`", "L-BFGS / `ngd`"]
    write_table("training", header, measure_full_batches())
    header = ["Optimizer", "To 0.1 nat", "Steps / ours", "Time / ours"]
    write_table("training-inference", header, measure_full_covariance())
    header = ["Optimizer", "Batch", "A step", "To test log-loss 0.1", "At the end", "Late worst"]
    write_table("training-minibatches", header, measure_minibatches())


if __name__ == "__main__":
    main()
