"""3×3 convolution by Winograd's F(4, 3): a 4×4 tile of outputs from 36 products, not 144.

With `B`, `G` and `A` as below, a tile is `Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A`. Summed over channels, the 36
products become one batched matrix product. The transforms go one axis at a time.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jnd._kernels.linear import product, transposed, with_backward
from jnd._kernels.sparse import Matrix, sparse_einsum
from jnd._kernels.window import Window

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
# While tracing, each transform is a dense matrix of 1.5 times this squared, in bytes.
_MAX_SIDE = 4096
# Where it draws level with the direct sum: 26 channels in and out, and so many multiply-adds.
_MIN_WIDTH = 13
_MIN_WORK = 1 << 24


def suits(weight: jax.Array) -> bool:
    """Whether OI... weights could go this way."""
    # Its rounding error is too much for half precision, and whoever uses float64 wants none.
    return weight.shape[2:] == (3, 3) and weight.dtype == "float32" and _width(weight) >= _MIN_WIDTH


def wins(batch: int, out: tuple[int, ...], weight: jax.Array, window: Window) -> bool:
    """Whether to come here with OI... weights, for an output of these spatial lengths."""
    if not suits(weight) or max(*window.stride, *window.dilation) > 1 or max(out) > _MAX_SIDE:
        return False
    tiles = math.prod(_tiles(out))
    filled = math.prod(out) / (16 * tiles)
    return (
        filled >= 0.5
        and filled * _width(weight) >= _MIN_WIDTH
        and batch * math.prod(out) * weight.size >= _MIN_WORK
        # Its weights are four times as large, which only enough tiles pay for.
        and batch * tiles >= 32
    )


def _width(weight: jax.Array) -> float:
    """What it saves grows as the product of the channel counts, and its transforms as their sum."""
    outputs, inputs = weight.shape[:2]
    return outputs * inputs / max(outputs + inputs, 1)


def _tiles(out: tuple[int, ...]) -> list[int]:
    return [-(-n // 4) for n in out]


def transform_weight(weight: jax.Array) -> jax.Array:
    """OIHW weights as `(36, O, I)`."""
    # Left to autodiff, the gradient is a product nine columns wide, which is several times slower.
    transform = with_backward(
        lambda w: jnp.inner(_GG, w), lambda grad, _: transposed(jnp.dot(_GG.T, grad))
    )
    return transform(weight.reshape(-1, 9)).reshape(36, *weight.shape[:2])


def conv(x: jax.Array, transformed: jax.Array, window: Window) -> jax.Array:
    """NHWC input with weights from `transform_weight`."""
    height, width = window.output_shape(x.shape[1:3])
    down, across = _tiles((height, width))
    (top, _), (left, _) = window.padding
    # Tile (i, j) has the points (a, b).
    v = sparse_einsum("aih,nhwc->aniwc", _tiled(_BT, down, top, x.shape[1]), x)
    v = sparse_einsum("bjw,aniwc->abnijc", _tiled(_BT, across, left, x.shape[2]), v)
    y = product(v.reshape(36, -1, v.shape[-1]), transformed).reshape(*v.shape[:-1], -1)
    y = sparse_einsum("bjw,abnijc->aniwc", _tiled(_AT.T, across, 0, width), y)
    return sparse_einsum("aih,aniwc->nhwc", _tiled(_AT.T, down, 0, height), y)


def _tiled(matrix: Matrix, count: int, padding: int, length: int) -> Matrix:
    """`(6, count, length)`: `matrix` at each tile's place. Padding and cropping drop columns."""
    wide = np.zeros((6, count, max(4 * count + 2, padding + length)), np.int8)
    for tile in range(count):
        wide[:, tile, 4 * tile : 4 * tile + matrix.shape[1]] = matrix
    return wide[:, :, padding : padding + length]
