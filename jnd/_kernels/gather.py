"""Reading the windows of N...C input by gathers, which XLA turns into plain vector loops.

Slices would need a padded copy of the input, or a loop for each tap.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jnd._core.shape import Shape
from jnd._kernels.platform import unfused
from jnd._kernels.sparse import Matrix
from jnd._kernels.window import Window, pad_spatial


def can_index(shape: tuple[int, ...], window: Window) -> bool:
    """Whether 32 bits are enough for the places in one padded sample of NC... input."""
    padded = (n + lo + hi for n, (lo, hi) in zip(shape[2:], window.padding, strict=True))
    size = shape[1] * math.prod(padded)
    return jax.export.is_symbolic_dim(size) or size < 2**31


def at_places(x: jax.Array, places: Sequence[Matrix]) -> jax.Array:
    """`x` at these positions along each spatial axis. One outside reads the nearest inside."""
    batch, *lengths, channels = x.shape
    axes = zip(places, lengths, Shape(lengths).strides, strict=True)
    start = outer_sum([place.clip(0, n - 1) * step for place, n, step in axes], batch)
    return _runs(lax.reshape(x, (batch, math.prod(lengths), channels)), start, channels)


def taps(x: jax.Array, window: Window) -> list[jax.Array]:
    """`window.taps(x)`, of floats. XLA runs the step that makes `x` inside each tap."""
    lengths, bits = x.shape[1:-1], np.dtype(f"i{x.dtype.itemsize}")
    axes = zip(window.output_shape(lengths), window.stride, window.padding, strict=True)
    corners = [np.arange(n) * stride - lo for n, stride, (lo, _) in axes]

    def tap(offset: tuple[int, ...]) -> jax.Array:
        places = [corner + at for corner, at in zip(corners, offset, strict=True)]
        found = at_places(x, places).view(bits)
        for axis, (place, n) in enumerate(zip(places, lengths, strict=True), 1):
            if not (inside := (place >= 0) & (place < n)).all():
                # A `where` would put a branch in the loop, and a product would turn inf into NaN.
                found &= lax.broadcast_in_dim(-inside.astype(bits), found.shape, [axis])
        return found.view(x.dtype)

    return list(map(tap, window.offsets()))


def patches(x: jax.Array, window: Window) -> jax.Array:
    """`window.taps(x)`, side by side along the channels."""
    if math.prod(window.size) == 1:
        return window.taps(x)[0]
    out = window.output_shape(x.shape[1:-1])
    x = pad_spatial(x, window.padding)
    # Undilated, a whole row of the window lies together in memory.
    together = window.size[-1] if window.dilation[-1] == 1 else 1
    counts = (*out, *window.size[:-1], window.size[-1] // together)
    steps = Shape(x.shape).strides[1:-1]
    axes = zip(counts, window.stride + window.dilation, 2 * steps, strict=True)
    moves = [np.arange(count) * by * step for count, by, step in axes]

    def copy(x: jax.Array) -> jax.Array:
        flat = lax.reshape(x, (len(x), x.size // len(x)))
        return _runs(flat, outer_sum(moves, len(x)), together * x.shape[-1])

    return unfused(copy, x).reshape(len(x), *out, -1)


def outer_sum(vectors: Sequence[Matrix], batch: int) -> jax.Array:
    """Every sum of one integer from each vector, for each sample. Only the vectors are stored."""
    shape = (batch, *map(len, vectors))
    spread = (
        lax.broadcast_in_dim(v.astype(np.int32), shape, [i]) for i, v in enumerate(vectors, 1)
    )
    return functools.reduce(lax.add, spread)


def _runs(x: jax.Array, start: jax.Array, length: int) -> jax.Array:
    """`length` elements of each sample from every `start` on axis 1, along a new last axis."""
    numbers = lax.GatherDimensionNumbers((start.ndim,), (1,) * (x.ndim - 2), (1,), (0,), (0,))
    sizes = (1,) * (x.ndim - 1) + (length,)
    return lax.gather(x, lax.expand_dims(start, [-1]), numbers, sizes, mode="promise_in_bounds")
