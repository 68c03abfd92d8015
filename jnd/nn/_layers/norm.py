"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank4, Rank5, raw, wrap
from jnd._core.counter import Counter
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_rank
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, in_training
from jnd.nn._base.function_layer import SameRank
from jnd.nn._base.layer import Layer
from jnd.nn._base.sealing import buffer
from jnd.nn.functional._arguments import Ints, R1d, check_channels

_AFFINE = """
Args:
    affine: Whether to learn a scale, which starts at 1, and a shift for each channel.
    elementwise_affine: Whether to learn a scale for each element, which starts at 1.
    bias: Whether a shift is learned beside the scale.

Returns:
    An array like the input.
"""
_TRACKING = """
Args:
    num_features: The number of channels, `C`.
    track_running_stats: Whether to keep the buffers `running_mean` and `running_var`, which
        `nn.train` updates and inference normalises by. Without them, the input's own are always
        used.
"""
_BATCH = """
Args:
    momentum: The weight of the new batch in the running statistics. None gives every batch so far
        the same weight.

>>> y, norm = nn.train(nn.BatchNorm<n>d(3, momentum=0.5), jnd.ones((2, 3, <4>)))
>>> norm.running_mean.tolist()
[0.5, 0.5, 0.5]
"""
_INSTANCE = """
Inputs:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.

>>> nn.InstanceNorm<n>d(3)(jnd.ones((2, 3, <4>))).max().item()
0.0
"""


class _Affine(Layer):
    """A scale that starts at one and a shift that starts at zero, either of them optional."""

    def _set_affine(self, shape: Any, weight: bool, bias: bool, dtype: DTypeLike) -> None:
        self.weight = fresh_weights.constant(1, shape, dtype) if weight else None
        self.bias = fresh_weights.constant(0, shape, dtype) if weight and bias else None


