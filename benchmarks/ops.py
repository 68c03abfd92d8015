"""jnd's overheads."""

import argparse
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jnd
import jnd.nn.functional as F
from benchmarks import compare
from benchmarks.measure import MB, interleaved, peak_memory, ratio


def eager():
    """The cost of small uncompiled calls, against the same in jax.numpy."""
    calls = {
        "x + x": lambda xp, x: x + x,
        "x * 2": lambda xp, x: x * 2.0,
        "exp": lambda xp, x: xp.exp(x),
        "sum": lambda xp, x: xp.sum(x, axis=0),
        "matmul": lambda xp, x: x @ x,
        "reshape": lambda xp, x: xp.reshape(x, (-1,)),
        "x[1]": lambda xp, x: x[1],
        "where": lambda xp, x: xp.where(x, x, x),
        "relu": lambda xp, x: (F if xp is jnd else jax.nn).relu(x),
    }
    for name, call in calls.items():

        def hundred(xp, x, call=call):
            for _ in range(100):
                y = call(xp, x)
            jax.block_until_ready(y)

        forms = {xp: functools.partial(hundred, xp, xp.ones((16, 16))) for xp in (jnd, jnp)}
        times = interleaved(forms, 9, 0.05)
        cost = ratio(times[jnd], times[jnp])
        print(f"{name}: {np.median(times[jnd]) * 1e4:.1f} µs, {cost} the cost")


def import_time():
    """What `import jnd` adds to `import jax`, in fresh processes."""
    for module in ("jnd", "jnd.nn"):
        program = f"import jax, time; t = time.time(); import {module}; print(time.time() - t)"
        seconds = [
            float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)
        ]
        print(f"import {module}: {np.median(seconds):.3f} s")


def batch():
    """Time and peak memory at ten times the batch."""
    for name in ("resnet-8", "cnn-train"):
        work = compare.WORK[name]
        larger = work._replace(shape=(10 * work.shape[0], *work.shape[1:]))
        forms = {w: compare.started(w, w.network(), ["jnd"])[0]["jnd"] for w in (work, larger)}
        times, peaks = interleaved(forms, 3), [peak_memory(f) / MB for f in forms.values()]
        growth = ratio(times[larger], times[work])
        print(f"{work.title}: {growth} the time, and from {peaks[0]:.0f} to {peaks[1]:.0f} MB")


def main():
    parts = {f.__name__.removesuffix("_time"): f for f in (eager, import_time, batch)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
