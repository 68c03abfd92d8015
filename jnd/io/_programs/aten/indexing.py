"""Reading and writing by index. jnd's own indexing does it, so none is clamped."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnd._core.array import wrap
from jnd._ops import counting, elements, scattering, sorting
from jnd._ops.numerics import widened
from jnd.io._programs.aten.promotion import cast, dtype_of, floating, long, promote
from jnd.io._programs.aten.table import aten, define
from jnd.io._programs.aten.views import along, span
from jnd.nn import functional as F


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


@aten("gather")
def _gather(self: Array, dim: int, index: Array, sparse_grad: bool = False) -> Any:
    if not index.size:
        return jnp.zeros(index.shape, self.dtype)
    return scattering.gather(jnp.atleast_1d(self), dim, jnp.atleast_1d(index)).reshape(index.shape)


@aten("scatter scatter_reduce")
def _scatter(
    self: Array, dim: int, index: Array, src: Any, reduce: Any = None, include_self: bool = True
) -> Any:
    if not index.size:
        return self
    x, index, src = jnp.atleast_1d(self), jnp.atleast_1d(index), cast(src, self.dtype)
    y = scattering.scatter(x, dim, index, src, reduce, include_self=include_self)
    return y.reshape(self.shape)


@aten("index_reduce index_copy index_fill")
def _index_reduce(
    self: Array, dim: int, index: Array, source: Any, reduce: Any = None, include_self: bool = True
) -> Any:
    x = jnp.atleast_1d(self)
    key, values = along(x, dim, index.ravel()), cast(source, x.dtype)
    return scattering.combined(x, key, values, reduce, include_self).reshape(self.shape)


@aten("index_select")
def _index_select(self: Array, dim: int, index: Array) -> Any:
    return scattering.index_select(self, dim, index) if self.ndim else self


@aten("take_along_dim")
def _take_along_dim(self: Array, indices: Array, dim: int | None = None) -> Any:
    if dim is None:
        return elements.take(self, indices.ravel())
    return elements.take_along_axis(self, indices, dim)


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
    bounds, x = promote(sorted_sequence, self)
    places = sorting.searchsorted(bounds, x, "right" if right else side or "left", sorter)
    return cast(places.data, dtype_of(np.int32 if out_int32 else np.int64))


@aten("bincount")
def _bincount(self: Array, weights: Array | None = None, minlength: int = 0) -> Any:
    amounts = weights if weights is None else floating(weights)
    return counting.bincount(np.asarray(self), amounts, minlength)


@aten("histc")
def _histc(self: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    """A value's bin is worked out as torch does it, so that those near an edge agree."""
    x = widened(floating(self)).ravel()
    low, high = (x.min(), x.max()) if min == max and x.size else (min, max)
    low, high = low - (low == high), high + (low == high)
    places = jnp.minimum(((x - low) * bins / (high - low)).astype(int), bins - 1)
    places = jnp.where((x >= low) & (x <= high), places, bins)
    return jnp.zeros(bins, int).at[places].add(1, mode="drop").astype(self.dtype)


@aten("_unique2")
def _unique(
    self: Array, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    found = sorting.unique_all(np.asarray(self))
    return found.values, long(found.inverse_indices.data), long(found.counts.data)


define(
    {
        "index _unsafe_index": lambda self, indices: _read(self, _key(indices)),
        "take": lambda self, index: elements.take(self, index),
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
        "isin": lambda elements, test_elements, assume_unique=False, invert=False: sorting.isin(
            cast(elements, None), cast(test_elements, None), invert=invert
        ),
        "_unsafe_masked_index": lambda self, mask, indices, fill: jnp.where(
            mask, self.at[_key(indices)].get(mode="clip"), cast(fill, self.dtype)
        ),
        "one_hot": lambda self, num_classes=-1: F.one_hot(self, num_classes),
    }
)
