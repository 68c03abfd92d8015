"""Normalisation."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import native
from jnd._kernels.convolution import by_channel
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel
from jnd._kernels.product import READ_WORK

# The native kernels run along rows, and XLA does better with shorter ones than this.
_LEAST_ROW = 8


@dataclasses.dataclass(frozen=True)
class ChannelNorm(Kernel):
    """NC... input, a weight and a bias, to the output, the mean and the biased variance.

    The statistics are those of each of `groups` groups of channels in each sample, `(N, groups)`.
    With 0 groups they are those of each channel over the batch, `(C,)`.
    """

    groups: int
    eps: float
    kept = (1, 2)

    def plain(self, given: jax.Array, *affine: jax.Array) -> Arrays:
        x, weight, bias = _widened(given, *affine)
        if not self.groups:
            axes = (0, *range(2, x.ndim))
            centred, mean, var = _centred(x, axes)
            scale = by_channel(weight, x.ndim) * lax.rsqrt(var + self.eps)
            y = centred * scale + by_channel(bias, x.ndim)
            return [y.astype(given.dtype), mean.squeeze(axes), var.squeeze(axes)]
        grouped = x.reshape(x.shape[0], self.groups, math.prod(x.shape[1:]) // self.groups)
        centred, mean, var = _centred(grouped, (2,))
        unit = (centred * lax.rsqrt(var + self.eps)).reshape(x.shape)
        y = unit * by_channel(weight, x.ndim) + by_channel(bias, x.ndim)
        return [y.astype(given.dtype), mean.squeeze(2), var.squeeze(2)]

    def native(
        self, x: jax.Array, weight: jax.Array, bias: jax.Array, **epilogue: Any
    ) -> Arrays | None:
        if not _suits(x, math.prod(x.shape[2:])):
            return None
        sets = native.shaped((len(x), self.groups) if self.groups else x.shape[1:2])
        outputs = {"y": x, "mean": sets, "variance": sets}
        settings = native.NO_EPILOGUE | epilogue | vars(self)
        return native.call("channel_norm", outputs, x=x, weight=weight, bias=bias, **settings)

    def native_backward(
        self,
        operands: Arrays,
        kept: Arrays,
        cotangents: ByPosition,
        wanted: Sequence[int],
        **epilogue: Any,
    ) -> ByPosition | None:
        x, weight, bias = operands
        if list(cotangents) != [0] or not _suits(x, math.prod(x.shape[2:])):
            return None
        arrays = {"x": x, "weight": weight, "bias": bias, "mean": kept[0], "variance": kept[1]}
        settings, shares = native.NO_EPILOGUE | epilogue | vars(self), native.shaped(x.shape[:2])
        outputs = {"dx": x, "dweight": shares, "dbias": shares, "dresidual": settings["residual"]}
        dx, dweight, dbias, dresidual = native.call(
            "channel_norm_backward", outputs, dy=cotangents[0], **arrays, **settings
        )
        return dict(enumerate([dx, dweight.sum(0), dbias.sum(0), dresidual]))


@dataclasses.dataclass(frozen=True)
class RowNorm(Kernel):
    """Layer norm over the axes that the weight and the bias have, or if not `centred`, RMS norm."""

    centred: bool
    eps: float

    def plain(self, given: jax.Array, *affine: jax.Array) -> Arrays:
        x, weight, bias = _widened(given, *affine)
        axes = tuple(range(x.ndim - weight.ndim, x.ndim))
        if self.centred:
            x, _, square = _centred(x, axes)
        else:
            square = (x * x).mean(axes, keepdims=True)
        weight, bias = (lax.broadcast_to_rank(each, x.ndim) for each in (weight, bias))
        return [(x * lax.rsqrt(square + self.eps) * weight + bias).astype(given.dtype)]

    def native(
        self, x: jax.Array, weight: jax.Array, bias: jax.Array, residual: jax.Array | None = None
    ) -> Arrays | None:
        """With a residual, it gives `x + residual` and then the norm of that."""
        # For one token, XLA's steps take as long as a product of that width.
        if not (_suits(x, weight.size) or native.suits(READ_WORK * weight.size**2, x)):
            return None
        arrays = {"x": x, "weight": weight, "bias": bias, "residual": residual}
        outputs = native.call("row_norm", {"sum": residual, "y": x}, **arrays, **vars(self))
        return outputs[residual is None :]

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        x, weight, bias = operands
        if not _suits(x, weight.size):
            return None
        outputs, dy = {"dx": x, "dweight": weight, "dbias": bias}, cotangents[0]
        return dict(
            enumerate(
                native.call("row_norm_backward", outputs, x=x, weight=weight, dy=dy, **vars(self))
            )
        )


@dataclasses.dataclass(frozen=True)
class StoredNorm(Kernel):
    """Batch norm by a given mean and variance. It is a kernel so that it can join a convolution."""

    eps: float

    def plain(self, given: jax.Array, *vectors: jax.Array) -> Arrays:
        x, mean, var, weight, bias = _widened(given, *vectors)
        # One scale and one shift for each channel, as torch has it.
        scale = weight * lax.rsqrt(var + self.eps)
        y = x * by_channel(scale, x.ndim) + by_channel(bias - mean * scale, x.ndim)
        return [y.astype(given.dtype)]


def _widened(*arrays: jax.Array) -> Arrays:
    """In the dtype of the first, or in float32 if that is of half precision."""
    return [x.astype(jnp.promote_types(arrays[0].dtype, jnp.float32)) for x in arrays]


def _suits(x: jax.Array, row: int) -> bool:
    return row >= _LEAST_ROW and native.suits(4 * x.size * native.ELEMENT_WORK, x)


def _centred(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    # Two passes: E[x²] - E[x]² cancels to nothing when the mean is large.
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return centred, mean, jnp.mean(centred * centred, axes, keepdims=True)
