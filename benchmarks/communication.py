"""The bytes that a training step of ResNet-50 communicates, and what they predict at scale.

The step is compiled for simulated CPU devices and never run: its collectives are read from the
program's text.
"""

import argparse
import math
import re
from collections import Counter
from typing import NamedTuple

import jax
import optax

from jnd import models, training

# What each device sends in a ring of n, as a multiple of (n - 1) / n of the result's bytes.
RING_PASSES = {"all-reduce": 2, "all-gather": 1}
COLLECTIVE = r"= (.*?) (all-\w+(?:-all)?|reduce-scatter|collective-\w+)(?:-start)?\("


class Traffic(NamedTuple):
    """By kind of collective, how many a step has and the bytes in their results."""

    calls: Counter[str]
    bytes: Counter[str]

    def sent(self, devices: int) -> float:
        """The bytes that each device sends in a step."""
        return sum(RING_PASSES[kind] * n for kind, n in self.bytes.items()) * (1 - 1 / devices)


def read_traffic(program: str) -> Traffic:
    """The collectives in the text of a compiled program."""
    traffic = Traffic(Counter(), Counter())
    for results, kind in re.findall(COLLECTIVE, program):
        traffic.calls[kind] += 1
        for bits, shape in re.findall(r"[a-z](\d+)\[([\d,]*)\]", results):
            traffic.bytes[kind] += int(bits) // 8 * math.prod(int(n) for n in shape.split(",") if n)
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=8, help="how many to compile for")
    parser.add_argument("--images", type=int, default=32, help="on each device")
    parser.add_argument("--compute-ms", type=float, default=40, help="assumed, for one step")
    parser.add_argument("--gb-per-s", type=float, default=25, help="assumed, out of each device")
    parser.add_argument("--hop-us", type=float, default=5, help="assumed latency of one hop")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)

    key, optimizer = jax.random.key(0), optax.sgd(0.1, momentum=0.9)
    state = jax.eval_shape(
        lambda: training.TrainState.create(models.resnet50(key=key), optimizer, key=key)
    )
    rows = args.devices * args.images
    batch = jax.ShapeDtypeStruct((rows, 3, 224, 224), "f"), jax.ShapeDtypeStruct((rows,), "i")
    mesh = jax.make_mesh((args.devices,), ("batch",))
    for fsdp in (False, True):
        compiled = training.make_step(mesh=mesh, fsdp=fsdp).lower(state, batch).compile()
        traffic = read_traffic(compiled.as_text())
        print(f"\n{'Fully sharded' if fsdp else 'Data parallel'}, on {args.devices} devices")
        for kind, calls in traffic.calls.items():
            print(f"  {kind}: {calls} calls, {traffic.bytes[kind]:,} bytes")
        print("  Predicted:\n  devices  MB sent  ms  efficiency")
        for devices in (8, 16, 32, 64, 128, 256):
            hops = sum(RING_PASSES[k] * n for k, n in traffic.calls.items()) * math.log2(devices)
            sent = traffic.sent(devices) / 1e6
            ms = sent / args.gb_per_s + hops * args.hop_us / 1e3
            share = args.compute_ms / (args.compute_ms + ms)
            print(f"  {devices:7} {sent:8.0f} {ms:4.1f} {share:10.0%}", flush=True)


if __name__ == "__main__":
    main()
