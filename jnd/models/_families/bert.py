"""BERT, and RoBERTa, which numbers positions differently and names its heads otherwise."""

import dataclasses
import re
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, Rank3, raw
from jnd._core.dtypes import DTypeLike
from jnd.models._hub.config import ACTIVATIONS, Activation, Config
from jnd.models._model import Model, Parts, State, register, token_count
from jnd.nn import functional as F
from jnd.nn._layers.repacking import repacked
from jnd.nn._layers.self_attention import attend, head_width, split_heads, within_texts

# What transformers assumes of a field that a file leaves out, where that is not BERT's value.
_DEFAULTS = {
    "roberta": {"vocab_size": 50265, "pad_token_id": 1},
    "xlm-roberta": {"pad_token_id": 1},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig(Config):
    """The settings of a `Bert`, under transformers' names. The defaults are BERT base's.

    Args:
        vocab_size: The number of tokens.
        hidden_size: The width of each token.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The number of attention heads.
        intermediate_size: The width inside each block's perceptron.
        hidden_act: The activation of the perceptrons.
        hidden_dropout_prob: The rate of dropout on the embeddings and on what each block adds.
        attention_probs_dropout_prob: That on the attention weights.
        classifier_dropout: That in a classifying head: `hidden_dropout_prob` by default.
        max_position_embeddings: The size of the table of positions.
        type_vocab_size: The number of segment types.
        layer_norm_eps: What the norms add to the variance.
        initializer_range: The standard deviation of fresh weights.
        pad_token_id: The padding token. RoBERTa's is 1, and its positions start after that.
        tie_word_embeddings: Whether the "masked_lm" head's weight is the embedding table.
        num_labels: The number of classes of a "sequence" or "token" head.
        add_pooling_layer: Whether a model with no head holds the weights of the pooler.
        head: What a call gives; see `Bert`.
        model_type: "bert", "roberta" or "xlm-roberta".

    >>> jnd.models.BertConfig(head="sequence", num_labels=3).hidden_size
    768
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    num_labels: int = 2
    add_pooling_layer: bool = True
    head: Literal["none", "sequence", "token", "masked_lm", "span"] = "none"
    model_type: Literal["bert", "roberta", "xlm-roberta"] = "bert"

    _heads: ClassVar = {
        "none": "Model",
        "sequence": "ForSequenceClassification",
        "token": "ForTokenClassification",
        "masked_lm": "ForMaskedLM",
        "span": "ForQuestionAnswering",
    }
    _families: ClassVar = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
    _only: ClassVar = {"is_decoder": False, "is_causal": False}

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return _DEFAULTS.get(fields["model_type"], {}) | fields


class Output(nn.Layer):
    """The end of each half of a block: a projection, dropout, the shortcut and a norm."""

    def __init__(self, config: BertConfig, inputs: int, key: jax.Array) -> None:
        self.dense = nn.Linear(inputs, config.hidden_size, key=key)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def __call__(self, y: NDArray, shortcut: NDArray, ctx: nn.Context | None = None) -> NDArray:
        return self.LayerNorm(self.dropout(self.dense(y, ctx), ctx) + shortcut)


class Block(nn.Layer):
    """Attention, then a two-layer perceptron."""

    def __init__(self, config: BertConfig, key: jax.Array) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.head_dim = head_width(width, config.num_attention_heads)
        self.attention_dropout = config.attention_probs_dropout_prob
        projections = {name: nn.Linear(width, width, key=key) for name in ("query", "key", "value")}
        self.attention = Parts(self=projections, output=Output(config, width, key))
        self.intermediate = nn.Sequential(
            {"dense": nn.Linear(width, inner, key=key), "act": ACTIVATIONS[config.hidden_act]}
        )
        self.output = Output(config, inner, key)

    def __call__(self, x: NDArray, mask: Any, ctx: nn.Context | None = None) -> NDArray:
        q, k, v = (split_heads(f(x, ctx), self.head_dim) for f in self.attention.self.values())
        y, _ = attend(q, k, v, mask, dropout=self.attention_dropout, ctx=ctx)
        x = self.attention.output(y, x, ctx)
        return self.output(self.intermediate(x, ctx), x, ctx)


@register(BertConfig)
class Bert(Model):
    """A BERT or a RoBERTa, with transformers' keys.

    The call is `model(ids, attention_mask, token_type_ids)`, each `(N, T)` and the last two
    optional. The mask has 1 for a token and 0 for padding. `model.features` takes the same, and
    gives the last hidden state, `(N, T, width)`. What a call gives depends on the config's `head`:

    - "none": the last hidden state.
    - "sequence": logits for each text, `(N, num_labels)`.
    - "token": logits for each token, `(N, T, num_labels)`.
    - "masked_lm": logits over the vocabulary, `(N, T, vocab_size)`.
    - "span": the logits of an answer's start and end, `(N, T, 2)`.

    Args:
        config: A `BertConfig`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.BertConfig(
    ...     vocab_size=50, hidden_size=24, num_hidden_layers=1, head="sequence"
    ... )
    >>> jnd.models.Bert(config, key=jax.random.key(0))(jnd.array([[3, 1, 4]])).shape
    (1, 2)
    """

    _unused = r".*embeddings\.(position|token_type)_ids|.*\bpooler\..*|cls\.seq_relationship\..*"
    _repacks = True

    config: BertConfig

    def __init__(
        self, config: BertConfig, *, key: jax.Array, dtype: DTypeLike = jnp.float32
    ) -> None:
        super().__init__(config)
        self._draw(key, dtype)

    @property
    def max_length(self) -> int:
        """The most tokens in a text."""
        skipped = 0 if self._prefix == "bert" else (self.config.pad_token_id or 0) + 1
        return self.config.max_position_embeddings - skipped

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        ctx: nn.Context | None = None,
    ) -> NDArray:
        x: NDArray = self.features(input_ids, attention_mask, token_type_ids, ctx)
        head, parts = self.config.head, vars(self)
        if head == "sequence":
            x = self._body.pooler(x[:, 0], ctx) if self._prefix == "bert" else x[:, 0]
        if head in ("sequence", "token"):
            x = parts["classifier"](parts["dropout"](x, ctx), ctx)
        elif head == "span":
            x = parts["qa_outputs"](x, ctx)
        elif head == "masked_lm":
            x = (parts["cls"].predictions if "cls" in parts else parts["lm_head"])(x, ctx)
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
        if self._prefix != "bert":
            positions = jnp.cumsum(raw(input_ids) != (self.config.pad_token_id or 0), 1) - 1
        return self._run(raw(input_ids), attention_mask, token_type_ids, positions, ctx)

    def _packed_features(self, ids: jax.Array, mask: jax.Array, positions: jax.Array) -> Rank3:
        seen, pad = within_texts(positions, mask, ids.shape), self.config.pad_token_id or 0
        if self._prefix != "bert":  # A padding token inside a text takes up no position.
            before = jnp.tril(seen[:, 0]) & (ids == pad)[:, None]
            positions -= before.sum(2) * mask
        return self._run(ids, seen, None, positions, None)

    def _run(
        self, ids: jax.Array, mask: Any, types: Any, positions: jax.Array, ctx: nn.Context | None
    ) -> Rank3:
        tables, pad = self._body.embeddings, self.config.pad_token_id or 0
        if self._prefix != "bert":
            positions = jnp.where(ids == pad, 0, positions + 1) + pad
        types = jnp.zeros_like(ids) if types is None else types
        x = tables.word_embeddings(ids) + tables.token_type_embeddings(types)
        y: Rank3 = tables.dropout(tables.LayerNorm(x + tables.position_embeddings(positions)), ctx)

        def blocks(y: NDArray, mask: Any, _: Any) -> NDArray:
            for block in self._body.encoder.layer:
                y = block(y, mask, ctx=ctx)
            return y

        return repacked(blocks, y, mask, positions)

    @property
    def _prefix(self) -> str:  # type: ignore[override]
        return self.config.model_type.removeprefix("xlm-")

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        config, width, is_bert = self.config, self.config.hidden_size, self._prefix == "bert"
        places, pad = config.max_position_embeddings, config.pad_token_id
        embeddings = Parts(
            word_embeddings=nn.Embedding(config.vocab_size, width, pad, key=key),
            position_embeddings=nn.Embedding(places, width, None if is_bert else pad, key=key),
            token_type_embeddings=nn.Embedding(config.type_vocab_size, width, key=key),
            LayerNorm=nn.LayerNorm(width, config.layer_norm_eps),
            dropout=nn.Dropout(config.hidden_dropout_prob),
        )
        blocks = [Block(config, key) for _ in range(config.num_hidden_layers)]
        pooled = {"none": config.add_pooling_layer, "sequence": is_bert}.get(config.head)
        pooler = nn.Sequential({"dense": nn.Linear(width, width, key=key), "act": F.tanh})
        parts = {"embeddings": embeddings, "encoder": Parts(layer=blocks)}
        return parts | ({"pooler": pooler} if pooled else {})

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        config, width, is_bert = self.config, self.config.hidden_size, self._prefix == "bert"
        dense, norm = nn.Linear(width, width, key=key), nn.LayerNorm(width, config.layer_norm_eps)
        steps: dict[str, Any]
        if config.head == "span":
            return {"qa_outputs": nn.Linear(width, 2, key=key)}
        if config.head == "masked_lm":
            decoder = nn.Linear(width, config.vocab_size, key=key)
            if not is_bert:
                steps = {"dense": dense, "act": F.gelu, "layer_norm": norm, "decoder": decoder}
                return {"lm_head": nn.Sequential(steps)}
            steps = {"dense": dense, "act": ACTIVATIONS[config.hidden_act], "LayerNorm": norm}
            predictions = nn.Sequential({"transform": nn.Sequential(steps), "decoder": decoder})
            return {"cls": Parts(predictions=predictions)}
        rate = config.classifier_dropout
        rate = config.hidden_dropout_prob if rate is None else rate
        last: Any = nn.Linear(width, config.num_labels, key=key)
        if config.head == "sequence" and not is_bert:
            steps = {"dense": dense, "act": F.tanh, "dropout": nn.Dropout(rate), "out_proj": last}
            last = nn.Sequential(steps)
        return {"dropout": nn.Dropout(rate), "classifier": last}

    def _ties(self) -> list[tuple[str, str]]:
        if self.config.head != "masked_lm" or not self.config.tie_word_embeddings:
            return []
        head = "cls.predictions" if self._prefix == "bert" else "lm_head"
        return [(f"{self._prefix}.embeddings.word_embeddings.weight", f"{head}.decoder.weight")]

    def _from_file(self, state: State) -> State:
        older = {"gamma": "weight", "beta": "bias"}  # Files converted from TensorFlow use these.
        state = {re.sub(r"\b(gamma|beta)$", lambda m: older[m[0]], k): x for k, x in state.items()}
        for head in ("cls.predictions", "lm_head"):  # The decoder's bias has a second name.
            if f"{head}.bias" in state:
                state.setdefault(f"{head}.decoder.bias", state.pop(f"{head}.bias"))
        return state

    def _to_file(self, state: State) -> State:
        second = {
            k.replace("decoder.", ""): x for k, x in state.items() if k.endswith("decoder.bias")
        }
        return state | second
