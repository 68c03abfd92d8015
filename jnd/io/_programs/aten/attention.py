"""Attention, and the fused ops that torch's transformer layers use in inference."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jnd._core.array import raw
from jnd.io._programs.aten.random import Draw
from jnd.io._programs.aten.table import Kind, aten
from jnd.nn import functional as F

# The kind of mask that covers the keys of each sequence, rather than pairs of positions.
_PADDING = 1


class _Nested(NamedTuple):
    """Sequences of different lengths, kept padded."""

    values: Array
    present: Array


@aten("scaled_dot_product_attention", Kind.RANDOM)
def _attention(
    draw: Draw,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    options["dropout_key"] = draw() if dropout_p else None
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )


@aten("_scaled_dot_product_flash_attention_for_cpu", Kind.RANDOM)
def _flash_attention(
    draw: Draw, q: Array, k: Array, v: Array, *args: Any, attn_mask: Any = None, **options: Any
) -> Any:
    return _attention(draw, q, k, v, attn_mask, *args, **options), None


@aten("_native_multi_head_attention")
def _multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    embed_dim: int,
    num_head: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    proj_bias: Array,
    mask: Array | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    masks: dict[str, Any] = {}
    if mask is not None:
        # The fused op hides whatever is not 0, where the ordinary one adds a float mask.
        hidden = mask != 0
        if mask.ndim == 4:
            shape = (len(query), num_head, query.shape[1], key.shape[1])
            hidden = jnp.broadcast_to(hidden, shape).reshape(-1, *shape[2:])
        masks["key_padding_mask" if mask.ndim == 2 and mask_type == _PADDING else "attn_mask"] = (
            hidden
        )
    output, weights = F.multi_head_attention_forward(
        query.swapaxes(0, 1),
        key.swapaxes(0, 1),
        value.swapaxes(0, 1),
        embed_dim,
        num_head,
        qkv_weight,
        qkv_bias,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=proj_weight,
        out_proj_bias=proj_bias,
        training=False,
        need_weights=need_weights,
        average_attn_weights=average_attn_weights,
        **masks,
    )
    return raw(output).swapaxes(0, 1), weights


@aten("_transformer_encoder_layer_fwd")
def _encoder_layer(src: Any, embed_dim: int, heads: int, *args: Any) -> Any:
    if isinstance(src, _Nested):
        values = _encoder_layer(src.values, embed_dim, heads, *args[:15], ~src.present, _PADDING)
        return _Nested(values, src.present)
    projections, (use_gelu, norm_first, eps) = args[:4], args[4:7]
    norms, linears = (args[7:9], args[9:11]), (args[11:13], args[13:15])
    mask, mask_type = (*args[15:], None, None)[:2]

    def attend(x: Array) -> Any:
        rest: list[Any] = [*projections, mask, False, True, mask_type]
        return _multi_head_attention(x, x, x, embed_dim, heads, *rest)[0]

    def feed_forward(x: Array) -> Any:
        hidden = F.linear(x, *linears[0])
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *linears[1]).data

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            src = src + block(F.layer_norm(src, embed_dim, weight, bias, eps).data)
        else:
            src = F.layer_norm(src + block(src), embed_dim, weight, bias, eps).data
    return src


@aten("_nested_tensor_from_mask")
def _nested_from_mask(t: Array, mask: Array, mask_check: bool = True) -> _Nested:
    return _Nested(t, mask)


@aten("to_padded_tensor")
def _to_padded(self: _Nested, padding: float, output_size: Any = None) -> Array:
    if output_size is None or tuple(output_size) != self.values.shape:
        raise ValueError("a nested tensor can be padded only to the shape that it was made from")
    return jnp.where(self.present[..., None], self.values, padding)
