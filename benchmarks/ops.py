"""Single ops against plain JAX, and jnd's overheads."""

import argparse
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jnd
import jnd.nn.functional as F
from benchmarks import compare
from benchmarks.measure import MB, interleaved, peak_memory, ratio

RNG = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RNG.standard_normal(shape, np.float32))


def race(ours, theirs, *args, rounds=5, seconds=0.03):
    """The times of two functions, compiled, after a check that they agree."""
    forms = {
        name: lambda f=jax.jit(f): jax.block_until_ready(f(*args))  # noqa: B008
        for name, f in {"jnd": ours, "lax": theirs}.items()
    }
    for a, b in zip(*(jax.tree.leaves(f()) for f in forms.values()), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 * float(jnp.abs(b).max()))
    times = interleaved(forms, rounds, seconds)
    return times["lax"], times["jnd"]


def plain_conv(x, w, stride, padding, groups):
    pairs = [(padding, padding)] * 2
    return lax.conv_general_dilated(x, w, (stride, stride), pairs, feature_group_count=groups)


def depthwise():
    """Depthwise 3×3 forward, NCHW in and out."""
    x, w = normal(8, 144, 28, 28), normal(144, 1, 3, 3)
    ours = functools.partial(F.conv2d, padding=1, groups=144)
    times = race(ours, lambda x, w: plain_conv(x, w, 1, 1, 144), x, w, rounds=7, seconds=0.3)
    print(f"depthwise 3×3 on {x.shape}: {np.median(times[1]) * 1e3:.2f} ms, {ratio(*times)} lax")


def sweep(cases=72):
    """Convolutions and pools of seeded random shapes, alone, forward and with their gradients."""
    rng, speeds = np.random.default_rng(6), []
    for case in range(cases):
        batch, side = int(rng.choice([1, 3, 8, 20])), int(rng.choice([5, 9, 15, 24, 40, 66]))
        inputs, outputs = (int(n) for n in rng.choice([3, 12, 24, 48, 80, 160, 300], 2))
        size, stride = int(rng.choice([1, 3, 3, 3, 5])), int(rng.choice([1, 1, 2]))
        groups = inputs if case % 6 == 4 else 1
        x = normal(batch, inputs, side, side)
        if case % 6 == 5:
            size = int(rng.choice([2, 3]))
            name, args = f"max pool {size}/2", (x,)
            ours = functools.partial(F.max_pool2d, kernel_size=size, stride=2)
            window = {"window_dimensions": (1, 1, size, size), "window_strides": (1, 1, 2, 2)}
            theirs = functools.partial(
                lax.reduce_window, init_value=-np.inf, computation=lax.max, **window
            )
        else:
            w = normal(inputs if groups > 1 else outputs, inputs // groups, size, size)
            name, args = f"conv {w.shape}/{stride}", (x, w)
            geometry = {"stride": stride, "padding": size // 2, "groups": groups}
            ours, theirs = (functools.partial(f, **geometry) for f in (F.conv2d, plain_conv))
        gradients = (
            jax.value_and_grad(lambda *a, f=f: (jnp.asarray(f(*a)) ** 2).mean(), range(len(args)))
            for f in (ours, theirs)
        )
        forward, backward = race(ours, theirs, *args), race(*gradients, *args)
        speeds += [np.median(lax / ours) for lax, ours in (forward, backward)]
        print(f"{name} on {x.shape}: forward {ratio(*forward)}, gradient {ratio(*backward)}")
    least, middle, slow = min(speeds), np.median(speeds), sum(speed < 0.9 for speed in speeds)
    print(
        f"of {len(speeds)} timings, {slow} are under 0.9×; least {least:.2f}, median {middle:.2f}"
    )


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
    parts = {
        f.__name__.removesuffix("_time"): f for f in (depthwise, sweep, eager, import_time, batch)
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--default-allocator", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    if not args.default_allocator:
        jnd.tune_cpu()
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
