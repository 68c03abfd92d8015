"""The two networks of the device benchmark, with the weights and the batch that all are given."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks import networks

HEAD_WIDTH = 64


class Work(NamedTuple):
    title: str
    network: Any  # A description from `networks`, or a GPT-2's state dict.
    inputs: np.ndarray
    targets: np.ndarray


def resnet(batch, side):
    w, inputs = networks._Weights(), 64
    layers = [*w.conv(3, 64, 7, 2), "relu", networks.MaxPool(3, 2, 1)]
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for stride in [1 if width == 64 else 2] + [1] * (blocks - 1):
            main = [*w.conv(inputs, width, 1), "relu", *w.conv(width, width, 3, stride), "relu"]
            main += w.conv(width, 4 * width, 1)
            # At full scale the gradient is chaotic, and no two libraries agree on the second loss.
            main[-1] = networks.Norm(0.1 * main[-1].weight, main[-1].bias)
            shortcut = w.conv(inputs, 4 * width, 1, stride) if inputs != 4 * width else []
            layers += [networks.Residual(main, shortcut), "relu"]
            inputs = 4 * width
    return Work(
        f"ResNet-50, {side}², batch {batch}",
        [*layers, "mean", w.linear(inputs, 1000)],
        w.normal(1, batch, 3, side, side),
        w.rng.integers(1000, size=batch, dtype=np.int32),
    )


def gpt(batch, length, width, depth, vocabulary):
    w = networks._Weights()
    state = {"wte.weight": w.normal(0.1, vocabulary, width)}
    state["wpe.weight"] = w.normal(0.1, length, width)
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4)}
    linears["mlp.c_proj"] = (4, 1)
    for name in ["ln_f", *(f"h.{i}.ln_{j}" for i in range(depth) for j in (1, 2))]:
        state |= {f"{name}.weight": 1 + w.normal(0.1, width), f"{name}.bias": w.normal(0.1, width)}
    for i in range(depth):
        for name, (inputs, outputs) in linears.items():
            weight, bias, _ = w.linear(inputs * width, outputs * width)
            state |= {f"h.{i}.{name}.weight": weight, f"h.{i}.{name}.bias": bias}
    ids = w.rng.integers(vocabulary, size=(batch, length + 1), dtype=np.int32)
    title = f"GPT, {depth} blocks of width {width}, length {length}, batch {batch}"
    return Work(title, state, ids[:, :-1], ids[:, 1:])


def depth_of(state):
    return sum(name.endswith("ln_1.weight") for name in state)


def sized_for(device, name):
    """Small for a CPU. On an accelerator, all three libraries must fit in its memory at once."""
    if device.platform == "cpu":
        return resnet(8, 64) if name == "resnet" else gpt(2, 256, 256, 2, 2048)
    scale = 2 if (device.memory_stats() or {}).get("bytes_limit", 0) > 24 * 2**30 else 1
    return resnet(32 * scale, 224) if name == "resnet" else gpt(4 * scale, 1024, 768, 6, 32768)
