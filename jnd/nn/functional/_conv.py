"""Convolutions and their transposes."""

from collections.abc import Sequence
from typing import Literal

import jax

from jnd._core.array import ArrayLike, Like, NDArray, wrap
from jnd._core.docstrings import documented
from jnd._core.errors import as_int, as_ints, check_choice
from jnd._core.op import op
from jnd._kernels.convolution import Conv, InputGradient
from jnd._kernels.window import Window
from jnd.nn.functional._arguments import (
    Ints,
    R1d,
    R2d,
    R3d,
    as_given,
    batched,
    check_channels,
    inexact,
    stored_weights,
)

_CONV = """
Each output is `bias + sum(weight * window)`, over one window of the input and the channels of its
group. As in torch, the filter is not flipped. The result has the input's dtype. A size or a step is
one number for all spatial axes, or a tuple with one for each.

Args:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.
    weight: The filters, `(O, C / groups, <kernel>)`.
    bias: `(O,)`.
    stride: The step between windows.
    padding: How much is added on both sides, or "valid" for none, or "same" to keep the size.
    dilation: The step between the elements of a window.
    groups: The number of groups of channels that do not mix. `C` makes it depthwise.

Returns:
    `(N, O, <out>)`. An axis of length `n` gets the length
    `(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1`, for a kernel of length `k`.

>>> F.conv<n>d(jnd.ones((4, 3, <10>)), jnd.ones((8, 3, <3>)), stride=2, padding=1).shape
(4, 8, <5>)
"""
_TRANSPOSED = """
Each input element adds its filter, scaled by itself, to a window of the output. That is the
gradient of the convolution with the same arguments. A size or a step is one number for all spatial
axes, or a tuple with one for each.

Args:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.
    weight: The filters, `(C, O / groups, <kernel>)`.
    bias: `(O,)`.
    stride: The step between windows of the output.
    padding: How much is cut from both sides of the output.
    output_padding: How much is then added at the end. A strided convolution maps several sizes to
        one, and this picks the one to go back to.
    groups: The number of groups of channels that do not mix.
    dilation: The step between the elements of a window.

Returns:
    `(N, O, <out>)`. An axis of length `n` gets the length
    `(n - 1) * stride - 2 * padding + dilation * (k - 1) + output_padding + 1`, for a kernel of
    length `k`.

>>> F.conv_transpose<n>d(jnd.ones((4, 8, <5>)), jnd.ones((8, 3, <2>)), stride=2).shape
(4, 3, <10>)
"""

Bias = Like[Literal[1]] | None


