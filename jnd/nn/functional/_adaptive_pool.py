"""Pooling to a given output size."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd._core.array import ArrayLike, Like, NDArray, raw, wrap
from jnd._core.docstrings import documented
from jnd._core.errors import as_ints
from jnd._core.op import op
from jnd._kernels import pool as kernels
from jnd._kernels.resample import largest_over, spans, sums_over
from jnd.nn.functional._arguments import (
    Ints,
    R1d,
    R2d,
    R3d,
    as_given,
    batched,
    floating,
    shaped_weights,
    widened,
)

_ADAPTIVE = """
Going from length `n` to `m`, window `i` runs from `floor(i * n / m)` to `ceil((i + 1) * n / m)`.

Args:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.
    output_size: The new lengths: one for all spatial axes, or one for each, where None keeps it.

Returns:
    `(N, C, *output_size)`.
"""
_MEAN = """
>>> F.adaptive_avg_pool<n>d(jnd.ones((2, 3, <7>)), output_size=1).shape
(2, 3, <1>)
"""
_MAX = """
Args:
    return_indices: Whether to return `(values, indices)`, as `max_pool<n>d` does.

>>> F.adaptive_max_pool<n>d(jnd.ones((2, 3, <7>)), output_size=3).shape
(2, 3, <3>)
"""
_FRACTIONAL = """
It shrinks by any factor, such as 1.4. The steps are drawn anew for each channel of each sample.

Args:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.
    kernel_size: The size of a window: one number, or one for each spatial axis.
    output_size: The new lengths.
    output_ratio: In place of `output_size`, the new lengths as a fraction of the old.
    return_indices: Whether to return `(values, indices)`, as `max_pool<n>d` does.
    _random_samples: As in torch, `(N, C, <n>)` numbers from 0 to 1 that fix the steps.
    key: The source of those numbers, if they are not given.

Returns:
    `(N, C, *output_size)`.

