"""Ungrouped convolution on a CPU as patches times filters (im2col), on N...C input."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jnd._kernels.batch import PIECE_BYTES, in_pieces
from jnd._kernels.linear import product, with_backward
from jnd._kernels.platform import channels_last
from jnd._kernels.window import Window

# With fewer channels than this, XLA's convolution is slow and so are copies of single taps.
_WIDE = 16
# Below this many multiply-adds, narrow patches take longer to move than XLA takes in all.
_LITTLE_WORK = 1 << 23
# A sample is never cut into pieces, so this bounds the scratch memory.
_MAX_SAMPLE_BYTES = 256 << 20


def wins(batch: int, out: tuple[int, ...], weight: jax.Array) -> bool:
    """Whether to come here with OI... weights, for an output of these spatial lengths."""
    if math.prod(weight.shape[2:]) == 1:
        return True
    enough = weight.shape[1] >= _WIDE or batch * math.prod(out) * weight.size >= _LITTLE_WORK
    return enough and _sample_bytes(out, weight) <= _MAX_SAMPLE_BYTES


def unpacked_conv(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """`conv` with OI... weights."""
    if len(x) * math.prod(window.output_shape(x.shape[1:-1])) < len(weight):
        # Fewer patches than filters: it is cheaper to put the patches in the filters' order.
        return _patch_product(x, weight, window, taps_last=True)
    return conv(x, channels_last(weight), window)


def _forward(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    size = len(x) * _sample_bytes(window.output_shape(x.shape[1:-1]), weight)
    # Copying wide patches out pays only where they meet many filters.
    filters = 32 if size <= PIECE_BYTES else 128
    copies = x.shape[-1] < _WIDE or math.prod(window.size) == 1 or len(weight) >= filters
    return (_by_patches if copies else _native)(x, weight, window)


# With O...I weights.
conv = jax.custom_jvp(_forward, nondiff_argnums=(2,))


@functools.partial(conv.defjvp, symbolic_zeros=True)
def _conv_jvp(
    window: Window, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, weight), (dx, dweight) = primals, tangents
    y, terms = conv(x, weight, window), []
    if not isinstance(dx, SymbolicZero):
        # The patches' gradient, folded back, or else a convolution of the output's gradient.
        taps = math.prod(window.size)
        if max(window.stride) > 1 or taps == 1 or (taps <= 9 and len(weight) > x.shape[-1]):
            terms.append(_by_patches(dx, weight, window))
        else:
            terms += jax.linear_transpose(lambda g: _input_gradient(g, weight, window), y)(dx)
    if not isinstance(dweight, SymbolicZero):
        terms.append(_by_patches(x, dweight, window))
    return y, functools.reduce(operator.add, terms)


def _sample_bytes(out: tuple[int, ...], weight: jax.Array) -> int:
    return math.prod(out) * math.prod(weight.shape[1:]) * weight.dtype.itemsize


def _patch_product(
    x: jax.Array, weight: jax.Array, window: Window, taps_last: bool = False
) -> jax.Array:
    """Lay each window out as a row, and multiply. The weights are O...I, or else OI...."""
    taps = math.prod(window.size)

    def backward(grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return window.overlap_add(jnp.split(grad, taps, -1), shape)

    patches = with_backward(window.patches, backward)(x)
    rows = patches.reshape(-1, taps, x.shape[-1])
    rows = (rows.mT if taps_last else rows).reshape(len(rows), -1)
    return product(rows, weight.reshape(len(weight), -1)).reshape(*patches.shape[:-1], len(weight))


def _by_patches(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """`_patch_product`, over a few images at a time where the patches would dwarf the rest."""
    most = PIECE_BYTES // _sample_bytes(window.output_shape(x.shape[1:-1]), weight)
    # The loop copies its output once more, which only far larger patches pay for.
    modest = math.prod(window.size) == 1 or math.prod(weight.shape[1:]) <= 3 * len(weight)
    if modest or len(x) <= max(1, 2 * most):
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
    return _forward(grad, flipped, window._replace(padding=padding))
