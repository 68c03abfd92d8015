"""ResNets, under torchvision's and timm's parameter names."""

import math
from collections.abc import Sequence
from typing import Literal

import jax

from jnd import nn, random
from jnd._core.array import Like, NDArray, Rank2, Rank4
from jnd.models._classifier import Classifier
from jnd.models._preprocessing import Preprocessing
from jnd.nn import functional as F


class BasicBlock(nn.Layer):
    """Two 3×3 convolutions beside a shortcut."""

    def __init__(self, inputs: int, width: int, stride: int, *, key: jax.Array) -> None:
        keys = random.split(key, 3)
        self.conv1 = _conv(inputs, width, 3, stride, keys[0])
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, 1, keys[1])
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = _shortcut(inputs, width, stride, keys[2])

    def __call__(self, x: Rank4, ctx: nn.Context | None = None) -> NDArray:
        y = F.relu(self.bn1(self.conv1(x), ctx))
        y = self.bn2(self.conv2(y), ctx)
        return F.relu(y + self.downsample(x, ctx))


class Bottleneck(nn.Layer):
    """A 3×3 convolution between two 1×1, beside a shortcut that is four times as wide."""

    def __init__(self, inputs: int, width: int, stride: int, *, key: jax.Array) -> None:
        keys = random.split(key, 4)
        self.conv1 = _conv(inputs, width, 1, 1, keys[0])
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride, keys[1])
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _conv(width, 4 * width, 1, 1, keys[2])
        self.bn3 = nn.BatchNorm2d(4 * width)
        self.downsample = _shortcut(inputs, 4 * width, stride, keys[3])

    def __call__(self, x: Rank4, ctx: nn.Context | None = None) -> NDArray:
        y = F.relu(self.bn1(self.conv1(x), ctx))
        y = F.relu(self.bn2(self.conv2(y), ctx))
        y = self.bn3(self.conv3(y), ctx)
        return F.relu(y + self.downsample(x, ctx))


class ResNet(Classifier):
    """A residual network for RGB images of any size.

    Args:
        depths: The number of blocks in each of the four stages.
        bottleneck: Whether the blocks have three convolutions, as from ResNet-50 up, or two.
        num_classes: The number of logits.
        key: Draws the weights.
    """

    def __init__(
        self,
        depths: Sequence[int],
        bottleneck: bool = False,
        num_classes: int = 1000,
        *,
        key: jax.Array,
    ) -> None:
        super().__init__(Preprocessing())
        if len(depths) != 4 or min(depths) < 1:
            raise ValueError(f"depths must be four positive numbers, got depths={depths}")
        block, expansion = (Bottleneck, 4) if bottleneck else (BasicBlock, 1)
        keys = iter(random.split(key, sum(depths) + 2))

        def stage(inputs: int, width: int, stride: int, depth: int) -> nn.Sequential:
            shapes = [(inputs, width, stride)] + [(expansion * width, width, 1)] * (depth - 1)
            return nn.Sequential([block(*shape, key=next(keys)) for shape in shapes])

        self.conv1 = _conv(3, 64, 7, 2, next(keys))
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = stage(64, 64, 1, depths[0])
        self.layer2 = stage(64 * expansion, 128, 2, depths[1])
        self.layer3 = stage(128 * expansion, 256, 2, depths[2])
        self.layer4 = stage(256 * expansion, 512, 2, depths[3])
        self.fc = nn.Linear(512 * expansion, num_classes, key=next(keys))

    def features(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> Rank2:
        """The vector for each image that `fc` turns into logits."""
        y = self.maxpool(F.relu(self.bn1(self.conv1(x), ctx)))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            y = stage(y, ctx)
        return F.adaptive_avg_pool2d(y, 1).flatten(1)

    def __call__(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> Rank2:
        return self.fc(self.features(x, ctx))


def _conv(inputs: int, outputs: int, size: int, stride: int, key: jax.Array) -> nn.Conv2d:
    # He's initialisation by fan-out, as in torchvision, in place of the layer's own.
    conv: nn.Conv2d = jax.eval_shape(
        lambda: nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, key=key)
    )
    std = math.sqrt(2 / (outputs * size * size))
    return conv.replace(weight=std * random.normal(key, conv.weight.shape))


def _shortcut(inputs: int, outputs: int, stride: int, key: jax.Array) -> nn.Sequential:
    if (inputs, stride) == (outputs, 1):
        return nn.Sequential()
    return nn.Sequential(_conv(inputs, outputs, 1, stride, key), nn.BatchNorm2d(outputs))
