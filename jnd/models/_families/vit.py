"""The Vision Transformer."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax

from jnd import nn, random
from jnd._core.array import Like, NDArray, Rank2, Rank3, raw
from jnd._core.errors import check_rank
from jnd._ops.structure import concat
from jnd.models._hub.config import ACTIVATIONS, Activation, Config
from jnd.models._image_classifier import Classifier, last_layer
from jnd.models._inputs.images import Preprocessing
from jnd.models._model import Model, Parts, State, register
from jnd.nn import functional as F
from jnd.nn._base.context import key_if_training
from jnd.nn._layers.self_attention import attend, head_width, split_heads

# From the model's names to those in the files of transformers: outside the blocks, and inside.
_OUTSIDE = {
    "cls_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "patches": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "norm": "layernorm",
    "fc": "classifier",
}
_INSIDE = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
_INSIDE |= {"proj": "attention.output.dense", "fc1": "intermediate.dense", "fc2": "output.dense"}
_INSIDE |= {"norm1": "layernorm_before", "norm2": "layernorm_after"}
# The names of transformers' modules, which a file has if it was written from their state dict.
_MODULES = {"query": "attention.q_proj", "key": "attention.k_proj", "value": "attention.v_proj"}
_MODULES |= {"proj": "attention.o_proj", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(Config):
    """The settings of a `ViT`, under transformers' names. The defaults are those of ViT-B/16.

    Args:
        hidden_size: The width of each token.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The number of attention heads.
        intermediate_size: The width inside each block's perceptron.
        hidden_act: The activation of the perceptrons.
        hidden_dropout_prob: The rate of dropout on the embeddings and on what each block adds.
        attention_probs_dropout_prob: That on the attention weights.
        layer_norm_eps: What the norms add to the variance.
        image_size: The side of the images, or their height and width.
        patch_size: The same of a patch.
        num_channels: The number of channels in the images.
        qkv_bias: Whether queries, keys and values have biases.
        add_pooling_layer: Whether a model with no head holds the weights of the pooler.
        pooler_output_size: The pooler's width: `hidden_size` by default.
        num_labels: The number of classes.
        head: "image" for logits, or "none" for the last hidden state.
        model_type: The family's name in transformers.

    >>> jnd.models.ViTConfig(hidden_dropout_prob=0.1).patch_size
    16
    """

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    layer_norm_eps: float = 1e-12
    image_size: int | tuple[int, int] = 224
    patch_size: int | tuple[int, int] = 16
    num_channels: int = 3
    qkv_bias: bool = True
    add_pooling_layer: bool = True
    pooler_output_size: int | None = None
    num_labels: int = 2
    head: Literal["image", "none"] = "image"
    model_type: Literal["vit"] = "vit"

    _heads: ClassVar = {"image": "ForImageClassification", "none": "Model"}
    _families: ClassVar = {"vit": "ViT"}
    _only: ClassVar = {"is_causal": False, "head_dim": None}


class Block(nn.Layer):
    """Self-attention and a two-layer perceptron, each after a norm and beside a shortcut."""

    # What the blocks in older pickles have.
    act: Activation = "gelu"
    dropout = attention_dropout = 0.0

    def __init__(self, config: ViTConfig, key: jax.Array) -> None:
        keys, width, eps = random.split(key, 6), config.hidden_size, config.layer_norm_eps
        self.heads = width // head_width(width, config.num_attention_heads)
        self.act, self.dropout = config.hidden_act, config.hidden_dropout_prob
        self.attention_dropout = config.attention_probs_dropout_prob
        self.norm1 = nn.LayerNorm(width, eps)
        self.query, self.key, self.value = (
            nn.Linear(width, width, config.qkv_bias, key=key) for key in keys[:3]
        )
        self.proj = nn.Linear(width, width, key=keys[3])
        self.norm2 = nn.LayerNorm(width, eps)
        self.fc1 = nn.Linear(width, config.intermediate_size, key=keys[4])
        self.fc2 = nn.Linear(config.intermediate_size, width, key=keys[5])

    def __call__(self, x: Rank3, ctx: nn.Context | None = None) -> NDArray:
        y, head_dim = self.norm1(x), x.shape[2] // self.heads
        q, k, v = (split_heads(f(y, ctx), head_dim) for f in (self.query, self.key, self.value))
        attended, _ = attend(q, k, v, None, dropout=self.attention_dropout, ctx=ctx)
        x += _dropped(self.proj(attended, ctx), self.dropout, ctx)
        y = ACTIVATIONS[self.act](self.fc1(self.norm2(x), ctx))
        return x + _dropped(self.fc2(y, ctx), self.dropout, ctx)


@register(ViTConfig)
class ViT(Model, Classifier):
    """A transformer over the patches of images `(N, channels, H, W)`. By default it is ViT-B/16.

    Args:
        image_size: A `ViTConfig`. Or the side of the images, with the arguments that follow.
        patch_size: The side of a patch.
        width: The size of each token.
        depth: The number of blocks.
        heads: The number of attention heads.
        hidden: The width inside each block's perceptron.
        num_classes: The number of logits.
        eps: What the layer norms add to the variance.
        key: Draws the weights.

    >>> config = jnd.models.ViTConfig(hidden_size=12, num_hidden_layers=1, image_size=32)
    >>> jnd.models.ViT(config, key=jax.random.key(0))(jnd.ones((1, 3, 32, 32))).shape
    (1, 2)
    """

    _head_keys = r"fc\..*"
    _halves = ()
    _unused = r"pooler\..*|embeddings\.mask_token"

    config: ViTConfig
    dropout = 0.0  # That of older pickles.

    def __init__(
        self,
        image_size: ViTConfig | int = 224,
        patch_size: int = 16,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        hidden: int = 3072,
        num_classes: int = 1000,
        eps: float = 1e-12,
        *,
        key: jax.Array,
    ) -> None:
        sizes: dict[str, Any] = {"patch_size": patch_size, "hidden_size": width}
        sizes |= {"num_hidden_layers": depth, "num_attention_heads": heads, "layer_norm_eps": eps}
        sizes |= {"intermediate_size": hidden, "num_labels": num_classes}
        if not isinstance(image_size, Config):
            image_size = ViTConfig(image_size=image_size, **sizes)
        elif ViTConfig(**sizes) != ViTConfig(num_labels=1000):
            raise TypeError("beside a config, ViT takes only key=: put the rest in the config")
        super().__init__(config := image_size)
        size, patch, width = _pair(config.image_size), _pair(config.patch_size), config.hidden_size
        self.preprocessing = Preprocessing(size, size, mean=(0.5,) * 3, std=(0.5,) * 3)
        keys = random.split(key, config.num_hidden_layers + 4)
        self.image_size, self.dropout = config.image_size, config.hidden_dropout_prob
        self.cls_token = 0.02 * random.normal(keys[0], (1, 1, width))
        tokens = (size[0] // patch[0]) * (size[1] // patch[1]) + 1
        self.positions = 0.02 * random.normal(keys[1], (1, tokens, width))
        self.patches = nn.Conv2d(config.num_channels, width, patch, patch, key=keys[2])
        self.blocks = nn.Sequential([Block(config, key) for key in keys[4:]])
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        if config.head == "image":
            self.fc = nn.Linear(width, config.num_labels, key=keys[3])
        elif config.add_pooling_layer:
            self.pooler = Parts(
                dense=nn.Linear(width, config.pooler_output_size or width, key=keys[3])
            )

    def features(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> Rank2:
        """The vector for each image that `fc` turns into logits."""
        return self.norm(self._tokens(x, ctx)[:, 0])

    def __call__(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> NDArray:
        if "fc" not in vars(self):
            return self.norm(self._tokens(x, ctx))
        return self.fc(self.features(x, ctx), ctx)

    def _tokens(self, x: Like[Literal[4]], ctx: nn.Context | None) -> Any:
        shape, size = raw(x).shape, _pair(self.image_size)
        check_rank("input", shape, (4,))
        tokens = self.patches(x).flatten(2).permute(0, 2, 1)
        if shape[2:] != size:
            raise ValueError(
                f"expected images of {size[0]}×{size[1]}, got shape {shape}. "
                "Resize them with jnd.image.resize, or read them with model.preprocess"
            )
        first = self.cls_token.astype(tokens.dtype).expand(shape[0], -1, -1)
        tokens = concat([first, tokens], axis=1) + self.positions.astype(tokens.dtype)
        return self.blocks(_dropped(tokens, self.dropout, ctx), ctx)

    def _new_head(self, shapes: Mapping[str, tuple[int, ...]], key: jax.Array) -> State:
        return last_layer(shapes, key)

    def _from_file(self, state: State) -> State:
        def own(name: str) -> str:
            name = re.sub(r"^(module\.|_orig_mod\.)*(vit\.)?", "", name)
            for ours, theirs in [*_OUTSIDE.items(), ("blocks", "layers")]:
                name = re.sub(rf"^{theirs}\b", ours, name)
            for ours, theirs in [*_INSIDE.items(), *_MODULES.items()]:
                name = name.replace(f".{theirs}.", f".{ours}.")
            return name

        return {own(name): x for name, x in state.items()}

    def _to_file(self, state: State) -> State:
        def theirs(name: str) -> str:
            first, *rest = name.split(".")
            prefix = [] if first == "fc" or self.config.head == "none" else ["vit"]
            return ".".join(
                [*prefix, _OUTSIDE.get(first, first), *(_INSIDE.get(k, k) for k in rest)]
            )

        return {theirs(name): x for name, x in state.items()}

    def _to_modules(self, state: State) -> State:
        def newer(name: str) -> str:
            for ours, theirs in _MODULES.items():
                name = name.replace(f".{_INSIDE[ours]}.", f".{theirs}.")
            return name.replace("encoder.layer.", "layers.")

        return {newer(name): x for name, x in self._to_file(state).items()}


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _dropped(x: NDArray, rate: float, ctx: nn.Context | None) -> NDArray:
    key = key_if_training(ctx, needed=rate > 0)
    return x if key is None else F.dropout(x, rate, key=key)
