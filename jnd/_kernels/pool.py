"""Pooling."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._kernels import native
from jnd._kernels.convolution import Conv, InputGradient
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel
from jnd._kernels.resample import largest_over, spans, sums_over
from jnd._kernels.window import MAX_TAPS, Window


def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """The largest element of each window of NC... input."""
    kernel = MaxPool(window)
    return (kernel if jnp.issubdtype(x.dtype, jnp.floating) else kernel.plain)(x)[0]


@dataclasses.dataclass(frozen=True)
class MaxPool(Kernel):
    """As in torch, the first of equal values takes the gradient, and the last NaN beats all."""

    window: Window

    def plain(self, x: jax.Array) -> Arrays:
        least = np.array(lowest(x.dtype), x.dtype)
        if max(self.window.dilation) == 1:
            return [_reduce_window(x, least, lax.max, self.window)]
        return self._at_winners(x)  # XLA has no gradient for a dilated window.

    def portable(self, x: jax.Array) -> Arrays:
        if math.prod(self.window.size) > MAX_TAPS // 2 or not x.size:
            return self._at_winners(x)
        best, *others = self.window.taps(x, -math.inf)
        # Padding must lose even to minus infinity, or the gradient would be dropped.
        seen, *inside = self.window.taps(jnp.ones((1, 1, *x.shape[2:]), bool))
        for tap, real in zip(others, inside, strict=True):
            best = jnp.where((tap > best) | (tap != tap) | ~seen, tap, best)
            seen |= real
        return [best]

    def native(self, x: jax.Array) -> Arrays | None:
        if not self._suits(x):
            return None
        if tables := _by_axis(self.window, x):
            return [largest_over(x, tables)]
        shape = (*x.shape[:2], *self.window.output_shape(x.shape[2:]))
        return native.call(
            "max_pool", {"y": native.shaped(shape, x.dtype)}, x=x, window=self.window.as_ints()
        )

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        if not self._suits(x := operands[0]):
            return None
        if tables := _by_axis(self.window, x):
            return {0: jax.vjp(lambda x: largest_over(x, tables), x)[1](cotangents[0])[0]}
        window = self.window.as_ints()
        return {
            0: native.call("max_pool_backward", {"dx": x}, x=x, dy=cotangents[0], window=window)[0]
        }

    def _suits(self, x: jax.Array) -> bool:
        return math.prod(x.shape[2:]) < 2**31 - 1 and native.suits(x.size * native.ELEMENT_WORK, x)

    def _at_winners(self, x: jax.Array) -> Arrays:
        index = winners(x, self.window)
        least = np.array(lowest(x.dtype), x.dtype)
        return [jnp.where(index < math.prod(x.shape[2:]), at_positions(x, index), least)]


@dataclasses.dataclass(frozen=True)
class SumPool(Kernel):
    """The sum of each window. Natively it is a depthwise convolution with filters of ones."""

    window: Window

    def plain(self, x: jax.Array) -> Arrays:
        return [_reduce_window(x, np.zeros((), x.dtype), lax.add, self.window)]

    def portable(self, x: jax.Array) -> Arrays:
        if math.prod(self.window.size) > MAX_TAPS // 2 or not x.size:
            return self.plain(x)
        return [functools.reduce(operator.add, self.window.taps(x))]

    def native(self, x: jax.Array) -> Arrays | None:
        if tables := _by_axis(self.window, x):
            return [sums_over(x, tables)]
        return Conv(self.window, x.shape[1], x.shape[2:]).native(x, self._ones(x))

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        (x,) = operands
        if tables := _by_axis(self.window, x):
            return {0: jax.vjp(lambda x: sums_over(x, tables), x)[1](cotangents[0])[0]}
        found = InputGradient(self.window, x.shape[1], x.shape[2:]).native(
            cotangents[0], self._ones(x)
        )
        return None if found is None else {0: found[0]}

    def _ones(self, x: jax.Array) -> jax.Array:
        return jnp.ones((x.shape[1], 1, *self.window.size), x.dtype)


def _by_axis(window: Window, x: jax.Array) -> list[jax.Array] | None:
    """Each axis's `spans`, for large windows that are few or far apart. Those are best taken so."""
    counts = window.output_shape(x.shape[2:])
    axes = list(zip(x.shape[2:], counts, window.size, window.stride, window.padding, strict=True))
    if math.prod(window.size) <= MAX_TAPS // 2 or max(window.dilation) > 1:
        return None
    if any(m * size > 8 * n for n, m, size, _, _ in axes):
        return None
    starts = [(np.arange(m) * stride - lo, size, n) for n, m, size, stride, (lo, _) in axes]
    return [spans(start.clip(0), (start + size).clip(0, n)) for start, size, n in starts]


def winners(x: jax.Array, window: Window) -> jax.Array:
    """The position in its flattened plane of the largest element of each window."""
    count = math.prod(x.shape[2:])
    position = lax.broadcast(jnp.arange(count).reshape(x.shape[2:]), x.shape[:2])

    def better(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (u, i), (v, j) = a, b
        ahead = jnp.where(v != v, (u != u) & (i > j), (u != u) | (u > v) | ((u == v) & (i < j)))
        return jnp.where(ahead, u, v), jnp.where(ahead, i, j)

    # The padding has the lowest value at the last position, so it loses even a tie.
    padding = (np.array(lowest(x.dtype), x.dtype), np.array(count, position.dtype))
    index: jax.Array = _reduce_window((lax.stop_gradient(x), position), padding, better, window)[1]
    return index


def at_positions(x: jax.Array, position: jax.Array) -> jax.Array:
    """The elements at `(N, C, ...)` positions in the flattened planes of NC... input."""
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    flat = position.reshape(*x.shape[:2], math.prod(position.shape[2:]))
    return jnp.take_along_axis(planes, flat, 2, mode="clip").reshape(position.shape)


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
