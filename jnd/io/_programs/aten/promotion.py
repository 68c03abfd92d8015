"""torch's dtypes by number, and its rules for mixing them."""

import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.dtypes import DType, is_floating
from jnd._ops.dtypes import finfo
from jnd.io._programs.aten import wide

_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 - complex64 complex128 bool"
# As TorchScript numbers them.
CODES = {i: jnp.dtype(name) for i, name in enumerate(_NAMES.split()) if name != "-"}
CODES[15] = jnp.dtype(jnp.bfloat16)
_DEFAULTS = {bool: np.bool_, int: np.int64, float: np.float32, complex: np.complex64}


def dtype_of(dtype: Any, default: Any = None) -> Any:
    """The dtype in which the running op holds what a model asks for; for None, `default`."""
    if (dtype := default if dtype is None else dtype) is None:
        return None
    return wide.held_as(named_dtype(dtype))


def named_dtype(dtype: Any) -> DType:
    """The dtype that a model gives by its number or by itself."""
    if isinstance(dtype, int) and dtype not in CODES:
        raise TypeError(f"torch's dtype number {dtype} is not supported")
    return CODES[dtype] if isinstance(dtype, int) else jnp.dtype(dtype)


def code_of(dtype: DType) -> int:
    """The number of a dtype."""
    return next(code for code, known in CODES.items() if known == dtype)


def result_type(*operands: Any) -> DType:
    """Tensors with axes decide, then those without, then numbers: each only within its kind."""
    tiers: list[list[DType]] = [[], [], []]
    for x in operands:
        if type(x) in _DEFAULTS:
            tiers[2].append(dtype_of(_DEFAULTS[type(x)]))
        elif x is not None:
            tiers[0 if x.ndim else 1].append(x.dtype)
    result, *others = (functools.reduce(jnp.promote_types, tier) for tier in tiers if tier)
    for other in others:
        if _category(other) > _category(result):
            result = jnp.promote_types(result, other)
    return result


def promote(*operands: Any) -> list[Any]:
    """The operands as arrays of their common dtype. None stays."""
    dtype = result_type(*operands)
    return [None if x is None else cast(x, dtype) for x in operands]


def cast(x: Any, dtype: Any) -> jax.Array:
    """An array or a number in `dtype`, or as it is for None."""
    if type(x) not in _DEFAULTS:
        return x if dtype is None or x.dtype == dtype else x.astype(dtype)  # type: ignore[no-any-return]
    dtype = result_type(x) if dtype is None else jnp.dtype(dtype)
    x = keep_extreme(x, dtype)
    if type(x) is int and dtype.kind in "iu" and dtype.itemsize < 8:
        return jnp.asarray(np.asarray(x).astype(dtype))  # It wraps, as in torch.
    return jnp.asarray(float(x) if type(x) is int and dtype.kind not in "iub" else x, dtype)


def keep_extreme(x: Any, dtype: DType) -> Any:
    """Models use the extremes of float64 to mean "no bound". They become those of `dtype`."""
    if type(x) is float and abs(x) == sys.float_info.max and is_floating(dtype):
        return math.copysign(float(finfo(dtype).max), x)
    return x


def floating(x: jax.Array) -> jax.Array:
    """`x`, in torch's default float dtype if it holds integers or booleans."""
    return x if _category(x.dtype) > 1 else x.astype(jnp.float32)


def long(x: jax.Array) -> jax.Array:
    """Indices or counts, in the dtype that torch gives them."""
    return x.astype(dtype_of(np.int64))


def _category(dtype: DType) -> int:
    return 2 if is_floating(dtype) else {"b": 0, "i": 1, "u": 1, "c": 3}[dtype.kind]
