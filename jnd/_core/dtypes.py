"""Dtypes, and the narrowing of 64-bit values when JAX's 64-bit types are off."""

import numbers
from typing import Any, TypeAlias

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | type[Any] | np.dtype[Any]

ENABLE_X64 = 'turn on 64-bit types with jax.config.update("jax_enable_x64", True)'
# Before JAX 0.8, the context manager is in `jax.experimental`.
enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


def as_dtype(dtype: DTypeLike) -> DType:
    """The dtype that a caller asked for by name; an error if JAX would swap in a narrower one.

    Python's `int`, `float` and `complex` mean the default dtype of their kind.
    """
    if dtype is int or dtype is float or dtype is complex:
        return narrow_dtype(np.dtype(dtype))
    try:
        asked: DType = jnp.dtype(dtype)
    except TypeError:
        hint = (
            ". A shape is one tuple, as in jnd.zeros((2, 3))"
            if isinstance(dtype, numbers.Integral)
            else ""
        )
        raise TypeError(
            f"dtype={dtype!r} is not a dtype; use one such as jnd.float32{hint}"
        ) from None
    _check_numeric(asked)
    narrow = narrow_dtype(asked)
    if narrow.itemsize != asked.itemsize:
        raise ValueError(f"dtype={asked.name} is not available: use {narrow}, or {ENABLE_X64}")
    return narrow


def narrow_dtype(dtype: DType) -> DType:
    """The dtype in which JAX holds values of `dtype`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def narrow(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Host values in the dtype that JAX holds them in; `OverflowError` if one does not fit."""
    if values.dtype == object and all(isinstance(v, int) for v in values.flat):
        raise OverflowError(f"{max(values.flat, key=abs)} does not fit in any integer dtype")
    _check_numeric(values.dtype)
    dtype = narrow_dtype(values.dtype)
    return values if dtype == values.dtype else cast_exactly(values, dtype, ENABLE_X64)


def cast_exactly(values: npt.NDArray[Any], dtype: DType, remedy: str) -> npt.NDArray[Any]:
    """Cast host values, rounding if need be but never wrapping or overflowing to infinity."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        if dtype == np.bool_ or np.can_cast(values.dtype, dtype):
            return cast
        if jnp.issubdtype(dtype, jnp.integer):
            info = jnp.iinfo(dtype)
            whole = values if values.dtype.kind in "iub" else np.trunc(values.astype(np.float64))
            lost = ~((whole >= int(info.min)) & (whole < int(info.max) + 1))
        elif np.isfinite(cast).all():
            return cast
        else:
            lost = np.isfinite(values) & ~np.isfinite(cast)
    if lost.any():
        raise OverflowError(f"{values[lost].flat[0]} does not fit in {dtype}: {remedy}")
    return cast


def is_floating(dtype: DType) -> bool:
    """Whether `dtype` is a real float; NumPy does not count bfloat16 as one."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is a float too short to keep a count or a long sum."""
    return dtype.itemsize < 4 and is_floating(dtype)


def as_keys(data: jax.Array, dtype: Any) -> jax.Array:
    """Random keys of this dtype, from their `key_data`."""
    keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), dtype)))
    return keys


def _check_numeric(dtype: DType) -> None:
    if dtype != np.bool_ and (dtype.kind in "mM" or not jnp.issubdtype(dtype, jnp.number)):
        raise TypeError(f"expected numbers or booleans, got dtype {dtype}")
