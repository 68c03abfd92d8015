"""Train a small GPT on the characters of a text, from scratch, and sample from it."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax

import jnd
import jnd.nn.functional as F
from jnd import models, nn, training

WIDTH, HEADS, DEPTH, CONTEXT = 96, 4, 3, 64


class Block(nn.Layer):
    def __init__(self, *, key: jax.Array):
        keys, rotary = jnd.random.split(key), nn.RotaryEmbedding(WIDTH // HEADS)
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        # With a window, a long sample looks no further back than training did.
        self.attention = nn.GroupedQueryAttention(
            WIDTH, HEADS, HEADS // 2, window=CONTEXT, rotary=rotary, key=keys[0]
        )
        self.mlp = nn.GatedMLP(WIDTH, 3 * WIDTH, key=keys[1])

    def __call__(self, x, positions, cache):
        y, cache = self.attention(self.norm1(x), positions=positions, cache=cache)
        x += y
        return x + self.mlp(self.norm2(x)), cache


class GPT(nn.Layer):
    """`init_cache` and `decode` are what `models.generate` needs to decode quickly."""

    def __init__(self, vocabulary: int, *, key: jax.Array):
        keys = jnd.random.split(key, DEPTH + 2)
        self.embed = nn.Embedding(vocabulary, WIDTH, key=keys[0])
        self.blocks = [Block(key=key) for key in keys[2:]]
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, vocabulary, key=keys[1]))

    def __call__(self, ids):
        return self.decode(ids, None, [None] * DEPTH)[0]

    def init_cache(self, batch: int, length: int):
        return [block.attention.init_cache(batch, length) for block in self.blocks]

    def decode(self, ids, positions, cache):
        x, written = self.embed(ids), []
        for block, own in zip(self.blocks, cache, strict=True):
            x, own = block(x, positions, own)
            written.append(own)
        return self.head(x), written


def next_character(model, windows, ctx):
    logits = model(windows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="in UTF-8; by default Python's own help")
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    jnd.tune_cpu()

    text = args.text.read_text("utf-8-sig") if args.text else "".join(topics.values())
    if len(text) < 100 * CONTEXT:
        parser.error(f"the text has {len(text)} characters, and needs {100 * CONTEXT} or more")
    alphabet, ids = np.unique(list(text), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(ids.astype(np.int32), CONTEXT + 1)
    cut = len(windows) * 19 // 20
    train, held_out = windows[: cut - CONTEXT : 7], windows[cut::CONTEXT]

    keys = jnd.random.split(jnd.random.key(0), 3)
    rate = optax.warmup_cosine_decay_schedule(0, 5e-3, args.steps // 20, args.steps)
    state = training.TrainState.create(
        GPT(len(alphabet), key=keys[0]), optax.adamw(rate), key=keys[1]
    )
    state, history = training.fit(
        state,
        train,
        objective=next_character,
        steps=args.steps,
        batch_size=32,
        validation=held_out,
        validate_every=250,
    )
    print(f"held out: {history['val_loss'][-1] / np.log(2):.2f} bits a character\n")
    sample = models.generate(state.model, held_out[0], 400, temperature=0.7, key=keys[2])
    print("".join(alphabet[np.asarray(sample)]))


if __name__ == "__main__":
    main()
