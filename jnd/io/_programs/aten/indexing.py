"""Reading and writing by index. jnd's own indexing does it, so none is clamped."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnd._core.array import wrap
from jnd.io._programs.aten.promotion import cast, dtype_of, floating, long, promote
from jnd.io._programs.aten.table import aten, define
from jnd.io._programs.aten.views import along, axis, span
from jnd.nn import functional as F

_UPDATES = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "multiply"),
    "amax": "max",
    "amin": "min",
}


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    masks = (np.bool_, np.uint8)
    return tuple(
        slice(None) if i is None else np.asarray(i, bool) if i.dtype in masks else i
        for i in indices
    )


def _read(x: Array, key: Any) -> Array:
    return wrap(x)[key].data


def _update(x: Array, key: Any, values: Any, how: str = "set") -> Array:
    return getattr(wrap(x).at[key], how)(cast(values, x.dtype)).data  # type: ignore[no-any-return]


@aten("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    self: Array, indices: Any, values: Array, accumulate: bool = False, unsafe: bool = False
) -> Array:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    after = self.ndim - dim - mask.ndim
    if len(given) == 1 and mask.dtype == bool and (values.ndim <= after or values.size == 1):
        # The same values go everywhere, so the mask may be traced.
        if mask.shape != self.shape[dim : dim + mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not fit the shape {self.shape}")
        values = cast(values.reshape(()) if values.size == 1 else values, self.dtype)
        mask = mask.reshape(mask.shape + (1,) * after)
        return jnp.where(mask, self + values if accumulate else values, self)
    return _update(self, _key(indices), values, "add" if accumulate else "set")


def _places(x: Array, dim: int, index: Array, shape: Any = None) -> tuple[Any, ...]:
    """The key of `gather` and `scatter`: `index` on one axis, and its own position on the rest."""
    grid: list[Any] = list(np.indices(shape or index.shape, sparse=True))
    grid[axis(x, dim)] = index
    return tuple(grid)


@aten("gather")
def _gather(self: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, self.dtype)
    x, places = jnp.atleast_1d(self), jnp.atleast_1d(index)
    return _read(x, _places(x, dim, places)).reshape(index.shape)


@aten("scatter scatter_reduce")
def _scatter(
    self: Array, dim: int, index: Array, src: Any, reduce: Any = None, include_self: bool = True
) -> Array:
    if not index.size:
        return self
    x, index = jnp.atleast_1d(self), jnp.atleast_1d(index)
    values = src[tuple(map(slice, index.shape))] if jnp.ndim(src) else src
    return _combine(x, _places(x, dim, index), values, reduce, include_self).reshape(self.shape)


def _combine(x: Array, key: Any, values: Any, reduce: str | None, include_self: bool) -> Array:
    if reduce is None:
        return _update(x, key, values)
    how = _UPDATES[reduce]
    if not include_self:
        # An extreme is the same with any one of the values in the place of the old.
        x = _update(x, key, {"add": 0, "multiply": 1}.get(how, values))
    total = _update(x, key, values, how)
    if reduce != "mean":
        return total
    counts = jnp.maximum(_update(jnp.full_like(x, include_self), key, 1, "add"), 1)
    return total // counts if x.dtype.kind in "iu" else total / counts


@aten("index_reduce index_copy index_fill")
def _index_reduce(
    self: Array, dim: int, index: Array, source: Any, reduce: Any = None, include_self: bool = True
) -> Array:
    x = jnp.atleast_1d(self)
    key = along(x, dim, index.ravel())
    return _combine(x, key, source, reduce, include_self).reshape(self.shape)


@aten("index_select")
def _index_select(self: Array, dim: int, index: Array) -> Array:
    return _read(self, along(self, dim, index.ravel())) if self.ndim else self


@aten("take_along_dim")
def _take_along_dim(self: Array, indices: Array, dim: int | None = None) -> Array:
    if dim is None:
        return _read(self.ravel(), indices.ravel())
    return _read(self, _places(self, dim, indices, self.shape))


@aten("masked_scatter")
def _masked_scatter(self: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(self, mask)
    if not source.size:
        return x
    places = jnp.where(mask, jnp.cumsum(mask).reshape(mask.shape) - 1, 0)
    return jnp.where(mask, _read(source.ravel(), places), x)


@aten("masked_select")
def _masked_select(self: Array, mask: Array) -> Array:
    shape = np.broadcast_shapes(self.shape, mask.shape)
    return jnp.broadcast_to(self, shape).ravel()[np.broadcast_to(np.asarray(mask), shape).ravel()]


@aten("slice_scatter")
def _slice_scatter(
    self: Array, src: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return _update(self, along(self, dim, span(start, end, step)), src)


@aten("diagonal_scatter")
def _diagonal_scatter(
    self: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    places = np.arange(self.size).reshape(self.shape).diagonal(offset, dim1, dim2)
    return _update(self.ravel(), places, src).reshape(self.shape)


@aten("searchsorted")
def _searchsorted(
    sorted_sequence: Array,
    self: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if sorter is not None:
        sorted_sequence = jnp.take_along_axis(sorted_sequence, sorter, -1)
    bounds, x = promote(sorted_sequence, self)
    bounds, x = bounds[..., None, :] if bounds.ndim > 1 else bounds, x[..., None]
    counts = (~(bounds > x) if right or side == "right" else ~(bounds >= x)).sum(-1)
    return cast(counts, dtype_of(np.int32 if out_int32 else np.int64))


@aten("bincount")
def _bincount(self: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    length = len(np.bincount(np.asarray(self), minlength=minlength))
    return jnp.bincount(self, weights if weights is None else floating(weights), length=length)


@aten("_unique2")
def _unique(
    self: Array, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    values, inverse, counts = jnp.unique(self, return_inverse=True, return_counts=True)
    return values, long(inverse).reshape(self.shape), long(counts)


define(
    {
        "index _unsafe_index": lambda self, indices: _read(self, _key(indices)),
        "take": lambda self, index: _read(self.ravel(), index),
        "scatter_add": lambda self, dim, index, src: _scatter(self, dim, index, src, "sum"),
        "index_add": lambda self, dim, index, source, alpha=1: _index_reduce(
            self, dim, index, source if alpha == 1 else source * alpha, "sum"
        ),
        "select_scatter": lambda self, src, dim, index: _update(self, along(self, dim, index), src),
        "fill_diagonal": lambda self, fill_value: _update(
            self, (np.arange(min(self.shape)),) * self.ndim, fill_value
        ),
        "nonzero argwhere": lambda self: np.argwhere(np.asarray(self)),
        "nonzero_numpy": lambda self: list(np.nonzero(np.atleast_1d(np.asarray(self)))),
        "bucketize": lambda self, boundaries, **options: _searchsorted(boundaries, self, **options),
        "isin": lambda elements, test_elements, assume_unique=False, invert=False: jnp.isin(
            cast(elements, None), cast(test_elements, None), invert=invert
        ),
        "_unsafe_masked_index": lambda self, mask, indices, fill: jnp.where(
            mask, self.at[_key(indices)].get(mode="clip"), cast(fill, self.dtype)
        ),
        "one_hot": lambda self, num_classes=-1: F.one_hot(self, num_classes),
    }
)
