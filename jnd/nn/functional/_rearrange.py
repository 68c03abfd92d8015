"""Padding, patches and shuffles: ops that only move elements."""

import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax

from jnd._core.array import Like, NDArray, R, raw, wrap
from jnd._core.docstrings import documented
from jnd._core.dtypes import cast_exactly, is_half
from jnd._core.errors import as_int, as_ints, check_choice
from jnd._core.op import op
from jnd._kernels import border
from jnd._kernels.window import Window
from jnd.nn.functional._arguments import Ints, check_min_rank
from jnd.nn.functional._conv import conv_window

_WINDOWS = """
Args:
    kernel_size: The size of a window: one number, or `(kH, kW)`, as for the next three.
    dilation: The step between the elements of a window.
    padding: The zeros around the image, on both sides.
    stride: The step between windows.
"""

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@op(static_argnames="value")
def pad(
    input: Like[R], pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> NDArray[R]:
    """Pad the last axes. A negative width crops.

    Args:
        input: The array.
        pad: `(before, after)` for the last axis, then for the one before it, and so on. This is
            torch's order; `jnd.pad` takes a pair for each axis from the first.
        mode: "constant", "reflect", "replicate" or "circular".
        value: What "constant" fills with; 0 by default.

    Returns:
        The array, longer along those axes by `before + after`.

    >>> F.pad(jnd.array([[1, 2, 3]]), (2, 1), mode="reflect").tolist()
    [[3, 2, 1, 2, 3, 2]]
    """
    x = raw(input)
    check_choice("mode", mode, ("constant", *_NUMPY_MODES))
    if not isinstance(pad, Sequence) or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad must hold two widths for each of up to {x.ndim} axes, got pad={pad}")
    flat = [as_int("each width in pad", width) for width in pad] + [0] * (2 * x.ndim - len(pad))
    widths = list(zip(flat[-2::-2], flat[::-2], strict=True))
    if any(n + lo + hi < 0 for n, (lo, hi) in zip(x.shape, widths, strict=True) if min(lo, hi) < 0):
        raise ValueError(f"pad={pad} crops more than there is of shape {x.shape}")
    if mode == "constant":
        fill = cast_exactly(np.asarray(value or 0), x.dtype, "choose another value")
        return wrap(lax.pad(x, fill, [(lo, hi, 0) for lo, hi in widths]))
    if value:
        raise ValueError(f"value is for mode='constant', got value={value} with mode={mode!r}")

    grow = [(max(lo, 0), max(hi, 0)) for lo, hi in widths]
    crop = [(min(lo, 0), min(hi, 0), 0) for lo, hi in widths]
    zero = jnp.zeros((), x.dtype)
    # torch wraps what is left after cropping, but reflects and replicates the original.
    source = lax.pad(x, zero, crop) if mode == "circular" else x
    for n, both in zip(source.shape, grow, strict=True):
        if any(both) and max(both) > {"reflect": n - 1, "circular": n}.get(mode, n and math.inf):
            raise ValueError(f"pad={pad} is too wide for mode={mode!r} on shape {x.shape}")
    y = border.pad(source, grow, _NUMPY_MODES[mode])
    return wrap(y if mode == "circular" else lax.pad(y, zero, crop))


@documented(_WINDOWS)
@op
def unfold(
    input: Like[Literal[3, 4]],
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> NDArray:
    """Each window of an image as a column, so that a convolution becomes a matrix product.

    Args:
        input: `(N, C, H, W)`, or `(C, H, W)` without a batch.

    Returns:
        `(N, C * kH * kW, windows)`, with the windows in reading order.

    >>> F.unfold(jnd.ones((1, 3, 8, 8)), kernel_size=4, stride=4).shape
    (1, 48, 4)
    """
    x = raw(input)
    window, index = _patches(x.shape[-2:], kernel_size, dilation, padding, stride)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + list(window.padding))
    # XLA scatters slowly unless it moves whole rows, so the planes go last.
    pixels = jnp.moveaxis(x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]), -1, 0)
    patches = jnp.moveaxis(pixels[index], (0, 1), (-2, -1))
    return wrap(patches.reshape(*x.shape[:-3], x.shape[-3] * len(index), index.shape[1]))


