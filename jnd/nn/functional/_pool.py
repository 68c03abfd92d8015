"""Pooling over windows of a fixed size."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, raw, wrap
from jnd._core.docstrings import documented
from jnd._core.errors import as_ints
from jnd._core.op import op
from jnd._kernels import pool as kernels
from jnd._kernels.window import Window
from jnd._ops.numerics import root
from jnd.nn.functional._arguments import (
    Ints,
    R1d,
    R2d,
    R3d,
    as_given,
    batched,
    floating,
    numpy_for,
    widened,
)

_WINDOWS = """
Each channel is pooled on its own. A size or a step is one number for all spatial axes, or a tuple
with one for each.

Args:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.
    kernel_size: The size of a window.
    stride: The step between windows. By default it is their size, so they do not overlap.
    padding: How much is added on both sides: at most half a window.
    ceil_mode: Whether to keep a last window that hangs over the end.

Returns:
    `(N, C, <out>)`. An axis of length `n` gets the length
    `(n + 2 * padding - k) // stride + 1`, for a window that spans `k` elements.
"""
_MAX = """
Padding is never the largest, and NaN always is. Among equal elements the first gets the gradient.

Args:
    dilation: The step between the elements of a window.
    return_indices: Whether to return `(values, indices)`. An index is a position in the channel
        once it is flattened, as `max_unpool<n>d` takes them.

>>> F.max_pool<n>d(jnd.ones((2, 3, <8>)), kernel_size=2).shape
(2, 3, <4>)
"""
_MEAN = """
Args:
    count_include_pad: Whether the padding counts as zeros. What `ceil_mode` adds never counts.
    divisor_override: What to divide each sum by, in place of the count.

>>> F.avg_pool<n>d(jnd.ones((2, 3, <8>)), kernel_size=3, stride=2, padding=1).shape
(2, 3, <4>)
"""
_NORM = """
Args:
    norm_type: The power. 1 gives the sum, and large ones approach the maximum.

