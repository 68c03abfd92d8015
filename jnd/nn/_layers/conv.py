"""Convolution layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, raw
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, as_ints, check_choice, check_rank
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer
from jnd.nn.functional._arguments import Ints, R1d, R2d, R3d
from jnd.nn.functional._conv import conv_window, transposed_size

_FILTERS = """
Args:
    in_channels: The number of channels in the input, `C`.
    out_channels: The number of channels in the output, `O`.
    kernel_size: The size of a window.
    bias: Whether to add a learned number to each output channel.
"""
_CONV = """
Args:
    padding_mode: What the padding holds: "zeros", "reflect", "replicate" or "circular".

Inputs:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.

>>> conv = nn.Conv<n>d(3, 8, 3, stride=2, padding=1, key=jax.random.key(0))
>>> conv(jnd.ones((4, 3, <10>))).shape, conv.weight.shape
((4, 8, <5>), (8, 3, <3>))
"""
_TRANSPOSED = """
Args:
    padding_mode: Only "zeros", as in torch.

Inputs:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.
    output_size: Optional: the spatial lengths wanted, in place of `output_padding`.

>>> conv = nn.ConvTranspose<n>d(8, 3, 2, stride=2, key=jax.random.key(0))
>>> conv(jnd.ones((4, 8, <5>))).shape
(4, 3, <10>)
"""


class _Filters(Layer):
    """What convolutions and their transposes share."""

    _dims: ClassVar[int]

    def _set_up(
        self,
        channels: tuple[int, int],
        kernel_size: Ints,
        stride: Ints,
        padding: Ints | str,
        dilation: Ints,
        groups: int,
    ) -> None:
        self.in_channels = fresh_weights.count("in_channels", channels[0])
        self.out_channels = fresh_weights.count("out_channels", channels[1])
        if any(n % as_int("groups", groups, 1) for n in channels):
            raise ValueError(f"groups={groups} must divide both channel counts, {channels}")
        self.kernel_size = as_ints("kernel_size", kernel_size, self._dims, 1)
        window = conv_window(self.kernel_size, stride, padding, dilation)
        self.stride = window.stride
        self.padding = padding if isinstance(padding, str) else tuple(p for p, _ in window.padding)
        self.dilation = window.dilation
        self.groups = groups

    def _draw(self, rows: int, columns: int, bias: bool, key: jax.Array, dtype: DTypeLike) -> None:
        shape = (rows, columns // self.groups, *self.kernel_size)
        keys, fan_in = fresh_weights.split(key, 2), math.prod(shape[1:])
        self.weight = fresh_weights.uniform(keys[0], shape, fan_in, dtype)
        self.bias = (
            fresh_weights.uniform(keys[1], (self.out_channels,), fan_in, dtype) if bias else None
        )


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_choice("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        self._set_up((in_channels, out_channels), kernel_size, stride, padding, dilation, groups)
        self.padding_mode = padding_mode
        self._draw(out_channels, in_channels, bias, key, dtype)

    def _convolve(self, conv: Callable[..., NDArray], x: ArrayLike) -> NDArray:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            check_rank("input", raw(x).shape, (self._dims + 1, self._dims + 2))
            pairs = conv_window(self.kernel_size, self.stride, padding, self.dilation).padding
            x, padding = F.pad(x, sum(reversed(pairs), ()), self.padding_mode), 0
        return conv(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


@documented(_CONV, _FILTERS, fresh_weights.ARGUMENTS, dims=1, like=F.conv1d)
class Conv1d(_Conv):
    """This is `F.conv1d` with the parameters `weight` and `bias`."""

    _dims = 1

    def __call__(self, x: Like[R1d], ctx: Context | None = None) -> NDArray[R1d]:
        return self._convolve(F.conv1d, x)


@documented(_CONV, _FILTERS, fresh_weights.ARGUMENTS, dims=2, like=F.conv2d)
class Conv2d(_Conv):
    """This is `F.conv2d` with the parameters `weight` and `bias`."""

    _dims = 2

    def __call__(self, x: Like[R2d], ctx: Context | None = None) -> NDArray[R2d]:
        return self._convolve(F.conv2d, x)


@documented(_CONV, _FILTERS, fresh_weights.ARGUMENTS, dims=3, like=F.conv3d)
class Conv3d(_Conv):
    """This is `F.conv3d` with the parameters `weight` and `bias`."""

    _dims = 3

    def __call__(self, x: Like[R3d], ctx: Context | None = None) -> NDArray[R3d]:
        return self._convolve(F.conv3d, x)


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_choice("padding_mode", padding_mode, ("zeros",))
        padding = as_ints("padding", padding, self._dims, 0)
        self._set_up((in_channels, out_channels), kernel_size, stride, padding, dilation, groups)
        self.output_padding = as_ints("output_padding", output_padding, self._dims, 0)
        self._draw(in_channels, out_channels, bias, key, dtype)

    def _convolve(self, conv: Callable[..., NDArray], x: ArrayLike, size: Any) -> NDArray:
        extra = self.output_padding
        if size is not None:
            window = conv_window(self.kernel_size, self.stride, self.padding, self.dilation)
            least = transposed_size(raw(x).shape[-self._dims :], window, (0,) * self._dims)
            wanted = as_ints("output_size", tuple(size)[-self._dims :], self._dims, 1)
            extra = tuple(m - n for m, n in zip(wanted, least, strict=True))
            if not all(0 <= e < s for e, s in zip(extra, self.stride, strict=True)):
                raise ValueError(
                    f"output_size must be {least}, or less than a stride more, got {tuple(size)}"
                )
        settings = (self.stride, self.padding, extra, self.groups, self.dilation)
        return conv(x, self.weight, self.bias, *settings)


_Size = Sequence[int] | None


@documented(_TRANSPOSED, _FILTERS, fresh_weights.ARGUMENTS, dims=1, like=F.conv_transpose1d)
class ConvTranspose1d(_ConvTranspose):
    """This is `F.conv_transpose1d` with the parameters `weight` and `bias`."""

    _dims = 1

    def __call__(
        self, x: Like[R1d], output_size: _Size = None, ctx: Context | None = None
    ) -> NDArray[R1d]:
        return self._convolve(F.conv_transpose1d, x, output_size)


@documented(_TRANSPOSED, _FILTERS, fresh_weights.ARGUMENTS, dims=2, like=F.conv_transpose2d)
class ConvTranspose2d(_ConvTranspose):
    """This is `F.conv_transpose2d` with the parameters `weight` and `bias`."""

    _dims = 2

    def __call__(
        self, x: Like[R2d], output_size: _Size = None, ctx: Context | None = None
    ) -> NDArray[R2d]:
        return self._convolve(F.conv_transpose2d, x, output_size)


@documented(_TRANSPOSED, _FILTERS, fresh_weights.ARGUMENTS, dims=3, like=F.conv_transpose3d)
class ConvTranspose3d(_ConvTranspose):
    """This is `F.conv_transpose3d` with the parameters `weight` and `bias`."""

    _dims = 3

    def __call__(
        self, x: Like[R3d], output_size: _Size = None, ctx: Context | None = None
    ) -> NDArray[R3d]:
        return self._convolve(F.conv_transpose3d, x, output_size)
