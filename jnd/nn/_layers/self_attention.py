"""Self-attention as today's language models have it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, NDArray, raw
from jnd._core.bounds import check_probability
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_rank
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, key_if_training
from jnd.nn._base.layer import Layer
from jnd.nn._layers.kv_cache import KVCache, WindowCache, biased, present, visible
from jnd.nn._layers.linear import Linear
from jnd.nn._layers.norm import RMSNorm
from jnd.nn._layers.rotary import RotaryEmbedding
from jnd.nn.functional._arguments import integers


class GroupedQueryAttention(Layer):
    """Self-attention in which groups of query heads share a head of keys and values.

    It computes `o_proj(softmax(q @ k.T * scale) @ v)`, where `q`, `k` and `v` are the heads of
    `q_proj(x)`, `k_proj(x)` and `v_proj(x)`. These are the names of transformers' Llama.

    The call is `y, cache = layer(x, mask=None, positions=None, cache=None)`:

    - `x` and `y` are `(N, T, embed_dim)`.
    - `mask` has 1 for a token and 0 for padding: `(N, T)`, or with a cache `(N, its length)`.
      Without a cache it may also be booleans `(N, 1, T, T)`, True where a query sees a key.
    - `positions` are `(T,)` or `(N, T)`, for `rotary` and the cache. They count from 0 by default.
    - `cache` comes from `init_cache`, and the one returned holds `x` too. Without one it is None.
    - `bias=` is added to the scores, and broadcasts to `(N, heads, T, keys)`.
    - `memory=`, `(N, S, embed_dim)`, gives the keys and values in place of `x`: cross-attention.
      `mask` is then `(N, S)`, and the layer must be neither causal nor rotary.

    Args:
        embed_dim: The width of the input and the output.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads, which divides `num_heads`. By default they
            are equal, which is plain multi-head attention.
        head_dim: The width of a head: `embed_dim / num_heads` by default.
        causal: Whether a token sees only itself and earlier ones.
        window: With `causal`, how many of the latest tokens each one sees, itself included.
        rotary: Turns the queries and the keys by their positions.
        qk_norm_eps: If given, each head of queries and keys goes through an `RMSNorm` with this
            eps.
        bias: Whether the projections have biases.
        out_bias: Whether `o_proj` has one, if that differs from `bias`.
        scale: Multiplies the scores: `1 / sqrt(head_dim)` by default.
        dropout: The rate of dropout on the attention weights, in training without a cache.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> key = jax.random.key(0)
    >>> layer = nn.GroupedQueryAttention(16, 4, 2, rotary=nn.RotaryEmbedding(4), key=key)
    >>> y, cache = layer(jnd.ones((1, 5, 16)), cache=layer.init_cache(1, 32))
    >>> y, cache = layer(jnd.ones((1, 1, 16)), positions=jnd.array([5]), cache=cache)
    >>> y.shape, cache.keys.shape
    ((1, 1, 16), (1, 2, 32, 4))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        causal: bool = True,
        window: int | None = None,
        rotary: RotaryEmbedding | None = None,
        qk_norm_eps: float | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        groups = num_heads if num_kv_heads is None else num_kv_heads
        if as_int("num_heads", num_heads, 1) % as_int("num_kv_heads", groups, 1):
            raise ValueError(f"num_kv_heads={groups} must divide num_heads={num_heads}")
        width = head_width(embed_dim, num_heads) if head_dim is None else head_dim
        if window is not None and as_int("window", window, 1) and not causal:
            raise ValueError("window= looks back from each token, so it needs causal=True")
        check_probability("dropout", dropout)
        self.num_heads, self.num_kv_heads = num_heads, groups
        self.head_dim = as_int("head_dim", width, 1)
        self.causal, self.window, self.scale, self.dropout = causal, window, scale, dropout
        *keys, last = fresh_weights.split(key, 4)
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(embed_dim, heads * width, bias, key=key, dtype=dtype)
            for heads, key in zip((num_heads, groups, groups), keys, strict=True)
        )
        out_bias = bias if out_bias is None else out_bias
        self.o_proj = Linear(num_heads * width, embed_dim, out_bias, key=last, dtype=dtype)
        self.q_norm, self.k_norm = (
            None if qk_norm_eps is None else RMSNorm(width, qk_norm_eps, dtype=dtype) for _ in "qk"
        )
        self.rotary = rotary

    def init_cache(self, batch: int, length: int, dtype: DTypeLike | None = None) -> Any:
        """An empty cache for `batch` sequences of up to `length` tokens.

        It is a `KVCache`, or with a `window` a `WindowCache`. Its `dtype` is that of the weights by
        default.
        """
        dtype = self.k_proj.weight.dtype if dtype is None else dtype
        return new_cache((batch, self.num_kv_heads, length, self.head_dim), self.window, dtype)

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        cache: KVCache | WindowCache | None = None,
        ctx: Context | None = None,
        *,
        bias: ArrayLike | None = None,
        memory: ArrayLike | None = None,
    ) -> tuple[NDArray, Any]:
        check_rank("input", raw(x).shape, (3,))
        if memory is not None:
            check_rank("memory", raw(memory).shape, (3,))
            if self.causal or self.rotary is not None or len(raw(memory)) != len(raw(x)):
                raise ValueError(
                    "memory= needs as many rows as the input, and a layer with causal=False and "
                    "no rotary"
                )
        source = x if memory is None else memory
        q, k, v = (
            split_heads(project(each, ctx), self.head_dim)
            for project, each in ((self.q_proj, x), (self.k_proj, source), (self.v_proj, source))
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary is not None:
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        settings = (self.causal, self.window, self.scale, self.dropout)
        y, cache = attend(q, k, v, mask, positions, cache, *settings, bias=bias, ctx=ctx)
        return self.o_proj(y, ctx), cache


def new_cache(shape: tuple[int, int, int, int], window: int | None, dtype: DTypeLike) -> Any:
    """An empty cache for keys `(N, heads, length, E)`, which holds only a `window` of them."""
    return (
        KVCache(*shape, dtype=dtype) if window is None else WindowCache(*shape, window, dtype=dtype)
    )


def head_width(embed_dim: int, num_heads: int) -> int:
    """The width of each of `num_heads` equal heads."""
    if as_int("embed_dim", embed_dim, 1) % as_int("the number of heads", num_heads, 1):
        raise ValueError(f"the {num_heads} attention heads must divide the width, {embed_dim}")
    return embed_dim // num_heads


def split_heads(x: NDArray, head_dim: int) -> NDArray:
    """From `(N, T, heads * head_dim)` to `(N, heads, T, head_dim)`."""
    return x.reshape(*x.shape[:2], x.shape[2] // head_dim, head_dim).permute(0, 2, 1, 3)


def within_texts(positions: ArrayLike, mask: ArrayLike | None, shape: Sequence[int]) -> jax.Array:
    """The `(N, 1, T, T)` mask of rows in which a text begins wherever the positions start again."""
    at, (batch, tokens) = integers("position_ids", positions), shape
    if at.shape not in ((tokens,), (1, tokens), (batch, tokens)):
        raise ValueError(f"position_ids must have shape {(batch, tokens)}, got {at.shape}")
    at = jnp.broadcast_to(at, (batch, tokens))
    real = jnp.broadcast_to(present(mask, at.shape), (batch, 1, 1, tokens))[:, 0, 0]
    # Padding may have any position, so each token is compared with the last real one before it.
    latest = lax.cummax(jnp.where(real, jnp.arange(tokens), -1), 1)
    before = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    begins = real & (before >= 0) & (at <= jnp.take_along_axis(at, before.clip(0), 1))
    text = jnp.cumsum(begins, 1)
    return ((text[:, :, None] == text[:, None]) & real[:, None])[:, None]


def attend(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    mask: ArrayLike | None,
    positions: ArrayLike | None = None,
    cache: KVCache | WindowCache | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    *,
    bias: ArrayLike | None = None,
    ctx: Context | None,
) -> tuple[NDArray, Any]:
    """`GroupedQueryAttention` between its projections. The result has its heads joined.

    In cross-attention, runs of rows of queries may share a row of keys, as beams do.
    """
    batch, heads, tokens, width = q.shape
    if cache is not None:
        if not causal:
            raise ValueError("a cache needs causal=True: earlier tokens cannot see later ones")
        at = jnp.arange(tokens) if positions is None else positions
        if isinstance(cache, KVCache):
            cache = cache.write(k, v, at)
            y = cache.attend(q, at, window=window, scale=scale, mask=mask, bias=bias)
        elif bias is None and window == cache.window:
            y, cache = cache.step(q, k, v, at, scale=scale, mask=mask)
        else:
            raise ValueError("for bias=, or another window than its own, use an nn.KVCache")
    else:
        rows, seen = k.shape[0], None if mask is None else raw(mask)
        if seen is not None and (seen.dtype != bool or seen.shape != (rows, 1, tokens, k.shape[2])):
            seen = present(seen, (rows, k.shape[2]))
        if window is not None and not (isinstance(tokens, int) and tokens <= window):
            near = visible(jnp.arange(tokens)[None], tokens, window)
            seen = near if seen is None else seen & near
        if rows != batch:
            q = q.permute(0, 2, 1, 3).reshape(rows, -1, heads, width).permute(0, 2, 1, 3)
        key = key_if_training(ctx, needed=dropout > 0)
        rate, is_grouped = 0.0 if key is None else dropout, k.shape[1] != heads
        y = F.scaled_dot_product_attention(
            q, k, v, biased(seen, bias), rate, causal, scale, is_grouped, dropout_key=key
        )
    return y.permute(0, 2, 1, 3).reshape(batch, tokens, heads * width), cache
