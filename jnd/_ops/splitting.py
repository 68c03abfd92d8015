"""Cutting arrays into parts and blocks, and NumPy's ways to join them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, operand, raw, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.errors import BoundsError, as_axis, as_int, as_shape, check_rank, naming
from jnd._core.faults import depending_on
from jnd._core.op import op
from jnd._ops.elements import positions, take
from jnd._ops.indexing import poisoned, storable
from jnd._ops.numerics import wide_gradients
from jnd._ops.shaping import Ints
from jnd._ops.structure import concat, joinable


@op
def array_split(x: Like[R], /, indices_or_sections: Ints, axis: int = 0) -> list[NDArray[R]]:
    """`split`, into parts whose lengths may differ by one."""
    data = raw(x)
    along = as_axis("axis", axis, data.ndim)
    # NumPy works out the bounds, since JAX refuses indices that are negative or past the end.
    parts = np.array_split(np.arange(data.shape[along]), indices_or_sections)
    starts = [(int(part[0]) if part.size else 0, part.size) for part in parts]
    return [wrap(lax.slice_in_dim(data, i, i + n, axis=along)) for i, n in starts]


@op
def split(x: Like[R], /, indices_or_sections: Ints, axis: int = 0) -> list[NDArray[R]]:
    """`x` cut along `axis` into this many equal parts, or before each of these indices.

    torch's `split` takes the parts' sizes: that is `split_with_sizes`.

    >>> [part.tolist() for part in jnd.split(jnd.arange(4), [1, 3])]
    [[0], [1, 2], [3]]
    """
    length, cuts = raw(x).shape[as_axis("axis", axis, raw(x).ndim)], indices_or_sections
    if not isinstance(cuts, Sequence) and length % as_int("indices_or_sections", cuts, 1):
        raise ValueError(f"{length} elements make no {cuts} equal parts: use jnd.array_split")
    return array_split(x, cuts, axis)


@naming
def hsplit(x: Like[R], /, indices_or_sections: Ints) -> list[NDArray[R]]:
    """`split` along the second axis, or along a vector's only one."""
    return split(x, indices_or_sections, min(raw(x).ndim - 1, 1))


@naming
def vsplit(x: Like[R], /, indices_or_sections: Ints) -> list[NDArray[R]]:
    """`split` along the first axis."""
    return split(x, indices_or_sections, 0)


@op
def split_with_sizes(x: Like[R], /, sizes: Ints, axis: int = 0) -> tuple[NDArray[R], ...]:
    """torch's `split`: parts of these lengths along `axis`, or of one length and then the rest.

    Args:
        sizes: The length of each part, or one length.
    """
    data = raw(x)
    length = data.shape[along := as_axis("axis", axis, data.ndim)]
    if not isinstance(sizes, Sequence):
        return tuple(array_split(x, tuple(range(sizes, length, as_int("sizes", sizes, 1))), along))
    if sum(as_shape("sizes", sizes)) != length:
        raise ValueError(f"sizes={sizes} must add up to {length}, for axis={axis} of {data.shape}")
    return tuple(array_split(x, tuple(itertools.accumulate(sizes[:-1])), along))


