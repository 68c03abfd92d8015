"""Linear layers against XLA's own product and torch's, as a share of the machine's limit."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jnd
import jnd.nn.functional as F
from benchmarks import report
from benchmarks.measure import interleaved
from jnd import nn

# Rows, inputs and outputs.
SHAPES = [
    (1, 768, 3072),
    (16, 384, 1536),
    (128, 768, 3072),
    (128, 3072, 768),
    (800, 384, 1536),
    (2048, 2048, 2048),
]
# Each form is a chain of this many layers, so that no weight stays in a core's own cache.
LAYERS = 8


def forms(shape, dtype):
    rows, inputs, outputs = shape
    rng, count = np.random.default_rng(0), LAYERS if rows < 2048 else 1
    arrays = [
        rng.standard_normal(size, "f") for size in [(rows, inputs), *[(outputs, inputs)] * count]
    ]
    x, *weights = (jnp.asarray(each, dtype) for each in arrays)
    given, *theirs = (torch.tensor(each).to(getattr(torch, dtype)) for each in arrays)
    blank = nn.Linear(inputs, outputs, False, key=jax.random.key(0))
    packed = [nn.freeze(blank.replace(weight=jnd.array(w))).weight for w in weights]

    def compiled(f, weights):
        run = functools.partial(jax.jit(lambda x, weights: [f(x, w) for w in weights]), x, weights)
        return lambda: jax.block_until_ready(run())

    return count, {
        "XLA": compiled(lambda x, w: jnp.matmul(x, w.T, preferred_element_type="float32"), weights),
        "torch": lambda: [torch.nn.functional.linear(given, w) for w in theirs],
        "jnd": compiled(F.linear, weights),
        "jnd, frozen": compiled(F.linear, packed),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for dtype in args.dtype:
        rates = {}
        for shape in SHAPES:
            count, each = forms(shape, dtype)
            times = interleaved(each, args.rounds, 0.1)
            rates[shape] = {
                name: 2e-9 * count * np.prod(shape) / t.min() for name, t in times.items()
            }
        limit = max(max(each.values()) for each in rates.values())
        rows = [
            [
                ", ".join(map(str, shape)),
                *(f"{rate:.0f}" for rate in each.values()),
                f"{each['jnd, frozen'] / limit:.0%}",
            ]
            for shape, each in rates.items()
        ]
        heading = [
            f"GFLOP/s in {dtype}",
            *rates[SHAPES[0]],
            f"Frozen, of the best rate, {limit:.0f}",
        ]
        print(f"\n{report.table(heading, rows)}", flush=True)


if __name__ == "__main__":
    main()
