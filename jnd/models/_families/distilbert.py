"""DistilBERT."""

import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, Rank3
from jnd._core.dtypes import DTypeLike
from jnd.models._hub.config import ACTIVATIONS, Activation, Config
from jnd.models._model import Model, Parts, register, token_count
from jnd.nn import functional as F
from jnd.nn._layers.repacking import repacked
from jnd.nn._layers.self_attention import attend, head_width, split_heads, within_texts

_ALIASES = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistilBertConfig(Config):
    """The settings of a `DistilBert`, under transformers' names. The defaults are the base size.

    Args:
        vocab_size: The number of tokens.
        max_position_embeddings: The most tokens in a text.
        sinusoidal_pos_embds: Whether a fresh table of positions has sines and cosines.
        n_layers: The number of blocks.
        n_heads: The number of attention heads.
        dim: The width of each token.
        hidden_dim: The width inside each block's perceptron.
        activation: The activation of the perceptrons.
        dropout: The rate of dropout on the embeddings, the perceptrons and a "token" head.
        attention_dropout: That on the attention weights.
        qa_dropout: That in a "span" head.
        seq_classif_dropout: That in a "sequence" head.
        initializer_range: The standard deviation of fresh weights.
        pad_token_id: A token whose embedding gets no gradient.
        tie_word_embeddings: Whether the "masked_lm" head's weight is the embedding table.
        num_labels: The number of classes of a "sequence" or "token" head.
        head: What a call gives, as for a `Bert`.
        model_type: The family's name in transformers.

    >>> jnd.models.DistilBertConfig(head="sequence").dim
    768
    """

    vocab_size: int = 30522
    max_position_embeddings: int = 512
    sinusoidal_pos_embds: bool = False
    n_layers: int = 6
    n_heads: int = 12
    dim: int = 768
    hidden_dim: int = 3072
    activation: Activation = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    qa_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    initializer_range: float = 0.02
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    num_labels: int = 2
    head: Literal["none", "sequence", "token", "masked_lm", "span"] = "none"
    model_type: Literal["distilbert"] = "distilbert"

    _heads: ClassVar = {
        "none": "Model",
        "sequence": "ForSequenceClassification",
        "token": "ForTokenClassification",
        "masked_lm": "ForMaskedLM",
        "span": "ForQuestionAnswering",
    }
    _families: ClassVar = {"distilbert": "DistilBert"}
    _only: ClassVar = {"is_decoder": False, "is_causal": False}
    _unread: ClassVar = r"hidden_act|\w+_dropout_prob|layer_norm_eps"  # Left over from BERT's.

    @property
    def hidden_size(self) -> int:
        """`dim`, under the name that other families use."""
        return self.dim

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        aliased = {_ALIASES[name]: fields.pop(name) for name in _ALIASES if name in fields}
        return fields | aliased


class Block(nn.Layer):
    """Attention and a two-layer perceptron, each beside a shortcut and before a norm."""

    def __init__(self, config: DistilBertConfig, key: jax.Array) -> None:
        width, inner = config.dim, config.hidden_dim
        self.head_dim = head_width(width, config.n_heads)
        self.attention_dropout = config.attention_dropout
        names = ("q_lin", "k_lin", "v_lin", "out_lin")
        self.attention = Parts(**{name: nn.Linear(width, width, key=key) for name in names})
        self.sa_layer_norm = nn.LayerNorm(width, 1e-12)
        self.ffn = nn.Sequential(
            {
                "lin1": nn.Linear(width, inner, key=key),
                "act": ACTIVATIONS[config.activation],
                "lin2": nn.Linear(inner, width, key=key),
                "dropout": nn.Dropout(config.dropout),
            }
        )
        self.output_layer_norm = nn.LayerNorm(width, 1e-12)

    def __call__(self, x: NDArray, mask: Any, ctx: nn.Context | None = None) -> NDArray:
        own = self.attention
        q, k, v = (split_heads(f(x, ctx), self.head_dim) for f in (own.q_lin, own.k_lin, own.v_lin))
        y, _ = attend(q, k, v, mask, dropout=self.attention_dropout, ctx=ctx)
        x = self.sa_layer_norm(own.out_lin(y, ctx) + x)
        return self.output_layer_norm(self.ffn(x, ctx) + x)


