"""The networks that are timed, as plain descriptions that hold their weights.

Each contender builds its own layers from a description, so all compute the same function.
"""

import math
from typing import NamedTuple

import numpy as np


class Conv(NamedTuple):
    weight: np.ndarray  # OIHW
    bias: np.ndarray | None
    stride: int
    padding: int
    groups: int

    @property
    def arguments(self):
        """In the order that torch, jnd and Equinox all take them."""
        outputs, inputs, size, _ = self.weight.shape
        geometry = (size, self.stride, self.padding, 1, self.groups)
        return (inputs * self.groups, outputs, *geometry, self.bias is not None)


class Norm(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


class Linear(NamedTuple):
    weight: np.ndarray  # (out, in)
    bias: np.ndarray
    # The CHW shape that was flattened into it, for a contender whose images are HWC.
    flattened: tuple[int, ...] | None = None


class MaxPool(NamedTuple):
    size: int
    stride: int
    padding: int


class Dropout(NamedTuple):
    rate: float


class Residual(NamedTuple):
    main: list
    shortcut: list


class _Weights:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def normal(self, std, *shape):
        return self.rng.standard_normal(shape, np.float32) * np.float32(std)

    def conv(self, inputs, outputs, size, stride=1, groups=1, padding=None, bias=False):
        shape = (outputs, inputs // groups, size, size)
        weight = self.normal(math.sqrt(1.5 / math.prod(shape[1:])), *shape)
        padding = size // 2 if padding is None else padding
        conv = Conv(weight, self.normal(0.1, outputs) if bias else None, stride, padding, groups)
        return [conv, Norm(1 + self.normal(0.1, outputs), self.normal(0.1, outputs))]

    def linear(self, inputs, outputs, flattened=None):
        weight = self.normal(inputs**-0.5, outputs, inputs)
        return Linear(weight, self.normal(0.1, outputs), flattened)


def reference_cnn(dropout=0.25):
    w = _Weights()
    return [
        *w.conv(1, 32, 3, padding=0, bias=True),
        "relu",
        *w.conv(32, 64, 3, padding=0, bias=True),
        "relu",
        MaxPool(2, 2, 0),
        Dropout(dropout),
        "flatten",
        w.linear(9216, 128, flattened=(64, 12, 12)),
        "relu",
        w.linear(128, 10),
    ]


def resnet18():
    w, inputs = _Weights(), 64
    layers = [*w.conv(3, 64, 7, 2), "relu", MaxPool(3, 2, 1)]
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if width == inputs else 2
        main = [*w.conv(inputs, width, 3, stride), "relu", *w.conv(width, width, 3)]
        layers += [Residual(main, w.conv(inputs, width, 1, 2) if stride == 2 else []), "relu"]
        inputs = width
    return [*layers, "mean", w.linear(512, 1000)]


def mobilenet_v2():
    w, inputs = _Weights(), 32
    layers = [*w.conv(3, 32, 3, 2), "relu6"]
    # Expansion, width, blocks and first stride.
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, width, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = inputs * expansion
            block = [*w.conv(inputs, hidden, 1), "relu6"] if expansion > 1 else []
            block += [*w.conv(hidden, hidden, 3, stride, hidden), "relu6"]
            block += w.conv(hidden, width, 1)
            layers += [Residual(block, [])] if (stride, inputs) == (1, width) else block
            inputs = width
    return [*layers, *w.conv(320, 1280, 1), "relu6", "mean", w.linear(1280, 1000)]


def without_dropout(layers):
    return [layer for layer in layers if not isinstance(layer, Dropout)]
