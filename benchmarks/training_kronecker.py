"""`ng.kronecker` against AdamW and Muon. Run as `python -m benchmarks.training_kronecker [gpu]`."""

import functools
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import natgrad_jax as ng
from benchmarks import training_networks as networks
from benchmarks.report import best_time, write_table

WARMUP_FRACTION = 0.05
WEIGHT_DECAY = 1e-4  # the default of `optax.adamw`
PEERS = ("AdamW", "Muon")


def get_muon_axes(path, leaf):
    """Muon takes the hidden matrices and kernels. None selects Adam, for embeddings and heads."""
    name = jax.tree_util.keystr(path)
    if leaf.ndim < 2 or min(leaf.shape[-2:]) < 3 or "Embed" in name or "head" in name:
        return None
    return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)


OPTIMIZERS = {
    "AdamW": optax.adamw,
    "Muon": functools.partial(
        optax.contrib.muon,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, get_muon_axes),
    ),
    "kronecker": ng.kronecker,
}


class Trainer:
    """Trains one task. Each optimizer compiles once, and each run is computed once."""

    def __init__(self, task):
        self.task, self.init, self.evaluate = task, jax.jit(task.init), jax.jit(task.evaluate)
        self.train = jax.jit(self.run_training, static_argnums=0)
        self.get_loss = functools.cache(self.compute_loss)

    def run_training(self, name, params, data, key, rate, step_count):
        def schedule(count):
            warmup = (count + 1) / (WARMUP_FRACTION * step_count)
            return rate * jnp.minimum(warmup, (1 - count / step_count) / (1 - WARMUP_FRACTION))

        optimizer = OPTIMIZERS[name](schedule, weight_decay=WEIGHT_DECAY)

        def take_step(count, carry):
            params, state = carry
            grads = jax.grad(self.task.loss)(params, data, jax.random.fold_in(key, count))
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, step_count, take_step, (params, optimizer.init(params)))[0]

    def compute_loss(self, name, rate, step_count, seed):
        init_key, key = jax.random.split(jax.random.key(seed))
        params = self.train(name, self.init(init_key), self.task.data, key, rate, step_count)
        loss = float(self.evaluate(params, self.task.data))
        print(f"{name}, rate {rate:.3g}, {step_count} steps, seed {seed}: {loss:.4g}", flush=True)
        return np.inf if np.isnan(loss) else loss

    def tune_rate(self, name, rate, step_count):
        """Double or halve `rate` until both of its neighbors give a higher loss on seed 0."""
        loss = functools.partial(self.get_loss, name)
        for factor in (0.5, 2):
            while loss(rate * factor, step_count, 0) < loss(rate, step_count, 0):
                rate *= factor
        return rate

    def time_step(self, name):
        """Seconds for one step, over steps 25 to 75, after the first steps of `kronecker`."""
        key = jax.random.key(0)
        run = functools.partial(self.train, name, self.init(key), self.task.data, key, 1e-3)
        short, long = (best_time(functools.partial(run, count)) for count in (25, 75))
        return (long - short) / 50


class Comparison(NamedTuple):
    step_count: int
    rates: dict[str, float]
    losses: dict[str, float]  # after `step_count` steps
    steps_to_match: dict[str, float]  # that `kronecker` needs for the loss of each peer
    mistuned_losses: list[float]  # of `kronecker`, at a third of and at three times its rate


def count_steps_to(target, get_loss, step_count):
    """The length of the run that ends at `target`, interpolated between powers of two."""
    while get_loss(step_count) > target:
        step_count *= 2
    while get_loss(step_count // 2) <= target:
        step_count //= 2
    long, short = np.log([get_loss(step_count), get_loss(step_count // 2)])
    return step_count * 0.5 ** ((np.log(target) - long) / (short - long))


def compare_optimizers(trainer, initial_rate=0.01, seed_count=3):
    step_count = trainer.task.step_count
    rates = {name: trainer.tune_rate(name, initial_rate, step_count) for name in OPTIMIZERS}

    def get_median_loss(name, count):
        return np.median([trainer.get_loss(name, rates[name], count, s) for s in range(seed_count)])

    losses = {name: get_median_loss(name, step_count) for name in OPTIMIZERS}
    get_loss = functools.partial(get_median_loss, "kronecker")
    steps = {name: count_steps_to(losses[name], get_loss, step_count) for name in PEERS}
    mistuned_rates = rates["kronecker"] / 3, rates["kronecker"] * 3
    mistuned = [trainer.get_loss("kronecker", rate, step_count, 0) for rate in mistuned_rates]
    return Comparison(step_count, rates, losses, steps, mistuned)


def format_rows(title, comparison, seconds):
    """One row for each optimizer, given the `seconds` of one step of each."""
    for name in OPTIMIZERS:
        loss = f"{comparison.losses[name]:.3g} at {comparison.rates[name]:g}"
        if name in PEERS:
            step_ratio = comparison.step_count / comparison.steps_to_match[name]
            time_ratio = step_ratio * seconds[name] / seconds["kronecker"]
            cells = f"{step_ratio:.2f}×", f"**{time_ratio:.2f}×**", ""
        else:
            cells = "", "", ", ".join(f"{value:.3g}" for value in comparison.mistuned_losses)
        label = f"{title}, {comparison.step_count:,} steps" if name == PEERS[0] else ""
        yield label, name, loss, f"{1e3 * seconds[name]:.2f} ms", *cells


HEADER = ["Task", "Optimizer", "Loss", "A step", "Steps / ours", "Time / ours", "Rate ÷ 3, × 3"]


def measure_task(title, task, **options):
    trainer = Trainer(task)
    comparison = compare_optimizers(trainer, **options)
    return format_rows(title, comparison, {name: trainer.time_step(name) for name in OPTIMIZERS})


def measure_compilation():
    """Seconds to trace and compile `update` alone, for layers of a 128×128 matrix and a bias."""
    layer = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(128, 128), (128,)]]
    for name, make_optimizer in OPTIMIZERS.items():
        optimizer, seconds = make_optimizer(1e-3), []
        for params in ([layer] * count for count in (2, 4, 48)):  # the first warms up XLA
            state, start = jax.eval_shape(optimizer.init, params), time.perf_counter()
            jax.jit(optimizer.update).lower(params, state, params).compile()
            seconds.append(time.perf_counter() - start)
        yield name, f"{seconds[1]:.2f} s", f"{seconds[2]:.2f} s", f"{seconds[2] / seconds[1]:.1f}×"


def main():
    if sys.argv[1:] == ["gpu"]:
        task = networks.make_large_transformer()
        rows = measure_task("Transformer, 11M", task, initial_rate=2.5e-3, seed_count=1)
        write_table("training-kronecker-gpu", HEADER, rows)
        return
    tasks = networks.HELD_OUT_TASKS.items()
    rows = [row for title, make_task in tasks for row in measure_task(title, make_task())]
    write_table("training-kronecker", HEADER, rows)
    header = ["Optimizer", "4 layers", "48 layers", "Ratio"]
    write_table("training-kronecker-compilation", header, measure_compilation())


if __name__ == "__main__":
    main()
