"""JAX's gathers and scatters, as ONNX's along one axis."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnd.export._onnx.node import node

_Mode = lax.GatherScatterMode


class _Places(NamedTuple):
    """Where some windows lie in an array whose `picked` axes are joined into one.

    `rows` has the batch axes of the indices, and then a window's length along each picked axis.
    The other axes are taken `whole`.
    """

    picked: list[int]
    whole: list[int]
    rows: jax.Array
    is_inside: jax.Array


def _places(
    shape: Any, sizes: Any, indices: jax.Array, indexed: Any, batched: dict[int, int]
) -> _Places:
    axes = range(len(shape))
    picked = [a for a in axes if a in indexed or a in batched or sizes[a] != shape[a]]
    batch = indices.shape[:-1]
    rank, is_inside = len(batch) + len(picked), jnp.ones((1,) * len(batch), bool)
    rows = None
    for i, axis in enumerate(picked):
        if axis in indexed:
            given = indices[..., indexed.index(axis)].astype(jnp.int32)
            start = given.clip(0, jnp.asarray(shape[axis] - sizes[axis], jnp.int32))
            is_inside &= start == given
        elif axis in batched:
            start = lax.broadcasted_iota(jnp.int32, batch, batched[axis])
        else:
            start = jnp.zeros(batch, jnp.int32)
        at = jnp.expand_dims(start, range(len(batch), rank))
        if sizes[axis] != 1:
            others = [a for a in range(rank) if a != len(batch) + i]
            at += jnp.expand_dims(jnp.arange(sizes[axis], dtype=jnp.int32), others)
        rows = at if rows is None else rows * jnp.asarray(shape[axis], jnp.int32) + at
    rows = jnp.zeros(batch, jnp.int32) if rows is None else rows
    return _Places(picked, [a for a in axes if a not in picked], rows, is_inside)


def _joined(x: jax.Array, places: _Places) -> jax.Array:
    count = math.prod(x.shape[axis] for axis in places.picked)
    return x.transpose(places.picked + places.whole).reshape(
        count, *(x.shape[axis] for axis in places.whole)
    )


def _order(places: _Places, dropped: Any, window_axes: Any, rank: int) -> list[int]:
    """For the batch axes and then those that a window keeps, where JAX has each."""
    kept = [axis for axis in places.picked + places.whole if axis not in dropped]
    batch = [axis for axis in range(rank) if axis not in window_axes]
    return batch + [window_axes[sorted(kept).index(axis)] for axis in kept]


def _gather(y: Any, x: jax.Array, indices: jax.Array, **params: Any) -> jax.Array:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    places = _places(x.shape, sizes, indices, numbers.start_index_map, batched)
    order = _order(places, (*numbers.collapsed_slice_dims, *batched), numbers.offset_dims, y.ndim)
    rows, shape = places.rows, [y.shape[axis] for axis in order]
    if len(places.picked) == 1 and math.prod(shape) and sizes[places.picked[0]] == 1:
        rows = rows[..., 0]
    table = _joined(x, places)
    taken = node("Gather", rows.shape + table.shape[1:], table, rows).reshape(shape)
    if params["mode"] == _Mode.FILL_OR_DROP:
        is_inside = jnp.expand_dims(places.is_inside, range(indices.ndim - 1, y.ndim))
        taken = jnp.where(is_inside, taken, jnp.asarray(params["fill_value"], y.dtype))
    result: jax.Array = taken.transpose([order.index(axis) for axis in range(y.ndim)])
    return result


def _scatter(
    reduction: str, y: Any, x: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any
) -> jax.Array:
    numbers = params["dimension_numbers"]
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    dropped = (*numbers.inserted_window_dims, *batched)
    lengths = (updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(lengths) for axis in range(x.ndim)]
    places = _places(x.shape, sizes, indices, numbers.scatter_dims_to_operand_dims, batched)
    table, rows = _joined(x, places), places.rows
    count, rest = table.shape[0], table.shape[1:]
    if params["mode"] != _Mode.CLIP:  # What is out of range goes to a spare row.
        is_inside = jnp.expand_dims(places.is_inside, range(indices.ndim - 1, rows.ndim))
        rows = jnp.where(is_inside, rows, jnp.asarray(count, jnp.int32))
        table = jnp.concatenate([table, jnp.zeros((1, *rest), x.dtype)])
    updates = updates.transpose(_order(places, dropped, numbers.update_window_dims, updates.ndim))
    updates = updates.reshape(rows.size, *rest)
    rows = jnp.broadcast_to(rows.reshape(rows.size, *[1] * len(rest)), updates.shape)
    table = node("ScatterElements", table.shape, table, rows, updates, reduction=reduction)
    axes = places.picked + places.whole
    result: jax.Array = table[:count].reshape([x.shape[axis] for axis in axes])
    return result.transpose([axes.index(axis) for axis in range(x.ndim)])


def _dynamic_slice(y: Any, x: jax.Array, *starts: jax.Array, **_: Any) -> Any:
    sizes = [jnp.asarray(n, jnp.int32) for n in y.shape]
    axes = zip(starts, x.shape, sizes, strict=True)
    first = jnp.stack([i.astype(jnp.int32).clip(0, jnp.int32(n) - size) for i, n, size in axes])
    return node("Slice", y.shape, x, first, first + jnp.stack(sizes))


def _dynamic_update_slice(y: Any, x: jax.Array, update: jax.Array, *starts: jax.Array) -> Any:
    moved = tuple(axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis])
    if not moved:
        return update
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), moved)
    return lax.scatter(x, jnp.stack([starts[axis] for axis in moved]), update, numbers, mode="clip")


RULES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    **{
        f"scatter{joint}{name}": functools.partial(_scatter, name)
        for name in ("add", "mul", "min", "max")
        for joint in "-_"
    },
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
