"""One process's share of the benchmark: every contender, under one allocator setting."""

import importlib
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jnd
from benchmarks import networks
from benchmarks.measure import interleaved, peak_memory, timed

LIBRARIES = ("jnd", "flax", "equinox", "torch", "runtimes")


class Work(NamedTuple):
    title: str
    network: Callable[[], list]
    shape: tuple[int, ...]
    training: bool = False


WORK = {
    "resnet-1": Work("ResNet-18 frozen, 224², batch 1", networks.resnet18, (1, 3, 224, 224)),
    "resnet-8": Work("ResNet-18 frozen, 224², batch 8", networks.resnet18, (8, 3, 224, 224)),
    "mobilenet": Work("MobileNetV2 frozen, 224², batch 8", networks.mobilenet_v2, (8, 3, 224, 224)),
    "cnn-train": Work(
        "Reference CNN step, batch 64", networks.reference_cnn, (64, 1, 28, 28), True
    ),
    "resnet-train": Work(
        "ResNet-18 step, 128², batch 8", networks.resnet18, (8, 3, 128, 128), True
    ),
}


def contender(library):
    return importlib.import_module(f"benchmarks.contenders.with_{library}")


def inputs(work):
    rng = np.random.default_rng(1)
    x = rng.standard_normal(work.shape, np.float32)
    return (x, rng.integers(10, size=len(x), dtype=np.int32)) if work.training else (x,)


def started(work, layers, libraries, skip=()):
    """Each form that runs here, the seconds of its first call, and its first results."""
    forms, first, results = {}, {}, {}
    for library in libraries:
        make = getattr(contender(library), "training" if work.training else "inference")
        for name, f in make(layers, *inputs(work)).items():
            if name in skip:
                continue
            try:
                first[name], result = timed(f)
            except Exception as error:
                if name != "torch compile":
                    raise
                print(f"torch.compile does not run here: {error!r:.200}", file=sys.stderr)
                continue
            # A second loss shows that the gradients and the update agree too.
            forms[name], results[name] = f, np.asarray([result, f()] if work.training else result)
    return forms, first, results


def cold_calls(forms, rounds=3):
    """The median time of each JAX form when it has to be traced and compiled, taken in turns."""
    times = {name: [] for name in forms}
    for _ in range(rounds):
        for name, f in forms.items():
            jax.clear_caches()
            times[name].append(timed(f)[0])
    return {name: np.median(each) for name, each in times.items()}


def compare(work, libraries, skip, rounds):
    layers = work.network()
    forms, first, results = started(work, layers, libraries, skip)
    if len(same := networks.without_dropout(layers)) < len(layers):
        results = started(work, same, libraries, {"torch compile"})[2]
    reference = results.get("torch eager", results["jnd"])
    # An accelerator multiplies in less than float32 by default.
    tolerance = (5e-3 if work.training else 1e-3) if jax.default_backend() == "cpu" else 5e-2
    for name, result in results.items():
        error = np.abs(result - reference).max() / max(1, np.abs(reference).max())
        if not error < tolerance:
            raise AssertionError(f"{work.title}: {name} is off by {error:.2g}")
    times = interleaved(forms, rounds)
    memory = {name: peak_memory(f) for name, f in forms.items()}
    if not work.training:  # A second or two is too short to be timed just once.
        first |= cold_calls({name: f for name, f in forms.items() if name in LIBRARIES[:3]})
    return {
        "flops": contender("torch").flops(layers, inputs(work)[0], work.training),
        "times": times,
        "compile": {name: first[name] - np.median(times[name]) for name in forms},
        "memory": memory,
    }


def matmul_rate():
    """The most FLOP/s that a large float32 product reaches, in JAX or in torch."""
    import torch

    n = 1024 if jax.default_backend() == "cpu" else 8192
    a, b = jnp.ones((n, n)), torch.ones(n, n, device=contender("torch").DEVICE)
    forms = {"jax": lambda: (a @ a).block_until_ready(), "torch": lambda: (b @ b)[0, 0].item()}
    return 2 * n**3 / min(each.min() for each in interleaved(forms, 3).values())


def run(tuned, names, libraries, skip, rounds):
    """The results of each work by name, and the matmul rate."""
    if tuned:
        jnd.tune_cpu()
    warnings.simplefilter("ignore")
    results = {}
    for name in names:
        print(f"{WORK[name].title}, {'tuned' if tuned else 'default'} allocator", file=sys.stderr)
        results[name] = compare(WORK[name], libraries, skip, rounds)
        jax.clear_caches()  # So that the next work's compile time is all its own.
    return results, matmul_rate(), jax.devices()[0].device_kind
