"""Running totals and extremes under NumPy's, the array API's and torch's names."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.dtypes import DTypeLike, as_dtype
from jnd._core.errors import as_axis, naming
from jnd._core.op import op
from jnd._core.overflow import watched
from jnd._kernels import rows
from jnd._ops.numerics import inexact, widened
from jnd._ops.shaping import flatten
from jnd._ops.sorting import Picked


def _running_sum(x: jax.Array, axis: int, include_initial: bool) -> jax.Array:
    if include_initial or not rows.is_worthwhile(x):
        return jnp.cumulative_sum(x, axis=axis, include_initial=include_initial)
    return rows.RunningSum(axis)(x)[0]


def _accumulate(
    f: Callable[..., jax.Array],
    x: ArrayLike,
    axis: int | None,
    dtype: DTypeLike | None,
    initial: bool,
) -> NDArray:
    data = jnp.atleast_1d(raw(x))
    if axis is None and data.ndim > 1:
        raise ValueError(f"an array of shape {data.shape} needs an axis, got axis=None")
    # The dtype of a sum: JAX's running totals would stay in narrow integers, and wrap.
    target = jax.eval_shape(jnp.sum, data).dtype if dtype is None else as_dtype(dtype)
    along = as_axis("axis", axis or 0, data.ndim)
    data = data.astype(target)
    work = widened(data) if jnp.issubdtype(target, jnp.inexact) else data
    totals = f(work, axis=along, include_initial=initial).astype(target)
    return wrap(totals if initial else totals.reshape(raw(x).shape))


@watched("x", total=True)
@op
def cumulative_sum(
    x: ArrayLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> NDArray:
    """The running sums along `axis`, after a leading 0 with `include_initial`."""
    return _accumulate(_running_sum, x, axis, dtype, include_initial)


@watched("x", total=True)
@op
def cumulative_prod(
    x: ArrayLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> NDArray:
    """The running products along `axis`, after a leading 1 with `include_initial`."""
    return _accumulate(jnp.cumulative_prod, x, axis, dtype, include_initial)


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
