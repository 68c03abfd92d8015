"""Joining, cutting, padding and reordering."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank0, raw, wrap
from jnd._core.errors import BoundsError, as_axes, as_axis, as_int, as_shape, check_choice, naming
from jnd._core.op import op
from jnd._ops.elements import take
from jnd._ops.indexing import storable
from jnd._ops.numerics import wide_gradients
from jnd._ops.scalars import check_promotion
from jnd._ops.shaping import Ints, joined


def matrices(x: ArrayLike) -> jax.Array:
    """`x` as a bare array, which must have two last axes to work on."""
    data = raw(x)
    if data.ndim < 2:
        raise ValueError(f"x must have at least rank 2, got shape {data.shape}")
    return data


def joinable(arrays: Sequence[ArrayLike]) -> list[jax.Array]:
    """Bare arrays, at least one, that have a common dtype."""
    parts = list(map(raw, arrays))
    if not parts:
        raise ValueError("arrays must hold at least one array, got none")
    check_promotion(*{part.dtype for part in parts})
    return parts


@op
@wide_gradients
def concat(arrays: Sequence[Like[R]], /, axis: int | None = 0) -> NDArray[R]:
    """The arrays joined along an axis that they have; with None, flattened and joined."""
    parts = joinable(arrays)
    if axis is not None:
        along = as_axis("axis", axis, parts[0].ndim)
        if len({(p.ndim, p.shape[:along], p.shape[along + 1 :]) for p in parts}) > 1:
            shapes = [p.shape for p in parts]
            raise ValueError(f"arrays may differ only along axis={axis}, got shapes {shapes}")
    return wrap(jnp.concatenate(parts, axis))


@op
@wide_gradients
def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> NDArray:
    """Arrays of one shape, joined along a new axis.

    Args:
        axis: The position of the new axis.
    """
    parts = joinable(arrays)
    if len({p.shape for p in parts}) > 1:
        raise ValueError(f"arrays must have one shape, got shapes {[p.shape for p in parts]}")
    return wrap(jnp.stack(parts, as_axis("axis", axis, parts[0].ndim + 1)))


@op
def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[NDArray, ...]:
    """The slices along an axis."""
    data = raw(x)
    along = as_axis("axis", axis, data.ndim)
    return tuple(map(wrap, jnp.unstack(data, axis=along))) if data.shape[along] else ()


@op
def flip(x: Like[R], /, axis: Ints | None = None) -> NDArray[R]:
    """`x` reversed along the axes given, or along all.

    Args:
        axis: One axis or several.
    """
    return wrap(jnp.flip(raw(x), as_axes("axis", axis, raw(x).ndim)))


@op
def kernel_rot(x: Like[R]) -> NDArray[R]:
    """`x` reversed along its last two axes, which turns each kernel half a circle."""
    return wrap(jnp.flip(matrices(x), (-2, -1)))


@op
def roll(x: Like[R], /, shift: ArrayLike, axis: Ints | None = None) -> NDArray[R]:
    """`x` shifted in a circle along each axis given; with None, in row-major order.

    Args:
        shift: How far: one number, or one for each axis given.
        axis: One axis or several.
    """
    steps: Any = raw(shift)
    if steps.dtype.kind not in "iu":
        raise TypeError(f"shift must hold integers, got dtype {steps.dtype}")
    return wrap(jnp.roll(raw(x), steps, axis))


@op
def tile(x: ArrayLike, /, repetitions: Ints, *more: int) -> NDArray:
    """Copies of `x` side by side, with a count for each axis. Fewer counts mean the last axes.

    Args:
        repetitions: The number of copies along each axis.
    """
    counts = as_shape("repetitions", joined("repetitions", repetitions, more))
    return wrap(wide_gradients(jnp.tile)(raw(x), counts))


@op
def repeat(x: ArrayLike, /, repeats: Ints, axis: int | None = None) -> NDArray:
    """Each slice along `axis` repeated in place, as in NumPy; with None, each element.

    `repeats` is one count, or one for each slice. It sets the shape, so it cannot be traced.

    Args:
        repeats: How often.
    """
    data = raw(x).ravel() if axis is None else raw(x)
    along = as_axis("axis", axis or 0, data.ndim)
    counts = as_shape("repeats", repeats)
    if len(counts) == 1:
        return wrap(wide_gradients(jnp.repeat)(data, counts[0], along))
    if len(counts) != data.shape[along]:
        raise ValueError(f"repeats must hold 1 count or {data.shape[along]}, got {len(counts)}")
    return take(data, np.repeat(np.arange(len(counts)), counts), along)


@op
def tril(x: Like[R], /, k: int = 0) -> NDArray[R]:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return wrap(jnp.tril(matrices(x), k))


@op
def triu(x: Like[R], /, k: int = 0) -> NDArray[R]:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return wrap(jnp.triu(matrices(x), k))


def _pairs(name: str, pairs: Sequence[Any], shape: tuple[int, ...]) -> list[tuple[int, int]]:
    if len(pairs) != len(shape) or not all(isinstance(p, tuple) and len(p) == 2 for p in pairs):
        raise ValueError(f"{name}={pairs} must be one pair for each axis of shape {shape}")
    return [(as_int(name, first), as_int(name, second)) for first, second in pairs]


@op
def shrink(x: Like[R], *ranges: Sequence[int] | None, exact: bool = False) -> NDArray[R]:
    """A block of `x`: one `(start, length)` per axis, or `(start, stop)` with `exact=True`.

    None or `(-1, -1)` is the whole axis.

    Args:
        *ranges: One pair for each axis.
        exact: Whether the second of a pair is the stop, rather than the length.

    >>> jnd.shrink(jnd.iota((2, 4)), None, (1, 2)).tolist()
    [[1.0, 2.0], [5.0, 6.0]]
    """
    data = raw(x)
    pairs = _pairs("ranges", tuple((-1, -1) if r is None else r for r in ranges), data.shape)
    block = []
    for axis, (pair, length) in enumerate(zip(pairs, data.shape, strict=True)):
        start, stop = (
            (0, length) if pair == (-1, -1) else pair if exact else itertools.accumulate(pair)
        )
        if not 0 <= start <= stop <= length:
            raise BoundsError(
                f"ranges has {pair}, out of range for axis {axis} of shape {data.shape}"
            )
        block.append(slice(start, stop))
    return wrap(data[tuple(block)])


@naming
def pad(
    x: Like[R],
    *widths: int | Sequence[int] | Sequence[Sequence[int]],
    value: ArrayLike = 0,
    mode: str = "constant",
) -> NDArray[R]:
    """`x` in a border: one `(before, after)` per axis, first axis first, or one int for all.

    The pairs may also come in one list, as in NumPy. The border holds `value`, unless `mode` is
    "edge", "reflect", "symmetric" or "wrap".

    Args:
        *widths: How much to add.
        value: What a "constant" border holds: NumPy's `constant_values`.
        mode: "constant", "edge", "reflect", "symmetric" or "wrap".

    >>> jnd.pad([1, 2, 3], (2, 0), mode="reflect").tolist()
    [3, 2, 1, 2, 3]
    """
    data, pairs = raw(x), cast(Any, widths)
    if len(widths) == 1 and np.ndim(widths[0]) != 1:
        pairs = widths[0] if np.ndim(widths[0]) else [widths * 2] * data.ndim
    return _pad(data, pairs, storable("value", value, data.dtype), mode)


@op
def _pad(x: ArrayLike, widths: Sequence[Sequence[int]], value: Rank0, mode: str) -> NDArray:
    check_choice("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    data = raw(x)
    pairs = _pairs("widths", widths, data.shape)
    if any(min(pair) < 0 for pair in pairs):
        raise ValueError(f"widths cannot be negative, got widths={widths}. To crop, use jnd.shrink")
    if mode != "constant":
        from jnd._kernels import border  # Only here, since it slows `import jnd`.

        return wrap(border.pad(data, pairs, mode))
    return wrap(lax.pad(data, value.data, [(*pair, 0) for pair in pairs]))


@op
def dilate(x: Like[R], n: int) -> NDArray[R]:
    """`x` with `n` zeros between neighbours on its last two axes.

    Args:
        n: How many zeros.
    """
    data = matrices(x)
    gaps = [(0, 0, 0)] * (data.ndim - 2) + [(0, 0, as_int("n", n, 0))] * 2
    return wrap(lax.pad(data, jnp.zeros((), data.dtype), gaps))