>>> F.lp_pool<n>d(jnd.ones((2, 3, <8>)), norm_type=2, kernel_size=2).shape
(2, 3, <4>)
"""


@documented(_MAX, _WINDOWS, dims=1)
@op
def max_pool1d(
    input: Like[R1d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window over one axis."""
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@documented(_MAX, _WINDOWS, dims=2)
@op
def max_pool2d(
    input: Like[R2d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window over two axes."""
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@documented(_MAX, _WINDOWS, dims=3)
@op
def max_pool3d(
    input: Like[R3d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window over three axes."""
    return max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@documented(_MEAN, _WINDOWS, dims=1)
@op
def avg_pool1d(
    input: Like[R1d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> NDArray[R1d]:
    """The mean of each window over one axis."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


@documented(_MEAN, _WINDOWS, dims=2)
@op
def avg_pool2d(
    input: Like[R2d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> NDArray[R2d]:
    """The mean of each window over two axes."""
    options = (ceil_mode, count_include_pad, divisor_override)
    return _avg_pool(2, input, kernel_size, stride, padding, *options)


@documented(_MEAN, _WINDOWS, dims=3)
@op
def avg_pool3d(
    input: Like[R3d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> NDArray[R3d]:
    """The mean of each window over three axes."""
    options = (ceil_mode, count_include_pad, divisor_override)
    return _avg_pool(3, input, kernel_size, stride, padding, *options)


@documented(_NORM, _WINDOWS, dims=1)
@op(static_argnames="norm_type")
def lp_pool1d(
    input: Like[R1d],
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> NDArray[R1d]:
    """`sum(x ** p) ** (1 / p)` for each window over one axis, where `p` is `norm_type`."""
    return _lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


@documented(_NORM, _WINDOWS, dims=2)
@op(static_argnames="norm_type")
def lp_pool2d(
    input: Like[R2d],
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> NDArray[R2d]:
    """`sum(x ** p) ** (1 / p)` for each window over two axes, where `p` is `norm_type`."""
    return _lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


@documented(_NORM, _WINDOWS, dims=3)
@op(static_argnames="norm_type")
def lp_pool3d(
    input: Like[R3d],
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> NDArray[R3d]:
    """`sum(x ** p) ** (1 / p)` for each window over three axes, where `p` is `norm_type`."""
    return _lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


def pool_window(
    dims: int, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints = 1
) -> Window:
    """The window that a pool's arguments describe."""
    size = as_ints("kernel_size", kernel_size, dims, 1)
    window = Window(
        size,
        size if stride is None or stride in ((), []) else as_ints("stride", stride, dims, 1),
        tuple((p, p) for p in as_ints("padding", padding, dims, 0)),
        as_ints("dilation", dilation, dims, 1),
    )
    if any(2 * p > k for (p, _), k in zip(window.padding, size, strict=True)):
        raise ValueError(
            f"padding must be at most half of kernel_size={kernel_size}, got padding={padding}"
        )
    return window


def max_pool(
    dims: int,
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    """The body of the max pools."""
    given = raw(input)
    if given.dtype == bool or jnp.iscomplexobj(given):
        raise TypeError(f"input must hold real numbers, got dtype {given.dtype}")
    x = batched(given, dims)
    window = _fitted(pool_window(dims, kernel_size, stride, padding, dilation), x, ceil_mode)
    values = wrap(as_given(kernels.max_pool(x, window), given))
    return (values, wrap(as_given(kernels.winners(x, window), given))) if return_indices else values


def _fitted(window: Window, x: jax.Array, ceil_mode: bool) -> Window:
    """`window`, with the padding at each end grown by what `ceil_mode` overhangs."""
    padding = []
    for n, (p, _), span, s in zip(
        x.shape[2:], window.padding, window.span, window.stride, strict=True
    ):
        steps = (n + 2 * p - span + (s - 1 if ceil_mode else 0)) // s
        if ceil_mode and steps * s >= n + p:  # A window must start before the input ends.
            steps -= 1
        if steps < 0 or n == 0:
            raise ValueError(
                f"kernel_size={window.size} does not fit in an input of size {x.shape[2:]}"
            )
        padding.append((p, jax.core.max_dim(p, steps * s + span - n - p) if ceil_mode else p))
    return window._replace(padding=tuple(padding))


def _avg_pool(
    dims: int,
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> NDArray:
    given = floating("input", input)
    x = widened(batched(given, dims))
    window = _fitted(pool_window(dims, kernel_size, stride, padding), x, ceil_mode)
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0")
    counts, xp = 1, numpy_for(x.shape[2:])
    for axis, positions in enumerate(window.output_shape(x.shape[2:])):
        p = window.padding[axis][0]
        start = xp.arange(positions) * window.stride[axis] - p
        reach = p if count_include_pad else 0
        stop = xp.minimum(start + window.size[axis], x.shape[2 + axis] + reach)
        count = stop - xp.maximum(start, -reach)
        counts = xp.expand_dims(counts, -1) * count.reshape(*[1] * axis, -1)
    divisor = xp.asarray(divisor_override or counts, x.dtype)
    means = kernels.SumPool(window)(x)[0] / jax.lax.broadcast_to_rank(divisor, x.ndim)
    return wrap(as_given(means, given).astype(given.dtype))


def _lp_pool(
    dims: int, input: ArrayLike, p: float, kernel_size: Ints, stride: Ints | None, ceil_mode: bool
) -> NDArray:
    x = floating("input", input)
    if p == 0:
        raise ValueError("norm_type must not be 0")
    if math.isinf(p):
        sign = math.copysign(1, p)
        largest = max_pool(dims, sign * abs(x), kernel_size, stride, 0, 1, ceil_mode, False)
        return wrap(sign * largest.data)
    powers = widened(x) ** (int(p) if p == int(p) else p)
    mean = _avg_pool(dims, powers, kernel_size, stride, 0, ceil_mode, True, None).data
    total = mean * math.prod(as_ints("kernel_size", kernel_size, dims, 1))
    return wrap(root(total, p).astype(x.dtype))
