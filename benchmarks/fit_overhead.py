"""What `fit` costs on a tiny model, against a hand-written loop over `make_step`.

The model is so small that a step is all overhead. The hand-written loop is the leanest there is:
it reads no score, and waits only at its end.
"""

import argparse
import contextlib
import itertools
from io import StringIO

import jax
import numpy as np
import optax

from benchmarks.measure import interleaved, ratio
from jnd import nn, training

BATCH_SIZE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    steps = args.batches * args.epochs

    rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 3)
    x = rng.standard_normal((args.batches * BATCH_SIZE, 16), np.float32)
    data = x, x[:, :4].argmax(1).astype(np.int32)
    listed = list(zip(*(np.split(each, args.batches) for each in data), strict=True))
    model = nn.Sequential(nn.Linear(16, 32, key=keys[0]), nn.ReLU(), nn.Linear(32, 4, key=keys[1]))
    start = training.TrainState.create(model, optax.adam(1e-3), key=keys[2])
    step = training.make_step()

    def by_hand():
        state = jax.tree.map(jax.numpy.copy, start)
        for _ in range(args.epochs):
            for batch in listed:
                state, _ = step(state, batch)
        jax.block_until_ready(state)

    def fit(data, progress=False, **length):
        with contextlib.redirect_stderr(StringIO()):
            training.fit(start, data, batch_size=BATCH_SIZE, progress=progress, **length)

    forms = {
        "by hand": by_hand,
        "fit, arrays": lambda: fit(data, epochs=args.epochs),
        "fit, arrays, with a bar": lambda: fit(data, progress=True, epochs=args.epochs),
        "fit, a list of batches": lambda: fit(listed, epochs=args.epochs),
        "fit, an endless iterator": lambda: fit(itertools.cycle(listed), steps=steps),
    }
    for compile_first in forms.values():
        compile_first()
    times = interleaved(forms, args.rounds)
    print("| Loop | µs a step | Against the hand-written loop |\n|---|--:|--:|")
    for name, each in times.items():
        print(f"| {name} | {np.median(each) / steps * 1e6:.0f} | {ratio(each, times['by hand'])} |")


if __name__ == "__main__":
    main()
