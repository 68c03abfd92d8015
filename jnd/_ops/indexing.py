"""Reading and updating by index.

A concrete index out of range raises `IndexError`. A traced one gives NaN, or an error under
`checked`.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, NDArray, R, operand, raw, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.dtypes import is_half
from jnd._core.errors import name_op
from jnd._core.fork import check_not_forked
from jnd._core.overflow import refuse_wrapped, wrapping
from jnd._ops.creation import fill_for
from jnd._ops.numerics import inexact, wide_gradients


class _Index(NamedTuple):
    """A NumPy index whose concrete parts are known to be in range."""

    parts: tuple[Any, ...]
    # Whether all the traced parts are in range; None if there are none.
    valid: jax.Array | None


def _as_part(part: Any) -> Any:
    if part is None or part is ... or type(part) is int:
        return part
    if isinstance(part, slice):
        bounds = [
            b.data if isinstance(b, NDArray) else b for b in (part.start, part.stop, part.step)
        ]
        if any(isinstance(b, jax.core.Tracer) and b.to_concrete_value() is None for b in bounds):
            raise IndexError(
                "a slice's bounds cannot be traced, since they set the shape. Use "
                "jnd.dynamic_slice_in_dim(x, start, size, axis) or jnd.dynamic_update_slice_in_dim"
            )
        return slice(*bounds)
    values = operand(np.asarray(part) if isinstance(part, bool | float) else part)
    if isinstance(part, list | tuple | range) and values.size == 0:
        return values.astype(np.int32)
    if values.dtype.kind not in "biu":
        raise TypeError(f"an index must hold integers or booleans, got dtype {values.dtype}")
    return values


def _axes_used(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if hasattr(part, "dtype") and part.dtype == np.bool_ else 1


def _resolve(shape: tuple[int, ...], index: Any) -> _Index:
    check_not_forked()
    parts = list(map(_as_part, index if isinstance(index, tuple) else (index,)))
    used = list(map(_axes_used, parts))
    spare = len(shape) - sum(used)
    if spare < 0:
        raise IndexError(f"too many indices: {sum(used)} for an array of shape {shape}")
    if sum([part is ... for part in parts]) > 1:
        raise IndexError("an index can hold only one ellipsis")
    axis, valid = 0, None
    for i, part in enumerate(parts):
        if type(part) is int:
            if not -shape[axis] <= part < shape[axis]:
                raise IndexError(f"index {part} is out of range for axis {axis} of shape {shape}")
        elif hasattr(part, "dtype") and part.dtype != np.bool_:
            parts[i], inside = bounded("index", part, shape[axis])
            if inside is not None:
                valid = inside if valid is None else valid & inside
        axis += spare if part is ... else used[i]
    return _Index(tuple(parts), valid)


def bounded(name: str, index: Any, length: int) -> tuple[Any, jax.Array | None]:
    """Integer indices made safe for JAX and, if they are traced, whether all are in range.

    Traced ones that are out of range become `length`, where a gather fills and a scatter drops.
    """
    if index.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got dtype {index.dtype}")
    check_concrete(name, index, -length, length)
    # JAX adds the length to a negative index in the index's own dtype.
    wide = index if index.dtype == np.int32 else index.astype(np.int32)
    if not isinstance(index, jax.core.Tracer):
        return wide, None
    inside = in_range(name, index, -length, length)
    return jnp.where(inside, wide, length), inside.all()


def poisoned(x: jax.Array, valid: jax.Array | None) -> jax.Array:
    """`x`, or all NaN if it holds floats and an index was not valid."""
    if valid is None or not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return jnp.where(valid, x, jnp.nan)


def getitem(x: NDArray, index: Any) -> NDArray:
    """`x[index]`, by NumPy's rules."""
    data = x.data
    parts, valid = _resolve(data.shape, index)

    known = valid is None

    def read(data: jax.Array, parts: tuple[Any, ...]) -> jax.Array:
        return data[parts] if known else data.at[parts].get(mode="fill")

    repeats = not known or _may_repeat(parts)  # Under `vmap`, a traced scalar may repeat too.
    return wrap((wide_gradients(read) if repeats else read)(data, parts))


def _may_repeat(parts: tuple[Any, ...]) -> bool:
    return any(getattr(part, "ndim", 0) and part.dtype != np.bool_ for part in parts)


