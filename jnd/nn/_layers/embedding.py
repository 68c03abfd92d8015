"""Embedding tables."""

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, Rank2, wrap
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import check_choice
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer
from jnd.nn.functional._embedding import padding_row

_TABLE = """
The table starts standard normal, with zeros at `padding_idx`.

Args:
    num_embeddings: The number of rows.
    embedding_dim: Their width.
"""


class _Table(Layer):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.num_embeddings = fresh_weights.count("num_embeddings", num_embeddings)
        self.embedding_dim = fresh_weights.count("embedding_dim", embedding_dim)
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.max_norm = max_norm
        self.norm_type = norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        table = fresh_weights.normal(
            fresh_weights.split(key, 1)[0], (num_embeddings, embedding_dim), 1, dtype
        )
        self.weight = table if padding_idx is None else wrap(table.data.at[padding_idx].set(0))

    def _tables(self) -> list[tuple[str, ...]]:
        return [("weight",)]


@documented(_TABLE, fresh_weights.ARGUMENTS, like=F.embedding)
class Embedding(_Table):
    """This is `F.embedding` with the table as its parameter `weight`.

    Inputs:
        input: Indices, of any shape.

    >>> nn.Embedding(100, 8, key=jax.random.key(0))(jnd.array([[4, 99, 0]])).shape
    (1, 3, 8)
    """

    def __call__(self, indices: ArrayLike, ctx: Context | None = None) -> NDArray:
        settings = (self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)
        return F.embedding(indices, self.weight, *settings)


@documented(_TABLE, fresh_weights.ARGUMENTS, like=F.embedding_bag)
class EmbeddingBag(_Table):
    """This is `F.embedding_bag` with the table as its parameter `weight`.

    Inputs:
        input: Indices: `(bags, length)`, or with `offsets` all the bags end to end.
        offsets: Optional, `(bags,)`: where each bag starts.
        per_sample_weights: Optional, for "sum": a factor for each index.

    >>> nn.EmbeddingBag(100, 8, key=jax.random.key(0))(jnd.array([[4, 99, 0]])).shape
    (1, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_choice("mode", mode, ("sum", "mean", "max"))
        settings = (padding_idx, max_norm, norm_type, scale_grad_by_freq)
        super().__init__(num_embeddings, embedding_dim, *settings, key=key, dtype=dtype)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def __call__(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
        ctx: Context | None = None,
    ) -> Rank2:
        return F.embedding_bag(
            indices,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