@register(DistilBertConfig)
class DistilBert(Model):
    """DistilBERT, with transformers' keys. It is called like a `Bert`, and has the same heads.

    It has no segments, so `token_type_ids` change nothing.

    Args:
        config: A `DistilBertConfig`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.DistilBertConfig(vocab_size=50, dim=12, n_layers=1, head="sequence")
    >>> jnd.models.DistilBert(config, key=jax.random.key(0))(jnd.array([[3, 1, 4]])).shape
    (1, 2)
    """

    _prefix = "distilbert"
    _head_keys = r"((pre_)?classifier|qa_outputs|vocab_\w+)\..*"
    _unused = r".*embeddings\.position_ids"
    _repacks = True

    config: DistilBertConfig

    def __init__(
        self, config: DistilBertConfig, *, key: jax.Array, dtype: DTypeLike = jnp.float32
    ) -> None:
        super().__init__(config)
        self._draw(key, dtype)

    @property
    def max_length(self) -> int:
        """The most tokens in a text."""
        return self.config.max_position_embeddings

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        ctx: nn.Context | None = None,
    ) -> NDArray:
        x: NDArray = self.features(input_ids, attention_mask, token_type_ids, ctx)
        head, parts = self.config.head, vars(self)
        if head == "masked_lm":
            x = ACTIVATIONS[self.config.activation](parts["vocab_transform"](x, ctx))
            x = parts["vocab_projector"](parts["vocab_layer_norm"](x), ctx)
        elif head != "none":
            x = F.relu(parts["pre_classifier"](x[:, 0], ctx)) if head == "sequence" else x
            x = parts["qa_outputs" if head == "span" else "classifier"](
                parts["dropout"](x, ctx), ctx
            )
        return x

    def features(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        ctx: nn.Context | None = None,
    ) -> Rank3:
        """The last hidden state, `(N, T, width)`, for the arguments of a call."""
        positions = jnp.arange(token_count(input_ids, self.max_length))[None]
        return self._run(input_ids, attention_mask, positions, ctx)

    def _packed_features(self, ids: jax.Array, mask: jax.Array, positions: jax.Array) -> Rank3:
        return self._run(ids, within_texts(positions, mask, ids.shape), positions, None)

    def _run(
        self, ids: ArrayLike, mask: Any, positions: jax.Array, ctx: nn.Context | None
    ) -> Rank3:
        tables = self._body.embeddings
        x = tables.word_embeddings(ids) + tables.position_embeddings(positions)
        y: Rank3 = tables.dropout(tables.LayerNorm(x), ctx)

        def blocks(y: NDArray, mask: Any, _: Any) -> NDArray:
            for block in self._body.transformer.layer:
                y = block(y, mask, ctx=ctx)
            return y

        return repacked(blocks, y, mask, positions)

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        config, width = self.config, self.config.dim
        embeddings = Parts(
            word_embeddings=nn.Embedding(config.vocab_size, width, config.pad_token_id, key=key),
            position_embeddings=nn.Embedding(config.max_position_embeddings, width, key=key),
            LayerNorm=nn.LayerNorm(width, 1e-12),
            dropout=nn.Dropout(config.dropout),
        )
        blocks = [Block(config, key) for _ in range(config.n_layers)]
        return {"embeddings": embeddings, "transformer": Parts(layer=blocks)}

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        config, width = self.config, self.config.dim
        if config.head == "masked_lm":
            return {
                "vocab_transform": nn.Linear(width, width, key=key),
                "vocab_layer_norm": nn.LayerNorm(width, 1e-12),
                "vocab_projector": nn.Linear(width, config.vocab_size, key=key),
            }
        if config.head == "span":
            return {
                "dropout": nn.Dropout(config.qa_dropout),
                "qa_outputs": nn.Linear(width, 2, key=key),
            }
        last = nn.Linear(width, config.num_labels, key=key)
        if config.head == "token":
            return {"dropout": nn.Dropout(config.dropout), "classifier": last}
        first, dropout = nn.Linear(width, width, key=key), nn.Dropout(config.seq_classif_dropout)
        return {"pre_classifier": first, "dropout": dropout, "classifier": last}

    def _first_value(self, name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        if not (self.config.sinusoidal_pos_embds and "position_embeddings" in name):
            return super()._first_value(name, shape, key)
        places, features = jnp.indices(shape)
        angles = places / 10000 ** (features // 2 * 2 / shape[1])
        return jnp.where(features % 2, jnp.cos(angles), jnp.sin(angles))

    def _ties(self) -> list[tuple[str, str]]:
        tied = self.config.head == "masked_lm" and self.config.tie_word_embeddings
        table = "distilbert.embeddings.word_embeddings.weight"
        return [(table, "vocab_projector.weight")] if tied else []
