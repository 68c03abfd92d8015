"""Whisper, which writes down speech."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, Rank3, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd.models._encoder_decoder import decoder_input, unwrapped
from jnd.models._generation import speech_prompts
from jnd.models._generation.caches import empty_caches
from jnd.models._hub.config import ACTIVATIONS, Activation, Config
from jnd.models._hub.files import PREPROCESSOR
from jnd.models._inputs.audio import LogMel
from jnd.models._model import Model, Parts, register, token_count
from jnd.nn import functional as F
from jnd.nn._layers.self_attention import attend, head_width, split_heads

_NOT_IN_TRAINING = ("encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperConfig(Config):
    """The settings of a `Whisper`, under transformers' names. The defaults are Whisper tiny's.

    Args:
        vocab_size: The number of tokens.
        num_mel_bins: The number of features in a frame of sound.
        d_model: The width of each token.
        encoder_layers: The number of blocks in the encoder.
        encoder_attention_heads: The number of its attention heads.
        encoder_ffn_dim: The width inside its perceptrons.
        decoder_layers: The number of blocks in the decoder.
        decoder_attention_heads: The number of its attention heads.
        decoder_ffn_dim: The width inside its perceptrons.
        max_source_positions: Half the number of frames that the encoder takes.
        max_target_positions: The most tokens of the decoder.
        activation_function: The activation of the perceptrons.
        dropout: The rate of dropout on the embeddings and on what each block adds.
        attention_dropout: That on the attention weights.
        activation_dropout: That inside the perceptrons.
        encoder_layerdrop: How often training would skip a block. Training refuses any but 0.
        decoder_layerdrop: The same for the decoder.
        apply_spec_augment: Whether training would hide parts of the input. It refuses True.
        init_std: The standard deviation of fresh weights.
        tie_word_embeddings: Whether the head's weight is the embedding table.
        pad_token_id: A token whose embedding gets no gradient.
        decoder_start_token_id: The decoder's first token.
        head: "lm" for logits, or "none" for the decoder's last hidden state.
        model_type: The family's name in transformers.

    >>> jnd.models.WhisperConfig(decoder_layers=2).d_model
    384
    """

    vocab_size: int = 51865
    num_mel_bins: int = 80
    d_model: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    decoder_ffn_dim: int = 1536
    max_source_positions: int = 1500
    max_target_positions: int = 448
    activation_function: Activation = "gelu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    encoder_layerdrop: float = 0.0
    decoder_layerdrop: float = 0.0
    apply_spec_augment: bool = False
    init_std: float = 0.02
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 50256
    decoder_start_token_id: int = 50257
    head: Literal["lm", "none"] = "lm"
    model_type: Literal["whisper"] = "whisper"

    _heads: ClassVar = {"lm": "ForConditionalGeneration", "none": "Model"}
    _families: ClassVar = {"whisper": "Whisper"}
    _unread: ClassVar = "scale_embedding"

    @property
    def initializer_range(self) -> float:
        """`init_std`, under the name that other families use."""
        return self.init_std


class Attention(nn.Layer):
    """Attention over its input, or over keys and values from `project`. Keys have no bias."""

    def __init__(self, config: WhisperConfig, heads: int, key: jax.Array) -> None:
        width = config.d_model
        self.head_dim, self.dropout = head_width(width, heads), config.attention_dropout
        self.k_proj = nn.Linear(width, width, False, key=key)
        self.v_proj, self.q_proj, self.out_proj = (nn.Linear(width, width, key=key) for _ in "vqo")

    def project(self, x: NDArray, ctx: nn.Context | None) -> tuple[NDArray, ...]:
        """The keys and the values of `x`."""
        return tuple(split_heads(f(x, ctx), self.head_dim) for f in (self.k_proj, self.v_proj))

    def __call__(
        self, x: NDArray, memory: Any, ctx: nn.Context | None = None, **options: Any
    ) -> tuple[NDArray, Any]:
        q, (k, v) = split_heads(self.q_proj(x, ctx), self.head_dim), memory or self.project(x, ctx)
        y, cache = attend(q, k, v, dropout=self.dropout, ctx=ctx, **options)
        return self.out_proj(y, ctx), cache


class Block(nn.Layer):
    """Self-attention, in the decoder cross-attention, and a perceptron, each after a norm."""

    def __init__(self, config: WhisperConfig, side: str, key: jax.Array) -> None:
        heads, inner = (
            getattr(config, f"{side}_{name}") for name in ("attention_heads", "ffn_dim")
        )
        width = config.d_model
        self.self_attn, self.self_attn_layer_norm = (
            Attention(config, heads, key),
            nn.LayerNorm(width),
        )
        if side == "decoder":
            self.encoder_attn = Attention(config, heads, key)
            self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner, key=key), nn.Linear(inner, width, key=key)
        self.final_layer_norm = nn.LayerNorm(width)
        self.act, self.dropout = ACTIVATIONS[config.activation_function], nn.Dropout(config.dropout)
        self.activation_dropout = nn.Dropout(config.activation_dropout)

    def __call__(
        self, x: NDArray, mask: Any, at: Any, cache: Any, read: Any, ctx: nn.Context | None = None
    ) -> tuple[NDArray, Any]:
        options = {"mask": mask, "positions": at, "cache": cache, "causal": read is not None}
        y, cache = self.self_attn(self.self_attn_layer_norm(x), None, ctx, **options)
        x += self.dropout(y, ctx)
        if read is not None:
            y, _ = self.encoder_attn(self.encoder_attn_layer_norm(x), read, ctx, mask=None)
            x += self.dropout(y, ctx)
        y = self.activation_dropout(self.act(self.fc1(self.final_layer_norm(x), ctx)), ctx)
        return x + self.dropout(self.fc2(y, ctx), ctx), cache


@register(WhisperConfig)
class Whisper(Model):
    """An encoder of sound and a decoder of text, with transformers' keys. See `models.transcribe`.

    The call is `model(input_features, decoder_input_ids, decoder_attention_mask)`, and gives the
    logits of each next token, `(N, T, vocabulary)`. The features are `(N, num_mel_bins, frames)`,
    as from `model.preprocess`. In place of the ids it takes `labels=`, and gives their logits.

    Args:
        config: A `WhisperConfig`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.WhisperConfig(
    ...     vocab_size=50, d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=8,
    ...     pad_token_id=0,
    ... )
    >>> model = jnd.models.Whisper(config, key=jax.random.key(0))
    >>> model(jnd.ones((1, 80, 16)), jnd.array([[3, 1, 4]])).shape
    (1, 3, 50)
    """

    _prefix = "model"
    _head_keys = r"proj_out\..*"
    _more_files = (PREPROCESSOR,)
    _shares_encoding = True

    config: WhisperConfig
    proj_out: nn.Linear

    def __init__(
        self, config: WhisperConfig, *, key: jax.Array, dtype: DTypeLike = jnp.float32
    ) -> None:
        super().__init__(config)
        self._draw(key, dtype)

    @property
    def max_length(self) -> int:
        """The most tokens of the decoder."""
        return self.config.max_target_positions

    def preprocess(self, *sounds: Any) -> Rank3:
        """The model's input for sounds of up to 30 s, as one batch.

        Args:
            *sounds: Each an audio file, `(samples, rate)` as from `io.load_audio`, or samples at
                the model's own rate.
        """
        steps = self._log_mel()
        found = [steps.features(steps.samples(sound)) for sound in sounds]
        if not found or any(x.shape[1] > steps.frames for x in found):
            raise ValueError(
                f"preprocess takes one or more sounds of up to {steps.seconds:g} s. For longer "
                "ones, use models.transcribe"
            )
        return wrap(jnp.asarray(np.stack(found)))

    def __call__(
        self,
        input_features: ArrayLike,
        decoder_input_ids: ArrayLike | None = None,
        decoder_attention_mask: ArrayLike | None = None,
        ctx: nn.Context | None = None,
        *,
        labels: ArrayLike | None = None,
    ) -> Rank3:
        ids = decoder_input(self.config, decoder_input_ids, labels)
        at, encoded = (
            jnp.arange(token_count(ids, self.max_length)),
            self.encode(input_features, ctx),
        )
        x, _ = self._decoded(ids, decoder_attention_mask, at, None, encoded, ctx)
        return x if self.config.head == "none" else self.proj_out(x, ctx)

    def features(self, input_features: ArrayLike, ctx: nn.Context | None = None) -> Rank3:
        """The encoder's last hidden state, `(N, frames / 2, width)`."""
        config, encoder, x = self.config, self._body.encoder, raw(input_features)
        if x.shape[1:] != (shape := (config.num_mel_bins, 2 * config.max_source_positions)):
            raise ValueError(
                f"input_features must be (N, {shape[0]}, {shape[1]}), as from model.preprocess, "
                f"got shape {x.shape}"
            )
        if ctx and ctx.training and (asked := [k for k in _NOT_IN_TRAINING if getattr(config, k)]):
            raise ValueError(
                f"jnd does not train with {asked[0]}: load the model with config={{{asked[0]!r}: "
                f"{type(getattr(config, asked[0]))()}}}"
            )
        y = F.gelu(encoder.conv2(F.gelu(encoder.conv1(x.astype(self._float_dtype())))))
        y = y.permute(0, 2, 1) + encoder.embed_positions.weight.astype(y.dtype)[None]
        y = encoder.dropout(y, ctx)
        for block in encoder.layers:
            y, _ = block(y, None, None, None, None, ctx=ctx)
        hidden: Rank3 = encoder.layer_norm(y)
        return hidden

    def encode(self, input_features: ArrayLike, ctx: nn.Context | None = None) -> Any:
        """What `decode` reads of this sound: the keys and values for each of its blocks."""
        x = self.features(input_features, ctx)
        return [
            unwrapped(block).encoder_attn.project(x, ctx) for block in self._body.decoder.layers
        ]

    def init_cache(self, batch: int, length: int, dtype: DTypeLike | None = None) -> Any:
        """An empty `nn.KVCache` for each of the decoder's blocks, as in a `LanguageModel`."""
        heads = self.config.decoder_attention_heads
        shape = batch, heads, length, self.config.d_model // heads
        return empty_caches(self, shape, [None] * self.config.decoder_layers, dtype)

    def decode(
        self, input_ids: ArrayLike, positions: ArrayLike, cache: Any, encoded: Any
    ) -> tuple[Rank3, Any]:
        """`LanguageModel.decode` for the decoder's tokens, with the result of `encode`."""
        x, cache = self._decoded(input_ids, None, positions, cache, encoded, None)
        return self.proj_out(x), cache

    def _decoded(
        self, ids: ArrayLike, mask: Any, at: ArrayLike, cache: Any, encoded: Any, ctx: Any
    ) -> tuple[Rank3, Any]:
        decoder, written = self._body.decoder, []
        x = decoder.embed_tokens(ids, ctx) + decoder.embed_positions(jnp.atleast_2d(raw(at)))
        x = decoder.dropout(x, ctx)
        for block, own, read in zip(
            decoder.layers, cache or [None] * len(encoded), encoded, strict=True
        ):
            x, own = block(x, mask, at, own, read, ctx=ctx)
            written.append(own)
        return decoder.layer_norm(x), tuple(written)

    def _log_mel(self) -> LogMel:
        frames = 2 * self.config.max_source_positions
        return LogMel.of(self._files.settings(PREPROCESSOR), self.config.num_mel_bins, frames)

    def _first_tokens(self, settings: dict[str, Any], encoded: Any, given: Any) -> Any:
        return speech_prompts.first_tokens(self, settings, encoded, given)

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        config, width = self.config, self.config.d_model
        encoder = Parts(
            conv1=nn.Conv1d(config.num_mel_bins, width, 3, padding=1, key=key),
            conv2=nn.Conv1d(width, width, 3, 2, padding=1, key=key),
            embed_positions=Parts(
                weight=nn.buffer(jnp.zeros((config.max_source_positions, width)))
            ),
            dropout=nn.Dropout(config.dropout),
            layers=[Block(config, "encoder", key) for _ in range(config.encoder_layers)],
            layer_norm=nn.LayerNorm(width),
        )
        decoder = Parts(
            embed_tokens=nn.Embedding(config.vocab_size, width, config.pad_token_id, key=key),
            embed_positions=nn.Embedding(config.max_target_positions, width, key=key),
            dropout=nn.Dropout(config.dropout),
            layers=[Block(config, "decoder", key) for _ in range(config.decoder_layers)],
            layer_norm=nn.LayerNorm(width),
        )
        return {"encoder": encoder, "decoder": decoder}

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        return {"proj_out": nn.Linear(self.config.d_model, self.config.vocab_size, False, key=key)}

    def _first_value(self, name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        if not name.endswith("encoder.embed_positions.weight"):
            return super()._first_value(name, shape, key)
        speeds = jnp.exp(-jnp.linspace(0, math.log(10000), shape[1] // 2))
        angles = jnp.outer(jnp.arange(shape[0]), speeds)
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)

    def _ties(self) -> list[tuple[str, str]]:
        tied = self.config.tie_word_embeddings and self.config.head == "lm"
        return [("model.decoder.embed_tokens.weight", "proj_out.weight")] if tied else []
