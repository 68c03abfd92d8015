"""Pools as layers."""

from collections.abc import Sequence
from typing import Any

from jnd._core.array import ArrayLike, Like, NDArray, R
from jnd.nn import functional as F
from jnd.nn._base.context import Context
from jnd.nn._base.function_layer import AnyResult, Applied, SameRank
from jnd.nn._base.sealing import buffer
from jnd.nn.functional._adaptive_pool import OutputSize, Ratios
from jnd.nn.functional._arguments import Ints


class _MaxPool(AnyResult):
    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0
    dilation: Ints = 1
    return_indices: bool = False
    ceil_mode: bool = False


class _AvgPool(SameRank):
    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0
    ceil_mode: bool = False
    count_include_pad: bool = True


class _LPPool(SameRank):
    norm_type: float
    kernel_size: Ints
    stride: Ints | None = None
    ceil_mode: bool = False


class _FractionalMaxPool(Applied):
    kernel_size: Ints
    output_size: Ints | None = None
    output_ratio: Ratios = None
    return_indices: bool = False
    _random_samples: ArrayLike | None = None

    def __post_init__(self) -> None:
        if (self.output_size is None) == (self.output_ratio is None):
            raise ValueError("give exactly one of output_size and output_ratio")
        if self._random_samples is not None:
            self._random_samples = buffer(self._random_samples)

    def __call__(self, x: ArrayLike, ctx: Context | None = None) -> Any:
        if self._random_samples is not None:
            return self._apply(x)
        if ctx is None or not ctx.stateful:
            raise ValueError(
                "its windows are random in inference too, as in torch, so it needs a key: call "
                "nn.run(model, x, key=key) or nn.train, and pass ctx on. To fix the windows, give "
                "the layer _random_samples"
            )
        return self._apply(x, key=ctx.key())


class _AdaptiveAvgPool(SameRank):
    output_size: OutputSize


class _AdaptiveMaxPool(AnyResult):
    output_size: OutputSize
    return_indices: bool = False


class _MaxUnpool(Applied):
    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0

    def __call__(
        self,
        x: Like[R],
        indices: ArrayLike,
        output_size: Sequence[int] | None = None,
        ctx: Context | None = None,
    ) -> NDArray[R]:
        y: NDArray[R] = self._apply(x, indices, output_size=output_size)
        return y


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """This is `F.max_pool1d` as a layer."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """This is `F.max_pool2d` as a layer."""


class MaxPool3d(_MaxPool, function=F.max_pool3d):
    """This is `F.max_pool3d` as a layer."""


class AvgPool1d(_AvgPool, function=F.avg_pool1d):
    """This is `F.avg_pool1d` as a layer."""


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    """This is `F.avg_pool2d` as a layer."""

    divisor_override: int | None = None


class AvgPool3d(_AvgPool, function=F.avg_pool3d):
    """This is `F.avg_pool3d` as a layer."""

    divisor_override: int | None = None


class LPPool1d(_LPPool, function=F.lp_pool1d):
    """This is `F.lp_pool1d` as a layer."""


class LPPool2d(_LPPool, function=F.lp_pool2d):
    """This is `F.lp_pool2d` as a layer."""


class LPPool3d(_LPPool, function=F.lp_pool3d):
    """This is `F.lp_pool3d` as a layer."""


class AdaptiveAvgPool1d(_AdaptiveAvgPool, function=F.adaptive_avg_pool1d):
    """This is `F.adaptive_avg_pool1d` as a layer."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, function=F.adaptive_avg_pool2d):
    """This is `F.adaptive_avg_pool2d` as a layer."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, function=F.adaptive_avg_pool3d):
    """This is `F.adaptive_avg_pool3d` as a layer."""


class AdaptiveMaxPool1d(_AdaptiveMaxPool, function=F.adaptive_max_pool1d):
    """This is `F.adaptive_max_pool1d` as a layer."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, function=F.adaptive_max_pool2d):
    """This is `F.adaptive_max_pool2d` as a layer."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool, function=F.adaptive_max_pool3d):
    """This is `F.adaptive_max_pool3d` as a layer."""


class FractionalMaxPool2d(_FractionalMaxPool, function=F.fractional_max_pool2d):
    """This is `F.fractional_max_pool2d` as a layer.

    As in torch it is random in inference too, and so needs the key of `nn.train` or `nn.run`.

    >>> pool = nn.FractionalMaxPool2d(2, output_size=7)
    >>> nn.run(pool, jnd.ones((2, 3, 10, 10)), key=jax.random.key(0))[0].shape
    (2, 3, 7, 7)
    """


class FractionalMaxPool3d(_FractionalMaxPool, function=F.fractional_max_pool3d):
    """This is `F.fractional_max_pool3d` as a layer.

    As in torch it is random in inference too, and so needs the key of `nn.train` or `nn.run`.

    >>> pool = nn.FractionalMaxPool3d(2, output_size=7)
    >>> nn.run(pool, jnd.ones((2, 3, 10, 10, 10)), key=jax.random.key(0))[0].shape
    (2, 3, 7, 7, 7)
    """


class MaxUnpool1d(_MaxUnpool, function=F.max_unpool1d):
    """This is `F.max_unpool1d` as a layer."""


class MaxUnpool2d(_MaxUnpool, function=F.max_unpool2d):
    """This is `F.max_unpool2d` as a layer."""


class MaxUnpool3d(_MaxUnpool, function=F.max_unpool3d):
    """This is `F.max_unpool3d` as a layer."""
