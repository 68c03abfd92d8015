"""Counting values into bins."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, operand, raw, wrap
from jnd._core.bounds import concrete, in_range
from jnd._core.dtypes import is_floating
from jnd._core.errors import as_int, check_rank, naming
from jnd._core.op import op
from jnd._ops.elements import positions
from jnd._ops.indexing import poisoned
from jnd._ops.numerics import widened
from jnd._ops.sorting import searchsorted


@naming
def bincount(
    x: ArrayLike,
    /,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
) -> Rank1:
    """How often each of 0, 1, 2, ... occurs in the vector `x`, or the sum of its `weights`.

    The result runs to the largest value, and to `minlength` at least. Under `jit`, give `length`.

    Args:
        x: Integers from 0 up.
        weights: What each counts for.
        minlength: The least length of the result.
        length: Its exact length.

    >>> jnd.bincount([0, 2, 2], minlength=4).tolist()
    [1, 0, 2, 0]
    """
    values = positions("x", x)
    check_rank("x", values.shape, [1])
    if known := concrete(values):
        needed = int(known[0].max()) + 1 if values.size else 0
        length = max(needed, as_int("minlength", minlength, 0)) if length is None else length
        if needed > length or (known[0] < 0).any():
            raise ValueError(
                f"x must hold values from 0 to {length - 1}, got {known[0].min()} to {needed - 1}"
            )
    elif length is None:
        raise TypeError("the result's shape depends on the values of x: under jit, pass length=")
    return _bincount(values, weights, as_int("length", length, 0))


@op
def _bincount(x: ArrayLike, weights: ArrayLike | None, length: int) -> Rank1:
    values = raw(x)
    valid = in_range("x", values, 0, length)
    return wrap(poisoned(_tally(values, valid, weights, length), valid.all()))


def _tally(
    bins: jax.Array, counted: jax.Array, weights: ArrayLike | None, length: int
) -> jax.Array:
    amounts = jnp.ones(bins.shape, int) if weights is None else raw(weights)
    if amounts.shape != bins.shape:
        raise ValueError(f"weights must have the shape of x, {bins.shape}, got {amounts.shape}")
    floats = is_floating(amounts.dtype)
    wide = widened(amounts) if floats else amounts.astype(jnp.promote_types(amounts.dtype, "i4"))
    places = jnp.where(counted, bins.astype(int), length)
    totals = jnp.zeros(length, wide.dtype).at[places].add(wide, mode="drop")
    return totals.astype(amounts.dtype) if floats else totals


@naming
def histogram(
    x: ArrayLike,
    /,
    bins: int | ArrayLike = 10,
    range: Sequence[float] | None = None,
    density: bool = False,
    weights: ArrayLike | None = None,
) -> tuple[Rank1, Rank1]:
    """How many elements fall into each bin, as `(counts, edges)`. The last bin has both its edges.

    Args:
        x: The values, of any shape.
        bins: How many bins of equal width, or their rising edges.
        range: The first and last edge of equal bins; by default, the extremes of `x`.
        density: Whether to scale the counts so that their integral is 1.
        weights: What each element counts for.

    >>> counts, edges = jnd.histogram([0, 1, 1, 4], bins=2)
    >>> counts.tolist(), edges.tolist()
    ([3, 1], [0.0, 2.0, 4.0])
    """
    if isinstance(bins, int | np.integer):
        bins = _even_edges(x, as_int("bins", bins, 1), range)
    check_rank("bins", jnp.shape(operand(bins)), [1])
    for edges in concrete(bins) or ():
        if np.isnan(edges).any() or (edges[1:] < edges[:-1]).any():
            raise ValueError(f"bins must be edges that rise, got {edges}")
    return _histogram(x, bins, density, weights)


def _even_edges(x: ArrayLike, count: int, range: Sequence[float] | None) -> ArrayLike:
    values = operand(x if range is None else range)
    if not isinstance(values, jax.core.Tracer):
        if not np.isfinite(host := np.asarray(values, np.float64)).all():
            raise ValueError("the range is not finite: pass a finite range=(low, high)")
        return np.histogram_bin_edges(host, count, None if range is None else tuple(host))
    low, high = widened(values).min(), widened(values).max()
    margin = jnp.where(low == high, 0.5, 0)
    return jnp.linspace(low - margin, high + margin, count + 1)


@op
def _histogram(
    x: ArrayLike, bins: ArrayLike, density: bool, weights: ArrayLike | None
) -> tuple[Rank1, Rank1]:
    values, edges = raw(x), raw(bins)
    places = jnp.minimum(searchsorted(edges, values, "right").data, len(edges) - 1) - 1
    counts = _tally(places, (values >= edges[0]) & (values <= edges[-1]), weights, len(edges) - 1)
    return wrap(counts / jnp.diff(edges) / counts.sum() if density else counts), wrap(edges)


@op
def digitize(x: Like[R], bins: ArrayLike, right: bool = False) -> NDArray[R]:
    """The bin of each element, among rising or falling edges. With `right`, bins hold their top.

    Args:
        bins: The edges.
        right: Whether a bin holds its top edge, rather than its bottom one.
    """
    return wrap(jnp.digitize(raw(x), raw(bins), right).astype(int))
