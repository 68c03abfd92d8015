"""Reductions.

`axis` is None for all axes, an int or a tuple; `keepdims=True` keeps them, with length 1. `where`
holds booleans that say which elements take part.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank0, raw, wrap
from jnd._core.dtypes import DTypeLike, as_dtype
from jnd._core.errors import as_axes, as_axis, as_int, naming
from jnd._core.op import op
from jnd._core.overflow import watched
from jnd._kernels.rows import Largest, is_worthwhile
from jnd._ops.elementwise import isclose
from jnd._ops.numerics import extreme, inexact, root, widened
from jnd._ops.scalars import comparable

Axes = int | Sequence[int] | None


def reduced_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    """The axes to reduce. As in torch, a scalar may be reduced along axis 0 or -1."""
    return () if rank == 0 and axis in (0, -1, (0,), (-1,)) else as_axes("axis", axis, rank)


def _reduce(
    f: Callable[..., jax.Array], x: ArrayLike, axis: Axes, keepdims: bool, **options: Any
) -> NDArray:
    data = raw(x)
    if (mask := options.pop("where", None)) is not None:
        options["where"] = raw(mask)
    return wrap(f(data, reduced_axes(axis, data.ndim), keepdims=keepdims, **options))


def _optional(dtype: DTypeLike | None) -> Any:
    return None if dtype is None else as_dtype(dtype)


def _check_filled(x: ArrayLike, axis: Axes) -> None:
    shape = raw(x).shape
    if 0 in (shape[a] for a in reduced_axes(axis, len(shape))):
        raise ValueError(f"there is nothing to choose from along axis={axis} of shape {shape}")


@watched("x", total=True)
@op
def sum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> NDArray:
    """The sum. Booleans and narrow integers are summed in the default integer dtype."""
    return _reduce(jnp.sum, x, axis, keepdims, dtype=_optional(dtype), where=where)


@naming
def sum_masked(x: Like[R], mask: Sequence[bool]) -> NDArray[R]:
    """The sum over each axis whose flag in `mask` is set, at the same rank.

    Args:
        mask: One boolean for each axis.

    >>> jnd.sum_masked(jnd.ones((2, 3)), (False, True)).tolist()
    [[3.0], [3.0]]
    """
    if not isinstance(mask, Sequence) or len(mask) != raw(x).ndim:
        raise ValueError(f"mask={mask} must have one flag for each axis of shape {raw(x).shape}")
    return sum(x, [axis for axis, flag in enumerate(mask) if flag], keepdims=True)


@watched("x", total=True)
@op
def prod(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> NDArray:
    """The product."""
    return _reduce(jnp.prod, x, axis, keepdims, dtype=_optional(dtype), where=where)


@op
def mean(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> NDArray:
    """The mean; NaN if there are no elements."""
    return _reduce(jnp.mean, x, axis, keepdims, dtype=_optional(dtype), where=where)


def _variance(x: jax.Array, axes: tuple[int, ...], keepdims: bool, correction: float) -> jax.Array:
    centred = widened(x) - widened(x).mean(axes, keepdims=True)
    squares = jnp.real(centred * jnp.conj(centred)).sum(axes, keepdims=keepdims)
    return squares / jnp.maximum(float(math.prod(x.shape[a] for a in axes)) - correction, 0)


@op
def var(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> NDArray:
    """The variance: the squared deviations over `n - correction`. torch's default is 1, not 0."""
    variance = _reduce(_variance, x, axis, keepdims, correction=correction).data
    return wrap(variance.astype(inexact(raw(x)).real.dtype))


@op
def std(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> NDArray:
    """The square root of `var`."""
    variance = _reduce(_variance, x, axis, keepdims, correction=correction).data
    return wrap(root(variance).astype(inexact(raw(x)).real.dtype))


@op
def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    _check_filled(x, axis)
    return _reduce(functools.partial(extreme, jnp.max), x, axis, keepdims)


@op
def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    _check_filled(x, axis)
    return _reduce(functools.partial(extreme, jnp.min), x, axis, keepdims)


@naming
def amax(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """`max`. Under this name torch too gives values alone, so it takes `dim=`."""
    return max(x, axis, keepdims=keepdims)


@naming
def amin(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """`min`. Under this name torch too gives values alone, so it takes `dim=`."""
    return min(x, axis, keepdims=keepdims)


@op
def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> NDArray:
    """The first index of what `max` gives; without an axis, its row-major position.

    Args:
        axis: The axis to search along. With None, the flattened array.
    """
    return _place_of_extreme(x, axis, keepdims, largest=True)


@op
def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> NDArray:
    """The first index of what `min` gives; without an axis, its row-major position.

    Args:
        axis: The axis to search along. With None, the flattened array.
    """
    return _place_of_extreme(x, axis, keepdims, largest=False)


def _place_of_extreme(x: ArrayLike, axis: int | None, keepdims: bool, largest: bool) -> NDArray:
    _check_filled(x, axis)
    data = raw(x)
    if axis in (-1, data.ndim - 1) and is_worthwhile(data) and data.shape[-1] >= 32:
        found = Largest(data.ndim - 1).of(data if largest else -data)
        return wrap(found if keepdims else found.squeeze(-1))
    find = jnp.argmax if largest else jnp.argmin
    return wrap(find(data, axis if data.ndim else None, keepdims=keepdims))


@op
def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """Whether every element is true."""
    return _reduce(jnp.all, raw(x) != 0, axis, keepdims)


@op
def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """Whether some element is true."""
    return _reduce(jnp.any, raw(x) != 0, axis, keepdims)


@op
def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """How many elements are not zero."""
    return _reduce(jnp.count_nonzero, x, axis, keepdims)


@op
def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """`log(sum(exp(x)))`, without overflow. A row of minus infinity gives that, with gradient 0."""
    data = widened(raw(x))
    axes = reduced_axes(axis, data.ndim)
    peak = lax.stop_gradient(jnp.max(data.real, axes, keepdims=True, initial=-jnp.inf))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    total = jnp.exp(data - peak).sum(axes, keepdims=True)
    y = jnp.where(total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1, total)) + peak)
    return wrap((y if keepdims else y.squeeze(axes)).astype(inexact(raw(x)).dtype))


@watched("x")
@op
def diff(
    x: Like[R],
    /,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> NDArray[R]:
    """The differences of neighbours along `axis`, taken `n` times, once the ends are joined on.

    Args:
        n: How many times to take differences.
        prepend: Values to put before `x` first.
        append: Values to put after it.
    """
    before, after = (None if end is None else raw(end) for end in (prepend, append))
    count, along = as_int("n", n, 0), as_axis("axis", axis, raw(x).ndim)
    return wrap(jnp.diff(raw(x), count, along, before, after))


@op
def array_equal(a: ArrayLike, b: ArrayLike, equal_nan: bool = False) -> Rank0:
    """Whether the two have the same shape and the same values."""
    return wrap(jnp.array_equal(*comparable(a, b), equal_nan))


@naming
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Rank0:
    """Whether `isclose` holds everywhere."""
    return all(isclose(a, b, rtol, atol, equal_nan))


@naming
def is_valid(x: Any) -> Rank0:
    """Whether an array, or every array in a pytree, is free of NaN and infinity."""
    return _is_valid([leaf for leaf in jax.tree.leaves(x) if _is_inexact(leaf)])


def _is_inexact(leaf: Any) -> bool:
    if hasattr(leaf, "dtype"):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


@op
def _is_valid(leaves: Sequence[ArrayLike]) -> Rank0:
    return wrap(jnp.array([jnp.isfinite(raw(leaf)).all() for leaf in leaves], bool).all())
