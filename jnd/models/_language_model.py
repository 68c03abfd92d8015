"""What the models that predict the next token have in common."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, Rank3, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import check_rank
from jnd.models._generation.caches import empty_caches
from jnd.models._inputs import chat
from jnd.models._model import Model, token_count
from jnd.nn._layers.repacking import repacked
from jnd.nn._layers.self_attention import within_texts

Cache = tuple[Any, ...]


class LanguageModel(Model):
    """A model from token ids `(N, T)` to the logits of each next token, `(N, T, vocabulary)`.

    The call is `model(ids, attention_mask, position_ids)`, of which the last two are optional and
    `(N, T)`. The mask has 1 for a token and 0 for padding. The positions count from 0 by default.
    Where they start again a new text begins, which does not see those before it in the row.
    `inputs_embeds=`, `(N, T, width)`, takes the place of the ids.

    With `head="sequence"` a call gives `(N, num_labels)`, from the last token of each row: the
    logits of classes, or a reward. With `head="none"` it gives what `features` does.
    """

    _repacks = True

    lm_head: nn.Linear
    score: nn.Linear

    def __init__(self, config: Any, *, key: jax.Array, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config)
        self._draw(key, dtype)

    @property
    def max_length(self) -> int | None:
        """The most tokens in a sequence, or None if the model has no table of positions."""
        return None

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        ctx: nn.Context | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
    ) -> NDArray:
        x = self.features(input_ids, attention_mask, position_ids, ctx, inputs_embeds=inputs_embeds)
        if self.config.head != "sequence":
            return x if self.config.head == "none" else self.logits(x, ctx)
        real = jnp.ones(x.shape[:2], bool) if attention_mask is None else raw(attention_mask) != 0
        if input_ids is not None and self.config.pad_token_id is not None:
            real &= raw(input_ids) != self.config.pad_token_id
        last = jnp.where(real, jnp.arange(x.shape[1]), 0).argmax(1)
        return self.score(wrap(raw(x)[jnp.arange(x.shape[0]), last]), ctx)

    def features(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        ctx: nn.Context | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
    ) -> Rank3:
        """The last hidden state, `(N, T, width)`, for the arguments of a call."""
        x = self._embedded(input_ids, inputs_embeds, limited=position_ids is None)
        if position_ids is None:
            at = jnp.arange(x.shape[1])[None]
            return repacked(
                lambda x, m, at: self._run(x, m, at, None, ctx)[0], x, attention_mask, at
            )
        mask = within_texts(position_ids, attention_mask, x.shape[:2])
        return self._run(x, mask, position_ids, None, ctx)[0]

    def logits(self, hidden: ArrayLike, ctx: nn.Context | None = None) -> NDArray:
        """The head: from some of what `features` gives, `(..., width)`, to `(..., vocabulary)`."""
        if self.config.head != "lm":
            raise ValueError('this model has no head to give logits: load it with head="lm"')
        return self.lm_head(hidden, ctx)

    def get_input_embeddings(self) -> nn.Layer:
        """The layer from token ids to the vectors that `inputs_embeds` takes."""
        table: nn.Layer = self._table()
        return table

    def init_cache(self, batch: int, length: int, dtype: DTypeLike | None = None) -> Cache:
        """An empty cache for each block, for `batch` sequences of up to `length` tokens.

        Each is an `nn.KVCache`, or an `nn.WindowCache` where the block has a sliding window. Its
        `dtype` is that of the embeddings by default. If the model lies on a mesh with an axis
        "model", each device holds only its own heads.
        """
        heads, width = self._cache_heads()
        return empty_caches(self, (batch, heads, length, width), self._windows(), dtype)

    def decode(
        self, input_ids: ArrayLike, positions: ArrayLike, cache: Cache
    ) -> tuple[Rank3, Cache]:
        """The logits for further tokens, and the cache with those tokens in it.

        Args:
            input_ids: `(N, T)`.
            positions: Where each of them stands in its sequence: `(T,)` or `(N, T)`.
            cache: From `init_cache`, or from the last call.
        """
        hidden, cache = self._run(self._embedded(input_ids), None, positions, cache, None)
        return self.logits(hidden), cache

    def chat_ids(
        self, messages: str | Sequence[Mapping[str, Any]], *, reply: bool = True, **options: Any
    ) -> list[int]:
        """The token ids of a conversation, laid out by the model's chat template.

        Args:
            messages: Dicts with a "role" and a "content", or one message from the user.
            reply: Whether to end with the start of the assistant's turn, as a prompt does.
            **options: Further variables of the template, such as `enable_thinking`.
        """
        text = chat.rendered(self._files, messages, reply, options)
        return list(chat.encoded(self._files, text).ids)

    def _packed_features(self, ids: jax.Array, mask: jax.Array, positions: jax.Array) -> NDArray:
        return self.features(ids, mask, positions)

    def _embedded(
        self, ids: ArrayLike | None, vectors: ArrayLike | None = None, limited: bool = False
    ) -> NDArray:
        most = self.max_length if limited else None
        if ids is not None and vectors is None:
            token_count(ids, most)
            x: NDArray = self._table()(ids)
            return x
        if ids is not None or vectors is None:
            raise TypeError("a language model takes either input_ids or inputs_embeds")
        check_rank("inputs_embeds", raw(vectors).shape, (3,))
        token_count(raw(vectors)[..., 0], most)
        return wrap(raw(vectors).astype(self._float_dtype()))

    def _run(
        self, x: NDArray, mask: Any, positions: Any, cache: Cache | None, ctx: nn.Context | None
    ) -> tuple[Rank3, Any]:
        x, blocks, written = self._placed(x, positions, ctx), self._blocks(), []
        for block, own in zip(blocks, cache or [None] * len(blocks), strict=True):
            x, own = block(x, mask, positions, own, ctx=ctx)
            written.append(own)
        return self._last_norm(x), tuple(written)

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        width = self.config.hidden_size
        if self.config.head == "sequence":
            return {"score": nn.Linear(width, self.config.num_labels, False, key=key)}
        return {"lm_head": nn.Linear(width, self.config.vocab_size, False, key=key)}

    def _windows(self) -> Sequence[int | None]:
        return [None] * len(self._blocks())

    def _placed(self, x: NDArray, positions: ArrayLike, ctx: nn.Context | None) -> NDArray:
        """What the first block takes, for these embeddings."""
        return x

    @abc.abstractmethod
    def _table(self) -> Any: ...

    @abc.abstractmethod
    def _blocks(self) -> Sequence[Any]: ...

    @abc.abstractmethod
    def _cache_heads(self) -> tuple[int, int]:
        """The number and the width of the heads of keys."""

    @abc.abstractmethod
    def _last_norm(self, x: NDArray) -> Rank3: ...

    @property
    def predicts_next_token(self) -> bool:
        """Whether a call gives the logits of next tokens, so that `fit` shifts the labels."""
        return bool(self.config.head == "lm")
