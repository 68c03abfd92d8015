"""Diagonals, triangles and turns of matrices, by NumPy's rules."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, Rank2, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_axes, naming
from jnd._core.op import op
from jnd._ops import reduction
from jnd._ops.creation import array, eye
from jnd._ops.structure import flip, matrices


@op
def diag(x: Like[Literal[1, 2]], /, k: int = 0) -> NDArray:
    """The matrix with the vector `x` on diagonal `k`, or that diagonal of the matrix `x`.

    >>> jnd.diag([1, 2]).tolist()
    [[1, 0], [0, 2]]
    """
    return wrap(jnp.diag(raw(x), k))


@op
def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> NDArray:
    """The diagonals over two axes, as a new last axis. `linalg.diagonal` takes the last two."""
    data = matrices(x)
    return wrap(jnp.diagonal(data, offset, *as_axes("the axes", (axis1, axis2), data.ndim)))


@naming
def trace(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> NDArray:
    """The sum of `diagonal`."""
    return reduction.sum(diagonal(x, offset, axis1, axis2), -1)


@naming
def identity(n: int, dtype: DTypeLike | None = None) -> Rank2:
    """The identity matrix of `n` rows.

    Args:
        n: The number of rows and of columns.
    """
    return eye(n, dtype=dtype)


@naming
def tri(n: int, m: int | None = None, k: int = 0, dtype: DTypeLike = float) -> Rank2:
    """An `(n, m)` matrix with ones on and below diagonal `k`, and zeros above.

    Args:
        n: The number of rows.
        m: The number of columns: by default the same.
    """
    return array(np.tri(n, m, k, bool), dtype)


@naming
def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Rank1, ...]:
    """The rows and the columns of an `(n, m)` matrix's elements on and below diagonal `k`.

    Args:
        n: The number of rows.
        m: The number of columns: by default the same.
    """
    return tuple(map(array, np.tril_indices(n, k, m)))


@naming
def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Rank1, ...]:
    """The rows and the columns of an `(n, m)` matrix's elements on and above diagonal `k`.

    Args:
        n: The number of rows.
        m: The number of columns: by default the same.
    """
    return tuple(map(array, np.triu_indices(n, k, m)))


@naming
def fliplr(x: Like[R], /) -> NDArray[R]:
    """`x` reversed along its second axis."""
    return flip(x, 1)


@naming
def flipud(x: Like[R], /) -> NDArray[R]:
    """`x` reversed along its first axis."""
    return flip(x, 0)


@op
def rot90(x: Like[R], /, k: int = 1, axes: Sequence[int] = (0, 1)) -> NDArray[R]:
    """`x` after `k` quarter turns, from the first of two axes towards the second.

    Args:
        k: How many quarter turns.
        axes: The two axes of the plane to turn in.
    """
    first, second = as_axes("axes", axes, matrices(x).ndim)
    return wrap(jnp.rot90(raw(x), k, (first, second)))
