"""Ungrouped convolution on a CPU as patches times filters (im2col), on N...C input."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jnd._kernels import gather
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
    outputs, inputs, taps = *weight.shape[:2], math.prod(weight.shape[2:])
    if taps == 1:
        pays = outputs >= _WIDE
    elif _sample_bytes(out, weight) > _MAX_SAMPLE_BYTES:
        return False
    else:  # Large patches of few channels beat only what XLA does with few filters too.
        pays = taps <= 9 or _is_modest(weight) or (inputs < 8 and outputs <= _WIDE)
    return inputs >= _WIDE or (pays and batch * math.prod(out) * weight.size >= _LITTLE_WORK)


def unpacked_conv(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """`conv` with OI... weights."""
    if 2 * len(x) * math.prod(window.output_shape(x.shape[1:-1])) > len(weight):
        return conv(x, channels_last(weight), window)
    # Far fewer patches than filters: it is cheaper to put the patches in the filters' order.
    patches = jnp.stack(with_backward(window.taps, window.overlap_add)(x), -1)
    return _times_filters(patches.reshape(*patches.shape[:-2], -1), weight)


def _forward(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    out = window.output_shape(x.shape[1:-1])
    rows = len(x) * math.prod(out)
    # Copying wide patches out pays only where they meet many filters, in a job of some size.
    filters = 32 if len(x) * _sample_bytes(out, weight) <= PIECE_BYTES else 128
    pays = len(weight) >= filters and (rows * weight.size >= 2 * _LITTLE_WORK or rows < len(weight))
    copies = pays or x.shape[-1] < _WIDE or math.prod(window.size) == 1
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


def _is_modest(weight: jax.Array) -> bool:
    """Whether the patches are at most a few times as large as the output."""
    return math.prod(weight.shape[1:]) <= 3 * len(weight)


def _times_filters(patches: jax.Array, weight: jax.Array) -> jax.Array:
    rows = product(patches.reshape(-1, patches.shape[-1]), weight.reshape(len(weight), -1))
    return rows.reshape(*patches.shape[:-1], len(weight))


def _patch_product(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    def backward(grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return window.overlap_add(jnp.split(grad, math.prod(window.size), -1), shape)

    return _times_filters(with_backward(lambda x: gather.patches(x, window), backward)(x), weight)


def _by_patches(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """`_patch_product`, over a few images at a time where the patches would dwarf the rest."""
    most = PIECE_BYTES // _sample_bytes(window.output_shape(x.shape[1:-1]), weight)
    # The loop copies its output once more, which only far larger patches pay for.
    if math.prod(window.size) == 1 or _is_modest(weight) or len(x) <= max(1, 2 * most):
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
