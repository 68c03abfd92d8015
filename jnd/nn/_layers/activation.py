"""Activations as layers."""

import jax.numpy as jnp

from jnd._core.array import Like, NDArray, R
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, key_if_training
from jnd.nn._base.function_layer import SameRank
from jnd.nn._base.layer import Layer


class ReLU(SameRank, function=F.relu):
    """This is `F.relu` as a layer."""


class ReLU6(SameRank, function=F.relu6):
    """This is `F.relu6` as a layer."""


class LeakyReLU(SameRank, function=F.leaky_relu):
    """This is `F.leaky_relu` as a layer."""

    negative_slope: float = 0.01


class ELU(SameRank, function=F.elu):
    """This is `F.elu` as a layer."""

    alpha: float = 1.0


class CELU(SameRank, function=F.celu):
    """This is `F.celu` as a layer."""

    alpha: float = 1.0


class SELU(SameRank, function=F.selu):
    """This is `F.selu` as a layer."""


class GELU(SameRank, function=F.gelu):
    """This is `F.gelu` as a layer."""

    approximate: str = "none"


class SiLU(SameRank, function=F.silu):
    """This is `F.silu` as a layer."""


class Mish(SameRank, function=F.mish):
    """This is `F.mish` as a layer."""


class Sigmoid(SameRank, function=F.sigmoid):
    """This is `F.sigmoid` as a layer."""


class LogSigmoid(SameRank, function=F.logsigmoid):
    """This is `F.logsigmoid` as a layer."""


class Tanh(SameRank, function=F.tanh):
    """This is `F.tanh` as a layer."""


class Tanhshrink(SameRank, function=F.tanhshrink):
    """This is `F.tanhshrink` as a layer."""


class Softsign(SameRank, function=F.softsign):
    """This is `F.softsign` as a layer."""


class Softplus(SameRank, function=F.softplus):
    """This is `F.softplus` as a layer."""

    beta: float = 1.0
    threshold: float = 20.0


class Hardswish(SameRank, function=F.hardswish):
    """This is `F.hardswish` as a layer."""


class Hardsigmoid(SameRank, function=F.hardsigmoid):
    """This is `F.hardsigmoid` as a layer."""


class Hardtanh(SameRank, function=F.hardtanh):
    """This is `F.hardtanh` as a layer."""

    min_val: float = -1.0
    max_val: float = 1.0


class Hardshrink(SameRank, function=F.hardshrink):
    """This is `F.hardshrink` as a layer."""

    lambd: float = 0.5


class Softshrink(SameRank, function=F.softshrink):
    """This is `F.softshrink` as a layer."""

    lambd: float = 0.5


class Threshold(SameRank, function=F.threshold):
    """This is `F.threshold` as a layer."""

    threshold: float
    value: float


class GLU(SameRank, function=F.glu):
    """This is `F.glu` as a layer."""

    dim: int = -1


class Softmax(SameRank, function=F.softmax):
    """This is `F.softmax` as a layer."""

    dim: int | None = None


class Softmin(SameRank, function=F.softmin):
    """This is `F.softmin` as a layer."""

    dim: int | None = None


class LogSoftmax(SameRank, function=F.log_softmax):
    """This is `F.log_softmax` as a layer."""

    dim: int | None = None


class Softmax2d(SameRank):
    """Softmax over the channels at each position of an image.

    Inputs:
        input: `(N, C, H, W)` or `(C, H, W)`.

    Returns:
        An array of the same shape.

    >>> nn.Softmax2d()(jnd.zeros((2, 1, 1))).tolist()
    [[[0.5]], [[0.5]]]
    """

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.softmax(x, -3)


class RReLU(SameRank, function=F.rrelu):
    """This is `F.rrelu` as a layer. It is random inside `nn.train`."""

    lower: float = 1 / 8
    upper: float = 1 / 3

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        key = key_if_training(ctx)
        return F.rrelu(x, self.lower, self.upper, key is not None, key=key)


@documented(fresh_weights.ARGUMENTS, like=F.prelu)
class PReLU(Layer):
    """This is `F.prelu` with the slopes as its parameter `weight`.

    Args:
        num_parameters: The number of slopes: 1, or that of the channels.
        init: Their first value.

    Inputs:
        input: `(N, C, ...)`, or any shape for a single slope.

    >>> nn.PReLU()(jnd.array([-2.0, 3.0])).tolist()
    [-0.5, 3.0]
    """

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = jnp.float32
    ) -> None:
        self.weight = fresh_weights.constant(
            init, fresh_weights.count("num_parameters", num_parameters), dtype
        )

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.prelu(x, self.weight)
