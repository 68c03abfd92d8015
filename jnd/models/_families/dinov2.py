"""DINOv2, a vision transformer for images of any size."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.array import Like, NDArray, Rank3, Rank4, raw
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import check_rank
from jnd._ops.structure import concat
from jnd.io._base.byte_reader import File
from jnd.models._hub.config import ACTIVATIONS, Activation, Config
from jnd.models._inputs.images import Preprocessing
from jnd.models._model import Model, Parts, State, register
from jnd.nn import functional as F

# From the model's keys, which are those of transformers' modules, to those in its files.
_IN_FILES = {
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
    "down_proj": "weights_out",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dinov2Config(Config):
    """The settings of a `Dinov2`, under transformers' names. The defaults are the base size.

    Args:
        hidden_size: The width of each token.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The number of attention heads.
        mlp_ratio: The width inside each block's perceptron, as a multiple of `hidden_size`.
        hidden_act: The activation of the perceptrons.
        use_swiglu_ffn: Whether they are gated instead, with two thirds of that width.
        image_size: The side of the images that the table of positions was made for.
        patch_size: The side of a patch.
        num_channels: The number of channels in the images.
        qkv_bias: Whether queries, keys and values have biases.
        layerscale_value: The first value of the factors on what each block adds.
        hidden_dropout_prob: The rate of dropout on the embeddings.
        attention_probs_dropout_prob: That on the attention weights.
        drop_path_rate: How often in training an image skips half a block.
        layer_norm_eps: What the norms add to the variance.
        initializer_range: The standard deviation of fresh weights.
        use_mask_token: Whether the model holds the token that pretraining put on hidden patches.
        num_labels: The number of classes of an "image" head.
        head: "none" for the last hidden state, or "image" for logits.
        model_type: The family's name in transformers.

    >>> jnd.models.Dinov2Config(hidden_size=384, num_attention_heads=6).patch_size
    14
    """

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    mlp_ratio: float = 4
    hidden_act: Activation = "gelu"
    use_swiglu_ffn: bool = False
    image_size: int = 224
    patch_size: int = 14
    num_channels: int = 3
    qkv_bias: bool = True
    layerscale_value: float = 1.0
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    drop_path_rate: float = 0.0
    layer_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    use_mask_token: bool = True
    num_labels: int = 2
    head: Literal["none", "image"] = "none"
    model_type: Literal["dinov2"] = "dinov2"

    _heads: ClassVar = {"none": "Model", "image": "ForImageClassification"}
    _families: ClassVar = {"dinov2": "Dinov2"}
    _only: ClassVar = {"is_causal": False, "head_dim": None}


class Block(nn.Layer):
    """Attention and a perceptron, each after a norm, scaled by feature, and beside a shortcut."""

    def __init__(self, config: Dinov2Config, key: jax.Array) -> None:
        width, inner = config.hidden_size, int(config.hidden_size * config.mlp_ratio)
        self.norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.attention = nn.GroupedQueryAttention(
            width,
            config.num_attention_heads,
            causal=False,
            bias=config.qkv_bias,
            out_bias=True,
            dropout=config.attention_probs_dropout_prob,
            key=key,
        )
        self.layer_scale1 = Parts(lambda1=jnp.ones(width))
        self.norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp: nn.Layer
        if config.use_swiglu_ffn:
            self.mlp = nn.GatedMLP(width, 8 * math.ceil(inner * 2 // 3 / 8), bias=True, key=key)
        else:
            first, second = nn.Linear(width, inner, key=key), nn.Linear(inner, width, key=key)
            self.mlp = nn.Sequential(
                {"fc1": first, "act": ACTIVATIONS[config.hidden_act], "fc2": second}
            )
        self.layer_scale2 = Parts(lambda1=jnp.ones(width))
        self.drop_path = nn.Dropout1d(config.drop_path_rate)

    def __call__(self, x: NDArray, ctx: nn.Context | None = None) -> NDArray:
        def added(y: NDArray, scale: Parts) -> NDArray:
            y *= scale.lambda1.astype(y.dtype)[None, None]
            # Each image is one channel, and so is dropped whole.
            return self.drop_path(y.flatten(1), ctx).reshape(y.shape)

        x += added(self.attention(self.norm1(x), ctx=ctx)[0], self.layer_scale1)
        return x + added(self.mlp(self.norm2(x), ctx), self.layer_scale2)


@register(Dinov2Config)
class Dinov2(Model):
    """DINOv2, with transformers' keys. It takes images `(N, channels, H, W)` of any size.

    `model.features(x)` is the last hidden state, `(N, 1 + patches, width)`, whose first token
    stands for the whole image. A call gives the same, or with `head="image"` logits, `(N,
    num_labels)`.

    Args:
        config: A `Dinov2Config`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.Dinov2Config(hidden_size=24, num_hidden_layers=1)
    >>> jnd.models.Dinov2(config, key=jax.random.key(0))(jnd.ones((1, 3, 28, 42))).shape
    (1, 7, 24)
    """

    _prefix = "dinov2"

    config: Dinov2Config
    classifier: nn.Linear

    def __init__(
        self, config: Dinov2Config, *, key: jax.Array, dtype: DTypeLike = jnp.float32
    ) -> None:
        super().__init__(config)
        self._draw(key, dtype)
        self.preprocessing = Preprocessing(filter="bicubic", floor_margin=True)

    def preprocess(self, *images: File) -> Rank4:
        """The model's input for these image files, as one batch."""
        return self.preprocessing(*images)

    def __call__(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> NDArray:
        tokens = self.features(x, ctx)
        if self.config.head == "none":
            return tokens
        return self.classifier(concat([tokens[:, 0], tokens[:, 1:].mean(1)], axis=1), ctx)

    def features(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> Rank3:
        """The last hidden state, `(N, 1 + patches, width)`."""
        check_rank("input", raw(x).shape, (4,))
        tables = self._body.embeddings
        patches = tables.patch_embeddings.projection(x)
        places = tables.position_embeddings.astype(patches.dtype)
        side = math.isqrt(places.shape[1] - 1)
        grid = places[:, 1:].permute(0, 2, 1).reshape(1, -1, side, side)
        if patches.shape[2:] != (side, side):
            grid = F.interpolate(grid, patches.shape[2:], mode="bicubic")
        first = (tables.cls_token.astype(places.dtype) + places[:, :1]).expand(
            patches.shape[0], -1, -1
        )
        y = tables.dropout(
            concat([first, (patches + grid).flatten(2).permute(0, 2, 1)], axis=1), ctx
        )
        for block in self._body.encoder.layer:
            y = block(y, ctx=ctx)
        hidden: Rank3 = self._body.layernorm(y)
        return hidden

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        config, width, patch = self.config, self.config.hidden_size, self.config.patch_size
        projection = nn.Conv2d(config.num_channels, width, patch, patch, key=key)
        embeddings = Parts(
            cls_token=jnp.zeros((1, 1, width)),
            mask_token=jnp.zeros((1, width)) if config.use_mask_token else None,
            position_embeddings=jnp.zeros((1, 1 + (config.image_size // patch) ** 2, width)),
            patch_embeddings=Parts(projection=projection),
            dropout=nn.Dropout(config.hidden_dropout_prob),
        )
        return {
            "embeddings": embeddings,
            "encoder": Parts(layer=[Block(config, key) for _ in range(config.num_hidden_layers)]),
            "layernorm": nn.LayerNorm(width, config.layer_norm_eps),
        }

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        return {
            "classifier": nn.Linear(2 * self.config.hidden_size, self.config.num_labels, key=key)
        }

    def _first_value(self, name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        scale = self.config.layerscale_value if name.endswith("lambda1") else 1
        return scale * super()._first_value(name, shape, key)

    def _from_file(self, state: State) -> State:
        renamed = {}
        for name, x in state.items():
            for ours, theirs in _IN_FILES.items():
                name = name.replace(f".{theirs}.", f".{ours}.")
            if ".weights_in." in name:  # Both inputs of the gate, in one matrix.
                renamed[name.replace("weights_in", "gate_proj")] = x[: len(x) // 2]
                name, x = name.replace("weights_in", "up_proj"), x[len(x) // 2 :]
            renamed[name] = x
        return renamed

    def _to_file(self, state: State) -> State:
        renamed = {}
        for name, x in state.items():
            if ".gate_proj." in name:
                x = concat([x, state[name.replace("gate_proj", "up_proj")]])
            for ours, theirs in (_IN_FILES | {"gate_proj": "weights_in"}).items():
                name = name.replace(f".{ours}.", f".{theirs}.")
            renamed[name] = x
        return {name: x for name, x in renamed.items() if ".up_proj." not in name}
