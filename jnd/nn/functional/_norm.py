"""Normalisation. Statistics are worked in float32 or wider, whatever the input's dtype."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.docstrings import documented
from jnd._core.errors import as_int
from jnd._core.op import op
from jnd._kernels.norm import ChannelNorm, RowNorm, StoredNorm
from jnd.nn.functional._arguments import (
    Ints,
    as_stored,
    check_channels,
    check_min_rank,
    floating,
    stored_weights,
    widened,
)

_AFFINE = """
Args:
    input: `(N, C, ...)`.
    weight: A scale for each channel, `(C,)`.
    bias: A shift for each channel, `(C,)`.
    momentum: The weight of the new batch in the running statistics.
    eps: Keeps the divisor above 0.

Returns:
    An array like the input.
"""
_LAST_AXES = """
Args:
    input: `(..., *normalized_shape)`.
    normalized_shape: The lengths of the axes to normalise over: usually one, the width.
    weight: A scale for each element, in that shape.
    bias: A shift for each element, in that shape.
"""

PerChannel = Like[Literal[1]] | None


@documented(_AFFINE)
@op(static_argnames="eps", inline=True)
def batch_norm(
    input: ArrayLike,
    running_mean: PerChannel,
    running_var: PerChannel,
    weight: PerChannel = None,
    bias: PerChannel = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalise each channel over the batch: `(x - mean) / sqrt(var + eps) * weight + bias`.

    In training, `mean` and `var` are the batch's, and the running statistics move towards them. In
    inference they are the running statistics.

    Args:
        running_mean: `(C,)`, or in training None.
        running_var: `(C,)`, or in training None. It follows the unbiased variance.
        training: Whether to use the batch's statistics.

    Returns:
        An array like the input. In training, `(output, new_mean, new_var)`.

    >>> x = jnd.array([[1.0], [3.0]])
    >>> y, mean, var = F.batch_norm(x, jnd.zeros(1), jnd.ones(1), training=True, momentum=0.5)
    >>> mean.item(), var.item()
    (1.0, 1.5)
    """
    x, scale, shift = _per_channel(input, weight, bias, running_mean, running_var)
    if not training:
        return _by_running(x, running_mean, running_var, scale, shift, eps)
    count = x.size // x.shape[1] if x.shape[1] else 0
    if count == 1:
        raise ValueError(
            f"training needs more than one value per channel, got input of shape {x.shape}. "
            "Use a larger batch, or drop a last batch of one"
        )
    if count == 0:
        return wrap(x), running_mean, running_var
    y, mean, var = ChannelNorm(0, eps)(x, scale, shift)
    moved = _moved(running_mean, mean, momentum)
    return wrap(y), moved, _moved(running_var, _unbiased(var, count), momentum)


