"""Convolution: XLA's own, and the choice of a CPU form that avoids its cliffs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import dense, gather, winograd
from jnd._kernels.depthwise import depthwise
from jnd._kernels.platform import by_platform, channels_first, channels_last
from jnd._kernels.window import Window

# Forms that unroll the taps compile slowly past a 7x7 window.
_MAX_TAPS = 49


class Packed(NamedTuple):
    """Weights in the layouts of the CPU forms, made ahead of time."""

    channels_last: jax.Array
    winograd: jax.Array | None


def pack(weight: jax.Array, unit_steps: bool) -> Packed:
    """Pack OI... weights, and for Winograd too if the stride and the dilation may be 1."""
    suits = unit_steps and winograd.suits(weight)
    return Packed(channels_last(weight), winograd.transform_weight(weight) if suits else None)


def conv(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    window: Window,
    groups: int,
    packed: Packed | None = None,
) -> jax.Array:
    """Cross-correlate NC... input with OI... weights, and add a bias."""

    def plain(x: jax.Array, weight: jax.Array, bias: jax.Array | None, _: object) -> jax.Array:
        return plain_conv(x, weight, bias, window, groups)

    def cpu(
        x: jax.Array, weight: jax.Array, bias: jax.Array | None, packed: Packed | None
    ) -> jax.Array:
        x = channels_last(x)
        y = _ungrouped(x, weight, window, packed) if groups == 1 else depthwise(x, weight, window)
        return channels_first(y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim))

    # Not left to `by_platform`: in a branch, XLA runs a convolution's gradients by naive loops.
    if not _has_cpu_form(x, weight, window, groups):
        return plain(x, weight, bias, packed)
    return by_platform(x, weight, bias, packed, cpu=cpu, plain=plain)


def plain_conv(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, window: Window, groups: int
) -> jax.Array:
    """XLA's convolution, which reaches cuDNN or the matrix unit."""
    y = lax.conv_general_dilated(
        x, weight, window.stride, window.padding, None, window.dilation, None, groups
    )
    return y if bias is None else y + jnp.expand_dims(bias, (0, *range(2, y.ndim)))


def conv_transpose(
    x: jax.Array, weight: jax.Array, window: Window, extra: tuple[int, ...], groups: int
) -> jax.Array:
    """The transpose of `conv` in its input, with `extra` more outputs ending each axis."""
    inputs, outputs, *size = weight.shape
    weight = weight.reshape(groups, inputs // groups, outputs, *size).swapaxes(1, 2)
    weight = lax.rev(weight.reshape(groups * outputs, inputs // groups, *size), range(2, x.ndim))
    axes = zip(window.span, window.padding, extra, strict=True)
    padding = [(span - 1 - lo, span - 1 - hi + e) for span, (lo, hi), e in axes]
    return lax.conv_general_dilated(
        x, weight, (1,) * len(size), padding, window.stride, window.dilation, None, groups
    )


def _has_cpu_form(x: jax.Array, weight: jax.Array, window: Window, groups: int) -> bool:
    if any(map(jax.export.is_symbolic_dim, x.shape)) or 0 in (x.size, weight.size):
        return False
    if math.prod(window.size) > _MAX_TAPS or not gather.can_index(x.shape, window):
        return False
    if groups > 1:
        return groups == x.shape[1] and math.prod(window.size) > 1
    out = window.output_shape(x.shape[2:])
    return winograd.wins(len(x), out, weight, window) or dense.wins(len(x), out, weight)


def _ungrouped(x: jax.Array, weight: jax.Array, window: Window, packed: Packed | None) -> jax.Array:
    if winograd.wins(len(x), window.output_shape(x.shape[1:-1]), weight, window):
        transformed = packed.winograd if packed else None
        if transformed is None:
            transformed = winograd.transform_weight(weight)
        return winograd.conv(x, transformed, window)
    if packed:
        return dense.conv(x, packed.channels_last, window)
    return dense.unpacked_conv(x, weight, window)
