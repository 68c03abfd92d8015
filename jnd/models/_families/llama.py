"""Llama, and the families that differ from it only in settings: Mistral, Qwen 2 and Qwen 3."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax

from jnd import nn
from jnd._core.array import NDArray, Rank3
from jnd.models._families.rope_scaling import rotary
from jnd.models._hub.config import ACTIVATIONS, Activation, Config, check_field
from jnd.models._language_model import LanguageModel
from jnd.models._model import register
from jnd.nn._layers.self_attention import head_width

_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
_QWEN |= {"max_position_embeddings": 32768, "sliding_window": 4096}
# What transformers assumes of a field that a file leaves out, where that is not Llama's value.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
# The settings that each family lacks, so that transformers would not apply them.
_ABSENT = {
    "llama": ("sliding_window", "layer_types"),
    "mistral": ("attention_bias", "mlp_bias", "layer_types"),
    "qwen2": ("mlp_bias",),
    "qwen3": ("mlp_bias",),
    "mixtral": ("attention_bias", "mlp_bias", "layer_types"),
    "qwen3_moe": ("mlp_bias", "layer_types"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    """The settings of a `Llama`, under transformers' names. The defaults are Llama 7B's.

    Args:
        vocab_size: The number of tokens.
        hidden_size: The width of each token.
        intermediate_size: The width inside each block's gated perceptron.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads: by default the same.
        head_dim: The width of a head: `hidden_size / num_attention_heads` by default.
        hidden_act: The activation of the gates.
        max_position_embeddings: The length that the model was trained for. It is no limit.
        rms_norm_eps: What the norms add to the mean square.
        rope_theta: The base of the rotary embedding.
        rope_scaling: A dict whose "rope_type" is "linear", "llama3" or "yarn", with its settings.
        sliding_window: For Mistral and Qwen, how many of the latest tokens each one sees.
        layer_types: For Qwen, "sliding_attention" or "full_attention" for each block. By default
            all use the window.
        attention_bias: Whether the attention's projections have biases. Qwen 2's first three do.
        mlp_bias: For Llama, whether those of the perceptron have.
        attention_dropout: The rate of dropout on the attention weights.
        initializer_range: The standard deviation of fresh weights.
        tie_word_embeddings: Whether the head's weight is the embedding table.
        pad_token_id: A token whose embedding gets no gradient.
        num_labels: The number of outputs of a "sequence" head.
        head: "lm", "sequence" or "none"; see `LanguageModel`.
        model_type: "llama", "mistral", "qwen2" or "qwen3", which normalises queries and keys.

    >>> jnd.models.LlamaConfig(model_type="mistral", sliding_window=1024).hidden_size
    4096
    """

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    sliding_window: int | None = None
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    num_labels: int = 2
    head: Literal["lm", "sequence", "none"] = "lm"
    model_type: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama"

    _heads: ClassVar = {
        "lm": "ForCausalLM",
        "sequence": "ForSequenceClassification",
        "none": "Model",
    }
    _families: ClassVar = {
        "llama": "Llama",
        "mistral": "Mistral",
        "qwen2": "Qwen2",
        "qwen3": "Qwen3",
    }
    _only: ClassVar = {"is_causal": True, "partial_rotary_factor": 1.0, "rope_interleaved": False}

    def __post_init__(self) -> None:
        super().__post_init__()
        if odd := [name for name in _ABSENT[self.model_type] if getattr(self, name)]:
            raise ValueError(f"{odd[0]} is not a setting of model_type={self.model_type!r}")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each of num_hidden_layers")

    def _heads_of_keys(self) -> tuple[int, int]:
        heads = self.num_attention_heads
        return self.num_key_value_heads or heads, self.head_dim or head_width(
            self.hidden_size, heads
        )

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = _DEFAULTS.get(fields["model_type"], {}) | fields
        if fields.get("pad_token_id") == -1:  # Early Llama files use -1 for no padding token.
            del fields["pad_token_id"]
        newer = fields.pop("rope_parameters", None)
        check_field("rope_parameters", newer, Mapping[str, Any] | None)
        if rope := dict(newer or {}):
            lifted = rope.keys() & {"rope_theta", "partial_rotary_factor"}
            fields |= {name: rope.pop(name) for name in lifted}
            fields["rope_scaling"] = fields.get("rope_scaling") or rope
        if fields["model_type"] in ("qwen2", "qwen3"):
            if not fields.pop("use_sliding_window", False):
                fields["sliding_window"] = None
            full, depth = fields.get("max_window_layers", 28), fields.get("num_hidden_layers", 32)
            check_field("max_window_layers", full, int)
            check_field("num_hidden_layers", depth, int)
            kinds = ["full_attention" if i < full else "sliding_attention" for i in range(depth)]
            fields["layer_types"] = fields.get("layer_types") or kinds
        return fields

    def _to_json(self) -> dict[str, Any]:
        fields = super()._to_json()
        fields["num_key_value_heads"], fields["head_dim"] = self._heads_of_keys()
        if self.model_type.startswith("qwen"):
            fields["use_sliding_window"] = self.sliding_window is not None
            kinds = {True: "full_attention", False: "sliding_attention"}
            fields["layer_types"] = [kinds[window is None] for window in self._windows()]
        return {k: v for k, v in fields.items() if k not in _ABSENT[self.model_type]}

    def _windows(self) -> list[int | None]:
        kinds = self.layer_types or ["sliding_attention"] * self.num_hidden_layers
        return [None if kind == "full_attention" else self.sliding_window for kind in kinds]


class Block(nn.Layer):
    """Grouped-query attention and a gated perceptron, each after a norm and beside a shortcut."""

    def __init__(
        self, config: LlamaConfig, window: int | None, mlp: nn.Layer, key: jax.Array
    ) -> None:
        width, eps, family = config.hidden_size, config.rms_norm_eps, config.model_type
        groups, head_dim = config._heads_of_keys()
        reach = config.max_position_embeddings
        self.self_attn = nn.GroupedQueryAttention(
            width,
            config.num_attention_heads,
            groups,
            head_dim,
            window=window,
            rotary=rotary(head_dim, config.rope_theta, config.rope_scaling, reach),
            qk_norm_eps=eps if family.startswith("qwen3") else None,
            bias=config.attention_bias or family == "qwen2",
            out_bias=config.attention_bias and family != "qwen2",
            dropout=config.attention_dropout,
            key=key,
        )
        self.mlp = mlp
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)

    def __call__(
        self, x: NDArray, mask: Any, positions: Any, cache: Any, ctx: nn.Context | None = None
    ) -> tuple[NDArray, Any]:
        y, cache = self.self_attn(self.input_layernorm(x), mask, positions, cache, ctx)
        x += y
        return x + self.mlp(self.post_attention_layernorm(x), ctx), cache


@register(LlamaConfig)
class Llama(LanguageModel):
    """A Llama, Mistral, Qwen 2 or Qwen 3, with transformers' keys. It is a `LanguageModel`.

    Args:
        config: A `LlamaConfig`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.LlamaConfig(
    ...     vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
    ...     num_attention_heads=4, num_key_value_heads=2,
    ... )
    >>> jnd.models.Llama(config, key=jax.random.key(0))(jnd.array([[3, 1, 4]])).shape
    (1, 3, 50)
    """

    _prefix = "model"
    _unused = r".*\.rotary_emb\.inv_freq"

    config: LlamaConfig

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        config, width = self.config, self.config.hidden_size
        return {
            "embed_tokens": nn.Embedding(config.vocab_size, width, config.pad_token_id, key=key),
            "layers": [self._block(i, window, key) for i, window in enumerate(config._windows())],
            "norm": nn.RMSNorm(width, config.rms_norm_eps),
        }

    def _block(self, index: int, window: int | None, key: jax.Array) -> nn.Layer:
        config, act = self.config, ACTIVATIONS[self.config.hidden_act]
        mlp = nn.GatedMLP(
            config.hidden_size, config.intermediate_size, act, config.mlp_bias, key=key
        )
        return Block(config, window, mlp, key)

    def _table(self) -> Any:
        return self._body.embed_tokens

    def _blocks(self) -> Sequence[Any]:
        return list(self._body.layers)

    def _last_norm(self, x: NDArray) -> Rank3:
        y: Rank3 = self._body.norm(x)
        return y

    def _windows(self) -> Sequence[int | None]:
        return self.config._windows()

    def _cache_heads(self) -> tuple[int, int]:
        return self.config._heads_of_keys()

    def _ties(self) -> list[tuple[str, str]]:
        tied = self.config.tie_word_embeddings and self.config.head == "lm"
        return [("model.embed_tokens.weight", "lm_head.weight")] if tied else []