def iterate(x: NDArray) -> Iterator[NDArray]:
    """The slices along the first axis."""
    check_not_forked()
    return map(wrap, iter(x.data))


def _update(method: str, x: NDArray, index: Any, values: ArrayLike) -> NDArray:
    data = x.data
    try:
        parts, valid = _resolve(data.shape, index)
        new = storable("values", values, data.dtype)
        if len(parts) == 1 and _is_traced_mask(parts[0]) and new.ndim == 0:
            # A traced mask selects an unknown number of elements, which is fine for a scalar value.
            mask = parts[0]
            if mask.shape != data.shape[: mask.ndim]:
                raise IndexError(f"a mask of shape {mask.shape} does not fit shape {data.shape}")
            everywhere = getattr(data.at[...], method)(new)
            return wrap(jnp.where(mask[(..., *[None] * (data.ndim - mask.ndim))], everywhere, data))

        def write(data: jax.Array, parts: tuple[Any, ...], new: jax.Array) -> jax.Array:
            summed = method in ("add", "subtract") and is_half(data.dtype) and _may_repeat(parts)
            work = jnp.float32 if summed else data.dtype
            y: jax.Array = getattr(data.astype(work).at[parts], method)(new, mode="drop")
            return y.astype(data.dtype)

        y = wide_gradients(write)(data, parts, new)
        if y.dtype.kind in "iu" and method not in ("set", "min", "max") and not wrapping.get():
            refuse_wrapped(
                f"at[].{method}", y, lambda: write(inexact(data), parts, inexact(raw(new)))
            )
        return wrap(poisoned(y, valid))
    except Exception as error:
        name_op(error, f"at[].{method}")
        raise


def _is_traced_mask(part: Any) -> bool:
    return isinstance(part, jax.core.Tracer) and part.dtype == np.bool_


def storable(name: str, values: ArrayLike, dtype: np.dtype[Any]) -> Any:
    """`values` in `dtype`; an error if that would cut off a fraction or wrap an integer."""
    if type(values) not in (bool, int, float, complex):
        values = operand(values)
    given = np.result_type(getattr(values, "dtype", type(values)))
    if given == dtype:
        return np.asarray(values) if not hasattr(values, "dtype") else values
    if dtype.kind in "biu" and given != np.bool_:
        if isinstance(values, jax.core.Tracer):
            exact = given.kind in "iu" and (np.can_cast(given, dtype) or values.weak_type)
        else:
            host = np.asarray(values)
            exact = bool((host == (host != 0 if dtype == np.bool_ else np.round(host))).all())
        if not exact:
            raise TypeError(
                f"{name} of dtype {given} cannot be stored exactly in {dtype}: "
                "convert one side with astype"
            )
    return fill_for(values, dtype)


class Selection(Generic[R]):
    """`x.at[index]`. Each method but `get` returns a changed copy of the whole of `x`."""

    __slots__ = ("_index", "_x")

    def __init__(self, x: NDArray[R], index: Any) -> None:
        self._x, self._index = x, index

    def get(self) -> NDArray:
        """`x[index]`."""
        return getitem(self._x, self._index)

    def set(self, values: ArrayLike) -> NDArray[R]:
        """Replace the selection."""
        return _update("set", self._x, self._index, values)

    def add(self, values: ArrayLike) -> NDArray[R]:
        """Add to the selection; an index that repeats adds each time."""
        return _update("add", self._x, self._index, values)

    def subtract(self, values: ArrayLike) -> NDArray[R]:
        """Subtract from the selection."""
        return _update("subtract", self._x, self._index, values)

    def multiply(self, values: ArrayLike) -> NDArray[R]:
        """Multiply the selection."""
        return _update("multiply", self._x, self._index, values)

    def min(self, values: ArrayLike) -> NDArray[R]:
        """Keep the smaller of the selection and `values`."""
        return _update("min", self._x, self._index, values)

    def max(self, values: ArrayLike) -> NDArray[R]:
        """Keep the larger of the selection and `values`."""
        return _update("max", self._x, self._index, values)


class At(Generic[R]):
    """Pure updates: `x.at[index].set(values)`, and `add`, `subtract`, `multiply`, `min`, `max`."""

    __slots__ = ("_x",)

    def __init__(self, x: NDArray[R]) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Selection[R]:
        return Selection(self._x, index)
