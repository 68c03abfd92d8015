"""The dtypes by name, casts, and questions about dtypes."""

import builtins
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.dtypes import DType, DTypeLike, as_dtype, is_floating
from jnd._core.errors import naming
from jnd._core.op import op
from jnd._ops.creation import Device, asarray

bool: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bfloat16: DType = np.dtype(jnp.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")


@naming
def astype(
    x: Like[R], dtype: DTypeLike, /, *, copy: builtins.bool = True, device: Device | None = None
) -> NDArray[R]:
    """`x` cast to `dtype`. As in NumPy, floats are cut towards zero and integers wrap.

    Args:
        copy: With False, `x` itself may be returned.
    """
    if not isinstance(x, NDArray | jax.Array):
        return asarray(x, dtype, device=device)
    y = _astype(x, dtype) if copy or x.dtype != dtype else x
    return asarray(y, device=device) if device is not None or not isinstance(y, NDArray) else y


@op
def _astype(x: ArrayLike, dtype: DTypeLike) -> NDArray:
    data, target = raw(x), as_dtype(dtype)
    if data.dtype.kind == "c" and target.kind not in "cb":
        raise TypeError(f"dtype={target} would drop the imaginary part: take jnd.real(x) first")
    if is_floating(data.dtype) and target.kind in "iu" and target.itemsize < 4:
        data = data.astype(int)  # XLA would clamp, where NumPy and torch wrap.
    return wrap(jnp.astype(data, target, copy=True))


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, NDArray | jax.Array | np.ndarray) else x


def can_cast(from_: DTypeLike | ArrayLike, to: DTypeLike, /) -> builtins.bool:
    """Whether `to` holds every value of the dtype `from_`.

    Args:
        from_: A dtype, or an array.
        to: A dtype.
    """
    return builtins.bool(jnp.can_cast(_dtype_of(from_), to))


def finfo(type: DTypeLike | ArrayLike, /) -> Any:
    """The limits of a floating dtype: `bits`, `eps`, `max`, `min`, `smallest_normal`.

    Args:
        type: A dtype, or an array.
    """
    return jnp.finfo(_dtype_of(type))


def iinfo(type: DTypeLike | ArrayLike, /) -> Any:
    """The limits of an integer dtype: `bits`, `max`, `min`.

    Args:
        type: A dtype, or an array.
    """
    return jnp.iinfo(_dtype_of(type))


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> builtins.bool:
    """Whether `dtype` is of a kind, such as "integral" or "real floating", or of one of several.

    Args:
        dtype: The dtype.
        kind: The name of a kind, a dtype, or a tuple of these.
    """
    return jnp.isdtype(dtype, kind)  # type: ignore[arg-type]  # It takes scalar types too.


def result_type(*arrays_and_dtypes: DTypeLike | ArrayLike) -> DType:
    """The dtype in which these arrays, dtypes and scalars would be combined.

    Args:
        *arrays_and_dtypes: What is combined. Unlike in NumPy, int32 and float32 give float32.
    """
    return np.dtype(jnp.result_type(*map(_dtype_of, arrays_and_dtypes)))
