"""Running totals and extremes under NumPy's and torch's names."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_axis, naming
from jnd._core.op import op
from jnd._ops.numerics import inexact, widened
from jnd._ops.reduction import cumulative_prod, cumulative_sum
from jnd._ops.shaping import flatten
from jnd._ops.sorting import Picked


@naming
def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> NDArray:
    """The running sums along `axis`; with None, of the flattened array.

    >>> jnd.cumsum([[1, 2], [3, 4]], 1).tolist()
    [[1, 3], [3, 7]]
    """
    return cumulative_sum(flatten(x) if axis is None else x, axis, dtype=dtype)


@naming
def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> NDArray:
    """The running products along `axis`; with None, of the flattened array."""
    return cumulative_prod(flatten(x) if axis is None else x, axis, dtype=dtype)


@op
def logcumsumexp(x: Like[R], /, axis: int) -> NDArray[R]:
    """`log(cumsum(exp(x)))` along `axis`, without overflow."""
    data = inexact(raw(x))
    return wrap(
        lax.cumlogsumexp(widened(data), as_axis("axis", axis, data.ndim)).astype(data.dtype)
    )


def _running_extreme(scan: Callable[..., jax.Array], x: jax.Array, axis: int) -> Picked:
    along = as_axis("axis", axis, x.ndim)
    reached = (x == scan(lax.stop_gradient(x), along)) | jnp.isnan(x)
    places = jnp.where(reached, lax.broadcasted_iota(jnp.int32, x.shape, along), 0)
    indices = lax.cummax(places, along).astype(int)
    return Picked(wrap(jnp.take_along_axis(x, indices, along)), wrap(indices))


@op
def cummax(x: ArrayLike, /, axis: int) -> Picked:
    """The largest element so far along `axis`, as `(values, indices)`. Of equals, the last wins.

    >>> jnd.cummax([1, 3, 2], 0).values.tolist()
    [1, 3, 3]
    """
    return _running_extreme(lax.cummax, raw(x), axis)


@op
def cummin(x: ArrayLike, /, axis: int) -> Picked:
    """The smallest element so far along `axis`, as `(values, indices)`, like `cummax`."""
    return _running_extreme(lax.cummin, raw(x), axis)
