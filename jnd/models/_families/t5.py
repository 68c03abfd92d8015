"""T5 and Flan-T5."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, Rank3, raw
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import check_choice
from jnd.models._encoder_decoder import decoder_input, unwrapped
from jnd.models._generation.caches import empty_caches
from jnd.models._hub.config import ACTIVATIONS, Activation, Config
from jnd.models._model import Model, Parts, State, register, token_count
from jnd.nn._layers.kv_cache import biased, present
from jnd.nn._layers.self_attention import attend, split_heads


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config(Config):
    """The settings of a `T5`, under transformers' names. The defaults are T5 small's.

    Args:
        vocab_size: The number of tokens.
        d_model: The width of each token.
        d_kv: The width of a head.
        d_ff: The width inside each block's perceptron.
        num_layers: The number of blocks in the encoder.
        num_decoder_layers: That in the decoder: by default the same.
        num_heads: The number of attention heads.
        relative_attention_num_buckets: The number of distances that have a bias of their own.
        relative_attention_max_distance: From where on all distances share one.
        feed_forward_proj: An activation, perhaps after "gated-". Flan-T5 has "gated-gelu".
        dense_act_fn: Another activation than that one.
        dropout_rate: The rate of all dropout.
        layer_norm_epsilon: What the norms add to the mean square.
        initializer_factor: Multiplies fresh weights.
        tie_word_embeddings: Whether the head's weight is the embedding table.
        scale_decoder_outputs: Whether the head's input is divided by the root of its width.
        pad_token_id: The padding token.
        eos_token_id: The token or tokens that end a text.
        decoder_start_token_id: The decoder's first token.
        head: "lm" for logits, "none" for the decoder's last hidden state, or "encoder" for a model
            that has no decoder.
        model_type: The family's name in transformers.

    >>> jnd.models.T5Config(feed_forward_proj="gated-gelu").d_model
    512
    """

    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    feed_forward_proj: str = "relu"
    dense_act_fn: Activation | None = None
    dropout_rate: float = 0.1
    layer_norm_epsilon: float = 1e-6
    initializer_factor: float = 1.0
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool = True
    pad_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 1
    decoder_start_token_id: int = 0
    head: Literal["lm", "none", "encoder"] = "lm"
    model_type: Literal["t5"] = "t5"

    _heads: ClassVar = {
        "lm": "ForConditionalGeneration",
        "none": "Model",
        "encoder": "EncoderModel",
    }
    _families: ClassVar = {"t5": "T5"}
    _only: ClassVar = {"is_decoder": False}
    _unread: ClassVar = "classifier_dropout"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("feed_forward_proj's activation", self._activation(), tuple(ACTIVATIONS))

    @property
    def hidden_size(self) -> int:
        """`d_model`, under the name that other families use."""
        return self.d_model

    def _activation(self) -> str:
        named = self.feed_forward_proj.replace("gated-gelu_", "gelu_").replace(
            "gated-gelu", "gelu_new"
        )
        return self.dense_act_fn or named.removeprefix("gated-")

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields.setdefault("scale_decoder_outputs", fields.get("tie_word_embeddings") is not False)
        if fields.get("architectures") == ["T5WithLMHeadModel"]:
            del fields["architectures"]
        if fields.get("decoder_start_token_id") is None:
            fields["decoder_start_token_id"] = fields.get("pad_token_id") or 0
        is_gated = str(fields.get("feed_forward_proj")).startswith("gated-")
        if fields.pop("is_gated_act", is_gated) != is_gated:
            raise ValueError("is_gated_act contradicts feed_forward_proj")
        return fields

    def _to_json(self) -> dict[str, Any]:
        return {k: v for k, v in super()._to_json().items() if k != "dense_act_fn" or v}


class Attention(nn.Layer):
    """Attention whose scores are not scaled. The first of each stack holds the table of biases."""

    def __init__(self, config: T5Config, has_table: bool, key: jax.Array) -> None:
        width, inner = config.d_model, config.num_heads * config.d_kv
        self.head_dim, self.dropout = config.d_kv, config.dropout_rate
        self.q, self.k, self.v = (nn.Linear(width, inner, False, key=key) for _ in "qkv")
        self.o = nn.Linear(inner, width, False, key=key)
        if has_table:
            buckets = config.relative_attention_num_buckets
            self.relative_attention_bias = nn.Embedding(buckets, config.num_heads, key=key)

    def project(self, x: NDArray, ctx: nn.Context | None) -> tuple[NDArray, NDArray]:
        """The keys and the values of `x`."""
        return split_heads(self.k(x, ctx), self.head_dim), split_heads(
            self.v(x, ctx), self.head_dim
        )

    def __call__(
        self, x: NDArray, memory: Any, ctx: nn.Context | None = None, **options: Any
    ) -> tuple[NDArray, Any]:
        q, (k, v) = split_heads(self.q(x, ctx), self.head_dim), memory or self.project(x, ctx)
        y, cache = attend(q, k, v, scale=1.0, dropout=self.dropout, ctx=ctx, **options)
        return self.o(y, ctx), cache


class Perceptron(nn.Layer):
    """Two layers, of which the first may be gated."""

    def __init__(self, config: T5Config, key: jax.Array) -> None:
        for name in ("wi_0", "wi_1") if config.feed_forward_proj.startswith("gated-") else ("wi",):
            setattr(self, name, nn.Linear(config.d_model, config.d_ff, False, key=key))
        self.wo = nn.Linear(config.d_ff, config.d_model, False, key=key)
        self.act, self.dropout = ACTIVATIONS[config._activation()], nn.Dropout(config.dropout_rate)

    def __call__(self, x: NDArray, ctx: nn.Context | None = None) -> NDArray:
        parts = vars(self)
        y = self.act(parts["wi" if "wi" in parts else "wi_0"](x, ctx))
        return self.wo(self.dropout(y if "wi" in parts else y * parts["wi_1"](x, ctx), ctx), ctx)


class Block(nn.Layer):
    """Self-attention, in the decoder cross-attention, and a perceptron, each after a norm."""

    def __init__(self, config: T5Config, is_decoder: bool, is_first: bool, key: jax.Array) -> None:
        steps: dict[str, nn.Layer] = {"SelfAttention": Attention(config, is_first, key)}
        if is_decoder:
            steps["EncDecAttention"] = Attention(config, False, key)
        steps["DenseReluDense"] = Perceptron(config, key)
        width, eps = config.d_model, config.layer_norm_epsilon
        self.layer = [Parts(**{k: f}, layer_norm=nn.RMSNorm(width, eps)) for k, f in steps.items()]
        self.dropout = nn.Dropout(config.dropout_rate)

    def __call__(
        self, x: NDArray, bias: Any, at: Any, cache: Any, read: Any, ctx: nn.Context | None = None
    ) -> tuple[NDArray, Any]:
        first, *crossing, last = self.layer
        options = {"positions": at, "cache": cache, "causal": bool(crossing), "bias": bias}
        y, cache = first.SelfAttention(first.layer_norm(x), None, ctx, mask=None, **options)
        x += self.dropout(y, ctx)
        for step in crossing:
            y, _ = step.EncDecAttention(step.layer_norm(x), read[0], ctx, mask=read[1])
            x += self.dropout(y, ctx)
        return x + self.dropout(last.DenseReluDense(last.layer_norm(x), ctx), ctx), cache


@register(T5Config)
class T5(Model):
    """An encoder and a decoder of text with relative positions, and transformers' keys.

    The call is `model(ids, attention_mask, decoder_input_ids, decoder_attention_mask)`, and gives
    the logits of each next token of the decoder, `(N, T, vocabulary)`. In place of the decoder's
    ids it takes `labels=`, `(N, T)`, and gives the logits for those. `model.features(ids,
    attention_mask)` is the encoder's last hidden state.

    Args:
        config: A `T5Config`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    >>> model = jnd.models.T5(config, key=jax.random.key(0))
    >>> model(jnd.array([[3, 1, 4]]), labels=jnd.array([[5, 1]])).shape
    (1, 2, 50)
    """

    _unused = r"decoder\..*"
    _halves = (jnp.bfloat16,)  # Its hidden states overflow float16.
    _shares_encoding = True

    config: T5Config
    shared: nn.Embedding
    encoder: Parts
    decoder: Parts
    lm_head: nn.Linear

    def __init__(self, config: T5Config, *, key: jax.Array, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config)
        self._draw(key, dtype)

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        decoder_input_ids: ArrayLike | None = None,
        decoder_attention_mask: ArrayLike | None = None,
        ctx: nn.Context | None = None,
        *,
        labels: ArrayLike | None = None,
    ) -> Rank3:
        if self.config.head == "encoder":
            return self.features(input_ids, attention_mask, ctx)
        ids = decoder_input(self.config, decoder_input_ids, labels)
        encoded = self.encode(input_ids, attention_mask, ctx)
        x, _ = self._run(self.decoder, ids, decoder_attention_mask, None, None, encoded, ctx)
        return x if self.config.head == "none" else self._logits(x, ctx)

    def features(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        ctx: nn.Context | None = None,
    ) -> Rank3:
        """The encoder's last hidden state, `(N, T, width)`."""
        return self._run(self.encoder, input_ids, attention_mask, None, None, None, ctx)[0]

    def encode(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        ctx: nn.Context | None = None,
    ) -> Any:
        """What `decode` reads of these inputs: the keys and values for each block, and the mask."""
        x = self.features(input_ids, attention_mask, ctx)
        blocks = map(unwrapped, self.decoder.block)
        return [(b.layer[1].EncDecAttention.project(x, ctx), attention_mask) for b in blocks]

    def init_cache(self, batch: int, length: int, dtype: DTypeLike | None = None) -> Any:
        """An empty `nn.KVCache` for each of the decoder's blocks, as in a `LanguageModel`."""
        shape = batch, self.config.num_heads, length, self.config.d_kv
        return empty_caches(self, shape, [None] * len(self.decoder.block), dtype)

    def decode(
        self, input_ids: ArrayLike, positions: ArrayLike, cache: Any, encoded: Any
    ) -> tuple[Rank3, Any]:
        """`LanguageModel.decode` for the decoder's tokens, with the result of `encode`."""
        x, cache = self._run(self.decoder, input_ids, None, positions, cache, encoded, None)
        return self._logits(x, None), cache

    def _logits(self, x: Rank3, ctx: nn.Context | None) -> Rank3:
        return self.lm_head(
            x * self.config.d_model**-0.5 if self.config.scale_decoder_outputs else x, ctx
        )

    def _run(
        self, stack: Parts, ids: ArrayLike, mask: Any, at: Any, cache: Any, encoded: Any, ctx: Any
    ) -> tuple[Rank3, Any]:
        tokens, blocks = token_count(ids, None), list(stack.block)
        places = jnp.atleast_2d(jnp.arange(tokens) if at is None else raw(at))
        keys = jnp.arange(tokens if cache is None else cache[0].keys.shape[2])
        buckets = self._buckets(places[:, :, None] - keys[None, None], encoded is not None)
        bias = unwrapped(blocks[0]).layer[0].SelfAttention.relative_attention_bias(buckets, ctx)
        seen = None if mask is None else present(mask, raw(ids).shape)
        bias = biased(seen, bias.permute(0, 3, 1, 2))
        x, written, absent = stack.dropout(self.shared(ids, ctx), ctx), [], [None] * len(blocks)
        for block, own, read in zip(blocks, cache or absent, encoded or absent, strict=True):
            x, own = block(x, bias, at, own, read, ctx=ctx)
            written.append(own)
        return stack.dropout(stack.final_layer_norm(x), ctx), tuple(written)

    def _buckets(self, behind: jax.Array, is_causal: bool) -> jax.Array:
        """Near keys have a bucket each, and further ones share buckets that grow in proportion."""
        reach = self.config.relative_attention_max_distance
        count = self.config.relative_attention_num_buckets // (1 if is_causal else 2)
        near, distances = count // 2, np.arange(reach + 1, dtype=np.float32)
        # In float32 and in this order, since some distances lie right on an edge.
        share = np.log(distances.clip(near) / near) / math.log(reach / near) * (count - near)
        table = np.where(distances < near, distances, (near + share // 1).clip(max=count - 1))
        own = jnp.asarray(table, jnp.int32)[abs(behind).clip(max=reach)]
        return own if is_causal else own + count * (behind < 0)

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        config = self.config
        depths = {"encoder": config.num_layers}
        if config.head != "encoder":
            depths["decoder"] = config.num_decoder_layers or config.num_layers
        return {"shared": nn.Embedding(config.vocab_size, config.d_model, key=key)} | {
            name: Parts(
                block=[Block(config, name == "decoder", i == 0, key) for i in range(depth)],
                final_layer_norm=nn.RMSNorm(config.d_model, config.layer_norm_epsilon),
                dropout=nn.Dropout(config.dropout_rate),
            )
            for name, depth in depths.items()
        }

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        head = nn.Linear(self.config.d_model, self.config.vocab_size, False, key=key)
        return {"lm_head": head} if self.config.head == "lm" else {}

    def _first_value(self, name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        config, layer = self.config, name.split(".")[-2]
        if len(shape) == 1:
            return jnp.full(shape, config.initializer_factor)
        # The queries start small in place of the scale that the scores lack.
        inputs = {"shared": 1, "lm_head": 1, "q": config.d_model * config.d_kv}
        inputs["relative_attention_bias"] = config.d_model
        spread = config.initializer_factor / math.sqrt(inputs.get(layer, shape[1]))
        return spread * jax.random.normal(key, shape)

    def _ties(self) -> list[tuple[str, str]]:
        tied = self.config.tie_word_embeddings and self.config.head == "lm"
        return [("shared.weight", "lm_head.weight")] if tied else []

    def _from_file(self, state: State) -> State:
        return {"shared.weight" if ".embed_tokens." in k else k: x for k, x in state.items()}
