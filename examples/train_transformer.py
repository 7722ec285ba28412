"""Train a byte-level transformer through Flax's `TrainState`, with `kronecker` for AdamW."""

from pydoc_data.topics import topics

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import natgrad_jax as ng

WIDTH, LENGTH, BATCH_SIZE, STEP_COUNT = 32, 32, 16, 300


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, is_training):
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(np.arange(LENGTH))
        x += nn.MultiHeadAttention(2)(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
        hidden = nn.relu(nn.Dense(4 * WIDTH)(nn.RMSNorm()(x)))
        x += nn.Dropout(0.05, deterministic=not is_training)(nn.Dense(WIDTH)(hidden))
        return nn.Dense(256)(nn.RMSNorm()(x))


model, random = Transformer(), np.random.default_rng(0)
text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
sequences = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
validation, training = np.split(random.permutation(sequences), [256])


def compute_loss(params, batch, dropout_key=None):
    rngs = None if dropout_key is None else {"dropout": dropout_key}
    logits = model.apply(params, batch[:, :-1], rngs is not None, rngs=rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


@jax.jit
def create_state(key):
    params = model.init(key, training[:1, :-1], False)
    schedule = optax.warmup_cosine_decay_schedule(0, 0.02, STEP_COUNT // 20, STEP_COUNT)
    return TrainState.create(apply_fn=model.apply, params=params, tx=ng.kronecker(schedule, 0.01))


@jax.jit
def train_step(state, batch):
    dropout_key = jax.random.fold_in(jax.random.key(1), state.step)
    return state.apply_gradients(grads=jax.grad(compute_loss)(state.params, batch, dropout_key))


state = create_state(jax.random.key(0))
for _ in range(STEP_COUNT):
    state = train_step(state, random.choice(training, BATCH_SIZE))

loss = jax.jit(compute_loss)(state.params, validation)
print(f"validation loss: {loss:.2f} nats per byte")
assert loss < 2.3
