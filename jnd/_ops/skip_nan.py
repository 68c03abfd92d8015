"""Reductions that pass over NaN. Each takes the arguments of its plain form."""

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.dtypes import DTypeLike, is_floating
from jnd._core.errors import naming
from jnd._core.op import op
from jnd._ops import reduction, running
from jnd._ops.numerics import inexact, root, widened
from jnd._ops.reduction import Axes, reduced_axes


@op
def _filled(x: ArrayLike, value: float) -> NDArray:
    data = raw(x)
    has_nan = jnp.issubdtype(data.dtype, jnp.inexact)
    return wrap(jnp.where(jnp.isnan(data), value, data) if has_nan else data)


def _count(x: ArrayLike, axis: Axes, keepdims: bool) -> jax.Array:
    return reduction.sum(~jnp.isnan(raw(x)), axis, keepdims=keepdims).data


@naming
def nansum(
    x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
) -> NDArray:
    """`sum`, with NaN counted as 0.

    >>> jnd.nansum([1.0, jnd.nan, 2.0]).item()
    3.0
    """
    return reduction.sum(_filled(x, 0), axis, dtype=dtype, keepdims=keepdims)


@naming
def nanprod(
    x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
) -> NDArray:
    """`prod`, with NaN counted as 1."""
    return reduction.prod(_filled(x, 1), axis, dtype=dtype, keepdims=keepdims)


@naming
def nancumsum(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> NDArray:
    """`cumsum`, with NaN counted as 0."""
    return running.cumsum(_filled(x, 0), axis, dtype)


@naming
def nancumprod(x: ArrayLike, /, axis: int | None = None, dtype: DTypeLike | None = None) -> NDArray:
    """`cumprod`, with NaN counted as 1."""
    return running.cumprod(_filled(x, 1), axis, dtype)


@op
def nanmean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """The mean of the elements that are not NaN; NaN if there are none."""
    total = nansum(widened(raw(x)), axis, keepdims=keepdims).data
    return wrap((total / _count(x, axis, keepdims)).astype(inexact(raw(x)).dtype))


def _variance(x: jax.Array, axis: Axes, correction: float, keepdims: bool) -> jax.Array:
    centred = jnp.where(jnp.isnan(x), 0, widened(x) - nanmean(widened(x), axis, keepdims=True).data)
    squares = jnp.real(centred * centred.conj()).sum(reduced_axes(axis, x.ndim), keepdims=keepdims)
    freedom = _count(x, axis, keepdims) - correction
    return jnp.where(freedom > 0, squares / freedom, jnp.nan)


@op
def nanvar(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> NDArray:
    """`var` of the elements that are not NaN."""
    return wrap(_variance(raw(x), axis, correction, keepdims).astype(inexact(raw(x)).real.dtype))


@op
def nanstd(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> NDArray:
    """`std` of the elements that are not NaN."""
    deviation = root(_variance(raw(x), axis, correction, keepdims))
    return wrap(deviation.astype(inexact(raw(x)).real.dtype))


def _unless_all_nan(y: NDArray, x: ArrayLike, axis: Axes, keepdims: bool) -> NDArray:
    floats = is_floating(y.dtype)
    return wrap(jnp.where(_count(x, axis, keepdims) > 0, y.data, jnp.nan)) if floats else y


@op
def nanmax(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """The largest element that is not NaN; NaN if there is none."""
    largest = reduction.max(_filled(x, -jnp.inf), axis, keepdims=keepdims)
    return _unless_all_nan(largest, x, axis, keepdims)


@op
def nanmin(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """The smallest element that is not NaN; NaN if there is none."""
    smallest = reduction.min(_filled(x, jnp.inf), axis, keepdims=keepdims)
    return _unless_all_nan(smallest, x, axis, keepdims)


def _check_some(x: ArrayLike, axis: int | None) -> None:
    if not isinstance(raw(x), jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            if not _count(x, axis, False).all():
                raise ValueError(f"a line along axis={axis} holds nothing but NaN")


@op(check=_check_some)
def nanargmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> NDArray:
    """The first index of what `nanmax` gives. All NaN is an error, or 0 if it is traced.

    Args:
        axis: The axis to search along. With None, the flattened array.
    """
    return reduction.argmax(raw(x) == nanmax(x, axis, keepdims=True).data, axis, keepdims=keepdims)


@op(check=_check_some)
def nanargmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> NDArray:
    """The first index of what `nanmin` gives. All NaN is an error, or 0 if it is traced.

    Args:
        axis: The axis to search along. With None, the flattened array.
    """
    return reduction.argmax(raw(x) == nanmin(x, axis, keepdims=True).data, axis, keepdims=keepdims)
