"""Normalisation."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import native
from jnd._kernels.convolution import by_channel
from jnd._kernels.dispatch import Arrays, Kernel, Slopes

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

    def plain(self, x: jax.Array, weight: jax.Array, bias: jax.Array) -> Arrays:
        if not self.groups:
            axes = (0, *range(2, x.ndim))
            centred, mean, var = _centred(x, axes)
            scale = by_channel(weight, x.ndim) * lax.rsqrt(var + self.eps)
            return [
                centred * scale + by_channel(bias, x.ndim),
                mean.squeeze(axes),
                var.squeeze(axes),
            ]
        grouped = x.reshape(x.shape[0], self.groups, math.prod(x.shape[1:]) // self.groups)
        centred, mean, var = _centred(grouped, (2,))
        unit = (centred * lax.rsqrt(var + self.eps)).reshape(x.shape)
        y = unit * by_channel(weight, x.ndim) + by_channel(bias, x.ndim)
        return [y, mean.squeeze(2), var.squeeze(2)]

    def native(self, x: jax.Array, weight: jax.Array, bias: jax.Array) -> Arrays | None:
        if not _suits(x, math.prod(x.shape[2:])):
            return None
        sets = (len(x), self.groups) if self.groups else x.shape[1:2]
        return native.call(
            "channel_norm", [x, weight, bias], [x.shape, sets, sets], [self.groups], [self.eps]
        )

    def native_backward(
        self, operands: Arrays, kept: Arrays, slopes: Slopes, wanted: Sequence[int]
    ) -> Slopes | None:
        x, weight, _ = operands
        if list(slopes) != [0] or not _suits(x, math.prod(x.shape[2:])):
            return None
        inputs = [x, weight, *kept, slopes[0]]
        shapes = [x.shape, x.shape[:2], x.shape[:2]]
        dx, *shares = native.call(
            "channel_norm_backward", inputs, shapes, [self.groups], [self.eps]
        )
        return dict(enumerate([dx, *(share.sum(0) for share in shares)]))


@dataclasses.dataclass(frozen=True)
class RowNorm(Kernel):
    """Layer norm over the axes that the weight and the bias have, or if not `centred`, RMS norm."""

    centred: bool
    eps: float

    def plain(self, x: jax.Array, weight: jax.Array, bias: jax.Array) -> Arrays:
        axes = tuple(range(x.ndim - weight.ndim, x.ndim))
        if self.centred:
            x, _, square = _centred(x, axes)
        else:
            square = (x * x).mean(axes, keepdims=True)
        weight, bias = (lax.broadcast_to_rank(each, x.ndim) for each in (weight, bias))
        return [x * lax.rsqrt(square + self.eps) * weight + bias]

    def native(self, x: jax.Array, weight: jax.Array, bias: jax.Array) -> Arrays | None:
        if not _suits(x, weight.size):
            return None
        return native.call("row_norm", [x, weight, bias], [x.shape], [self.centred], [self.eps])

    def native_backward(
        self, operands: Arrays, kept: Arrays, slopes: Slopes, wanted: Sequence[int]
    ) -> Slopes | None:
        x, weight, _ = operands
        if not _suits(x, weight.size):
            return None
        each = (min(-(-x.size // weight.size // 32), 64), *weight.shape)
        inputs, shapes = [x, weight, slopes[0]], [x.shape, each, each]
        dx, *shares = native.call("row_norm_backward", inputs, shapes, [self.centred], [self.eps])
        return dict(enumerate([dx, *(share.sum(0) for share in shares)]))


@dataclasses.dataclass(frozen=True)
class StoredNorm(Kernel):
    """Batch norm by a given mean and variance. It is a kernel so that `nn.freeze` can find it."""

    eps: float

    def plain(self, x: jax.Array, *vectors: jax.Array) -> Arrays:
        mean, var, weight, bias = vectors
        # One scale and one shift for each channel, as torch has it.
        scale = weight * lax.rsqrt(var + self.eps)
        return [x * by_channel(scale, x.ndim) + by_channel(bias - mean * scale, x.ndim)]


def _suits(x: jax.Array, row: int) -> bool:
    return row >= _LEAST_ROW and native.suits(x.size * native.ELEMENT_WORK, x)


def _centred(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    # Two passes: E[x²] - E[x]² cancels to nothing when the mean is large.
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return centred, mean, jnp.mean(centred * centred, axes, keepdims=True)
