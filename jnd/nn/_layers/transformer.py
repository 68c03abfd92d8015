"""torch's transformer: its encoder and decoder layers, their stacks, and the whole."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, Rank2, raw, wrap
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_choice
from jnd.nn import functional as F
from jnd.nn import init
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, call
from jnd.nn._base.layer import Layer, ModuleList
from jnd.nn._base.parameters import overlay, parameters
from jnd.nn._layers.attention import MultiheadAttention
from jnd.nn._layers.dropout import Dropout
from jnd.nn._layers.linear import Linear
from jnd.nn._layers.norm import LayerNorm

_BLOCK = """
Args:
    d_model: The width of each token.
    nhead: The number of attention heads, which divides `d_model`.
    dim_feedforward: The width inside the feed-forward network.
    dropout: The rate of every dropout, that on the attention weights too.
    activation: "relu", "gelu", a function or a layer.
    layer_norm_eps: What the norms add to the variance.
    batch_first: Whether the batch is the first axis, rather than the second.
    norm_first: Whether a step is `x + f(norm(x))`, rather than `norm(x + f(x))`.
    bias: Whether the linear layers and the norms have biases.
"""

_Mask = ArrayLike | None
_Activation = str | Callable[..., Any]


class _Block(Layer):
    """One or two attentions and a feed-forward network, each with a norm and a shortcut."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: _Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        keys = iter(fresh_weights.split(key, 4))
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, key=next(keys), dtype=dtype
            )
            setattr(self, name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, key=next(keys), dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, key=next(keys), dtype=dtype)
        self.norm_first = norm_first
        for step in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{step}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            setattr(self, f"dropout{step}", Dropout(dropout))
        if not callable(activation):
            check_choice("activation", activation, ("relu", "gelu"))
        self.activation = activation if callable(activation) else getattr(F, activation)

    def _run(self, input: ArrayLike, ctx: Context | None, *attended: tuple[Any, ...]) -> NDArray:
        """Each of `attended` has the memory, or None for `x` itself, and the three masks."""

        def branch(step: int, x: NDArray) -> Any:
            if step == len(attended):
                hidden = call(self.activation, (self.linear1(x, ctx),), {}, ctx)
                return self.linear2(self.dropout(hidden, ctx), ctx)
            memory, mask, padding, causal = attended[step]
            source = x if memory is None else memory
            attention = getattr(self, self._attentions[step])
            return attention(
                x, source, source, padding, False, mask, is_causal=bool(causal), ctx=ctx
            )[0]

        x = wrap(raw(input))
        for step in range(len(attended) + 1):
            norm, drop = (getattr(self, f"{name}{step + 1}") for name in ("norm", "dropout"))
            if self.norm_first:
                x = x + drop(branch(step, norm(x, ctx)), ctx)
            else:
                x = norm(x + drop(branch(step, x), ctx), ctx)
        return x


@documented(_BLOCK, fresh_weights.ARGUMENTS)
class TransformerEncoderLayer(_Block):
    """Self-attention, then a feed-forward network, each with dropout, a shortcut and a norm.

    Input and output are `(S, N, d_model)`, `(N, S, d_model)` with `batch_first`, or `(S, d_model)`.
    `src_mask` is `(S, S)` and `src_key_padding_mask` is `(N, S)`: True hides, and floats are added
    to the scores. `is_causal=True` needs no mask.

    >>> layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, key=jax.random.key(0))
    >>> layer(jnd.ones((3, 5, 8)), is_causal=True).shape
    (3, 5, 8)
    """

    _attentions = ("self_attn",)

    def __call__(
        self,
        src: ArrayLike,
        src_mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        is_causal: bool = False,
        ctx: Context | None = None,
    ) -> NDArray:
        return self._run(src, ctx, (None, src_mask, src_key_padding_mask, is_causal))


@documented(_BLOCK, fresh_weights.ARGUMENTS)
class TransformerDecoderLayer(_Block):
    """Self-attention, attention to an encoder's `memory`, then a feed-forward network.

    `tgt` and the output are `(T, N, d_model)` and `memory` is `(S, N, d_model)`, with `N` first
    under `batch_first`, or absent. `tgt_mask` is `(T, T)`, `memory_mask` is `(T, S)`, and the
    padding masks are `(N, T)` and `(N, S)`: True hides, and floats are added to the scores.
    `tgt_is_causal=True` needs no mask.

    >>> layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True, key=jax.random.key(0))
    >>> layer(jnd.ones((3, 4, 8)), jnd.ones((3, 7, 8)), tgt_is_causal=True).shape
    (3, 4, 8)
    """

    _attentions = ("self_attn", "multihead_attn")

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
        ctx: Context | None = None,
    ) -> NDArray:
        own = (None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = (raw(memory), memory_mask, memory_key_padding_mask, memory_is_causal)
        return self._run(tgt, ctx, own, cross)


class _Stack(Layer):
    def __init__(self, layer: Layer, num_layers: int, norm: Layer | None) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"the first argument must be a layer, got {layer!r:.60}")
        self.num_layers = as_int("num_layers", num_layers, 1)
        self.layers = ModuleList(jax.tree.map(jnp.copy, layer) for _ in range(num_layers))
        self.norm = norm

    def _run(self, x: Any, ctx: Context | None, *args: Any, **kwargs: Any) -> NDArray:
        for layer in self.layers:
            x = call(layer, (x, *args), kwargs, ctx)
        y: NDArray = x if self.norm is None else call(self.norm, (x,), {}, ctx)
        return y


