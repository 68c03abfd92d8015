"""3×3 convolution by Winograd's F(4, 3): a 4×4 tile of outputs from 36 products, not 144.

With `B`, `G` and `A` as below, a tile is `Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A`. Summed over channels, the 36
products become one batched matrix product. The transforms go one axis at a time, as stacks of short
sums, which XLA compiles to plain vector loops.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._kernels.linear import product, with_backward
from jnd._kernels.platform import unfused
from jnd._kernels.window import Window, pad_spatial

_BT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_AT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_GG = np.kron(_G, _G).astype(np.float32)


def tiles(x: jax.Array, window: Window) -> tuple[int, ...]:
    """The number of tiles down and across the output for NHWC input."""
    return tuple(-(-n // 4) for n in window.output_shape(x.shape[1:3]))


def transform_weight(weight: jax.Array) -> jax.Array:
    """OIHW weights as `(36, O, I)`."""
    flat = jnp.einsum("tk,wk->tw", _GG, weight.reshape(-1, 9), precision="highest")
    return flat.reshape(36, *weight.shape[:2])


def conv(x: jax.Array, transformed: jax.Array, window: Window) -> jax.Array:
    """NHWC input with weights from `transform_weight`."""
    down, across = tiles(x, window)
    height, width = window.output_shape(x.shape[1:3])
    (top, _), (left, _) = window.padding
    padding = ((top, 4 * down + 2 - top - x.shape[1]), (left, 4 * across + 2 - left - x.shape[2]))
    products = product(_from_input(pad_spatial(x, padding)), transformed)
    y = _to_output(products.reshape(6, 6, len(x), down, across, -1))
    return y[:, :height, :width]


def _mix(
    matrix: Any, split: Callable[[jax.Array], Sequence[jax.Array]], x: jax.Array, axis: int
) -> jax.Array:
    """Each row of `matrix` times the parts of `x`, along a new axis."""

    def mixed(x: jax.Array) -> jax.Array:
        parts = [lax.expand_dims(part, [axis]) for part in split(x)]
        shape = [-1 if a == axis else 1 for a in range(parts[0].ndim)]
        columns = [column.reshape(shape) for column in matrix.T.astype(np.float32)]
        total: jax.Array = functools.reduce(operator.add, map(operator.mul, parts, columns))
        return total

    return unfused(mixed, x)


def _rows(x: jax.Array) -> list[jax.Array]:
    return [lax.index_in_dim(x, i, keepdims=False) for i in range(len(x))]


def _to_points(matrix: Any, x: jax.Array) -> jax.Array:
    """NHWC to `(6, 6, N, down, across, C)`: `matrix` times each tile, on both axes."""
    size = matrix.shape[1]

    def taps(x: jax.Array) -> list[jax.Array]:
        return [lax.slice_in_dim(x, k, x.shape[2] - size + k + 1, 4, 2) for k in range(size)]

    # The new axis goes in front, which moves the height to where the width was.
    return _mix(matrix, taps, _mix(matrix, taps, x, 0), 0)


def _input_forward(x: jax.Array) -> jax.Array:
    return _to_points(_BT, x).reshape(36, -1, x.shape[-1])


def _input_backward(grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # Tiles overlap by two, so each run of four also takes the end of the tile before it.
    overlapped = np.hstack([_BT.T[:4], np.pad(_BT.T[4:], ((0, 2), (0, 0)))])

    def own_and_before(x: jax.Array) -> list[jax.Array]:
        ends = [(1, None), (0, -1)]
        return [row for end in ends for row in _rows(lax.slice_in_dim(x, *end, axis=3))]

    def along(x: jax.Array, length: int) -> jax.Array:
        padded = jnp.pad(x, [(int(axis == 3),) * 2 for axis in range(x.ndim)])
        y = _mix(overlapped, own_and_before, padded, 3)
        return y.reshape(*y.shape[:2], -1, *y.shape[4:])[:, :, :length]

    batch, height, width, channels = shape
    grad = grad.reshape(6, 6, batch, height // 4, width // 4, channels)
    return along(along(grad, height), width)


def _output_forward(products: jax.Array) -> jax.Array:
    y = _mix(_AT, _rows, _mix(_AT, _rows, products, 3), 4)
    return y.reshape(len(y), 4 * y.shape[1], 4 * y.shape[3], -1)


_from_input = with_backward(_input_forward, _input_backward)
_to_output = with_backward(_output_forward, lambda grad, _: _to_points(_AT.T, grad))
