"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank4, Rank5, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_rank
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, in_training
from jnd.nn._base.function_layer import SameRank
from jnd.nn._base.layer import Layer
from jnd.nn._base.sealing import buffer
from jnd.nn.functional._arguments import Ints, R1d, check_channels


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
            self.num_batches_tracked = buffer(jnp.zeros((), int))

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
            ctx.update(self, running_mean=mean, running_var=var, num_batches_tracked=count)
        return wrap(y.data)


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for `(N, C)` or `(N, C, L)` input."""

    def __call__(self, x: Like[R1d], ctx: Context | None = None) -> NDArray[R1d]:
        return self._normalize(x, ctx, (2, 3))


class BatchNorm2d(_BatchNorm):
    """`F.batch_norm` of `(N, C, H, W)` input, with its running statistics as buffers.

    Inside `nn.train` it normalises by the batch and updates them; outside, it normalises by them.
    `momentum` is the weight of the new batch, and None gives every batch so far the same weight.
    With `track_running_stats=False` it always normalises by the batch.
    """

    def __call__(self, x: Like[Literal[4]], ctx: Context | None = None) -> Rank4:
        return self._normalize(x, ctx, (4,))


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` for `(N, C, D, H, W)` input."""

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
            y, mean, var = y
            ctx.update(self, running_mean=mean, running_var=var)
        return wrap(y.data.reshape(given.shape))


class InstanceNorm1d(_InstanceNorm):
    """`F.instance_norm` of `(N, C, L)` or `(C, L)` input."""

    _dims = 1


class InstanceNorm2d(_InstanceNorm):
    """`F.instance_norm` of `(N, C, H, W)` or `(C, H, W)` input."""

    _dims = 2


class InstanceNorm3d(_InstanceNorm):
    """`F.instance_norm` of `(N, C, D, H, W)` or `(C, D, H, W)` input."""

    _dims = 3


class GroupNorm(_Affine):
    """`F.group_norm` with a learned scale and shift for each channel."""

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


class LayerNorm(_Affine):
    """`F.layer_norm` with a learned scale and shift for each element."""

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


class RMSNorm(Layer):
    """`F.rms_norm` with a learned scale for each element."""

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
    """`F.local_response_norm` as a layer."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0


def _as_shape(shape: Ints) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(fresh_weights.count("normalized_shape", n) for n in lengths)
