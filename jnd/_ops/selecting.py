"""Finding and choosing elements, and sets of them. Where values set the shape, `size=` fixes it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, Rank2, raw, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.errors import as_axis, as_shape, check_rank, naming
from jnd._core.faults import depending_on
from jnd._core.op import op
from jnd._ops.elements import positions
from jnd._ops.indexing import Selection
from jnd._ops.numerics import wide_gradients
from jnd._ops.sorting import argsort, known_values, sort


def _sized(x: ArrayLike, size: int | None) -> jax.Array:
    return known_values(x) if size is None else raw(x)


@naming
def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Any:
    """The distinct values, or slices along `axis`, sorted. All NaNs count as one.

    Args:
        x: The array.
        return_index: Also give where each first is.
        return_inverse: Also give which one each element is.
        return_counts: Also give how often each occurs.
        axis: The axis whose slices are compared; with None, single elements are.
        size: The result's length, which `jit` needs. It is cut, or filled up with `fill_value`.
        fill_value: By default the smallest value.

    >>> [part.tolist() for part in jnd.unique([3, 1, 3], return_counts=True)]
    [[1, 3], [1, 2]]
    """
    fill = None if fill_value is None else raw(fill_value)
    wanted = return_index, return_inverse, return_counts
    found = jnp.unique(_sized(x, size), *wanted, axis, size=size, fill_value=fill)
    return jax.tree.map(wrap, found)


@naming
def argwhere(x: ArrayLike, /, *, size: int | None = None, fill_value: int = 0) -> Rank2:
    """A row of indices for each element that is not zero: torch's `nonzero`.

    Args:
        size: The result's length, which `jit` needs. It is cut, or filled up.
        fill_value: What fills it up.
    """
    return wrap(jnp.argwhere(_sized(x, size), size=size, fill_value=fill_value))


@naming
def flatnonzero(x: ArrayLike, /, *, size: int | None = None, fill_value: int = 0) -> Rank1:
    """The row-major positions of the elements that are not zero.

    Args:
        size: The result's length, which `jit` needs. It is cut, or filled up.
        fill_value: What fills it up.
    """
    return wrap(jnp.flatnonzero(_sized(x, size), size=size, fill_value=fill_value))


@naming
def union1d(a: ArrayLike, b: ArrayLike) -> Rank1:
    """The distinct values that either has, sorted."""
    return wrap(jnp.union1d(known_values(a), known_values(b)))


@naming
def intersect1d(a: ArrayLike, b: ArrayLike) -> Rank1:
    """The distinct values that both have, sorted."""
    return wrap(jnp.intersect1d(known_values(a), known_values(b)))


@naming
def setdiff1d(a: ArrayLike, b: ArrayLike) -> Rank1:
    """The distinct values that `a` has and `b` has not, sorted."""
    return wrap(jnp.setdiff1d(known_values(a), known_values(b)))


@op
@wide_gradients
def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> NDArray:
    """At each place, the choice whose condition is the first to hold, or else `default`.

    Args:
        condlist: Boolean arrays.
        choicelist: An array for each of them.
        default: The value where none holds.
    """
    return wrap(jnp.select(list(map(raw, condlist)), list(map(raw, choicelist)), raw(default)))


@op
def lexsort(keys: Sequence[ArrayLike], axis: int = -1) -> NDArray:
    """The indices that sort by the last of `keys`, ties by the one before, and so on.

    Args:
        keys: Arrays of one shape. The last counts most.
    """
    return wrap(jnp.lexsort(list(map(raw, keys)), axis).astype(int))


def _check_kth(x: ArrayLike, kth: int, axis: int) -> None:
    length = raw(x).shape[as_axis("axis", axis, raw(x).ndim)]
    check_concrete("kth", kth, -length, length)


@op
def partition(x: Like[R], /, kth: int, axis: int = -1) -> NDArray[R]:
    """`x` with no larger element before position `kth`, and no smaller after. It sorts fully.

    Args:
        kth: The position that gets the element that sorting would put there.
    """
    _check_kth(x, kth, axis)
    return sort(x, axis)


@op
def argpartition(x: Like[R], /, kth: int, axis: int = -1) -> NDArray[R]:
    """The indices that give `partition`.

    Args:
        kth: The position that gets the element that sorting would put there.
    """
    _check_kth(x, kth, axis)
    return argsort(x, axis)


@naming
def unravel_index(indices: Like[R], shape: Sequence[int]) -> tuple[NDArray[R], ...]:
    """For each axis of `shape`, the index of these row-major positions. Traced bad ones clip.

    Args:
        indices: Row-major positions.
        shape: The shape of the array that they lie in.
    """
    flat, lengths = positions("indices", indices), as_shape("shape", shape)
    check_concrete("index", flat, 0, size := int(np.prod(lengths)))
    flat = depending_on(in_range("index", jnp.asarray(flat), 0, size), flat)
    return tuple(map(wrap, jnp.unravel_index(flat, lengths)))


@naming
def ravel_multi_index(
    multi_index: Sequence[ArrayLike],
    dims: Sequence[int],
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> NDArray:
    """The inverse of `unravel_index`. Under `jit`, `mode` must be "wrap" or "clip".

    Args:
        multi_index: An array of indices for each axis.
        dims: The shape that they index.
        mode: For an index out of range: "raise", "wrap" or "clip".
    """
    return wrap(jnp.ravel_multi_index(list(map(raw, multi_index)), as_shape("dims", dims), mode))


@naming
def put_along_axis(x: Like[R], /, indices: Like[R], values: ArrayLike, axis: int) -> NDArray[R]:
    """A copy of `x` with `values`, which broadcast, where `take_along_axis` would read.

    Args:
        indices: Positions along `axis`, with the rank of `x`.
        values: What to write. Unlike in NumPy, `x` itself does not change.
    """
    data, places = raw(x), positions("indices", indices)
    check_rank("indices", places.shape, [data.ndim])
    key: list[Any] = list(np.indices(data.shape, sparse=True))
    key[as_axis("axis", axis, data.ndim)] = places
    return Selection(wrap(data), tuple(key)).set(values)


@naming
def apply_along_axis(f: Callable[[Rank1], ArrayLike], axis: int, x: ArrayLike) -> NDArray:
    """`f` of each line along `axis`, through `vmap`. Its result's axes replace that one.

    Args:
        f: A function of one vector. Unlike in NumPy, JAX must be able to trace it.
    """
    along = as_axis("axis", axis, raw(x).ndim)
    return wrap(jnp.apply_along_axis(lambda line: raw(f(wrap(line))), along, raw(x)))
