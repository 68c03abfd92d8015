"""Pooling."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._kernels import gather
from jnd._kernels.max_taps import max_of_taps
from jnd._kernels.platform import by_platform, channels_first, channels_last
from jnd._kernels.window import Window

# The tap form unrolls the window, and compiles slowly past 5x5.
_MAX_TAPS = 27


def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """The largest element of each window of NC... input."""
    plain = functools.partial(plain_max_pool, window=window)
    if not jnp.issubdtype(x.dtype, jnp.floating) or 0 in x.shape:
        return plain(x)

    def by_taps(x: jax.Array) -> jax.Array:
        return channels_first(max_of_taps(channels_last(x), window))

    small = _has_tap_form(x, window)
    if any(d > 1 for d in window.dilation):  # XLA has no gradient for a dilated window.
        return by_taps(x) if small else max_pool_with_indices(x, window)[0]
    return by_platform(x, cpu=by_taps, plain=plain) if small else plain(x)


def _has_tap_form(x: jax.Array, window: Window) -> bool:
    return math.prod(window.size) <= _MAX_TAPS and gather.can_index(x.shape, window)


def max_pool_with_indices(x: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    """`max_pool`, and each winner's position in its flattened plane."""
    count = math.prod(x.shape[2:])
    position = lax.broadcast(jnp.arange(count).reshape(x.shape[2:]), x.shape[:2])

    def better(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (u, i), (v, j) = a, b
        ahead = jnp.where(v != v, (u != u) & (i > j), (u != u) | (u > v) | ((u == v) & (i < j)))
        return jnp.where(ahead, u, v), jnp.where(ahead, i, j)

    # The padding has the lowest value at the last position, so it loses even a tie.
    padding = (np.array(lowest(x.dtype), x.dtype), np.array(count, position.dtype))
    _, index = _reduce_window((lax.stop_gradient(x), position), padding, better, window)
    if _has_tap_form(x, window):  # Saved graphs ask for indices that they never use.
        return max_pool(x, window), index
    return jnp.where(index < count, at_positions(x, index), padding[0]), index


def at_positions(x: jax.Array, position: jax.Array) -> jax.Array:
    """The elements at `(N, C, ...)` positions in the flattened planes of NC... input."""
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    flat = position.reshape(*x.shape[:2], math.prod(position.shape[2:]))
    return jnp.take_along_axis(planes, flat, 2, mode="clip").reshape(position.shape)


def mean_pool(x: jax.Array, window: Window, divisor: np.typing.NDArray[Any]) -> jax.Array:
    """The sum of each window of NC... input, over a divisor for each window position."""

    def plain(x: jax.Array) -> jax.Array:
        total: jax.Array = _reduce_window(x, np.zeros((), x.dtype), lax.add, window)
        return total / lax.broadcast_to_rank(divisor, x.ndim)

    def cpu(x: jax.Array) -> jax.Array:
        total: jax.Array = functools.reduce(operator.add, window.taps(channels_last(x)))
        return channels_first(total / lax.broadcast_to_rank(divisor[..., None], x.ndim))

    if math.prod(window.size) > _MAX_TAPS:
        return plain(x)
    return by_platform(x, cpu=cpu, plain=plain)


def block_means(x: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """The means of NC... input over equal blocks, `sizes` of them along the spatial axes."""
    split = [k for n, m in zip(x.shape[2:], sizes, strict=True) for k in (m, n // m)]

    def plain(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], *split).mean(range(3, 2 + len(split), 2))

    def cpu(x: jax.Array) -> jax.Array:
        blocks = channels_last(x).reshape(x.shape[0], *split, x.shape[1])
        return channels_first(blocks.mean(range(2, 1 + len(split), 2)))

    return by_platform(x, cpu=cpu, plain=plain)


def plain_max_pool(x: jax.Array, window: Window) -> jax.Array:
    """XLA's windowed reduction."""
    out: jax.Array = _reduce_window(x, np.array(lowest(x.dtype), x.dtype), lax.max, window)
    return out


def _reduce_window(x: Any, identity: Any, reducer: Callable[..., Any], window: Window) -> Any:
    return lax.reduce_window(
        x,
        identity,
        reducer,
        (1, 1, *window.size),
        (1, 1, *window.stride),
        ((0, 0), (0, 0), *window.padding),
        window_dilation=(1, 1, *window.dilation),
    )


def lowest(dtype: np.dtype[Any]) -> float:
    """The value that loses to every other, and so pads a max pool."""
    return -math.inf if jnp.issubdtype(dtype, jnp.floating) else int(np.iinfo(dtype).min)