>>> x, key = jnd.ones((2, 3, <10>)), jax.random.key(0)
>>> F.fractional_max_pool<n>d(x, 2, output_size=7, key=key).shape
(2, 3, <7>)
"""

# None keeps an axis as it is.
OutputSize: TypeAlias = int | Sequence[int | None] | None
Ratios: TypeAlias = float | Sequence[float] | None


@documented(_MEAN, _ADAPTIVE, dims=1)
@op
def adaptive_avg_pool1d(input: Like[R1d], output_size: OutputSize) -> NDArray[R1d]:
    """Average pooling over one axis, with windows chosen to give `output_size`."""
    return adaptive_avg_pool(1, input, output_size)


@documented(_MEAN, _ADAPTIVE, dims=2)
@op
def adaptive_avg_pool2d(input: Like[R2d], output_size: OutputSize) -> NDArray[R2d]:
    """Average pooling over two axes, with windows chosen to give `output_size`."""
    return adaptive_avg_pool(2, input, output_size)


@documented(_MEAN, _ADAPTIVE, dims=3)
@op
def adaptive_avg_pool3d(input: Like[R3d], output_size: OutputSize) -> NDArray[R3d]:
    """Average pooling over three axes, with windows chosen to give `output_size`."""
    return adaptive_avg_pool(3, input, output_size)


@documented(_MAX, _ADAPTIVE, dims=1)
@op
def adaptive_max_pool1d(
    input: Like[R1d], output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Max pooling over one axis, with windows chosen to give `output_size`."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


@documented(_MAX, _ADAPTIVE, dims=2)
@op
def adaptive_max_pool2d(
    input: Like[R2d], output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Max pooling over two axes, with windows chosen to give `output_size`."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


@documented(_MAX, _ADAPTIVE, dims=3)
@op
def adaptive_max_pool3d(
    input: Like[R3d], output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Max pooling over three axes, with windows chosen to give `output_size`."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


@documented(_FRACTIONAL, dims=2)
@op(static_argnames="output_ratio")
def fractional_max_pool2d(
    input: Like[R2d],
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: Ratios = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: jax.Array | None = None,
) -> Any:
    """Max pooling over two axes, with windows at random uneven steps."""
    return _fractional(
        2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples, key
    )


@documented(_FRACTIONAL, dims=3)
@op(static_argnames="output_ratio")
def fractional_max_pool3d(
    input: Like[R3d],
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: Ratios = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: jax.Array | None = None,
) -> Any:
    """Max pooling over three axes, with windows at random uneven steps."""
    return _fractional(
        3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples, key
    )


def adaptive_avg_pool(dims: int, input: ArrayLike, output_size: OutputSize) -> NDArray:
    """The body of the adaptive average pools."""
    given = floating("input", input)
    x = widened(batched(given, dims))
    sizes = _output_sizes(x, output_size)
    if all(m and n % m == 0 for n, m in zip(x.shape[2:], sizes, strict=True)):
        split = [k for n, m in zip(x.shape[2:], sizes, strict=True) for k in (m, n // m)]
        x = x.reshape(*x.shape[:2], *split).mean(range(3, 2 + len(split), 2))
    else:
        bounds = [_bounds(n, m) for n, m in zip(x.shape[2:], sizes, strict=True)]
        counts = functools.reduce(np.multiply.outer, [stop - start for start, stop in bounds])
        x = sums_over(x, [spans(*each) for each in bounds]) / counts[None, None].astype(x.dtype)
    return wrap(as_given(x, given).astype(given.dtype))


def _adaptive_max_pool(
    dims: int, input: ArrayLike, output_size: OutputSize, return_indices: bool
) -> Any:
    given = floating("input", input)
    x = batched(given, dims)
    sizes = _output_sizes(x, output_size)
    tables = [spans(*_bounds(n, m)) for n, m in zip(x.shape[2:], sizes, strict=True)]
    if not return_indices:
        return wrap(as_given(largest_over(x, tables), given))
    windows = [jnp.where(index < 0, index[:, :1], index)[None, None] for index in tables]
    return _largest(x, windows, given, return_indices)


def _fractional(
    dims: int,
    input: ArrayLike,
    kernel_size: Ints,
    output_size: Ints | None,
    output_ratio: Ratios,
    return_indices: bool,
    samples: ArrayLike | None,
    key: jax.Array | None,
) -> Any:
    given = floating("input", input)
    x = batched(given, dims)
    if (output_size is None) == (output_ratio is None):
        raise ValueError("give exactly one of output_size and output_ratio")
    if output_size is None:
        ratios = np.broadcast_to(np.asarray(output_ratio), dims)
        output_size = [int(n * ratio) for n, ratio in zip(x.shape[2:], ratios, strict=True)]
    kernel = as_ints("kernel_size", kernel_size, dims, 1)
    sizes = as_ints("output_size", output_size, dims, 1)
    if samples is not None:
        used = raw(samples)[: len(x)]  # torch ignores rows beyond the batch.
        offsets = shaped_weights("_random_samples", used, widened(x), (*x.shape[:2], dims))
        # torch lists the width first in two dimensions, and last in three.
        offsets = jnp.moveaxis(offsets, 2, 0)[:: -1 if dims == 2 else 1, ..., None]
    elif key is None:
        raise TypeError("the windows are random: pass key=, or torch's _random_samples")
    else:
        offsets = jax.random.uniform(key, (dims, *x.shape[:2], 1), jnp.float32)
    windows = []
    for n, k, m, u in zip(x.shape[2:], kernel, sizes, offsets, strict=True):
        if m + k - 1 > n:
            raise ValueError(
                f"output_size={sizes} with kernel_size={kernel} is too large "
                f"for an input of size {x.shape[2:]}"
            )
        step = (n - k) / max(m - 1, 1)
        starts = jnp.trunc((np.arange(m)[None, None] + u) * step) - jnp.trunc(u * step)
        windows.append(
            starts.astype(int).at[..., -1].set(n - k)[..., None] + np.arange(k)[None, None, None]
        )
    return _largest(x, windows, given, return_indices)


def _output_sizes(x: jax.Array, output_size: OutputSize) -> tuple[int, ...]:
    lengths = x.shape[2:]
    if 0 in lengths:
        raise ValueError(f"input has an empty spatial axis: its shape is {x.shape}")
    asked = output_size if isinstance(output_size, Sequence) else [output_size] * len(lengths)
    if len(asked) != len(lengths):
        raise ValueError(f"output_size must have {len(lengths)} entries, got {output_size}")
    kept = tuple(n if m is None else m for n, m in zip(lengths, asked, strict=True))
    return as_ints("output_size", kept, len(lengths), 0)


def _bounds(n: int, m: int) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    """Where each of `m` windows starts and stops."""
    i = np.arange(m)
    return i * n // max(m, 1), -(-(i + 1) * n // max(m, 1))


def _largest(x: jax.Array, windows: Sequence[Any], given: jax.Array, return_indices: bool) -> Any:
    """Maxima over windows given for each axis as positions of shape `(N, C, windows, taps)`."""
    dims = len(windows)
    position: Any = 0
    for axis, window in enumerate(windows):
        others = [2 + a + half for half in (0, dims) for a in range(dims) if a != axis]
        position = position * x.shape[2 + axis] + jnp.expand_dims(window, others)
    sizes, taps = position.shape[2 : 2 + dims], math.prod(position.shape[2 + dims :])
    position = jnp.broadcast_to(
        position.reshape(*position.shape[:2], *sizes, taps), (*x.shape[:2], *sizes, taps)
    )
    seen = kernels.at_positions(jax.lax.stop_gradient(x), position)
    # The last NaN wins, or else the first of the largest.
    last_nan = jnp.where(jnp.isnan(seen), position, -1).max(-1)
    first = jnp.take_along_axis(position, seen.argmax(-1, keepdims=True), -1)[..., 0]
    index = jnp.where(last_nan >= 0, last_nan, first)
    values = wrap(as_given(kernels.at_positions(x, index), given))
    return (values, wrap(as_given(index, given))) if return_indices else values
