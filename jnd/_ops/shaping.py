"""The same elements under another shape."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, raw, wrap
from jnd._core.errors import (
    as_axes,
    as_axis,
    as_int,
    as_shape,
    check_broadcast,
    check_choice,
    naming,
)
from jnd._core.op import op
from jnd._core.shape import Shape
from jnd._ops.numerics import wide_gradients

Ints = int | Sequence[int]


def joined(name: str, first: Ints, more: tuple[int, ...]) -> tuple[int, ...]:
    """Ints that were passed as one sequence or one by one."""
    return tuple(
        as_int(name, n) for n in (*(first if isinstance(first, Sequence) else [first]), *more)
    )


@op
def reshape(
    x: ArrayLike, /, shape: Ints, *more: int, copy: bool | None = None, order: str = "C"
) -> NDArray:
    """`x` in another shape of the same size. One length may be -1, and is then worked out.

    Args:
        copy: Taken for the array API's sake. Arrays never change, so a copy cannot be told apart.
        order: "C" reads and places the elements with the last axis fastest, and "F" the first.

    >>> jnd.iota(6).reshape(2, -1).shape
    (2, 3)
    """
    data, lengths = raw(x), joined("shape", shape, more)
    known = math.prod(n for n in lengths if n != -1)
    free = lengths.count(-1)
    fits = known > 0 and data.size % known == 0 if free else known == data.size
    if not fits or free > 1 or any(n < -1 for n in lengths):
        raise ValueError(
            f"cannot fit {data.size} elements of shape {data.shape} into shape={lengths}"
        )
    return wrap(data.reshape(lengths, order=_order(order)))


@op
def flatten(
    x: ArrayLike, /, start_axis: int = 0, end_axis: int = -1, *, order: str = "C"
) -> NDArray:
    """`x` with the axes from `start_axis` to `end_axis` merged into one: by default, all.

    Args:
        start_axis: The first axis to merge.
        end_axis: The last.
        order: "C" or "F", as in `reshape`.
    """
    data = jnp.atleast_1d(raw(x))
    start = as_axis("start_axis", start_axis, data.ndim)
    stop = as_axis("end_axis", end_axis, data.ndim) + 1
    if start >= stop:
        raise ValueError(f"start_axis={start_axis} comes after end_axis={end_axis}")
    shape = data.shape
    merged = *shape[:start], math.prod(shape[start:stop]), *shape[stop:]
    return wrap(data.reshape(merged, order=_order(order)))


@op
def ravel(x: ArrayLike, /, order: str = "C") -> Rank1:
    """The elements along one axis.

    Args:
        order: "C" for row-major order, or "F" for column-major.
    """
    return wrap(raw(x).ravel(_order(order)))


def _order(order: str) -> str:
    check_choice("order", order, ("C", "F"))
    return order


@op
def unflatten(x: ArrayLike, /, axis: int, sizes: Sequence[int]) -> NDArray:
    """`x` with one axis split into axes of these lengths, of which one may be -1.

    Args:
        sizes: The lengths that take the place of `axis`.

    >>> jnd.zeros((2, 6)).unflatten(1, (3, -1)).shape
    (2, 3, 2)
    """
    data = raw(x)
    along = as_axis("axis", axis, data.ndim)
    inner = jax.eval_shape(lambda: reshape(jnp.zeros(data.shape[along]), sizes)).shape
    return wrap(data.reshape(*data.shape[:along], *inner, *data.shape[along + 1 :]))


@op
def atleast_1d(x: ArrayLike, /) -> NDArray:
    """`x`, with a scalar made a vector."""
    return wrap(jnp.atleast_1d(raw(x)))


@op
def atleast_2d(x: ArrayLike, /) -> NDArray:
    """`x`, with leading axes added up to rank 2."""
    return wrap(jnp.atleast_2d(raw(x)))


@op
def atleast_3d(x: ArrayLike, /) -> NDArray:
    """`x` at rank 3 or more: `(n,)` becomes `(1, n, 1)`, and `(m, n)` becomes `(m, n, 1)`."""
    return wrap(jnp.atleast_3d(raw(x)))


@naming
def swapaxes(x: Like[R], /, axis1: int, axis2: int) -> NDArray[R]:
    """`x` with two axes swapped."""
    return transpose(x, as_int("axis1", axis1), axis2)


def _permuted(x: ArrayLike, axes: Sequence[int]) -> NDArray:
    data = raw(x)
    if len(axes) != data.ndim:
        raise ValueError(f"axes={axes} must name each axis of shape {data.shape} once")
    return wrap(data.transpose(as_axes("axes", axes, data.ndim)))


@op
def permute(x: Like[R], /, axes: Ints, *more: int) -> NDArray[R]:
    """`x` with its axes in the order given, as a sequence or one by one.

    Args:
        axes: For each axis of the result, that of `x`.
    """
    return _permuted(x, joined("axes", axes, more))


@op
def permute_dims(x: Like[R], /, axes: Sequence[int]) -> NDArray[R]:
    """`permute`, under the array API's name.

    Args:
        axes: For each axis of the result, that of `x`.
    """
    return _permuted(x, axes)


@op
def transpose(x: Like[R], /, axes: Ints | None = None, *more: int) -> NDArray[R]:
    """`x` with two axes swapped, as in torch; or all reordered or reversed, as in NumPy.

    Args:
        axes: Two axes to swap, or an order for all. With None, they are reversed.

    >>> x = jnd.zeros((2, 3, 4))
    >>> x.transpose(0, 1).shape, x.transpose((1, 2, 0)).shape, x.transpose().shape
    ((3, 2, 4), (3, 4, 2), (4, 3, 2))
    """
    data = raw(x)
    if axes is None:
        return wrap(data.T)
    if isinstance(axes, int) and len(more) == 1:
        return wrap(data.swapaxes(*(as_axis("axes", a, data.ndim) for a in (axes, *more))))
    return _permuted(x, joined("axes", axes, more))


@op
def matrix_transpose(x: Like[R], /) -> NDArray[R]:
    """`x` with its last two axes swapped."""
    return wrap(jnp.matrix_transpose(raw(x)))


@op
def moveaxis(x: Like[R], source: Ints, destination: Ints, /) -> NDArray[R]:
    """`x` with the axes `source` moved to `destination`, and the others in their order.

    Args:
        source: One axis or several.
        destination: Their new positions.
    """
    data = raw(x)
    origin = as_axes("source", source, data.ndim)
    return wrap(jnp.moveaxis(data, origin, as_axes("destination", destination, data.ndim)))


@op
def expand_dims(x: ArrayLike, /, axis: Ints = 0) -> NDArray:
    """`x` with a new axis of length 1 at each position `axis` of the result.

    Args:
        axis: One position or several.
    """
    data = raw(x)
    rank = data.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    return wrap(jnp.expand_dims(data, as_axes("axis", axis, rank)))


@op
def unsqueeze(x: ArrayLike, /, axis: int) -> NDArray:
    """`x` with a new axis of length 1 at position `axis` of the result.

    Args:
        axis: The position of the new axis.
    """
    return wrap(jnp.expand_dims(raw(x), as_axis("axis", axis, raw(x).ndim + 1)))


@op
def squeeze(x: ArrayLike, /, axis: Ints | None = None) -> NDArray:
    """`x` without the axes `axis`, which must have length 1; by default, without all such axes.

    Args:
        axis: One axis or several.
    """
    data = raw(x)
    if axis is not None and any(data.shape[a] != 1 for a in as_axes("axis", axis, data.ndim)):
        raise ValueError(f"axis={axis} must have length 1, got shape {data.shape}")
    return wrap(jnp.squeeze(data, axis))


@op
def squeeze_to(x: ArrayLike, rank: int) -> NDArray:
    """`x` at `rank`, reached by dropping axes of length 1, leftmost first. `rank=1` flattens.

    Args:
        rank: The rank of the result.
    """
    data = raw(x)
    if as_int("rank", rank, 0) == 1:
        return wrap(data.ravel())
    units = [axis for axis, n in enumerate(data.shape) if n == 1]
    if not 0 <= data.ndim - rank <= len(units):
        raise ValueError(
            f"cannot reach rank={rank} by dropping length-1 axes of shape {data.shape}"
        )
    return wrap(jnp.squeeze(data, units[: data.ndim - rank]))


def _grown(x: ArrayLike, shape: tuple[int, ...]) -> NDArray:
    data = raw(x)
    pairs = zip(data.shape[::-1], shape[::-1], strict=False)
    if len(shape) < data.ndim or any(old not in (1, new) for old, new in pairs):
        raise ValueError(f"cannot grow shape {data.shape} to shape={shape}: only length 1 grows")
    return wrap(wide_gradients(jnp.broadcast_to)(data, shape))


@op
def expand(x: ArrayLike, /, shape: Ints, *more: int) -> NDArray:
    """`x` repeated along its axes of length 1 and along new leading ones. -1 keeps a length."""
    old, new = raw(x).shape, joined("shape", shape, more)
    kept = [old[i] if n == -1 and -i <= len(old) else n for i, n in enumerate(new, -len(new))]
    return _grown(x, as_shape("shape", tuple(kept)))


@op
def broadcast_to(x: ArrayLike, /, shape: Ints) -> NDArray:
    """`x` broadcast to `shape`."""
    return _grown(x, as_shape("shape", shape))


@op
@wide_gradients
def broadcast_arrays(*arrays: ArrayLike) -> tuple[NDArray, ...]:
    """The arrays, broadcast to one shape."""
    shape = check_broadcast(**{f"array {i}": raw(x).shape for i, x in enumerate(arrays)})
    return tuple(_grown(x, shape) for x in arrays)


@naming
def broadcast_shapes(*shapes: Ints) -> Shape:
    """The shape to which arrays of these shapes broadcast.

    Args:
        *shapes: The shapes.
    """
    named = {f"argument {i}": as_shape("shapes", shape) for i, shape in enumerate(shapes)}
    return Shape(check_broadcast(**named))
