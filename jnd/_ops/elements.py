"""Picking and placing by position. Indices out of range fare as in `jnd._ops.indexing`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, operand, raw, wrap
from jnd._core.bounds import in_range
from jnd._core.errors import BoundsError, as_axis, check_broadcast, check_rank, naming
from jnd._ops.indexing import Selection, bounded, getitem, poisoned
from jnd._ops.numerics import wide_gradients


def positions(name: str, index: ArrayLike) -> Any:
    """`index` as an array of integers. Unlike `raw`, this leaves it concrete under `jit`."""
    values = operand(np.asarray(index) if isinstance(index, int | float) else index)
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got dtype {values.dtype}")
    return values if values.size else values.astype(int)


def _take(name: str, data: jax.Array, index: ArrayLike, axis: int) -> NDArray:
    safe, _ = bounded(name, positions(name, index), data.shape[axis])
    return wrap(wide_gradients(jnp.take)(data, safe, axis, mode="fill"))


@naming
def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> NDArray:
    """The slices at `indices` along `axis`; with None, the elements at row-major positions.

    Args:
        indices: Integers. An index out of range is an error, or gives NaN if it is traced.
    """
    data = raw(x).ravel() if axis is None else raw(x)
    return _take("indices", data, indices, as_axis("axis", axis or 0, data.ndim))


@naming
def take_along_axis(x: Like[R], indices: Like[R], /, axis: int = -1) -> NDArray[R]:
    """From each line along `axis`, the elements that the matching line of `indices` names.

    Args:
        indices: Integers with the rank of `x`. An index out of range is an error, or gives NaN if
            it is traced.
    """
    data, index = raw(x), positions("indices", indices)
    check_rank("indices", index.shape, [data.ndim])
    along = as_axis("axis", axis, data.ndim)
    others = (a.shape[:along] + a.shape[along + 1 :] for a in (data, index))
    check_broadcast(**dict(zip(("the rest of x", "the rest of indices"), others, strict=True)))
    safe, _ = bounded("indices", index, data.shape[along])
    from jnd._kernels.lookup import TakeAlong  # Only here, since it slows `import jnd`.

    return wrap(wide_gradients(TakeAlong(along).of)(data, safe))


@naming
def take_flat(x: ArrayLike, i: ArrayLike) -> NDArray:
    """The element at row-major position `i`.

    Args:
        i: The position.
    """
    return _take("i", raw(x).ravel(), i, 0)


@naming
def put_flat(x: Like[R], i: ArrayLike, v: ArrayLike) -> NDArray[R]:
    """`x` with `v` at row-major position `i`.

    Args:
        i: The position.
        v: The value.
    """
    data = raw(x)
    return wrap(Selection(wrap(data.ravel()), positions("i", i)).set(v).data.reshape(data.shape))


@naming
def batch_elem(x: ArrayLike, i: ArrayLike) -> NDArray:
    """Slice `i` of the first axis. A batch of one serves every `i`.

    Args:
        i: The index.
    """
    data, index = raw(x), positions("i", i)
    if data.ndim == 0:
        raise ValueError("x must have a batch axis, got shape ()")
    if len(data) == 1:
        return wrap(jnp.broadcast_to(data[0], index.shape + data.shape[1:]))
    return _take("i", data, i, 0)


@naming
def swap(x: Like[R], i: ArrayLike, j: ArrayLike, axis: int = 0) -> NDArray[R]:
    """`x` with slices `i` and `j` of `axis` exchanged.

    Args:
        i: One index.
        j: The other.
    """
    y = wrap(raw(x))
    before = (slice(None),) * as_axis("axis", axis, y.ndim)
    for name, index in (("i", i), ("j", j)):
        check_rank(name, positions(name, index).shape, [0])
    first, second = getitem(y, (*before, i)), getitem(y, (*before, j))
    return Selection(Selection(y, (*before, i)).set(second), (*before, j)).set(first)


@naming
def copy_into(dst: Like[R], src: Like[R], start: ArrayLike) -> NDArray[R]:
    """`dst` with the block `src` written at the offsets `start`, one for each axis.

    Args:
        dst: The array to start from.
        src: The block.
        start: Where it starts, on each axis.

    >>> jnd.copy_into(jnd.zeros(4), jnd.ones(2), (1,)).tolist()
    [0.0, 1.0, 1.0, 0.0]
    """
    whole, block = raw(dst), raw(src)
    if whole.dtype != block.dtype:
        raise TypeError(f"dst is {whole.dtype} and src is {block.dtype}: convert one with astype")
    check_rank("src", block.shape, [whole.ndim])
    # The offsets stay separate, so that concrete ones can be checked under `jit`.
    offsets: list[Any] = list(
        start if isinstance(start, Sequence) else positions("start", start).ravel()
    )
    if len(offsets) != whole.ndim:
        raise ValueError(f"start={start} must have one offset for each axis of shape {whole.shape}")
    valid = None
    for offset, outer, inner in zip(offsets, whole.shape, block.shape, strict=True):
        traced = isinstance(operand(offset), jax.core.Tracer)
        if inner > outer or not (traced or 0 <= offset <= outer - inner):
            raise BoundsError(
                f"src of shape {block.shape} at start={start} does not fit in shape {whole.shape}"
            )
        if traced:
            inside = in_range("start", raw(offset), 0, outer - inner + 1)
            valid = inside if valid is None else valid & inside
    y = lax.dynamic_update_slice(whole, block, [positions("start", o).astype(int) for o in offsets])
    # XLA moves a block that does not fit until it does.
    return wrap(y if valid is None else poisoned(jnp.where(valid, y, whole), valid))
