"""ResNets, under torchvision's and timm's parameter names."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax

from jnd import nn
from jnd._core.array import Like, NDArray, Rank2, Rank4
from jnd.models._hub.config import Config
from jnd.models._image_classifier import Classifier, last_layer
from jnd.models._inputs.images import Preprocessing
from jnd.models._model import Model, State, register
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights

_BASIC = {"layer_type": "basic", "hidden_sizes": (64, 128, 256, 512)}
_BOTTLENECK = {"layer_type": "bottleneck", "hidden_sizes": (256, 512, 1024, 2048)}
NAMED: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": (2, 2, 2, 2), **_BASIC},
    "resnet34": {"depths": (3, 4, 6, 3), **_BASIC},
    "resnet50": {"depths": (3, 4, 6, 3), **_BOTTLENECK},
    "resnet101": {"depths": (3, 4, 23, 3), **_BOTTLENECK},
    "resnet152": {"depths": (3, 8, 36, 3), **_BOTTLENECK},
}
# The fields of timm's configs. Saving writes transformers' form of them.
_OF_TIMM = ("architecture", "num_classes", "num_features", "pretrained_cfg", "label_names")
# From the model's names for the layers of a block to those of transformers.
_IN_FILES = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
_IN_FILES |= {f"conv{i + 1}": f"layer.{i}.convolution" for i in range(3)}
_IN_FILES |= {f"bn{i + 1}": f"layer.{i}.normalization" for i in range(3)}
_OUTSIDE = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetConfig(Config):
    """The settings of a `ResNet`, under transformers' names. The defaults are ResNet-50's.

    Args:
        num_channels: The number of channels in the images.
        embedding_size: The channels after the first convolution.
        hidden_sizes: The channels after each stage.
        depths: The number of blocks in each stage.
        layer_type: "bottleneck" for blocks of three convolutions, or "basic" for two.
        downsample_in_first_stage: Whether the first stage halves the size, as the others do.
        downsample_in_bottleneck: Whether a bottleneck strides in its first convolution.
        num_labels: The number of classes.
        head: "image" for logits, or "none" for the last feature maps.
        model_type: The family's name in transformers.

    >>> jnd.models.ResNetConfig(depths=(1, 1), hidden_sizes=(16, 32)).layer_type
    'bottleneck'
    """

    num_channels: int = 3
    embedding_size: int = 64
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[int, ...] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    num_labels: int = 2
    head: Literal["image", "none"] = "image"
    model_type: Literal["resnet"] = "resnet"

    _heads: ClassVar = {"image": "ForImageClassification", "none": "Model"}
    _families: ClassVar = {"resnet": "ResNet"}
    _only: ClassVar = {"hidden_act": "relu", "global_pool": "avg", "model_args": {}}

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.depths) != len(self.hidden_sizes) or min(self.depths, default=0) < 1:
            raise ValueError(
                f"depths must be a positive number for each of the {len(self.hidden_sizes)} "
                f"stages, got depths={self.depths}"
            )

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if str(fields.get("architecture")) not in NAMED:
            return fields
        classes = fields.get("num_classes", fields.get("num_labels", 1000))
        sizes = NAMED[fields["architecture"]] | {"num_labels": classes}
        sizes |= {} if classes else {"architectures": ["ResNetModel"]}
        return {name: value for name, value in fields.items() if name not in _OF_TIMM} | sizes


class BasicBlock(nn.Layer):
    """Two 3×3 convolutions beside a shortcut."""

    def __init__(self, inputs: int, width: int, stride: int, *, key: jax.Array) -> None:
        keys = fresh_weights.split(key, 3)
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

    def __init__(
        self, inputs: int, outputs: int, stride: int, early: bool, *, key: jax.Array
    ) -> None:
        keys, width = fresh_weights.split(key, 4), outputs // 4
        self.conv1 = _conv(inputs, width, 1, stride if early else 1, keys[0])
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, 1 if early else stride, keys[1])
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _conv(width, outputs, 1, 1, keys[2])
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, keys[3])

    def __call__(self, x: Rank4, ctx: nn.Context | None = None) -> NDArray:
        y = F.relu(self.bn1(self.conv1(x), ctx))
        y = F.relu(self.bn2(self.conv2(y), ctx))
        y = self.bn3(self.conv3(y), ctx)
        return F.relu(y + self.downsample(x, ctx))


@register(ResNetConfig)
class ResNet(Model, Classifier):
    """A residual network for images `(N, channels, H, W)` of any size, with torchvision's keys.

    Args:
        depths: A `ResNetConfig`. Or the number of blocks in each of four stages of the usual
            widths, with the next two arguments.
        bottleneck: Whether the blocks have three convolutions, as from ResNet-50 up, or two.
        num_classes: The number of logits.
        key: Draws the weights.

    >>> config = jnd.models.ResNetConfig(embedding_size=4, hidden_sizes=(8,), depths=(1,))
    >>> jnd.models.ResNet(config, key=jax.random.key(0))(jnd.ones((1, 3, 8, 8))).shape
    (1, 2)
    """

    _head_keys = r"fc\..*"
    _halves = ()

    config: ResNetConfig

    def __init__(
        self,
        depths: ResNetConfig | Sequence[int],
        bottleneck: bool = False,
        num_classes: int = 1000,
        *,
        key: jax.Array,
    ) -> None:
        if not isinstance(depths, Config):
            blocks: Any = _BOTTLENECK if bottleneck else _BASIC
            depths = ResNetConfig(depths=tuple(depths), num_labels=num_classes, **blocks)
        elif (bottleneck, num_classes) != (False, 1000):
            raise TypeError("beside a config, ResNet takes only key=: put the rest in the config")
        super().__init__(config := depths)
        self.preprocessing = Preprocessing()
        keys, inputs = iter(fresh_weights.split(key, sum(config.depths) + 2)), config.embedding_size

        def block(inputs: int, width: int, stride: int) -> nn.Layer:
            if config.layer_type == "basic":
                return BasicBlock(inputs, width, stride, key=next(keys))
            return Bottleneck(
                inputs, width, stride, config.downsample_in_bottleneck, key=next(keys)
            )

        self.conv1 = _conv(config.num_channels, inputs, 7, 2, next(keys))
        self.bn1 = nn.BatchNorm2d(inputs)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        for i, (width, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
            first = block(inputs, width, 2 if i or config.downsample_in_first_stage else 1)
            rest = [block(width, width, 1) for _ in range(depth - 1)]
            setattr(self, f"layer{i + 1}", nn.Sequential([first, *rest]))
            inputs = width
        if config.head == "image":
            self.fc = nn.Linear(inputs, config.num_labels, key=next(keys))

    def features(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> Rank2:
        """The vector for each image that `fc` turns into logits."""
        return F.adaptive_avg_pool2d(self._maps(x, ctx), 1).flatten(1)

    def __call__(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> NDArray:
        return self.fc(self.features(x, ctx)) if "fc" in vars(self) else self._maps(x, ctx)

    def _maps(self, x: Like[Literal[4]], ctx: nn.Context | None) -> NDArray:
        y: NDArray = self.maxpool(F.relu(self.bn1(self.conv1(x), ctx)))
        for name in self._structure.names:
            if name.startswith("layer"):
                y = vars(self)[name](y, ctx)
        return y

    def _new_head(self, shapes: Mapping[str, tuple[int, ...]], key: jax.Array) -> State:
        return last_layer(shapes, key)

    def _from_file(self, state: State) -> State:
        def own(name: str) -> str:
            name = re.sub(r"^(module\.|_orig_mod\.)*(resnet\.)?", "", name)
            name = re.sub(
                r"^encoder\.stages\.(\d+)\.layers", lambda m: f"layer{int(m[1]) + 1}", name
            )
            for ours, theirs in [*_IN_FILES.items(), *_OUTSIDE.items(), ("fc", "classifier.1")]:
                name = name.replace(theirs, ours)
            return name

        return {own(name): x for name, x in state.items()}

    def _to_file(self, state: State) -> State:
        def theirs(name: str) -> str:
            layer, _, array = name.rpartition(".")
            if layer == "fc":
                return f"classifier.1.{array}"
            if found := re.fullmatch(r"layer(\d+)\.(\d+)\.(.*)", layer):
                layer = (
                    f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}.{_IN_FILES[found[3]]}"
                )
            prefix = "" if self.config.head == "none" else "resnet."
            return f"{prefix}{_OUTSIDE.get(layer, layer)}.{array}"

        return {theirs(name): x for name, x in state.items()}


def _conv(inputs: int, outputs: int, size: int, stride: int, key: jax.Array) -> nn.Conv2d:
    # He's initialisation by fan-out, as in torchvision, in place of the layer's own.
    def build(key: jax.Array) -> nn.Conv2d:
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, key=key)

    if fresh_weights.only_shapes.get():
        return build(key)
    conv, std = fresh_weights.shapes_of(build), math.sqrt(2 / (outputs * size * size))
    return conv.replace(weight=fresh_weights.normal(key, conv.weight.shape, std, conv.weight.dtype))


def _shortcut(inputs: int, outputs: int, stride: int, key: jax.Array) -> nn.Sequential:
    if (inputs, stride) == (outputs, 1):
        return nn.Sequential()
    return nn.Sequential(_conv(inputs, outputs, 1, stride, key), nn.BatchNorm2d(outputs))
