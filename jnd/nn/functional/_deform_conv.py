"""Deformable convolution."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jnd._core.array import Like, Rank4, wrap
from jnd._core.errors import as_ints
from jnd._core.op import op
from jnd.nn.functional._arguments import check_shape, floating, shaped_weights, weights, widened


@op
def deform_conv2d(
    input: Like[Literal[4]],
    offset: Like[Literal[4]],
    weight: Like[Literal[4]],
    bias: Like[Literal[1]] | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Like[Literal[4]] | None = None,
) -> Rank4:
    """A convolution whose taps are moved by `offset`, as `torchvision.ops.deform_conv2d`.

    Each tap is sampled bilinearly, with zeros outside the image.

    Args:
        input: `(N, C, H, W)`.
        offset: `(N, 2 * G * kH * kW, H', W')`: a `(dy, dx)` in pixels for each tap. The input's
            channels fall into `G` groups, which each have offsets of their own.
        weight: `(O, C / groups, kH, kW)`.
        bias: `(O,)`.
        stride: The step between windows.
        padding: The zeros on each side.
        dilation: The step between taps.
        mask: `(N, G * kH * kW, H', W')`: a factor for each tap.

    Returns:
        `(N, O, H', W')`, with the sizes that `conv2d` gives.

    >>> x, half_right = jnd.arange(4.0).reshape(1, 1, 1, 4), jnd.array([0.0, 0.5])
    >>> offset = jnd.broadcast_to(half_right.reshape(1, 2, 1, 1), (1, 2, 1, 4))
    >>> F.deform_conv2d(x, offset, jnd.ones((1, 1, 1, 1))).tolist()
    [[[[0.5, 1.5, 2.5, 1.5]]]]
    """
    x, moves = floating("input", input), widened(floating("offset", offset))
    kernels = weights("weight", weight, x)
    (batch, channels, height, width), (outputs, each, *kernel) = x.shape, kernels.shape
    taps = kernel[0] * kernel[1]
    if not each or not channels or channels % each or outputs % (channels // each):
        raise ValueError(f"weight of shape {kernels.shape} does not fit {channels} input channels")
    groups, spare = divmod(moves.shape[1], 2 * taps)
    if spare or not groups or channels % groups:
        raise ValueError(
            f"offset must have 2 * {taps} * G channels, where G divides the input's {channels}, "
            f"got shape {moves.shape}"
        )
    window = as_ints("stride", stride, 2, 1), as_ints("padding", padding, 2, 0)
    settings = zip(x.shape[2:], kernel, *window, as_ints("dilation", dilation, 2, 1), strict=True)
    # Along each axis, where each tap of each window lies before it is moved.
    down, across = (
        np.arange(k)[:, None] * d + np.arange(-p, n + p - d * (k - 1), s)
        for n, k, s, p, d in settings
    )
    size = down.shape[1], across.shape[1]
    if 0 in size:
        raise ValueError(f"the kernel {tuple(kernel)} does not fit in the padded {x.shape[2:]}")
    check_shape("offset", moves, (batch, 2 * groups * taps, *size))
    moves = moves.reshape(batch, groups, 1, *kernel, 2, *size)
    flat = batch, groups, 1, taps * size[0] * size[1]
    ys = (moves[..., 0, :, :] + down[:, None, :, None].astype(moves.dtype)).reshape(flat)
    xs = (moves[..., 1, :, :] + across[:, None, :].astype(moves.dtype)).reshape(flat)

    pixels = widened(x).reshape(batch, groups, channels // groups, height * width)
    top, left = jnp.floor(ys), jnp.floor(xs)
    samples = jnp.zeros((), pixels.dtype)
    for row, row_share in ((top, 1 - (ys - top)), (top + 1, ys - top)):
        for column, share in ((left, 1 - (xs - left)), (left + 1, xs - left)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = jnp.where(inside, row.astype(int) * width + column.astype(int), 0)
            picked = jnp.take_along_axis(pixels, index, 3, mode="clip")
            samples += jnp.where(inside, picked, 0) * (row_share * share)
    if mask is not None:
        samples *= shaped_weights("mask", mask, x, (batch, groups * taps, *size)).reshape(flat)
    count = channels // each
    columns = samples.astype(x.dtype).reshape(batch, count, each * taps, size[0] * size[1])
    y = jnp.einsum("gok,ngkp->ngop", kernels.reshape(count, -1, each * taps), columns)
    y = y.reshape(batch, outputs, *size)
    if bias is not None:
        y += shaped_weights("bias", bias, x, (outputs,))[None, :, None, None]
    return wrap(y)
