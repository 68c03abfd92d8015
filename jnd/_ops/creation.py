"""Making arrays."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, Rank2, operand, raw, wrap
from jnd._core.bounds import concrete
from jnd._core.dtypes import ENABLE_X64, DType, DTypeLike, as_dtype, cast_exactly, is_half, narrow
from jnd._core.errors import as_int, as_shape, check_choice, naming
from jnd._core.host import to_numpy
from jnd._core.op import op
from jnd._ops.numerics import wide_gradients

DEVICES: tuple[Any, ...] = (jax.Device, jax.sharding.Sharding)
if TYPE_CHECKING:
    Device: TypeAlias = Any  # JAX's device class has no stub.
else:
    Device = jax.Device | jax.sharding.Sharding

ShapeLike: TypeAlias = int | Sequence[int]


def _place(data: jax.Array, device: Device | None) -> NDArray:
    return wrap(data if device is None else jax.device_put(data, device))


def _convert(obj: Any, dtype: DTypeLike | None, copy: bool | None) -> jax.Array:
    target = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, NDArray | jax.Array) or not _is_on_host(obj):
        values = operand(obj)
        if target is not None and target != values.dtype and _is_on_host(values):
            values = _fitted(np.asarray(values), target)
    elif target is None:
        values = (
            operand(obj, copy=False)
            if type(obj) not in (bool, int, float, complex)
            else _typed(obj)
        )
    else:
        values = _fitted(to_numpy(obj), target)
    if not isinstance(obj, NDArray | jax.Array):
        if copy is False:
            raise ValueError(f"copy=False cannot be met: a {type(obj).__name__} must be copied")
        copy = True  # Sharing the caller's memory would let them change the array.
    return jnp.asarray(values, dtype=target or values.dtype, copy=copy)


def _typed(scalar: complex) -> Any:
    return narrow(np.asarray(scalar))


def _is_on_host(obj: Any) -> bool:
    """Whether NumPy can read `obj` as it stands."""
    if isinstance(obj, list | tuple):
        return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(obj))
    refused = (jax.core.Tracer, np.ma.MaskedArray, str, bytes, dict, set, type(None))
    return not isinstance(obj, refused)


def _fitted(values: np.ndarray[Any, Any], dtype: DType) -> Any:
    if values.dtype.kind in "OSUMm":
        narrow(values)  # Raises the error that explains this dtype.
    if values.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"dtype={dtype} would drop the imaginary part")
    return cast_exactly(values, dtype, f"use a wider dtype, or {ENABLE_X64}")


@naming
def array(
    obj: Like[R], dtype: DTypeLike | None = None, *, device: Device | None = None
) -> NDArray[R]:
    """An array of the values in `obj`. Floats default to float32, and integers to int32.

    With `jax_enable_x64` both have 64 bits. A value that does not fit raises `OverflowError`.

    Args:
        obj: A number, nested lists, or an array of any library.

    >>> jnd.array([[1, 2], [3, 4]], jnd.float32)
    NDArray([[1., 2.],
             [3., 4.]], shape=(2, 2), rank=2, dtype=float32)
    """
    return _place(_convert(obj, dtype, True), device)


@naming
def asarray(
    obj: Like[R],
    /,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
    copy: bool | None = None,
) -> NDArray[R]:
    """Like `array`, but a JAX array or an `NDArray` is copied only if it must be.

    Args:
        obj: A number, nested lists, or an array of any library.
        copy: True always copies, and False raises an error if it would have to.
    """
    return _place(_convert(obj, dtype, copy), device)


def fill_for(value: Any, dtype: DTypeLike | None) -> Any:
    """`value` as an operand of `dtype`, into which it must fit."""
    if type(value) not in (bool, int, float, complex):
        return _convert(value, dtype, None)
    return _typed(value) if dtype is None else _fitted(np.asarray(value), as_dtype(dtype))


def _dtype(dtype: DTypeLike | None, default: DTypeLike = float) -> DType:
    return as_dtype(default if dtype is None else dtype)


def _lengths(shape: Any) -> tuple[int, ...]:
    return as_shape("shape", shape.tolist() if hasattr(shape, "tolist") else shape)


@naming
def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> NDArray:
    """An array filled with `fill_value`, whose dtype it takes by default."""
    return _place(wide_gradients(jnp.full)(_lengths(shape), fill_for(fill_value, dtype)), device)


@naming
def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> NDArray:
    """An array of zeros."""
    return _place(jnp.zeros(_lengths(shape), _dtype(dtype)), device)


@naming
def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> NDArray:
    """An array of ones."""
    return _place(jnp.ones(_lengths(shape), _dtype(dtype)), device)


@naming
def empty(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> NDArray:
    """An array whose values are not to be relied on."""
    return _place(jnp.zeros(_lengths(shape), _dtype(dtype)), device)


@naming
def full_like(
    x: Like[R],
    /,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> NDArray[R]:
    """`full`, with the shape and by default the dtype of `x`."""
    like = raw(x)
    target = _dtype(dtype, like.dtype)
    return _place(jnp.full_like(like, fill_for(fill_value, target), target), device)


@naming
def zeros_like(
    x: Like[R], /, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> NDArray[R]:
    """`zeros`, with the shape and by default the dtype of `x`."""
    like = raw(x)
    return _place(jnp.zeros_like(like, _dtype(dtype, like.dtype)), device)


@naming
def ones_like(
    x: Like[R], /, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> NDArray[R]:
    """`ones`, with the shape and by default the dtype of `x`."""
    like = raw(x)
    return _place(jnp.ones_like(like, _dtype(dtype, like.dtype)), device)


@naming
def empty_like(
    x: Like[R], /, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> NDArray[R]:
    """`empty`, with the shape and by default the dtype of `x`."""
    like = raw(x)
    return _place(jnp.zeros_like(like, _dtype(dtype, like.dtype)), device)


@naming
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Rank2:
    """A matrix of zeros with ones on diagonal `k`, counted upwards from the main one.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns: by default the same.
    """
    rows = as_int("n_rows", n_rows, 0)
    columns = rows if n_cols is None else as_int("n_cols", n_cols, 0)
    return _place(jnp.eye(rows, columns, as_int("k", k), _dtype(dtype)), device)


@naming
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Rank1:
    """The numbers from `start` up to, and without, `stop`; given one number, from 0 up to that.

    Args:
        start: The first number.
        stop: The number that is not reached.
        step: The gap between numbers.
    """
    first, last = (0, start) if stop is None else (start, stop)
    first, last, step = (np.asarray(v).item() for v in (first, last, step))
    if step == 0:
        raise ValueError(f"step cannot be zero, got step={step}")
    if dtype is None and all(type(v) is int and abs(v) < 2**30 for v in (first, last, step)):
        return _place(
            jnp.arange(first, last, step) if first or step != 1 else jnp.arange(last), device
        )
    # On the host, in 64 bits: float32 steps would drift, and narrow integers would wrap.
    return _place(_convert(np.arange(first, last, step), dtype, True), device)


@naming
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> NDArray:
    """`num` evenly spaced numbers from `start` to `stop`, which `endpoint=False` leaves out.

    Args:
        start: The first number.
        stop: The last.
    """
    count = as_int("num", num, 0)
    if isinstance(start, int | float) and isinstance(stop, int | float):
        values = np.linspace(start, stop, count, endpoint)
        target = _dtype(dtype)
        return _place(
            _convert(np.floor(values) if target.kind in "iu" else values, target, True), device
        )
    first, last = raw(start), raw(stop)
    target = _dtype(dtype, jnp.result_type(first, last, 1.0))
    # Half precision cannot count the steps.
    wide = jnp.promote_types(target, np.float32) if is_half(target) else target
    return _place(jnp.linspace(first, last, count, endpoint, dtype=wide).astype(target), device)


@naming
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    *,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DTypeLike | None = None,
) -> NDArray:
    """`base` to the powers that `linspace` gives.

    Args:
        start: The first power.
        stop: The last.
        base: What is raised to those powers.

    >>> jnd.logspace(0, 2, 3).tolist()
    [1.0, 10.0, 100.0]
    """
    if ends := concrete(start, stop):
        first, last = (end.astype(np.float64) for end in ends)
        return array(np.logspace(first, last, as_int("num", num, 0), endpoint, base), dtype)
    return asarray(base ** linspace(start, stop, num, endpoint=endpoint).data, dtype)


@naming
def geomspace(
    start: float,
    stop: float,
    /,
    num: int = 50,
    *,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
) -> Rank1:
    """`num` numbers from `start` to `stop`, each the same multiple of the one before.

    Args:
        start: The first number.
        stop: The last.
    """
    return array(np.geomspace(start, stop, as_int("num", num, 0), endpoint), dtype)


@naming
def indices(shape: ShapeLike, dtype: DTypeLike = int) -> NDArray:
    """For each axis of `shape`, every element's index along it, stacked on a new first axis.

    Args:
        shape: The shape of the array whose indices are wanted.
    """
    return array(np.indices(_lengths(shape)), dtype)


@op
def iota(shape: ShapeLike, dtype: DTypeLike = np.float32) -> NDArray:
    """0, 1, 2, ... in row-major order, in that shape.

    >>> jnd.iota((2, 3)).tolist()
    [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]
    """
    lengths, target = as_shape("shape", shape), as_dtype(dtype)
    fill_for(max(math.prod(lengths) - 1, 0), target)  # The last value must fit.
    return wrap(jnp.arange(math.prod(lengths)).astype(target).reshape(lengths))


@op
@wide_gradients
def meshgrid(*arrays: Like[Literal[0, 1]], indexing: str = "xy") -> tuple[NDArray, ...]:
    """Coordinate grids, one for each vector. With "xy" the first two axes swap; with "ij" not.

    Args:
        *arrays: The coordinates along each axis.
        indexing: "xy", as for plots, or "ij", as for matrices and in torch.
    """
    check_choice("indexing", indexing, ("xy", "ij"))
    return tuple(map(wrap, jnp.meshgrid(*(raw(x).ravel() for x in arrays), indexing=indexing)))
