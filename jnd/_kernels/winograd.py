"""3×3 convolution by Winograd's F(4, 3): a 4×4 tile of outputs from 36 products, not 144.

With `B`, `G` and `A` as below, a tile is `Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A`. Summed over channels, the 36
products become one batched matrix product. The transforms go one axis at a time, as stacks of short
sums, which XLA compiles to plain vector loops.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._kernels.linear import product, with_backward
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


def _mix(matrix: Any, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Each row of `matrix` times `parts`, stacked along a new axis."""

    def row(factors: list[int]) -> jax.Array:
        terms = [x if c == 1 else x * c for c, x in zip(factors, parts, strict=True) if c]
        total: jax.Array = functools.reduce(operator.add, terms)
        return total

    return jnp.stack([row(factors) for factors in matrix.tolist()], axis)


def _taps(x: jax.Array, axis: int, count: int) -> list[jax.Array]:
    """Element 0 of every tile along `axis`, then element 1, and so on."""
    return [lax.slice_in_dim(x, k, x.shape[axis] - count + k + 1, 4, axis) for k in range(count)]


def _input_forward(x: jax.Array) -> jax.Array:
    rows = _mix(_BT, _taps(x, 2, 6), 0)
    return _mix(_BT, _taps(rows, 2, 6), 0).reshape(36, -1, x.shape[-1])


def _input_backward(grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # Tiles overlap by two, so each run of four also takes the end of the tile before it.
    overlapped = np.hstack([_BT.T[:4], np.pad(_BT.T[4:], ((0, 2), (0, 0)))])

    def along(x: jax.Array, axis: int, length: int) -> jax.Array:
        widths = [(int(a == axis + 1),) * 2 for a in range(x.ndim)]
        x = jnp.pad(x, widths)
        own, before = (
            list(lax.slice_in_dim(x, *ends, axis=axis + 1)) for ends in ((1, None), (0, -1))
        )
        y = _mix(overlapped, own + before, axis + 1)
        y = y.reshape(*y.shape[:axis], -1, *y.shape[axis + 2 :])
        return lax.slice_in_dim(y, 0, length, axis=axis)

    batch, height, width, channels = shape
    grad = grad.reshape(6, 6, batch, height // 4, width // 4, channels)
    return along(along(grad, 2, height), 2, width)


def _output_forward(products: jax.Array) -> jax.Array:
    y = _mix(_AT, list(_mix(_AT, list(products), 3)), 4)
    return y.reshape(len(y), 4 * y.shape[1], 4 * y.shape[3], -1)


def _output_backward(grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _mix(_AT.T, _taps(_mix(_AT.T, _taps(grad, 2, 4), 0), 2, 4), 0)


_from_input = with_backward(_input_forward, _input_backward)
_to_output = with_backward(_output_forward, _output_backward)
