"""Convolution: XLA's own, and the CPU forms that avoid its cliffs."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jnd._kernels.batch import in_pieces
from jnd._kernels.platform import by_platform, channels_first, channels_last
from jnd._kernels.window import Window

# A form takes N...C input and ...IO weights.
Form = Callable[[jax.Array, jax.Array, Window], jax.Array]

# Forms that unroll the taps compile slowly past a 7x7 window.
_MAX_TAPS = 49
# Patches for one piece of the batch should stay in cache, and below glibc's mmap threshold.
_PIECE_BYTES = 3 << 20


def conv(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, window: Window, groups: int
) -> jax.Array:
    """Cross-correlate NC... input with OI... weights, and add a bias."""
    plain = functools.partial(plain_conv, window=window, groups=groups)

    def cpu(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        form = _cpu_form(x, weight, window, groups)
        if form is None:
            return plain(x, weight, bias)
        y = form(channels_last(x), lax.transpose(weight, (*range(2, weight.ndim), 1, 0)), window)
        return channels_first(y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim))

    return by_platform(x, weight, bias, cpu=cpu, plain=plain)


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


def _cpu_form(x: jax.Array, weight: jax.Array, window: Window, groups: int) -> Form | None:
    taps = math.prod(window.size)
    if taps > _MAX_TAPS or 0 in x.shape or 0 in weight.shape:
        return None
    if groups == 1:
        return _pointwise if taps == 1 else _dense
    return _depthwise if groups == x.shape[1] else None


def _pointwise(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    return _patch_product(x, weight, window)


def _depthwise(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    dtype, outputs = x.dtype, weight.shape[-1]
    # Half precision would round after every tap.
    wide = jnp.promote_types(dtype, jnp.float32)
    x = jnp.repeat(x, outputs // x.shape[-1], axis=-1).astype(wide)
    rows = weight.reshape(-1, *(1,) * (x.ndim - 1), outputs).astype(wide)
    products = [tap * rows[i] for i, tap in enumerate(window.taps(x))]
    total: jax.Array = functools.reduce(operator.add, products)
    return total.astype(dtype)


def _direct(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    spatial = "DHW"[-len(window.size) :]
    layouts = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return lax.conv_general_dilated(
        x, weight, window.stride, window.padding, None, window.dilation, layouts
    )


def _patch_product(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """Lay each window out as a row, and multiply: im2col."""
    patches = jnp.concatenate(window.taps(x), axis=-1)
    rows = patches.reshape(-1, patches.shape[-1]) @ weight.reshape(-1, weight.shape[-1])
    return rows.reshape(*patches.shape[:-1], weight.shape[-1])


def _by_patches(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """`_patch_product` over a few images at a time, so that no large temporary exists."""
    positions = math.prod(window.output_shape(x.shape[1:-1]))
    image_bytes = positions * math.prod(weight.shape[:-1]) * x.dtype.itemsize
    # The backward pass builds the patches again rather than keeping them all.
    product = jax.checkpoint(lambda x: _patch_product(x, weight, window), prevent_cse=False)
    return in_pieces(product, x, most=_PIECE_BYTES // image_bytes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _dense(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    return (_direct if x.shape[-1] < 8 else _by_patches)(x, weight, window)


@functools.partial(_dense.defjvp, symbolic_zeros=True)
def _dense_jvp(
    window: Window, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, weight), (dx, dweight) = primals, tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(_direct(dx, weight, window))
    if not isinstance(dweight, SymbolicZero):
        # XLA's weight gradient is several times slower than the transpose of this.
        terms.append(_by_patches(x, dweight, window))
    return _dense(x, weight, window), functools.reduce(operator.add, terms)