@documented(_CONV, dims=1)
@op(inline=True)
def conv1d(
    input: Like[R1d],
    weight: Like[Literal[3]],
    bias: Bias = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> NDArray[R1d]:
    """A convolution over one axis."""
    return _conv(input, weight, bias, stride, padding, dilation, groups)


@documented(_CONV, dims=2)
@op(inline=True)
def conv2d(
    input: Like[R2d],
    weight: Like[Literal[4]],
    bias: Bias = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> NDArray[R2d]:
    """A convolution over two axes."""
    return _conv(input, weight, bias, stride, padding, dilation, groups)


@documented(_CONV, dims=3)
@op(inline=True)
def conv3d(
    input: Like[R3d],
    weight: Like[Literal[5]],
    bias: Bias = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> NDArray[R3d]:
    """A convolution over three axes."""
    return _conv(input, weight, bias, stride, padding, dilation, groups)


@documented(_TRANSPOSED, dims=1)
@op(inline=True)
def conv_transpose1d(
    input: Like[R1d],
    weight: Like[Literal[3]],
    bias: Bias = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> NDArray[R1d]:
    """The transpose of `conv1d`, which with a stride makes its input larger."""
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@documented(_TRANSPOSED, dims=2)
@op(inline=True)
def conv_transpose2d(
    input: Like[R2d],
    weight: Like[Literal[4]],
    bias: Bias = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> NDArray[R2d]:
    """The transpose of `conv2d`, which with a stride makes its input larger."""
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


@documented(_TRANSPOSED, dims=3)
@op(inline=True)
def conv_transpose3d(
    input: Like[R3d],
    weight: Like[Literal[5]],
    bias: Bias = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> NDArray[R3d]:
    """The transpose of `conv3d`, which with a stride makes its input larger."""
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_window(size: Sequence[int], stride: Ints, padding: Ints | str, dilation: Ints) -> Window:
    """The window that a convolution's arguments describe."""
    dims = len(size)
    window = Window(
        as_ints("kernel_size", size, dims, 1),
        as_ints("stride", stride, dims, 1),
        ((0, 0),) * dims,
        as_ints("dilation", dilation, dims, 1),
    )
    if not isinstance(padding, str):
        return window._replace(padding=tuple((p, p) for p in as_ints("padding", padding, dims, 0)))
    check_choice("padding", padding, ("valid", "same"))
    if padding == "valid":
        return window
    if max(window.stride) > 1:
        raise ValueError(f"padding='same' needs stride=1, got stride={stride}. Pad by a number")
    return window._replace(padding=tuple(((n - 1) // 2, n // 2) for n in window.span))


def conv_input(input: ArrayLike, channels: int, window: Window) -> jax.Array:
    """The input of a convolution, checked and with a batch axis."""
    given = inexact("input", input)
    dims = len(window.size)
    x = batched(given, dims)
    check_channels(given.shape, given.ndim - dims - 1, channels)
    if any(n < 1 for n in window.output_shape(x.shape[2:])):
        raise ValueError(
            f"a kernel that spans {window.span} does not fit in an input of size {x.shape[2:]} "
            f"with padding {tuple(lo for lo, _ in window.padding)}"
        )
    return x


def _conv(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> NDArray:
    given = inexact("input", input)
    w = stored_weights("weight", weight, given)
    _check_groups(w, groups)
    window = conv_window(w.shape[2:], stride, padding, dilation)
    x = conv_input(given, w.shape[1] * groups, window)
    b = [] if bias is None else [stored_weights("bias", bias, x, w.shape[:1])]
    return wrap(as_given(Conv(window, groups, x.shape[2:])(x, w, *b)[0], given))


def _transposed(
    dims: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> NDArray:
    given = inexact("input", input)
    x, w = batched(given, dims), stored_weights("weight", weight, given)
    _check_groups(w, groups)
    check_channels(given.shape, given.ndim - dims - 1, w.shape[0])
    window = conv_window(w.shape[2:], stride, as_ints("padding", padding, dims, 0), dilation)
    extra = as_ints("output_padding", output_padding, dims, 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, window.stride, window.dilation, strict=True)):
        raise ValueError(
            f"output_padding must be smaller than stride or dilation, got "
            f"output_padding={output_padding}, stride={stride} and dilation={dilation}"
        )
    sizes = transposed_size(x.shape[2:], window, extra)
    if any(n < 1 for n in sizes):
        raise ValueError(f"padding={padding} leaves an output of size {sizes}")
    # The convolution that this transposes crops the extra outputs, however many they are.
    ends = tuple((lo, hi - e) for (lo, hi), e in zip(window.padding, extra, strict=True))
    kernel = InputGradient(window._replace(padding=ends), groups, sizes)
    b = [] if bias is None else [stored_weights("bias", bias, x, (w.shape[1] * groups,))]
    return wrap(as_given(kernel(x, w, *b)[0], given))


def transposed_size(sizes: Sequence[int], window: Window, extra: Sequence[int]) -> tuple[int, ...]:
    """The size of an input that `window` maps to `sizes`: the smallest, plus `extra`."""
    axes = zip(sizes, window.stride, window.padding, window.span, extra, strict=True)
    return tuple((n - 1) * s - lo - hi + span + e for n, s, (lo, hi), span, e in axes)


def _check_groups(w: jax.Array, groups: int) -> None:
    if len(w) % as_int("groups", groups, 1):
        raise ValueError(f"groups={groups} must divide axis 0 of weight, of shape {w.shape}")
