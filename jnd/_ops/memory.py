"""Bytes in and out, and copies."""

import math
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import Like, NDArray, R, wrap
from jnd._core.dtypes import ENABLE_X64, DTypeLike, enable_x64, narrow_dtype
from jnd._core.errors import as_shape, naming
from jnd._ops.creation import Device, ShapeLike, array
from jnd._ops.masked import Masked


@overload
def copy(x: Masked, /) -> Masked: ...
@overload
def copy(x: Like[R], /) -> NDArray[R]: ...
def copy(x: Any, /) -> Any:
    """The same values in a fresh buffer, which outlives the donation of the old one."""
    return x.copy() if isinstance(x, Masked) else array(x)


@naming
def frombuffer(data: Any, dtype: DTypeLike = np.float32, shape: ShapeLike | None = None) -> NDArray:
    """An array of the row-major elements in `data`, which is `bytes` or any other buffer.

    It is a vector unless `shape` is given. `dtype` may name a byte order, as in ">f4". 64-bit
    elements are narrowed where they fit.

    Args:
        data: The bytes.
        dtype: The dtype of their elements.

    >>> jnd.frombuffer(bytes([1, 0, 2, 0]), "<u2").tolist()
    [1, 2]
    """
    stored, view = jnp.dtype(dtype), memoryview(data)
    lengths = (view.nbytes // stored.itemsize,) if shape is None else as_shape("shape", shape)
    if math.prod(lengths) * stored.itemsize != view.nbytes:
        wanted = "whole elements" if shape is None else f"shape={lengths}"
        raise ValueError(
            f"data has {view.nbytes} bytes, which do not make {wanted} of {stored}, "
            f"at {stored.itemsize} bytes each"
        )
    content = view.tobytes()
    # XLA takes a boolean's byte to be 0 or 1.
    values = (
        np.frombuffer(content, np.uint8) != 0
        if stored.kind == "b"
        else np.frombuffer(content, stored)
    )
    return array(values.reshape(lengths))


@naming
def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> NDArray:
    """An array over the memory of `x`, from any library that speaks DLPack.

    It is copied only where it must be, so do not change `x` afterwards, or pass `copy=True`.

    Args:
        x: An array of torch, NumPy or another library.
        copy: True always copies, and False raises an error if it would have to.
    """
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"x must have a __dlpack__ method, got {type(x).__name__}")
    # Otherwise JAX would wrap 64-bit values before they could be checked.
    with enable_x64(True):
        try:
            data = jnp.from_dlpack(
                x.data if isinstance(x, NDArray) else x, device=device, copy=copy
            )
        except (BufferError, jax.errors.JaxRuntimeError):
            if copy is False:
                raise
            # XLA takes neither read-only memory nor strides with gaps.
            data = jnp.array(np.from_dlpack(x), device=device)
    if narrow_dtype(data.dtype) == data.dtype:
        return wrap(data)
    if copy is False:
        raise ValueError(
            f"copy=False cannot be met: {data.dtype} must be narrowed, or {ENABLE_X64}"
        )
    return array(np.asarray(data), device=data.sharding)