@documented(_AFFINE)
@op(static_argnames="eps", inline=True)
def instance_norm(
    input: ArrayLike,
    running_mean: PerChannel = None,
    running_var: PerChannel = None,
    weight: PerChannel = None,
    bias: PerChannel = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalise each channel of each sample: `(x - mean) / sqrt(var + eps) * weight + bias`.

    Args:
        running_mean: `(C,)`: an average of the samples' means to keep up, or None.
        running_var: Likewise for their variances.
        use_input_stats: With False, it normalises by the running statistics instead.

    Returns:
        An array like the input. If it updates running statistics, `(output, new_mean, new_var)`.

    >>> F.instance_norm(jnd.array([[[1.0, 3.0], [10.0, 30.0]]])).round().tolist()
    [[[-1.0, 1.0], [-1.0, 1.0]]]
    """
    x, scale, shift = _per_channel(input, weight, bias, running_mean, running_var)
    if not use_input_stats:
        return _by_running(x, running_mean, running_var, scale, shift, eps)
    count = math.prod(x.shape[2:])
    if count == 1:
        raise ValueError(f"needs more than one spatial element, got input of shape {x.shape}")
    y, mean, var = ChannelNorm(max(x.shape[1], 1), eps)(x, scale, shift)
    output = wrap(y)
    if running_mean is None:
        return output
    mean, var = (s.mean(0)[: x.shape[1]] for s in (mean, _unbiased(var, count)))
    return output, _moved(running_mean, mean, momentum), _moved(running_var, var, momentum)


@documented(_AFFINE)
@op(static_argnames="eps", inline=True)
def group_norm(
    input: Like[R],
    num_groups: int,
    weight: PerChannel = None,
    bias: PerChannel = None,
    eps: float = 1e-5,
) -> NDArray[R]:
    """Normalise groups of channels in each sample: `(x - mean) / sqrt(var + eps) * weight + bias`.

    The statistics are over a group's channels and all positions, so the batch's size does not
    matter.

    Args:
        num_groups: The number of groups, which divides `C`.

    >>> F.group_norm(jnd.array([[1.0, 3.0, 10.0, 30.0]]), 2).round().tolist()
    [[-1.0, 1.0, -1.0, 1.0]]
    """
    x, scale, shift = _per_channel(input, weight, bias, None, None)
    if x.shape[1] % as_int("num_groups", num_groups, 1):
        raise ValueError(f"num_groups={num_groups} must divide the channels of shape {x.shape}")
    return wrap(ChannelNorm(num_groups, eps)(x, scale, shift)[0])


@documented(_LAST_AXES, _AFFINE)
@op(static_argnames="eps", inline=True)
def layer_norm(
    input: Like[R],
    normalized_shape: Ints,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> NDArray[R]:
    """Normalise over the last axes: `(x - mean) / sqrt(var + eps) * weight + bias`.

    >>> F.layer_norm(jnd.array([[1.0, 3.0], [30.0, 10.0]]), 2).round().tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """
    return _by_rows(RowNorm(True, eps), input, normalized_shape, weight, bias)


@documented(_LAST_AXES, _AFFINE)
@op(static_argnames="eps", inline=True)
def rms_norm(
    input: Like[R],
    normalized_shape: Ints,
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> NDArray[R]:
    """Scale the last axes to a root mean square of 1: `x / sqrt(mean(x ** 2) + eps) * weight`.

    Args:
        eps: Keeps the divisor above 0. By default it is the machine epsilon, of at least float32.

    >>> F.rms_norm(jnd.array([[5.0, -5.0]]), 2).round().tolist()
    [[1.0, -1.0]]
    """
    eps = float(np.finfo(widened(floating("input", input)).dtype).eps) if eps is None else eps
    return _by_rows(RowNorm(False, eps), input, normalized_shape, weight, None)


@documented(_AFFINE)
@op
def local_response_norm(
    input: Like[R], size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> NDArray[R]:
    """AlexNet's norm: `x / (k + alpha * mean(x ** 2)) ** beta`, with the mean over nearby channels.

    Args:
        size: How many channels the mean covers.
        alpha: The weight of that mean.
        beta: The power.
        k: What is added before the power is taken.

    >>> F.local_response_norm(jnd.ones((2, 8, 5, 5)), size=3).shape
    (2, 8, 5, 5)
    """
    given = floating("input", input)
    check_min_rank("input", given, 3)
    x, ones = widened(given), (1,) * given.ndim
    padding = [(0, 0), (size // 2, (as_int("size", size, 1) - 1) // 2), *[(0, 0)] * (x.ndim - 2)]
    total = lax.reduce_window(x * x, 0.0, lax.add, (1, size, *ones[2:]), ones, padding)
    return wrap((x / (k + alpha * total / size) ** beta).astype(given.dtype))


def _per_channel(
    input: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The input, and a scale and a shift for each channel."""
    given = floating("input", input)
    check_min_rank("input", given, 2)
    if (running_mean is None) != (running_var is None):
        raise ValueError("give both of running_mean and running_var, or neither")
    for vector in (running_mean, running_var, weight, bias):
        if vector is not None:
            check_channels(given.shape, 1, len(raw(vector)))
    return given, *_affine(given, given.shape[1:2], weight, bias)


def _by_running(
    x: jax.Array,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    scale: jax.Array,
    shift: jax.Array,
    eps: float,
) -> NDArray:
    if mean is None or var is None:
        raise ValueError("outside training, running_mean and running_var are needed; got None")
    statistics = (as_stored(raw(each), x) for each in (mean, var))
    (y,) = StoredNorm(eps)(x, *statistics, scale, shift)
    return wrap(y)


def _unbiased(var: jax.Array, count: int) -> jax.Array:
    return var + var / (count - 1)


def _moved(running: ArrayLike | None, batch: jax.Array, momentum: float) -> NDArray | None:
    if running is None:
        return None
    old = floating("a running statistic", running)
    moved = (1 - momentum) * widened(old) + momentum * lax.stop_gradient(batch)
    return wrap(moved.astype(old.dtype))


def _by_rows(
    kernel: RowNorm,
    input: ArrayLike,
    normalized_shape: Ints,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
) -> NDArray:
    given = floating("input", input)
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if not shape or given.shape[-len(shape) :] != shape:
        raise ValueError(f"input must end in normalized_shape={shape}, got shape {given.shape}")
    return wrap(kernel(given, *_affine(given, shape, weight, bias))[0])


def _affine(
    x: jax.Array, shape: tuple[int, ...], weight: ArrayLike | None, bias: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """The weight and the bias, or ones and zeros in their place."""
    return (
        jnp.ones(shape, x.dtype) if weight is None else stored_weights("weight", weight, x, shape),
        jnp.zeros(shape, x.dtype) if bias is None else stored_weights("bias", bias, x, shape),
    )
