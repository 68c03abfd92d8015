"""Activations as layers."""

import jax.numpy as jnp

from jnd._core.array import Like, NDArray, R
from jnd._core.dtypes import DTypeLike
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, key_if_training
from jnd.nn._base.function_layer import SameRank
from jnd.nn._base.layer import Layer


class ReLU(SameRank, function=F.relu):
    """`F.relu` as a layer."""


class ReLU6(SameRank, function=F.relu6):
    """`F.relu6` as a layer."""


class LeakyReLU(SameRank, function=F.leaky_relu):
    """`F.leaky_relu` as a layer."""

    negative_slope: float = 0.01


class ELU(SameRank, function=F.elu):
    """`F.elu` as a layer."""

    alpha: float = 1.0


class CELU(SameRank, function=F.celu):
    """`F.celu` as a layer."""

    alpha: float = 1.0


class SELU(SameRank, function=F.selu):
    """`F.selu` as a layer."""


class GELU(SameRank, function=F.gelu):
    """`F.gelu` as a layer."""

    approximate: str = "none"


class SiLU(SameRank, function=F.silu):
    """`F.silu` as a layer."""


class Mish(SameRank, function=F.mish):
    """`F.mish` as a layer."""


class Sigmoid(SameRank, function=F.sigmoid):
    """`F.sigmoid` as a layer."""


class LogSigmoid(SameRank, function=F.logsigmoid):
    """`F.logsigmoid` as a layer."""


class Tanh(SameRank, function=F.tanh):
    """`F.tanh` as a layer."""


class Tanhshrink(SameRank, function=F.tanhshrink):
    """`F.tanhshrink` as a layer."""


class Softsign(SameRank, function=F.softsign):
    """`F.softsign` as a layer."""


class Softplus(SameRank, function=F.softplus):
    """`F.softplus` as a layer."""

    beta: float = 1.0
    threshold: float = 20.0


class Hardswish(SameRank, function=F.hardswish):
    """`F.hardswish` as a layer."""


class Hardsigmoid(SameRank, function=F.hardsigmoid):
    """`F.hardsigmoid` as a layer."""


class Hardtanh(SameRank, function=F.hardtanh):
    """`F.hardtanh` as a layer."""

    min_val: float = -1.0
    max_val: float = 1.0


class Hardshrink(SameRank, function=F.hardshrink):
    """`F.hardshrink` as a layer."""

    lambd: float = 0.5


class Softshrink(SameRank, function=F.softshrink):
    """`F.softshrink` as a layer."""

    lambd: float = 0.5


class Threshold(SameRank, function=F.threshold):
    """`F.threshold` as a layer."""

    threshold: float
    value: float


class GLU(SameRank, function=F.glu):
    """`F.glu` as a layer."""

    dim: int = -1


class Softmax(SameRank, function=F.softmax):
    """`F.softmax` as a layer."""

    dim: int | None = None


class Softmin(SameRank, function=F.softmin):
    """`F.softmin` as a layer."""

    dim: int | None = None


class LogSoftmax(SameRank, function=F.log_softmax):
    """`F.log_softmax` as a layer."""

    dim: int | None = None


class Softmax2d(SameRank):
    """Softmax over the channels of `(N, C, H, W)` or `(C, H, W)` input."""

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.softmax(x, -3)


class RReLU(SameRank, function=F.rrelu):
    """`F.rrelu` as a layer: random slopes in training, and their mean otherwise."""

    lower: float = 1 / 8
    upper: float = 1 / 3

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        key = key_if_training(ctx)
        return F.rrelu(x, self.lower, self.upper, key is not None, key=key)


class PReLU(Layer):
    """`F.prelu` with learned slopes: one in all, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = jnp.float32
    ) -> None:
        self.weight = fresh_weights.constant(
            init, fresh_weights.count("num_parameters", num_parameters), dtype
        )

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.prelu(x, self.weight)