@documented(_WINDOWS)
@op
def fold(
    input: Like[Literal[2, 3]],
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> NDArray:
    """The transpose of `unfold`: lay columns out as windows, and add them where they overlap.

    Args:
        input: `(N, C * kH * kW, windows)`, or that without `N`.
        output_size: `(H, W)`.

    Returns:
        `(N, C, H, W)`.

    >>> F.fold(jnd.ones((1, 2, 2)), output_size=(1, 3), kernel_size=(1, 2)).tolist()
    [[[[1.0, 2.0, 1.0]]]]
    """
    x, sizes = raw(input), as_ints("output_size", output_size, 2, 1)
    window, index = _patches(sizes, kernel_size, dilation, padding, stride)
    taps, positions = index.shape
    if x.shape[-2] % taps or x.shape[-1] != positions:
        raise ValueError(
            f"input must have shape (..., C * {taps}, {positions}) for output_size={output_size} "
            f"and kernel_size={kernel_size}, got {x.shape}"
        )
    planes = (*x.shape[:-2], x.shape[-2] // taps)
    (top, _), (left, _) = window.padding
    height, width = sizes[0] + 2 * top, sizes[1] + 2 * left
    y = jnp.zeros((height * width, *planes), jnp.float32 if is_half(x.dtype) else x.dtype)
    y = y.at[index].add(jnp.moveaxis(x.reshape(*planes, taps, positions), (-2, -1), (0, 1)))
    y = jnp.moveaxis(y, 0, -1).reshape(*planes, height, width)
    return wrap(y[..., top : height - top, left : width - left].astype(x.dtype))


@op
def pixel_shuffle(input: Like[R], upscale_factor: int) -> NDArray[R]:
    """Turn channels into a finer grid of pixels, as super-resolution networks do.

    Args:
        input: `(..., C * r * r, H, W)`.
        upscale_factor: `r`.

    Returns:
        `(..., C, H * r, W * r)`.

    >>> F.pixel_shuffle(jnd.arange(4).reshape(4, 1, 1), upscale_factor=2).tolist()
    [[[0, 1], [2, 3]]]
    """
    x, r = raw(input), as_int("upscale_factor", upscale_factor, 1)
    check_min_rank("input", x, 3)
    *batch, channels, height, width = x.shape
    if channels % r**2:
        raise ValueError(f"upscale_factor={r} squared must divide the channels of shape {x.shape}")
    x = jnp.moveaxis(x.reshape(*batch, channels // r**2, r, r, height, width), (-4, -3), (-3, -1))
    return wrap(x.reshape(*batch, channels // r**2, height * r, width * r))


@op
def pixel_unshuffle(input: Like[R], downscale_factor: int) -> NDArray[R]:
    """Turn blocks of pixels into channels: the inverse of `pixel_shuffle`.

    Args:
        input: `(..., C, H * r, W * r)`.
        downscale_factor: `r`.

    Returns:
        `(..., C * r * r, H, W)`.

    >>> F.pixel_unshuffle(jnd.ones((3, 8, 8)), downscale_factor=2).shape
    (12, 4, 4)
    """
    x, r = raw(input), as_int("downscale_factor", downscale_factor, 1)
    check_min_rank("input", x, 3)
    *batch, channels, height, width = x.shape
    if height % r or width % r:
        raise ValueError(f"downscale_factor={r} must divide the last two axes of shape {x.shape}")
    x = jnp.moveaxis(x.reshape(*batch, channels, height // r, r, width // r, r), (-3, -1), (-4, -3))
    return wrap(x.reshape(*batch, channels * r**2, height // r, width // r))


@op
def channel_shuffle(input: Like[R], groups: int) -> NDArray[R]:
    """Interleave groups of channels, as ShuffleNet does after a grouped convolution.

    Args:
        input: `(N, C, ...)`.
        groups: The number of groups, which divides `C`.

    Returns:
        An array of the same shape.

    >>> F.channel_shuffle(jnd.arange(6).reshape(1, 6, 1), groups=2).flatten().tolist()
    [0, 3, 1, 4, 2, 5]
    """
    x = raw(input)
    check_min_rank("input", x, 3)
    if x.shape[1] % as_int("groups", groups, 1):
        raise ValueError(f"groups={groups} must divide the channels of shape {x.shape}")
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return wrap(grouped.swapaxes(1, 2).reshape(x.shape))


def _patches(
    sizes: tuple[int, ...], kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> tuple[Window, npt.NDArray[np.int32]]:
    """The window, and the `(taps, windows)` positions that it reads in a padded, flat plane."""
    kernel = as_ints("kernel_size", kernel_size, 2, 1)
    window = conv_window(kernel, stride, as_ints("padding", padding, 2, 0), dilation)
    rows, columns = window.output_shape(sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"kernel_size={kernel_size} does not fit in a size of {sizes}")
    width = sizes[1] + sum(window.padding[1])
    down, across = np.arange(rows) * window.stride[0], np.arange(columns) * window.stride[1]
    taps = np.array(window.offsets()) @ (width, 1)
    return window, np.add.outer(taps, np.add.outer(down * width, across).ravel()).astype(np.int32)
