"""Sorting, searching and sets. NaN counts as the largest value, and ties keep their order."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, raw, wrap
from jnd._core.errors import BoundsError, as_axis, as_int, check_choice, naming
from jnd._core.op import op
from jnd._kernels.rows import Order, is_worthwhile
from jnd._ops.elements import take_along_axis
from jnd._ops.scalars import comparable


class TopK(NamedTuple):
    """The best elements, best first, and where they were."""

    values: NDArray
    indices: NDArray


class Picked(NamedTuple):
    """Elements that were chosen along an axis, and where they were."""

    values: NDArray
    indices: NDArray


class UniqueAll(NamedTuple):
    """The distinct values, where each first was, which one each element is, and their counts."""

    values: NDArray
    indices: NDArray
    inverse_indices: NDArray
    counts: NDArray


class UniqueCounts(NamedTuple):
    """The distinct values and their counts."""

    values: NDArray
    counts: NDArray


class UniqueInverse(NamedTuple):
    """The distinct values, and which one each element is."""

    values: NDArray
    inverse_indices: NDArray


@op
def sort(
    x: Like[R], /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> NDArray[R]:
    """`x` sorted along an axis."""
    # Gathering by sorted indices sends the gradient of ties to the elements that `argsort` names.
    return wrap(jnp.take_along_axis(raw(x), _order(x, axis, descending, stable), axis))


@op
def argsort(
    x: Like[R], /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> NDArray[R]:
    """The indices that sort `x` along an axis."""
    return wrap(_order(x, axis, descending, stable))


def _order(x: ArrayLike, axis: int, descending: bool, stable: bool) -> jax.Array:
    data = raw(x)
    along = as_axis("axis", axis, data.ndim)
    if stable or is_worthwhile(data):
        return Order(along, data.shape[along], descending).of(data)
    return jnp.argsort(data, along, descending=descending, stable=False)


@op
def topk(x: ArrayLike, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest or smallest elements along an axis, as `(values, indices)`, best first.

    Args:
        k: How many elements.
        largest: With False, the smallest.

    >>> values, indices = jnd.topk(jnd.array([3, 9, 9, 1]), 2)
    >>> values.tolist(), indices.tolist()
    ([9, 9], [1, 2])
    """
    data = raw(x)
    along = as_axis("axis", axis, data.ndim)
    if as_int("k", k, 0) > data.shape[along]:
        raise BoundsError(f"k={k} is past the length of axis={axis} of shape {data.shape}")
    if data.dtype.kind == "c":
        raise TypeError(f"x must be real, got dtype {data.dtype}")
    indices = Order(along, k, largest).of(data)
    return TopK(wrap(jnp.take_along_axis(data, indices, along)), wrap(indices))


@naming
def searchsorted(
    x1: ArrayLike, x2: Like[R], /, side: str = "left", sorter: ArrayLike | None = None
) -> NDArray[R]:
    """Where each of `x2` would go in the sorted vector `x1`: to the left or right of its equals.

    If `x1` is not sorted, `sorter` gives the indices that sort it. As in torch, `x1` may be a
    batch of vectors, and `x2` then has a vector for each.

    Args:
        x1: The sorted vector.
        x2: The values to place.
        side: "left" or "right".
        sorter: The indices that sort `x1`.
    """
    return _searchsorted(x1 if sorter is None else take_along_axis(x1, sorter), x2, side)


@op
def _searchsorted(x1: ArrayLike, x2: ArrayLike, side: str) -> NDArray:
    check_choice("side", side, ("left", "right"))
    edges, values = comparable(x1, x2)
    if edges.ndim != 1 and (edges.ndim == 0 or edges.shape[:-1] != values.shape[:-1]):
        raise ValueError(
            f"x1 must have rank 1, or the leading axes of x2, got shapes {edges.shape} and "
            f"{values.shape}"
        )
    search: Callable[..., jax.Array] = functools.partial(jnp.searchsorted, side=side)
    for _ in range(edges.ndim - 1):
        search = jax.vmap(search)
    return wrap(search(edges, values).astype(int))


@op
def isin(x1: Like[R], x2: ArrayLike, /, *, invert: bool = False) -> NDArray[R]:
    """Where `x1` has a value that `x2` has too; with `invert`, where it has not.

    Args:
        x1: The elements to look for.
        x2: Where to look for them.
        invert: Whether to give the opposite.
    """
    return wrap(jnp.isin(*comparable(x1, x2), invert=invert))


def known_values(x: ArrayLike) -> jax.Array:
    """`x`, for an op whose result's shape depends on its values."""
    data = raw(x)
    if isinstance(data, jax.core.Tracer) and data.to_concrete_value() is None:
        raise TypeError(
            "the result's shape depends on the values of x, so x cannot be traced. Under jit, use "
            "jnd.where, or pass size= to jnd.unique or jnd.argwhere"
        )
    return data


@naming
def nonzero(x: ArrayLike, /) -> tuple[Rank1, ...]:
    """The indices of the elements that are not zero, one vector for each axis."""
    return tuple(map(wrap, jnp.nonzero(known_values(x))))


@naming
def unique_all(x: ArrayLike, /) -> UniqueAll:
    """`unique_values`, with first positions, the inverse and the counts."""
    return UniqueAll(*map(wrap, jnp.unique_all(known_values(x))))


@naming
def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    return UniqueCounts(*map(wrap, jnp.unique_counts(known_values(x))))


@naming
def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """`unique_values`, and the indices into them that rebuild `x`."""
    return UniqueInverse(*map(wrap, jnp.unique_inverse(known_values(x))))


@naming
def unique_values(x: ArrayLike, /) -> Rank1:
    """The distinct values, sorted. Each NaN is distinct."""
    return wrap(jnp.unique_values(known_values(x)))
