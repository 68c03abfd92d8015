"""Reading and writing through an array of indices or a mask, in torch's order of arguments.

Indices out of range fare as in `jnd._ops.indexing`.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, operand, raw, wrap
from jnd._core.dtypes import is_floating
from jnd._core.errors import as_axis, check_broadcast, check_choice, check_rank, naming
from jnd._ops.elements import positions, take, take_along_axis
from jnd._ops.elementwise import multiply, where
from jnd._ops.indexing import Selection, storable
from jnd._ops.numerics import widened

# The method of `x.at[...]` for each of torch's reductions.
_UPDATES = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "multiply"),
    "amax": "max",
    "amin": "min",
}


def _corner(name: str, x: Any, index: Any, whole: int | None = None) -> Any:
    """As much of `x` as `index` covers, and all of the axis `whole`."""
    check_rank("index", index.shape, [x.ndim])
    if any(n > m and a != whole for a, (n, m) in enumerate(zip(index.shape, x.shape, strict=True))):
        raise ValueError(f"index of shape {index.shape} is larger than {name} of shape {x.shape}")
    return x[tuple(slice(None if a == whole else n) for a, n in enumerate(index.shape))]


@naming
def gather(x: Like[R], /, axis: int, index: Like[R]) -> NDArray[R]:
    """For each element of `index`, that of `x` at the same position but there along `axis`.

    `index` has the rank of `x`, and the result has its shape. It does not broadcast.

    Args:
        index: Integers. An index out of range is an error, or gives NaN if it is traced.

    >>> jnd.gather([[1, 2], [3, 4]], 1, [[1], [0]]).tolist()
    [[2], [3]]
    """
    data, places = raw(x), positions("index", index)
    along = as_axis("axis", axis, data.ndim)
    return take_along_axis(_corner("x", data, places, along), places, along)


@naming
def scatter(
    x: Like[R],
    /,
    axis: int,
    index: Like[R],
    src: ArrayLike,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> NDArray[R]:
    """`x` with `src` written where `gather` would read.

    Args:
        x: The array to start from.
        axis: The axis along which `index` counts.
        index: Integers, with the rank of `x`.
        src: A scalar, or an array at least as large as `index`.
        reduce: How values for one place combine: "sum", "prod", "mean", "amax" or "amin".
        include_self: Whether the value that `x` had there takes part in that.

    >>> jnd.scatter(jnd.zeros(3), 0, [2, 2, 0], [1.0, 2.0, 5.0], "sum").tolist()
    [5.0, 0.0, 3.0]
    """
    data, places = raw(x), positions("index", index)
    along = as_axis("axis", axis, data.ndim)
    _corner("x", data, places, along)
    key: list[Any] = list(np.indices(places.shape, sparse=True))
    key[along] = places
    values = _corner("src", raw(src), places) if jnp.ndim(operand(src)) else src
    return combined(data, tuple(key), values, reduce, include_self)


@naming
def scatter_add(x: Like[R], /, axis: int, index: Like[R], src: ArrayLike) -> NDArray[R]:
    """`scatter` with `reduce="sum"`.

    Args:
        index: Integers, with the rank of `x`.
        src: A scalar, or an array at least as large as `index`.
    """
    return scatter(x, axis, index, src, "sum")


def combined(
    x: ArrayLike, key: Any, values: ArrayLike, reduce: str | None, include_self: bool = True
) -> NDArray:
    """`x` with `values` at the NumPy index `key`, reduced as in `scatter`."""
    check_choice("reduce", reduce, (None, *_UPDATES))
    start = wrap(raw(x))
    if reduce is None:
        return Selection(start, key).set(values)
    how, dtype = _UPDATES[reduce], start.dtype
    if reduce == "mean" and is_floating(dtype):
        start = wrap(widened(start.data))
    if not include_self:
        # For a max or min, overwriting the old value with any new one leaves the old one out.
        start = Selection(start, key).set({"add": 0, "multiply": 1}.get(how, values))
    total: NDArray = getattr(Selection(start, key), how)(values)
    if reduce != "mean":
        return total
    counts = Selection(wrap(jnp.full(start.shape, int(include_self))), key).add(1).data.clip(1)
    return wrap((total.data // counts if dtype.kind in "iu" else total.data / counts).astype(dtype))


@naming
def index_select(x: Like[R], /, axis: int, index: ArrayLike) -> NDArray[R]:
    """The slices of `x` along `axis` that the vector `index` names.

    Args:
        index: A vector of positions along `axis`.
    """
    return take(x, positions("index", index).ravel(), axis)


@naming
def index_add(
    x: Like[R], /, axis: int, index: ArrayLike, source: Like[R], *, alpha: float = 1
) -> NDArray[R]:
    """`x` with `alpha` times each slice of `source` along `axis` added where `index` says.

    Args:
        index: A vector of positions along `axis`.
        source: A slice for each of them.
        alpha: A factor for `source`.
    """
    before = (slice(None),) * as_axis("axis", axis, raw(x).ndim)
    values = source if alpha == 1 else multiply(source, alpha)
    return combined(x, (*before, positions("index", index).ravel()), values, "sum")


@naming
def masked_fill(x: ArrayLike, /, mask: ArrayLike, value: ArrayLike) -> NDArray:
    """`x` with the scalar `value` wherever the booleans of `mask`, which broadcast, are True.

    Args:
        mask: Booleans that broadcast to `x`.
        value: What to write.

    >>> jnd.masked_fill([1.0, 2.0], [True, False], -jnd.inf).tolist()
    [-inf, 2.0]
    """
    data, flags = raw(x), operand(mask)
    if jnp.result_type(flags) != np.bool_:
        raise TypeError(f"mask must hold booleans, got {jnp.result_type(flags)}: pass mask != 0")
    check_broadcast(x=data.shape, mask=jnp.shape(flags))
    return where(flags, storable("value", value, data.dtype), data)