@op
def chunk(x: Like[R], /, chunks: int, axis: int = 0) -> tuple[NDArray[R], ...]:
    """At most this many parts along `axis`, all but the last of one length, as in torch.

    Args:
        chunks: The most parts.

    >>> [part.tolist() for part in jnd.arange(5).chunk(2)]
    [[0, 1, 2], [3, 4]]
    """
    length = raw(x).shape[as_axis("axis", axis, raw(x).ndim)]
    size = -(-length // as_int("chunks", chunks, 1))
    return split_with_sizes(x, size or (0,) * chunks, axis)


@op
@wide_gradients
def hstack(arrays: Sequence[ArrayLike], /) -> NDArray:
    """The arrays joined along the second axis, or along the first if they are vectors."""
    return wrap(jnp.hstack(joinable(arrays)))


@op
@wide_gradients
def vstack(arrays: Sequence[ArrayLike], /) -> NDArray:
    """The arrays joined along the first axis. A vector is a row."""
    return wrap(jnp.vstack(joinable(arrays)))


@op
@wide_gradients
def dstack(arrays: Sequence[ArrayLike], /) -> NDArray:
    """The arrays joined along a third axis."""
    return wrap(jnp.dstack(joinable(arrays)))


@op
@wide_gradients
def column_stack(arrays: Sequence[ArrayLike], /) -> NDArray:
    """The arrays joined along the second axis. A vector is a column."""
    return wrap(jnp.column_stack(joinable(arrays)))


@op
def append(x: ArrayLike, /, values: ArrayLike, axis: int | None = None) -> NDArray:
    """`x` and then `values`, along `axis`; with None, both flattened.

    Args:
        values: What to join on.
    """
    return concat([x, values], axis)


@op
def delete(x: ArrayLike, /, indices: Ints, axis: int | None = None) -> NDArray:
    """`x` without the slices at `indices` along `axis`; with None, flattened and without those.

    Args:
        indices: Which slices. They set the result's shape, so they cannot be traced.
    """
    length = raw(x).size if axis is None else raw(x).shape[as_axis("axis", axis, raw(x).ndim)]
    return take(x, np.delete(np.arange(length), np.array(indices, int)), axis)


@op
@wide_gradients
def insert(x: ArrayLike, /, indices: Ints, values: ArrayLike, axis: int | None = None) -> NDArray:
    """`x` with `values` put in before `indices` along `axis`; with None, of the flattened array.

    Args:
        indices: Before which slices.
        values: What to put in.
    """
    data = raw(x)
    length = data.size if axis is None else data.shape[as_axis("axis", axis, data.ndim)]
    check_concrete("index", np.array(indices, int), -length, length + 1)
    return wrap(
        jnp.insert(data, np.array(indices, int), storable("values", values, data.dtype), axis)
    )


def _corner(
    shape: tuple[int, ...], start_indices: Any, sizes: tuple[int, ...]
) -> tuple[list[Any], jax.Array | None]:
    """Where a block starts, and, if that is traced, whether the block lies inside `shape`."""
    if not len(start_indices) == len(sizes) == len(shape):
        raise ValueError(f"the start and the block need a number for each axis of shape {shape}")
    starts, valid = [], None
    for start, size, length in zip(start_indices, sizes, shape, strict=True):
        if size > length:
            raise BoundsError(f"a block of shape {sizes} does not fit in shape {shape}")
        index = positions("start_indices", start)
        check_rank("each start", index.shape, [0])
        index = index.astype(int) if index.dtype.itemsize < 4 else index
        index = index + (index < 0) * np.int32(length) if index.dtype.kind == "i" else index
        check_concrete("the start", index, 0, length - size + 1)
        if isinstance(index, jax.core.Tracer):
            inside = in_range("the start", index, 0, length - size + 1)
            index, valid = depending_on(inside, index), inside if valid is None else valid & inside
        starts.append(index.astype(np.int32))
    return starts, valid


@naming
def dynamic_slice(x: Like[R], /, start_indices: Any, slice_sizes: Sequence[int]) -> NDArray[R]:
    """The block of shape `slice_sizes` that starts at `start_indices`, which may be traced.

    A block that does not fit is an error; if its start is traced, it is NaN, where JAX moves it.

    Args:
        start_indices: Where the block starts, on each axis.
        slice_sizes: Its length on each axis.

    >>> jax.jit(lambda i: jnd.dynamic_slice(jnd.arange(5), [i], [2]))(1).tolist()
    [1, 2]
    """
    data, sizes = raw(x), as_shape("slice_sizes", slice_sizes)
    starts, valid = _corner(data.shape, start_indices, sizes)
    return wrap(poisoned(lax.dynamic_slice(data, starts, sizes), valid))


@naming
def dynamic_update_slice(x: Like[R], /, update: Like[R], start_indices: Any) -> NDArray[R]:
    """`x` with the block `update` written at `start_indices`, which may be traced.

    Only the block is touched, so under `jit` a cache is written in place. One that does not fit is
    an error. If its start is traced, the nearest block that fits becomes NaN; integers stay.

    Args:
        update: The block, of the same rank as `x`.
        start_indices: Where it starts, on each axis.

    >>> jnd.dynamic_update_slice(jnd.zeros(4), jnd.ones(2), [1]).tolist()
    [0.0, 1.0, 1.0, 0.0]
    """
    data = raw(x)
    block = jnp.asarray(storable("update", update, data.dtype))
    starts, valid = _corner(data.shape, start_indices, block.shape)
    if valid is not None:
        old = lax.dynamic_slice(data, starts, block.shape)
        inexact = jnp.issubdtype(data.dtype, jnp.inexact)
        block = poisoned(block, valid) if inexact else jnp.where(valid, block, old)
    return wrap(lax.dynamic_update_slice(data, block, starts))


def _on_axis(value: Any, axis: int, others: Sequence[Any]) -> list[Any]:
    along = as_axis("axis", axis, len(others))
    return [*others[:along], value, *others[along + 1 :]]


@naming
def dynamic_slice_in_dim(
    x: Like[R], /, start_index: ArrayLike, slice_size: int, axis: int = 0
) -> NDArray[R]:
    """`dynamic_slice` along one axis.

    Args:
        start_index: Where the block starts.
        slice_size: Its length.
    """
    shape = raw(x).shape
    starts = _on_axis(start_index, axis, [0] * len(shape))
    return dynamic_slice(x, starts, _on_axis(slice_size, axis, shape))


@naming
def dynamic_update_slice_in_dim(
    x: Like[R], /, update: Like[R], start_index: ArrayLike, axis: int
) -> NDArray[R]:
    """`dynamic_update_slice` along one axis, as for the keys of a new token.

    Args:
        update: The block, of the same rank as `x`.
        start_index: Where it starts.
    """
    rank = jnp.ndim(operand(x, copy=False))
    return dynamic_update_slice(x, update, _on_axis(start_index, axis, [0] * rank))


@naming
def narrow(x: Like[R], /, axis: int, start: ArrayLike, length: int) -> NDArray[R]:
    """`dynamic_slice_in_dim`, with torch's name and order of arguments.

    Args:
        start: Where the block starts.
        length: Its length.
    """
    return dynamic_slice_in_dim(x, start, length, axis)
