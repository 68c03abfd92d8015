"""Medians and quantiles, by NumPy's rules. `axis` and `keepdims` are those of a reduction."""

import math

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.bounds import check_probability, concrete
from jnd._core.errors import check_choice, naming
from jnd._core.op import op
from jnd._ops.elementwise import divide
from jnd._ops.numerics import inexact, widened
from jnd._ops.reduction import Axes, reduced_axes

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


def _quantiles(
    x: jax.Array, q: jax.Array, axis: Axes, method: str, keepdims: bool, skip_nan: bool
) -> NDArray:
    """Unlike JAX's, it rounds "nearest" to the even rank, and an infinity does not make NaN."""
    check_choice("method", method, _METHODS)
    axes = reduced_axes(axis, x.ndim)
    kept = [n for a, n in enumerate(x.shape) if a not in axes]
    shape = [1 if a in axes else n for a, n in enumerate(x.shape)] if keepdims else kept
    length, dtype = math.prod(x.shape[a] for a in axes), inexact(x).dtype
    if not length:
        return wrap(jnp.full((*q.shape, *shape), jnp.nan, dtype))
    lines = jnp.sort(jnp.moveaxis(widened(x), axes, range(-len(axes), 0)).reshape(*kept, length))
    count = (~jnp.isnan(lines)).sum(-1, keepdims=True)
    rank = widened(q).ravel() * jnp.maximum(count - 1, 0)
    rounding = {"lower": jnp.floor, "higher": jnp.ceil, "nearest": jnp.round}
    rank = rounding[method](rank) if method in rounding else rank
    low, high = (
        jnp.take_along_axis(lines, f(rank).astype(int), -1, mode="clip")
        for f in (jnp.floor, jnp.ceil)
    )
    weight = 0.5 if method == "midpoint" else rank - jnp.floor(rank)
    y = jnp.where(rank == jnp.floor(rank), low, low * (1 - weight) + high * weight)
    valid = (skip_nan | (count == length)) & (q.ravel() >= 0) & (q.ravel() <= 1)
    y = jnp.moveaxis(jnp.where(valid, y, jnp.nan), -1, 0)
    return wrap(y.reshape((*q.shape, *shape)).astype(dtype))


@op(check=lambda q: check_probability("q", q))
def quantile(
    x: ArrayLike,
    /,
    q: ArrayLike,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> NDArray:
    """The values below which the fractions `q` of `x` lie; NaN where `x` has one.

    The axes of `q` come first in the result. Between two elements, `method` chooses "linear",
    "lower", "higher", "midpoint" or "nearest".

    Args:
        q: A fraction from 0 to 1, or an array of them.

    >>> jnd.quantile([1, 2, 3, 5], [0.5, 1]).tolist()
    [2.5, 5.0]
    """
    return _quantiles(raw(x), raw(q), axis, method, keepdims, False)


@op(check=lambda q: check_probability("q", q))
def nanquantile(
    x: ArrayLike,
    /,
    q: ArrayLike,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> NDArray:
    """`quantile` of the elements that are not NaN.

    Args:
        q: A fraction from 0 to 1, or an array of them.
    """
    return _quantiles(raw(x), raw(q), axis, method, keepdims, True)


def _fractions(percents: ArrayLike) -> NDArray:
    for values in concrete(percents) or ():
        if not ((values >= 0) & (values <= 100)).all():
            raise ValueError(f"q must be from 0 to 100, got q={values}")
    return divide(percents, 100)


@naming
def percentile(
    x: ArrayLike,
    /,
    q: ArrayLike,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> NDArray:
    """`quantile`, with `q` from 0 to 100.

    Args:
        q: A number from 0 to 100, or an array of them.
    """
    return quantile(x, _fractions(q), axis, method=method, keepdims=keepdims)


@naming
def nanpercentile(
    x: ArrayLike,
    /,
    q: ArrayLike,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> NDArray:
    """`percentile` of the elements that are not NaN.

    Args:
        q: A number from 0 to 100, or an array of them.
    """
    return nanquantile(x, _fractions(q), axis, method=method, keepdims=keepdims)


@op
def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """The middle element, or the mean of the middle two, where torch takes the lower."""
    return quantile(x, 0.5, axis, keepdims=keepdims)


@op
def nanmedian(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """`median` of the elements that are not NaN."""
    return nanquantile(x, 0.5, axis, keepdims=keepdims)
