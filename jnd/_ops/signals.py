"""Sampled functions: interpolation, derivatives, areas, convolution, polynomials and windows."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, raw, wrap
from jnd._core.errors import as_int, naming
from jnd._core.op import op
from jnd._core.overflow import watched
from jnd._ops.creation import array
from jnd._ops.lifting import named
from jnd._ops.numerics import inexact, wide_gradients, widened
from jnd._ops.reduction import Axes

Vector = Like[Literal[1]]


@op
@wide_gradients
def interp(
    x: Like[R], xp: Vector, fp: Vector, left: float | None = None, right: float | None = None
) -> NDArray[R]:
    """The line through the points `(xp, fp)` at `x`. `xp` rises; beyond it, the ends' values hold.

    Args:
        x: Where to read the line.
        xp: The positions of its points.
        fp: Their values.
        left: The value before the first point.
        right: That after the last.

    >>> jnd.interp(0.5, [0, 2], [10, 30]).item()
    15.0
    """
    return wrap(jnp.interp(raw(x), raw(xp), raw(fp), left, right))


@op
def gradient(f: ArrayLike, /, *spacings: ArrayLike, axis: Axes = None) -> NDArray | list[NDArray]:
    """Derivatives by central differences: an array, or a list with one for each axis.

    Args:
        f: The samples.
        *spacings: The distance between samples: one for all axes, or one for each.
        axis: One axis or several. With None, all of them.
    """
    grads = jnp.gradient(raw(f), *map(raw, spacings), axis=axis)
    return list(map(wrap, grads)) if isinstance(grads, list | tuple) else wrap(grads)


@op
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: float = 1.0, axis: int = -1) -> NDArray:
    """The area under the samples `y`, which lie at `x` or else `dx` apart.

    Args:
        y: The samples.
        x: Their positions.
        dx: The distance between them, if `x` is None.
    """
    return wrap(jnp.trapezoid(raw(y), None if x is None else raw(x), dx, axis))


@op
def unwrap(x: Like[R], /, *, axis: int = -1, period: float = 2 * np.pi) -> NDArray[R]:
    """Angles with whole periods added, so that neighbours differ by at most half of one.

    Args:
        period: A whole turn.
    """
    return wrap(jnp.unwrap(widened(raw(x)), axis=axis, period=period).astype(inexact(raw(x)).dtype))


@op
def convolve(a: Vector, v: Vector, mode: str = "full") -> Rank1:
    """The convolution of two vectors, as floats. `mode` is "full", "same" or "valid".

    Args:
        a: The signal.
        v: The filter.
        mode: "full" keeps every overlap, "same" the longer length, and "valid" whole overlaps
            alone.
    """
    return wrap(jnp.convolve(raw(a), raw(v), mode))


@op
def correlate(a: Vector, v: Vector, mode: str = "valid") -> Rank1:
    """`convolve`, with `v` reversed and conjugated.

    Args:
        a: The signal.
        v: The filter.
        mode: "full" keeps every overlap, "same" the longer length, and "valid" whole overlaps
            alone.
    """
    return wrap(jnp.correlate(raw(a), raw(v), mode))


@op
@wide_gradients
def polyval(p: Vector, x: Like[R]) -> NDArray[R]:
    """The polynomial with the coefficients `p`, highest power first, at `x`, as floats.

    Args:
        p: The coefficients.
        x: Where to evaluate it.
    """
    return wrap(jnp.polyval(raw(p), raw(x)))


@op
def polyfit(x: Vector, y: ArrayLike, deg: int) -> NDArray:
    """The coefficients, highest power first, of the least-squares polynomial through `(x, y)`.

    Args:
        x: The positions of the points.
        y: Their values.
        deg: The highest power.
    """
    return wrap(jnp.polyfit(raw(x), raw(y), deg))


@watched("x")
@op
def vander(x: Vector, /, n: int | None = None, increasing: bool = False) -> NDArray:
    """A column for each of the first `n` powers of `x`, highest first.

    Args:
        x: A vector.
        n: The number of columns: its length by default.
        increasing: Whether the lowest power comes first.
    """
    return wrap(jnp.vander(raw(x), n, increasing))


def _window(f: Callable[[int], ArrayLike], name: str) -> Callable[[int], Rank1]:
    def window(n: int, /) -> Rank1:
        return array(f(as_int("n", n, 0)))

    doc = f"The symmetric {name} window.\n\nArgs:\n    n: The number of points.\n"
    return naming(named(window, f.__name__, doc))


bartlett = _window(np.bartlett, "triangular")
blackman = _window(np.blackman, "Blackman")
hamming = _window(np.hamming, "Hamming")
hanning = _window(np.hanning, "Hann")
