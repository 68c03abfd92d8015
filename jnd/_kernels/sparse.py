"""Products with constant matrices that are mostly zeros, as one vector loop each."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from jnd._kernels.linear import with_backward
from jnd._kernels.platform import unfused

Matrix = np.typing.NDArray[Any]


def sparse_einsum(subscripts: str, matrix: Matrix, x: jax.Array) -> jax.Array:
    """`jnp.einsum`, where each axis of `matrix` is in `x` or in the result, but not in both.

    The last axis of `x` must stay last. The gradient is another such product. Every sum is given as
    many terms as the longest, so an infinity in `x` may come out as NaN.
    """
    axes, before, after = subscripts.replace("->", ",").split(",")
    return with_backward(
        functools.partial(_gathered, matrix, axes, before, after),
        lambda grad, _: _gathered(matrix, axes, after, before, grad),
    )(x)


def _gathered(matrix: Matrix, axes: str, before: str, after: str, x: jax.Array) -> jax.Array:
    made, summed = ([a for a in side if a in axes] for side in (after, before))
    kept = [a for a in before[:-1] if a not in axes]
    lengths = dict(zip(before + axes, x.shape + matrix.shape, strict=True))
    shape = [lengths[a] for a in after]

    rows = [lengths[a] for a in made]
    flat = matrix.transpose([axes.index(a) for a in made + summed]).reshape(math.prod(rows), -1)
    columns, weights = (part.T.reshape(-1, *rows) for part in nonzeros(flat))
    starts = np.stack(np.unravel_index(columns, [lengths[a] for a in summed]), -1).astype(np.int32)
    inner, new = len(after) - 1, tuple(map(after.index, made))
    # The kept axes are batch axes of the gather: any other way, XLA transposes or unshards them.
    numbers = lax.GatherDimensionNumbers(
        offset_dims=(inner,),
        collapsed_slice_dims=tuple(map(before.index, summed)),
        start_index_map=tuple(map(before.index, summed)),
        operand_batching_dims=tuple(map(before.index, kept)),
        start_indices_batching_dims=tuple(map(after.index, kept)),
    )

    def term(x: jax.Array, start: Matrix, weight: Matrix) -> jax.Array:
        index = lax.broadcast_in_dim(start, (*shape[:-1], len(summed)), (*new, inner))
        sizes = (1,) * (x.ndim - 1) + x.shape[-1:]
        found = lax.gather(x, index, numbers, sizes, mode="promise_in_bounds")
        return lax.mul(found, lax.broadcast_in_dim(weight.astype(x.dtype), shape, new))

    def total(x: jax.Array) -> jax.Array:
        return functools.reduce(lax.add, map(functools.partial(term, x), starts, weights))

    return unfused(total, x)


def nonzeros(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """The columns and the values of each row's nonzeros, with as many for each as the most.

    A short row names its first column again, with value 0, so that no NaN comes from further away.
    """
    row, column = np.nonzero(matrix)
    place = np.arange(len(row)) - np.searchsorted(row, row)
    values = np.zeros((len(matrix), place.max(initial=0) + 1), matrix.dtype)
    columns = np.zeros(values.shape, np.int32)
    columns[row, place], values[row, place] = column, matrix[row, column]
    return np.where(values == 0, columns[:, :1], columns), values
