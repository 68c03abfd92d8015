"""Multi-head attention."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.bounds import check_probability
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, key_if_training
from jnd.nn._base.layer import Layer
from jnd.nn._layers.linear import Linear


@documented(fresh_weights.ARGUMENTS)
class MultiheadAttention(Layer):
    """Attention in several heads, between learned projections.

    Each head is `softmax(q @ k.T / sqrt(width)) @ v` of its own projections of the inputs. The
    heads are joined, and projected once more.

    Args:
        embed_dim: The width of the queries and of the output, `E`.
        num_heads: The number of heads, which divides `embed_dim`.
        dropout: The rate of dropout on the attention weights.
        bias: Whether the projections have biases.
        add_bias_kv: Whether to append a learned key and value to each sequence.
        add_zero_attn: Whether to append a key and a value of zeros.
        kdim: The width of the keys, if not `embed_dim`.
        vdim: The width of the values, if not `embed_dim`.
        batch_first: Whether the batch is the first axis of inputs and output, not the second.

    Inputs:
        query: `(L, N, E)`, `(N, L, E)` with `batch_first`, or `(L, E)`.
        key: `(S, N, kdim)`, with its axes in the same order.
        value: `(S, N, vdim)`, likewise.
        key_padding_mask: Optional, `(N, S)`. True hides a key, and floats are added to the scores.
        need_weights: Whether to return the attention weights. It is True by default.
        attn_mask: Optional, `(L, S)` or `(N * heads, L, S)`, with the same meaning.
        average_attn_weights: Whether those weights are the mean over the heads, as by default.
        is_causal: Whether query `i` sees only the keys up to `i`. It needs no mask.

    Returns:
        The output, in the shape of the query, and the weights `(N, L, S)` or None.

    >>> layer, x = nn.MultiheadAttention(8, 2, key=jax.random.key(0)), jnd.ones((5, 3, 8))
    >>> y, weights = layer(x, x, x)
    >>> y.shape, weights.shape
    ((5, 3, 8), (3, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        if as_int("embed_dim", embed_dim, 1) % as_int("num_heads", num_heads, 1):
            raise ValueError(f"num_heads={num_heads} must divide embed_dim={embed_dim}")
        check_probability("dropout", dropout)
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.dropout = dropout
        self.add_zero_attn = add_zero_attn
        self.batch_first = batch_first
        keys = iter(fresh_weights.split(key, 6))

        def xavier(rows: int, columns: int) -> NDArray:
            return fresh_weights.uniform(next(keys), (rows, columns), (rows + columns) / 6, dtype)

        widths = [embed_dim if n is None else n for n in (embed_dim, kdim, vdim)]
        packed = len(set(widths)) == 1
        self.in_proj_weight = xavier(3 * embed_dim, embed_dim) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else xavier(embed_dim, n) for n in widths
        )
        self.in_proj_bias = fresh_weights.constant(0, 3 * embed_dim, dtype) if bias else None
        std = 1 / math.sqrt(embed_dim)
        self.bias_k, self.bias_v = (
            fresh_weights.normal(next(keys), (1, 1, embed_dim), std, dtype) if add_bias_kv else None
            for _ in "kv"
        )
        output = Linear(embed_dim, embed_dim, bias=False, key=next(keys), dtype=dtype)
        self.out_proj = output.replace(
            bias=fresh_weights.constant(0, embed_dim, dtype) if bias else None
        )

    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        ctx: Context | None = None,
    ) -> tuple[NDArray, Any]:
        def length_first(x: ArrayLike) -> jax.Array:
            x = raw(x)
            return x.swapaxes(0, 1) if self.batch_first and x.ndim == 3 else x

        dropout_key = key_if_training(ctx, needed=self.dropout > 0)
        output, weights = F.multi_head_attention_forward(
            length_first(query),
            length_first(key),
            length_first(value),
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            self.out_proj.weight,
            self.out_proj.bias,
            training=dropout_key is not None,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            q_proj_weight=self.q_proj_weight,
            k_proj_weight=self.k_proj_weight,
            v_proj_weight=self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            dropout_key=dropout_key,
        )
        return wrap(length_first(output)), weights