class TransformerEncoder(_Stack):
    """Copies of an encoder layer, applied in turn. As in torch, they start with equal weights.

    Its input, output and masks are those of `TransformerEncoderLayer`, with `mask` for `src_mask`.
    Padded positions get the values that torch gives them in training, and not the zeros of its
    nested-tensor path.

    Args:
        encoder_layer: The layer to copy.
        num_layers: How many copies.
        norm: Applied after the last one.
        enable_nested_tensor: Ignored: it chooses a code path in torch.
        mask_check: Ignored too.

    >>> layer = nn.TransformerEncoderLayer(8, 2, 16, key=jax.random.key(0))
    >>> nn.TransformerEncoder(layer, 2)(jnd.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    def __init__(
        self,
        encoder_layer: Layer,
        num_layers: int,
        norm: Layer | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def __call__(
        self,
        src: ArrayLike,
        mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        is_causal: bool | None = None,
        ctx: Context | None = None,
    ) -> NDArray:
        masks = {"src_mask": mask, "src_key_padding_mask": src_key_padding_mask}
        return self._run(src, ctx, **masks, is_causal=bool(is_causal))


class TransformerDecoder(_Stack):
    """Copies of a decoder layer, applied in turn. As in torch, they start with equal weights.

    Its inputs, output and masks are those of `TransformerDecoderLayer`.

    Args:
        decoder_layer: The layer to copy.
        num_layers: How many copies.
        norm: Applied after the last one.

    >>> layer = nn.TransformerDecoderLayer(8, 2, 16, key=jax.random.key(0))
    >>> nn.TransformerDecoder(layer, 2)(jnd.ones((4, 3, 8)), jnd.ones((7, 3, 8))).shape
    (4, 3, 8)
    """

    def __init__(self, decoder_layer: Layer, num_layers: int, norm: Layer | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        ctx: Context | None = None,
    ) -> NDArray:
        return self._run(
            tgt,
            ctx,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


@documented(_BLOCK, fresh_weights.ARGUMENTS)
class Transformer(Layer):
    """An encoder and a decoder, as in "Attention Is All You Need", without the embeddings.

    `src` is `(S, N, d_model)`, and `tgt` and the output are `(T, N, d_model)`, with `N` first under
    `batch_first`, or absent. The masks are those of `TransformerEncoderLayer` and
    `TransformerDecoderLayer`. Every matrix starts from Xavier's uniform distribution.

    Args:
        num_encoder_layers: The depth of the encoder.
        num_decoder_layers: The depth of the decoder.
        custom_encoder: A layer that is called as `TransformerEncoder` is, to use in its place.
        custom_decoder: Likewise for `TransformerDecoder`.

    >>> model = nn.Transformer(8, 2, 1, 1, 16, key=jax.random.key(0))
    >>> model(jnd.ones((7, 3, 8)), jnd.ones((4, 3, 8)), tgt_is_causal=True).shape
    (4, 3, 8)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: _Activation = F.relu,
        custom_encoder: Layer | None = None,
        custom_decoder: Layer | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        sizes = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps)

        def half(custom: Layer | None, stack: Any, block: Any, depth: int, key: jax.Array) -> Any:
            if custom is None:
                layer = block(*sizes, batch_first, norm_first, bias, key=key, dtype=dtype)
                custom = stack(
                    layer, depth, LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
                )
            return _with_xavier_matrices(custom, jax.random.fold_in(key, 1))

        first, second = fresh_weights.split(key, 2)
        self.encoder = half(
            custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers, first
        )
        self.decoder = half(
            custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers, second
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first

    def __call__(
        self,
        src: ArrayLike,
        tgt: ArrayLike,
        src_mask: _Mask = None,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        ctx: Context | None = None,
    ) -> NDArray:
        encoding = {
            "mask": src_mask,
            "src_key_padding_mask": src_key_padding_mask,
            "is_causal": src_is_causal,
        }
        decoding = {
            "tgt_mask": tgt_mask,
            "memory_mask": memory_mask,
            "tgt_key_padding_mask": tgt_key_padding_mask,
            "memory_key_padding_mask": memory_key_padding_mask,
            "tgt_is_causal": tgt_is_causal,
            "memory_is_causal": memory_is_causal,
        }
        memory = call(self.encoder, (src,), encoding, ctx)
        output: NDArray = call(self.decoder, (tgt, memory), decoding, ctx)
        return output

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: DTypeLike = jnp.float32) -> Rank2:
        """A causal mask of shape `(sz, sz)`: `-inf` above the diagonal, and 0 elsewhere."""
        size = as_int("sz", sz, 0)
        return wrap(jnp.triu(fresh_weights.constant(-jnp.inf, (size, size), dtype).data, 1))


def _with_xavier_matrices(layer: Layer, key: jax.Array) -> Layer:
    old, tree = jax.tree.flatten(parameters(layer))
    new = [
        init.xavier_uniform(key, x.shape, dtype=x.dtype).data if x.ndim > 1 else x
        for x, key in zip(old, fresh_weights.split(key, len(old)), strict=True)
    ]
    return overlay(layer, jax.tree.unflatten(tree, new))
