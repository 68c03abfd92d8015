"""Weighted means, ranges and correlations."""

import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.op import op
from jnd._core.overflow import watched
from jnd._ops.numerics import inexact, widened
from jnd._ops.reduction import Axes, amax, amin


@watched("x")
@op
def ptp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
    """The largest element less the smallest."""
    return amax(x, axis, keepdims=keepdims) - amin(x, axis, keepdims=keepdims)


@op
def average(
    x: ArrayLike, /, axis: Axes = None, weights: ArrayLike | None = None, *, keepdims: bool = False
) -> NDArray:
    """The mean under `weights`, which have the shape of `x` or that of the axes `axis`.

    Args:
        weights: What each element counts for. By default, all alike.

    >>> jnd.average([1.0, 4.0], weights=[2, 1]).item()
    2.0
    """
    wide = None if weights is None else widened(raw(weights))
    mean = jnp.average(widened(raw(x)), axis, wide, keepdims=keepdims)
    return wrap(mean.astype(inexact(raw(x)).dtype))


@op
def cov(
    x: ArrayLike, /, y: ArrayLike | None = None, rowvar: bool = True, *, correction: int = 1
) -> NDArray:
    """The covariances of the rows of `x` and `y`; with `rowvar=False`, of their columns.

    Args:
        x: The observations of one variable, or a matrix of several.
        y: Further variables, in the same form.
    """
    more = None if y is None else widened(raw(y))
    matrix = jnp.cov(widened(raw(x)), more, rowvar, ddof=correction)
    return wrap(matrix.astype(inexact(raw(x)).dtype))


@op
def corrcoef(x: ArrayLike, /, y: ArrayLike | None = None, rowvar: bool = True) -> NDArray:
    """Pearson's correlations of the variables that `cov` takes.

    Args:
        x: The observations of one variable, or a matrix of several.
        y: Further variables, in the same form.
    """
    more = None if y is None else widened(raw(y))
    return wrap(jnp.corrcoef(widened(raw(x)), more, rowvar).astype(inexact(raw(x)).dtype))
