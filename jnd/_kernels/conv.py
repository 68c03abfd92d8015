"""Convolution: XLA's own, and the CPU forms that avoid its cliffs."""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jnd._kernels import winograd
from jnd._kernels.batch import in_pieces
from jnd._kernels.linear import product, transposed, with_backward
from jnd._kernels.platform import by_platform, channels_first, channels_last
from jnd._kernels.window import Window

# Forms that unroll the taps compile slowly past a 7x7 window.
_MAX_TAPS = 49
# With fewer channels than this, copies of single taps vectorise badly.
_WIDE = 16
# Below this many multiply-adds, narrow patches take longer to move than XLA takes in all.
_LITTLE_WORK = 1 << 23
# Patches for one piece of the batch should stay in cache, and below glibc's mmap threshold.
_PIECE_BYTES = 8 << 20


class Packed(NamedTuple):
    """Weights in the layouts of the CPU forms, made ahead of time."""

    channels_last: jax.Array
    winograd: jax.Array | None


def pack(weight: jax.Array, unit_steps: bool) -> Packed:
    """Pack OI... weights, and for Winograd too if the stride and the dilation may be 1."""
    suits = unit_steps and _suits_winograd(weight)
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
        y = _dense(x, weight, window, packed) if groups == 1 else _depthwise(x, weight, window)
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
    taps = math.prod(window.size)
    if (
        any(map(jax.export.is_symbolic_dim, x.shape))
        or taps > _MAX_TAPS
        or 0 in (x.size, weight.size)
    ):
        return False
    if groups > 1:
        return groups == x.shape[1]
    work = len(x) * math.prod(window.output_shape(x.shape[2:])) * weight.size
    return taps == 1 or x.shape[1] >= _WIDE or work >= _LITTLE_WORK


def _depthwise(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    dtype, outputs = x.dtype, len(weight)
    # Half precision would round after every tap.
    wide = jnp.promote_types(dtype, jnp.float32)
    x = jnp.repeat(x, outputs // x.shape[-1], axis=-1).astype(wide)
    # Fused into the loop, the transpose would make each load of the weights a gather.
    rows = transposed(weight.reshape(outputs, -1).astype(wide))
    rows = rows.reshape(-1, *(1,) * (x.ndim - 1), outputs)
    taps = with_backward(window.taps, window.overlap_add)(x)
    total: jax.Array = functools.reduce(operator.add, map(operator.mul, taps, rows))
    return total.astype(dtype)


def _dense(x: jax.Array, weight: jax.Array, window: Window, packed: Packed | None) -> jax.Array:
    if _winograd_wins(x, weight, window):
        transformed = packed.winograd if packed else None
        if transformed is None:
            transformed = winograd.transform_weight(weight)
        return winograd.conv(x, transformed, window)
    taps = math.prod(window.size)
    rows = len(x) * math.prod(window.output_shape(x.shape[1:-1]))
    # Copying the patches out pays where they are wide, stay in cache, and meet many filters.
    wide = x.shape[-1] >= _WIDE and len(weight) >= 32 and taps <= 9
    copies = taps == 1 or (wide and rows * taps * x.shape[-1] * x.dtype.itemsize <= _PIECE_BYTES)
    if copies and packed is None and rows < len(weight):
        # Fewer patches than filters: it is cheaper to put the patches in the filters' order.
        return _patch_product(x, weight, window, taps_last=True)
    weight = packed.channels_last if packed else channels_last(weight)
    return (_patch_product if copies else _direct)(x, weight, window)


def _suits_winograd(weight: jax.Array) -> bool:
    # Its rounding error is too much for half precision, and whoever uses float64 wants none.
    return (
        weight.shape[2:] == (3, 3) and weight.dtype == "float32" and min(weight.shape[:2]) >= _WIDE
    )


def _winograd_wins(x: jax.Array, weight: jax.Array, window: Window) -> bool:
    if not _suits_winograd(weight) or max(*window.stride, *window.dilation) > 1:
        return False
    tiles = math.prod(winograd.tiles(x, window))
    mostly_filled = 2 * math.prod(window.output_shape(x.shape[1:3])) >= 16 * tiles
    # Its weights are four times as large, which only enough tiles pay for.
    return mostly_filled and len(x) * tiles >= 32


def _patch_product(
    x: jax.Array, weight: jax.Array, window: Window, taps_last: bool = False
) -> jax.Array:
    """Lay each window out as a row, and multiply: im2col. The weights are O...I, or else OI...."""
    taps = with_backward(window.taps, window.overlap_add)(x)
    patches = jnp.stack(taps, -1) if taps_last else jnp.concatenate(taps, -1)
    filters = weight.reshape(len(weight), -1)
    rows = product(patches.reshape(-1, filters.shape[1]), filters)
    return rows.reshape(*taps[0].shape[:-1], len(weight))


def _by_patches(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """`_patch_product` over a few images at a time, so that no large temporary exists."""
    positions = math.prod(window.output_shape(x.shape[1:-1]))
    most = _PIECE_BYTES // (positions * math.prod(weight.shape[1:]) * x.dtype.itemsize)
    if len(x) <= most:
        return _patch_product(x, weight, window)
    # The backward pass builds the patches again rather than keeping them all.
    piece = jax.checkpoint(lambda x: _patch_product(x, weight, window), prevent_cse=False)
    return in_pieces(piece, x, most=most)


def _native(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """XLA's convolution in its own layout, the only one that is fast in a loop or a branch."""
    spatial = "DHW"[-len(window.size) :]
    layouts = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return lax.conv_general_dilated(
        x,
        jnp.moveaxis(weight, 0, -1),
        window.stride,
        window.padding,
        None,
        window.dilation,
        layouts,
    )


def _input_gradient(grad: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """For a stride of 1, another convolution."""
    flipped = lax.rev(weight.swapaxes(0, -1), range(1, weight.ndim - 1))
    axes = zip(window.span, window.padding, strict=True)
    padding = tuple((span - 1 - lo, span - 1 - hi) for span, (lo, hi) in axes)
    return _native(grad, flipped, window._replace(padding=padding))


# XLA's convolution going forward, with gradients that are faster than its own.
_direct = jax.custom_jvp(_native, nondiff_argnums=(2,))


@functools.partial(_direct.defjvp, symbolic_zeros=True)
def _direct_jvp(
    window: Window, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, weight), (dx, dweight) = primals, tangents
    y, terms = _direct(x, weight, window), []
    if not isinstance(dx, SymbolicZero):
        if max(window.stride) > 1 or math.prod(window.size) <= 9:
            terms.append(_by_patches(dx, weight, window))
        else:
            terms += jax.linear_transpose(lambda g: _input_gradient(g, weight, window), y)(dx)
    if not isinstance(dweight, SymbolicZero):
        terms.append(_by_patches(x, dweight, window))
    return y, functools.reduce(operator.add, terms)