class _Tracking(_Affine):
    """What batch norm and instance norm share: running statistics."""

    running_mean: NDArray | None
    running_var: NDArray | None
    num_batches_tracked: NDArray | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.num_features = fresh_weights.count("num_features", num_features)
        self.eps = eps
        self.momentum = momentum
        self._set_affine(num_features, affine, bias, dtype)
        self.running_mean = self.running_var = self.num_batches_tracked = None
        if track_running_stats:
            self.running_mean = buffer(fresh_weights.constant(0, num_features, dtype))
            self.running_var = buffer(fresh_weights.constant(1, num_features, dtype))
            self.num_batches_tracked = buffer(Counter.of(np.int32(0)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if type(count := state["num_batches_tracked"]) is NDArray:  # As earlier releases held it.
            vars(self)["num_batches_tracked"] = Counter.of(count.data)

    def _tracker(self, ctx: Context | None) -> Context | None:
        """The context to report new statistics to, or None to use those there are."""
        frozen = "running_mean" in self._structure.fixed
        return None if frozen or self.running_mean is None else in_training(ctx)


class _BatchNorm(_Tracking):
    def _normalize(self, x: ArrayLike, ctx: Context | None, ranks: tuple[int, ...]) -> NDArray:
        shape = raw(x).shape
        check_rank("input", shape, ranks)
        check_channels(shape, 1, self.num_features)
        ctx = self._tracker(ctx)
        now = ctx.current(self) if ctx else self
        arrays = (x, now.running_mean, now.running_var, self.weight, self.bias)
        if now.num_batches_tracked is None:
            y = F.batch_norm(*arrays, training=True, eps=self.eps)[0]
        elif ctx is None:
            y = F.batch_norm(*arrays, eps=self.eps)
        else:
            count = now.num_batches_tracked.data + 1
            momentum: Any = 1 / count if self.momentum is None else self.momentum
            y, mean, var = F.batch_norm(*arrays, True, momentum, self.eps)
            mean, var = jax.lax.stop_gradient((mean, var))
            ctx.update(self, running_mean=mean, running_var=var, num_batches_tracked=count)
        return wrap(y.data)


@documented(_BATCH, _TRACKING, _AFFINE, fresh_weights.ARGUMENTS, dims=1, like=F.batch_norm)
class BatchNorm1d(_BatchNorm):
    """This is `F.batch_norm` as a layer.

    Inputs:
        input: `(N, C)` or `(N, C, L)`.
    """

    def __call__(self, x: Like[R1d], ctx: Context | None = None) -> NDArray[R1d]:
        return self._normalize(x, ctx, (2, 3))


@documented(_BATCH, _TRACKING, _AFFINE, fresh_weights.ARGUMENTS, dims=2, like=F.batch_norm)
class BatchNorm2d(_BatchNorm):
    """This is `F.batch_norm` as a layer.

    Inputs:
        input: `(N, C, H, W)`.
    """

    def __call__(self, x: Like[Literal[4]], ctx: Context | None = None) -> Rank4:
        return self._normalize(x, ctx, (4,))


@documented(_BATCH, _TRACKING, _AFFINE, fresh_weights.ARGUMENTS, dims=3, like=F.batch_norm)
class BatchNorm3d(_BatchNorm):
    """This is `F.batch_norm` as a layer.

    Inputs:
        input: `(N, C, D, H, W)`.
    """

    def __call__(self, x: Like[Literal[5]], ctx: Context | None = None) -> Rank5:
        return self._normalize(x, ctx, (5,))


class _InstanceNorm(_Tracking):
    _dims: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        options = (eps, momentum, affine, track_running_stats)
        super().__init__(num_features, *options, bias=bias, dtype=dtype)

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        given = raw(x)
        check_rank("input", given.shape, (self._dims + 1, self._dims + 2))
        check_channels(given.shape, given.ndim - self._dims - 1, self.num_features)
        ctx = self._tracker(ctx)
        now = ctx.current(self) if ctx else self
        y = F.instance_norm(
            given if given.ndim == self._dims + 2 else given[None],
            now.running_mean,
            now.running_var,
            self.weight,
            self.bias,
            use_input_stats=ctx is not None or self.running_mean is None,
            momentum=self.momentum or 0.0,
            eps=self.eps,
        )
        if ctx:
            y, (mean, var) = y[0], jax.lax.stop_gradient(y[1:])
            ctx.update(self, running_mean=mean, running_var=var)
        return wrap(y.data.reshape(given.shape))


@documented(_INSTANCE, _TRACKING, _AFFINE, fresh_weights.ARGUMENTS, dims=1, like=F.instance_norm)
class InstanceNorm1d(_InstanceNorm):
    """This is `F.instance_norm` as a layer, over one axis."""

    _dims = 1


@documented(_INSTANCE, _TRACKING, _AFFINE, fresh_weights.ARGUMENTS, dims=2, like=F.instance_norm)
class InstanceNorm2d(_InstanceNorm):
    """This is `F.instance_norm` as a layer, over two axes."""

    _dims = 2


@documented(_INSTANCE, _TRACKING, _AFFINE, fresh_weights.ARGUMENTS, dims=3, like=F.instance_norm)
class InstanceNorm3d(_InstanceNorm):
    """This is `F.instance_norm` as a layer, over three axes."""

    _dims = 3


@documented(_AFFINE, fresh_weights.ARGUMENTS, like=F.group_norm)
class GroupNorm(_Affine):
    """This is `F.group_norm` with the parameters `weight` and `bias`.

    Args:
        num_channels: The number of channels in the input, `C`.

    >>> nn.GroupNorm(2, 6)(jnd.ones((4, 6, 5, 5))).shape
    (4, 6, 5, 5)
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        if fresh_weights.count("num_channels", num_channels) % as_int("num_groups", num_groups, 1):
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self._set_affine(num_channels, affine, bias, dtype)

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


@documented(_AFFINE, fresh_weights.ARGUMENTS, like=F.layer_norm)
class LayerNorm(_Affine):
    """This is `F.layer_norm` with the parameters `weight` and `bias`.

    >>> nn.LayerNorm(2)(jnd.array([[1.0, 3.0]])).round().tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.normalized_shape = _as_shape(normalized_shape)
        self.eps = eps
        self._set_affine(self.normalized_shape, elementwise_affine, bias, dtype)

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


@documented(_AFFINE, fresh_weights.ARGUMENTS, like=F.rms_norm)
class RMSNorm(Layer):
    """This is `F.rms_norm` with the parameter `weight`.

    >>> nn.RMSNorm(2)(jnd.array([[5.0, -5.0]])).round().tolist()
    [[1.0, -1.0]]
    """

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.normalized_shape = shape = _as_shape(normalized_shape)
        self.eps = eps
        self.weight = fresh_weights.constant(1, shape, dtype) if elementwise_affine else None

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LocalResponseNorm(SameRank, function=F.local_response_norm):
    """This is `F.local_response_norm` as a layer."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0


def _as_shape(shape: Ints) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(fresh_weights.count("normalized_shape", n) for n in lengths)
