"""What the models that predict the next token have in common."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, Rank3
from jnd._core.dtypes import DType, DTypeLike, as_dtype
from jnd._kernels.cudnn_attention import HEADS_AXIS
from jnd.models._configured import TextModel, token_count

Cache = tuple[nn.KVCache, ...]


class LanguageModel(TextModel):
    """A model from token ids `(N, T)` to the logits of each next token, `(N, T, vocabulary)`.

    `GPT2` and `Llama` are of this kind. The call is `model(ids, attention_mask, position_ids)`, of
    which the last two are optional and `(N, T)`. The mask has 1 for a token and 0 for padding, and
    the positions count from 0 by default. With `head="none"` the result is that of `features`.
    """

    lm_head: nn.Linear

    @property
    def max_length(self) -> int | None:
        """The most tokens in a sequence, or None if the model has no table of positions."""
        return None

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        ctx: nn.Context | None = None,
    ) -> Rank3:
        hidden = self.features(input_ids, attention_mask, position_ids, ctx)
        return hidden if self.config.head == "none" else self.lm_head(hidden, ctx)

    def features(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        ctx: nn.Context | None = None,
    ) -> Rank3:
        """The last hidden state, `(N, T, width)`, for the arguments of a call."""
        return self._run(input_ids, attention_mask, position_ids, None, ctx)[0]

    def init_cache(self, batch: int, length: int, dtype: DTypeLike | None = None) -> Cache:
        """An empty `nn.KVCache` for each block, for `batch` sequences of up to `length` tokens.

        Its `dtype` is that of the embeddings by default. If the model lies on a mesh with an axis
        "model", each device holds only its own heads.
        """
        heads, width = self._cache_heads()
        table = jax.tree.leaves(self._body)[0]
        floats = table.dtype if dtype is None else as_dtype(dtype)
        make = _cache_maker((batch, heads, length, width), floats, _by_heads(table, heads))
        return tuple(make() for _ in self._blocks())

    def decode(
        self, input_ids: ArrayLike, positions: ArrayLike, cache: Cache
    ) -> tuple[Rank3, Cache]:
        """The logits for further tokens, and the cache with those tokens in it.

        Args:
            input_ids: `(N, T)`.
            positions: Where each of them stands in its sequence: `(T,)` or `(N, T)`.
            cache: From `init_cache`, or from the last call.
        """
        if self.config.head == "none":
            raise ValueError('this model has no head to give logits: load it with head="lm"')
        hidden, cache = self._run(input_ids, None, positions, cache, None)
        return self.lm_head(hidden), cache

    def chat_ids(
        self, messages: str | Sequence[Mapping[str, Any]], *, reply: bool = True, **options: Any
    ) -> list[int]:
        """The token ids of a conversation, laid out by the model's chat template.

        Args:
            messages: Dicts with a "role" and a "content", or one message from the user.
            reply: Whether to end with the start of the assistant's turn, as a prompt does.
            **options: Further variables of the template, such as `enable_thinking`.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        text = self._files.chat_text(messages, {"add_generation_prompt": reply} | options)
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def _run(
        self, ids: ArrayLike, mask: Any, positions: Any, cache: Cache | None, ctx: nn.Context | None
    ) -> tuple[Rank3, Any]:
        tokens = token_count(ids, self.max_length if positions is None else None)
        positions = jnp.arange(tokens)[None] if positions is None else positions
        x, written = self._embed(ids, positions, ctx), []
        blocks = self._blocks()
        for block, own in zip(blocks, cache or [None] * len(blocks), strict=True):
            x, own = block(x, mask, positions, own, ctx=ctx)
            written.append(own)
        return self._last_norm(x), tuple(written)

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        width = self.config.hidden_size
        return {"lm_head": nn.Linear(width, self.config.vocab_size, False, key=key)}

    @abc.abstractmethod
    def _embed(self, ids: ArrayLike, positions: ArrayLike, ctx: nn.Context | None) -> NDArray: ...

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


def _by_heads(weight: Any, heads: int) -> NamedSharding | None:
    """The sharding of a cache on the mesh of `weight`, if that can split this many heads."""
    mesh = getattr(getattr(weight, "sharding", None), "mesh", None)
    if not isinstance(mesh, Mesh) or HEADS_AXIS not in mesh.shape or heads % mesh.shape[HEADS_AXIS]:
        return None
    return NamedSharding(mesh, PartitionSpec(None, HEADS_AXIS))


@functools.lru_cache(maxsize=16)
def _cache_maker(
    shape: tuple[int, ...], dtype: DType, sharding: NamedSharding | None
) -> Callable[[], nn.KVCache]:
    make = functools.partial(nn.KVCache, *shape, dtype=dtype)
    return make if sharding is None else jax.jit(make, out_shardings=sharding)
