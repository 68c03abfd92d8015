"""Resizing, with torch's choice of source pixels."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd._core.array import Like, NDArray, R, raw, wrap
from jnd._core.errors import as_ints, check_choice, check_rank
from jnd._core.op import op
from jnd._kernels.resample import Resample
from jnd._ops.resample import filter_matrix, nonzeros
from jnd.nn.functional._adaptive_pool import adaptive_avg_pool
from jnd.nn.functional._arguments import Ints, floating, numpy_for, widened

# For each output position, the input positions that it reads and their weights.
_Taps: TypeAlias = tuple[npt.NDArray[Any], npt.NDArray[Any]]

_ANY_RANK = ("nearest", "nearest-exact", "area")
_RANK_OF = {"linear": 3, "bilinear": 4, "bicubic": 4, "lanczos": 4, "trilinear": 5}


@op(static_argnames="scale_factor")
def interpolate(
    input: Like[R],
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> NDArray[R]:
    """Resize the spatial axes of `(N, C, ...)` input, to `size` or by `scale_factor`.

    Args:
        input: `(N, C, L)`, `(N, C, H, W)` or `(N, C, D, H, W)`.
        size: The new lengths.
        scale_factor: What to multiply the lengths by; they are rounded down.
        mode: "nearest", "nearest-exact" or "area" at any rank; "linear" at rank 3; "bilinear",
            "bicubic" or "lanczos" at rank 4; "trilinear" at rank 5.
        align_corners: Whether the centres of the corner pixels line up, rather than their edges.
        recompute_scale_factor: Whether to sample by the rounded size, not by `scale_factor`.
        antialias: Whether to widen the filter when shrinking, as Pillow does. For rank 4.

    Returns:
        `(N, C, *size)`.

    >>> x = jnd.array([[[0.0, 3.0]]])
    >>> F.interpolate(x, size=4, mode="linear", align_corners=True).tolist()
    [[[0.0, 1.0, 2.0, 3.0]]]
    """
    given = raw(input)
    _check_mode(given, mode, align_corners, antialias)
    sizes, factors = _target(given.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return adaptive_avg_pool(len(sizes), given, sizes)
    x = given if mode in _ANY_RANK else widened(floating("input", given))
    # torch places samples in the input's precision, and its rounding decides ties.
    xp = numpy_for((*x.shape[2:], *sizes))
    real = xp.float64 if x.dtype == np.float64 else xp.float32
    for axis in reversed(range(2, x.ndim)):
        n, m, factor = x.shape[axis], sizes[axis - 2], factors[axis - 2]
        if align_corners:
            step = real(n - 1) / real(m - 1) if m > 1 else real(0)
        else:
            step = real(1 / factor) if factor else real(n) / real(m)
        if mode in _ANY_RANK:
            x = _nearest(xp, x, axis, m, step, exact=mode == "nearest-exact")
        elif antialias and n != m:
            # A dense product would spread one NaN over the whole axis.
            x = _blend(x, axis, nonzeros(filter_matrix(n, m, mode, float(step))))
        elif n != m or (mode == "bicubic" and not antialias and step != 1):
            i = xp.arange(m, dtype=real)
            source = step * i if align_corners else step * (i + real(0.5)) - real(0.5)
            x = _blend(x, axis, (_cubic if mode == "bicubic" else _linear)(xp, source, n))
    return wrap(x.astype(given.dtype))


def cubic_weights(t: Any) -> list[Any]:
    """Weights of the four pixels around a point `t` past the second: Keys' cubic, a = -3/4."""
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def _check_mode(x: jax.Array, mode: str, align_corners: bool | None, antialias: bool) -> None:
    check_choice("mode", mode, (*_ANY_RANK, *_RANK_OF))
    check_rank("input", x.shape, (3, 4, 5))
    if _RANK_OF.get(mode, x.ndim) != x.ndim:
        raise ValueError(
            f"mode={mode!r} needs input of rank {_RANK_OF[mode]}, with batch and channel axes, "
            f"got shape {x.shape}"
        )
    if mode in _ANY_RANK and align_corners is not None:
        raise ValueError(f"align_corners={align_corners} has no meaning for mode={mode!r}")
    if antialias and _RANK_OF.get(mode) != 4:
        raise ValueError(f"antialias is for bilinear, bicubic and lanczos, got mode={mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("mode='lanczos' needs antialias=True and align_corners=False")


def _target(
    lengths: tuple[int, ...],
    size: Ints | None,
    scale_factor: float | Sequence[float] | None,
    recompute: bool,
) -> tuple[tuple[int, ...], Sequence[float | None]]:
    """The output's lengths, and the factors to sample by, where those are not their ratios."""
    dims = len(lengths)
    if (size is None) == (scale_factor is None):
        raise ValueError(f"give one of size and scale_factor, got {size=} and {scale_factor=}")
    if 0 in lengths:
        raise ValueError(f"input has an empty spatial axis: its size is {lengths}")
    asked: Any = scale_factor if size is None else size
    each = tuple(asked) if isinstance(asked, Sequence) else (asked,) * dims
    name = "scale_factor" if size is None else "size"
    if len(each) != dims:
        raise ValueError(
            f"{name} must have an entry for each axis after batch and channels, which are "
            f"{lengths}, got {name}={asked}"
        )
    if size is not None:
        return each if numpy_for(each) is jnp else as_ints("size", each, dims, 1), [None] * dims
    pairs = zip(lengths, each, strict=True)
    sizes = tuple(n * int(factor) if factor % 1 == 0 else int(n * factor) for n, factor in pairs)
    if any(m < 1 for m in sizes):
        raise ValueError(f"scale_factor={scale_factor} leaves nothing of size {lengths}")
    return sizes, [None] * dims if recompute else each


def _nearest(xp: Any, x: jax.Array, axis: int, m: int, step: Any, exact: bool) -> jax.Array:
    n = x.shape[axis]
    i = xp.arange(m, dtype=step.dtype) + (0.5 if exact else 0)
    index = xp.minimum(i * step, n - 1).astype(np.int32)
    if xp is np and m % n == 0 and (index == np.arange(m) // (m // n)).all():
        return jnp.repeat(x, m // n, axis)  # A broadcast, whose gradient needs no scatter.
    return x.take(index, axis)


def _linear(xp: Any, source: npt.NDArray[Any], n: int) -> _Taps:
    source = xp.maximum(source, 0)
    left = xp.minimum(xp.floor(source), n - 1)
    t = xp.clip(source - left, 0, 1)
    return xp.minimum(left[:, None] + xp.array([[0, 1]]), n - 1), xp.stack([1 - t, t], 1)


def _cubic(xp: Any, source: npt.NDArray[Any], n: int) -> _Taps:
    left = xp.floor(source)
    index = xp.clip(left[:, None] + xp.array([[-1, 0, 1, 2]]), 0, n - 1)
    return index, xp.stack(cubic_weights(source - left), 1)


def _blend(x: jax.Array, axis: int, taps: _Taps) -> jax.Array:
    index, weights = taps
    return Resample(axis)(x, jnp.asarray(index, jnp.int32), jnp.asarray(weights, x.dtype))[0]
