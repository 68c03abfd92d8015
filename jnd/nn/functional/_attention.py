"""Attention."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, raw, wrap
from jnd._core.bounds import check_probability
from jnd._core.dtypes import is_floating
from jnd._core.op import op
from jnd._kernels.attention import Attention, masked_scores, softmax
from jnd._ops.shaping import broadcast_to
from jnd.nn.functional._arguments import (
    check_min_rank,
    check_shape,
    floating,
    weights,
    widened,
)
from jnd.nn.functional._dropout import dropout
from jnd.nn.functional._linear import linear

_Sequence = Like[Literal[2, 3]]
_Optional = ArrayLike | None


@op(static_argnames="dropout_p")
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: _Optional = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    dropout_key: jax.Array | None = None,
) -> NDArray:
    """`softmax(query @ key.T * scale + mask) @ value`. A query that may see nothing gives zeros.

    Args:
        query: `(..., heads, L, E)`.
        key: `(..., heads, S, E)`.
        value: `(..., heads, S, V)`.
        attn_mask: Broadcasts to `(..., heads, L, S)`. Booleans, of which True may be seen, or
            floats to add to the scores.
        dropout_p: The rate of dropout on the attention weights.
        is_causal: Whether query `i` sees only the keys up to `i`.
        scale: `1 / sqrt(E)` by default.
        enable_gqa: Whether runs of query heads share one key and value head.
        dropout_key: The random key, needed if `dropout_p` is above 0.

    Returns:
        `(..., heads, L, V)`.

    >>> q = k = jnd.zeros((3, 4))  # Equal scores, so each query takes the mean of what it sees.
    >>> v = jnd.array([[2.0], [4.0], [6.0]])
    >>> F.scaled_dot_product_attention(q, k, v, is_causal=True).round().tolist()
    [[2.0], [3.0], [4.0]]
    """
    q = floating("query", query)
    k, v = weights("key", key, q), weights("value", value, q)
    for name, x in {"query": q, "key": k, "value": v}.items():
        check_min_rank(name, x, 3 if enable_gqa else 2)
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "expected query (..., L, E), key (..., S, E) and value (..., S, V), "
            f"got shapes {q.shape}, {k.shape} and {v.shape}"
        )
    if enable_gqa and (q.shape[-3] % k.shape[-3] or q.shape[-3] % v.shape[-3]):
        raise ValueError(f"the heads of key {k.shape} must divide those of query {q.shape}")
    masks = [] if attn_mask is None else [_mask("attn_mask", attn_mask)]
    shape = _scores_shape(q, k, v, masks, enable_gqa)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    check_probability("dropout_p", dropout_p)
    if not dropout_p:
        return wrap(_attended(q, k, v, masks, scale, is_causal, shape)[0])
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    return wrap(_weights(q, k, masks, scale, is_causal, dropout_p, dropout_key)[0] @ v)


@op(static_argnames="dropout_p")
def multi_head_attention_forward(
    query: _Sequence,
    key: _Sequence,
    value: _Sequence,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: _Optional,
    in_proj_bias: _Optional,
    bias_k: _Optional,
    bias_v: _Optional,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: ArrayLike,
    out_proj_bias: _Optional,
    training: bool = True,
    key_padding_mask: _Optional = None,
    need_weights: bool = True,
    attn_mask: _Optional = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: _Optional = None,
    k_proj_weight: _Optional = None,
    v_proj_weight: _Optional = None,
    static_k: _Optional = None,
    static_v: _Optional = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    dropout_key: jax.Array | None = None,
) -> tuple[NDArray, NDArray | None]:
    """What `nn.MultiheadAttention` computes, with its weights as arguments.

    Args:
        query: `(L, N, E)`, or `(L, E)` without a batch.
        key: `(S, N, kdim)`.
        value: `(S, N, vdim)`.
        embed_dim_to_check: `E`.
        num_heads: The number of heads, which divides `E`.
        in_proj_weight: `(3 * E, E)`: the projections of queries, keys and values, in that order.
        in_proj_bias: `(3 * E,)`, or None.
        bias_k: `(1, 1, E)`: a key to append to each sequence, or None.
        bias_v: Its value, or None.
        add_zero_attn: Whether to append a key and a value of zeros too.
        dropout_p: The rate of dropout on the attention weights.
        out_proj_weight: `(E, E)`.
        out_proj_bias: `(E,)`, or None.
        training: Whether dropout is on.
        key_padding_mask: `(N, S)`. True hides a key, and floats are added to the scores.
        need_weights: Whether to return the attention weights.
        attn_mask: `(L, S)` or `(N * heads, L, S)`, with the same meaning.
        use_separate_proj_weight: Whether the next three take the place of `in_proj_weight`.
        q_proj_weight: `(E, E)`.
        k_proj_weight: `(E, kdim)`.
        v_proj_weight: `(E, vdim)`.
        static_k: `(N * heads, S, E / heads)`: keys that are already projected.
        static_v: Likewise for values.
        average_attn_weights: Whether the weights that are returned are the mean over the heads.
        is_causal: Whether query `i` sees only the keys up to `i`. It needs no mask.
        dropout_key: The random key, needed for dropout.

    Returns:
        The output `(L, N, E)`, and the weights `(N, L, S)` or `(N, heads, L, S)`, or None.

    >>> x, w_in, w_out = jnd.ones((5, 2, 8)), jnd.ones((24, 8)), jnd.eye(8)
    >>> y, weights = F.multi_head_attention_forward(
    ...     x, x, x, 8, 4, w_in, None, None, None, False, 0.0, w_out, None
    ... )
    >>> y.shape, weights.shape
    ((5, 2, 8), (2, 5, 5))
    """
    inputs = [floating("query", query), floating("key", key), floating("value", value)]
    unbatched = inputs[0].ndim == 2
    if (
        inputs[1].shape[:-1] != inputs[2].shape[:-1]
        or inputs[0].shape[1:-1] != inputs[1].shape[1:-1]
    ):
        raise ValueError(
            "query, key and value must share a batch size, and key and value a length; with the "
            f"length first their shapes are {[x.shape for x in inputs]}. Is batch_first set right?"
        )
    if inputs[0].shape[-1] != embed_dim_to_check or embed_dim_to_check % num_heads:
        raise ValueError(
            f"query must have embed_dim={embed_dim_to_check} features, which num_heads="
            f"{num_heads} must divide, got shape {inputs[0].shape}"
        )
    matrices: Any = [q_proj_weight, k_proj_weight, v_proj_weight]
    if not use_separate_proj_weight and in_proj_weight is not None:
        matrices = jnp.split(raw(in_proj_weight), 3)
    biases: Any = [None] * 3 if in_proj_bias is None else jnp.split(raw(in_proj_bias), 3)

    def heads(x: jax.Array) -> jax.Array:
        x = x[:, None] if x.ndim == 2 else x
        return x.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads).transpose(1, 2, 0, 3)

    q, k, v = (heads(linear(*each).data) for each in zip(inputs, matrices, biases, strict=True))
    batch, _, queries, width = q.shape
    k = k if static_k is None else raw(static_k).reshape(batch, num_heads, -1, width)
    v = v if static_v is None else raw(static_v).reshape(batch, num_heads, -1, width)
    keys = k.shape[2]

    masks = []
    if attn_mask is not None:
        mask = _mask("attn_mask", attn_mask, hides=True)
        each_head = (batch * num_heads,) if mask.ndim > 2 else ()
        check_shape("attn_mask", mask, (*each_head, queries, keys))
        masks.append(mask.reshape(batch, num_heads, queries, keys) if each_head else mask)
    if key_padding_mask is not None:
        mask = _mask("key_padding_mask", key_padding_mask, hides=True)
        check_shape("key_padding_mask", mask, (keys,) if unbatched else (batch, keys))
        masks.append(mask.reshape(batch, 1, 1, keys))

    appended = []
    if bias_k is not None and bias_v is not None:
        rows = weights("bias_k", bias_k, q), weights("bias_v", bias_v, q)
        appended.append(tuple(heads(row.reshape(1, -1)) for row in rows))
    if add_zero_attn:
        appended.append((jnp.zeros((), q.dtype),) * 2)
    causal = is_causal and attn_mask is None
    if causal and appended:  # Every query sees the keys that are appended.
        causal, masks = False, [*masks, jnp.tri(queries, keys, dtype=bool)]
    for extra in appended:
        k, v = (
            jnp.concatenate([x, broadcast_to(row, (batch, num_heads, 1, width)).data], 2)
            for x, row in zip((k, v), extra, strict=True)
        )
        masks = [
            jnp.pad(m, [(0, 0)] * (m.ndim - 1) + [(0, 1)], constant_values=m.dtype == bool)
            for m in masks
        ]

    rate = dropout_p if training else 0.0
    check_probability("dropout_p", rate)
    scale = max(width, 1) ** -0.5
    if rate or need_weights:
        attention, blind = _weights(q, k, masks, scale, causal, rate, dropout_key)
    if rate:
        y = attention @ v
    else:  # Under `jit`, weights that the caller does not use are never worked out.
        y, blind = _attended(q, k, v, masks, scale, causal, (*q.shape[:3], k.shape[2]))
    if need_weights and masks:  # torch gives NaN for a query that sees nothing, on this path alone.
        y, attention = (jnp.where(blind[..., None], jnp.nan, x) for x in (y, attention))
    y = y.transpose(2, 0, 1, 3).reshape(*inputs[0].shape)
    output = linear(y, out_proj_weight, out_proj_bias)
    if not need_weights:
        return output, None
    attention = attention.mean(1) if average_attn_weights else attention
    return output, wrap(attention[0] if unbatched else attention)


def _mask(name: str, value: ArrayLike, hides: bool = False) -> jax.Array:
    """A float mask as it is, or a boolean one in which True may be seen."""
    mask = raw(value)
    if mask.dtype == bool:
        return ~mask if hides else mask
    if not is_floating(mask.dtype):
        meaning = "hidden" if hides else "seen"
        raise TypeError(
            f"{name} must hold floats, or booleans of which True is {meaning}, got {mask.dtype}"
        )
    return widened(mask)


def _scores_shape(
    q: jax.Array, k: jax.Array, v: jax.Array, masks: list[jax.Array], grouped: bool
) -> tuple[int, ...]:
    """`(..., heads, L, S)`, once the inputs and the masks are known to broadcast to it."""
    leading = [(*x.shape[:-3], q.shape[-3]) if grouped else x.shape[:-2] for x in (q, k, v)]
    try:
        shape = (*jnp.broadcast_shapes(*leading), q.shape[-2], k.shape[-2])
    except ValueError:
        raise ValueError(
            f"the leading axes of query {q.shape}, key {k.shape} and value {v.shape} must "
            "broadcast. For fewer heads of keys than of queries, pass enable_gqa=True"
        ) from None
    for mask in masks:
        if mask.ndim > len(shape) or any(
            m not in (1, n) for m, n in zip(mask.shape[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(f"attn_mask {mask.shape} must broadcast to the scores {shape}")
    return shape


def _attended(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masks: list[jax.Array],
    scale: Any,
    causal: bool,
    shape: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    """The output, without ever holding all the scores, and which queries see nothing."""
    *batch, heads = (1,) * (4 - len(shape)) + shape[:-2]

    def at_rank_4(x: jax.Array, own_heads: int | None = None) -> jax.Array:
        """With one batch axis, and `own_heads` heads. A mask keeps its axes of length 1."""
        x = jax.lax.broadcast_to_rank(x, len(batch) + 3)
        if own_heads is None and (len(batch) == 1 or set(x.shape[:-3]) == {1}):
            return jax.lax.collapse(x, 0, len(batch))
        if own_heads is not None and x.shape[-3] not in (1, own_heads):
            x = jnp.repeat(x, own_heads // x.shape[-3], -3)
        wanted = (*batch, x.shape[-3] if own_heads is None else own_heads, *x.shape[-2:])
        return jax.lax.collapse(jnp.broadcast_to(x, wanted), 0, len(batch))

    shared = k.ndim > 2 and k.shape[-3:-2] == v.shape[-3:-2]
    k, v = (at_rank_4(x, k.shape[-3] if shared else heads) for x in (k, v))
    if len(masks) > 1 and all(m.dtype == bool for m in masks):  # cuDNN takes only such a mask.
        masks = [functools.reduce(jnp.logical_and, map(at_rank_4, masks))]
    elif len(masks) > 1:
        added = (jnp.where(m, 0, -jnp.inf) if m.dtype == bool else m for m in masks)
        masks = [functools.reduce(jnp.add, map(at_rank_4, added))]
    factor = jnp.asarray(scale, jnp.promote_types(q.dtype, jnp.float32))
    y, _, total = Attention(causal)(at_rank_4(q, heads), k, v, factor, *map(at_rank_4, masks))
    return y.reshape(*shape[:-1], y.shape[-1]), total.reshape(shape[:-1]) == 0


def _weights(
    q: jax.Array,
    k: jax.Array,
    masks: list[jax.Array],
    scale: Any,
    causal: bool,
    dropout_p: float,
    dropout_key: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """All the attention weights, after dropout, and which queries see nothing."""
    if causal:
        masks = [*masks, jnp.tri(q.shape[-2], k.shape[-2], dtype=bool)]
    attention, _, total = softmax(masked_scores(q, k, scale, masks))
    attention = attention.astype(q.dtype)
    if dropout_p:
        if dropout_key is None:
            raise ValueError(f"dropout_p={dropout_p} needs a random key: pass dropout_key=")
        attention = dropout(attention, dropout_p, key=dropout_key).data
    return attention, total == 0
