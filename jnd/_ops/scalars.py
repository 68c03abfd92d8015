"""Python scalars beside arrays. JAX would wrap an int that does not fit the array's dtype."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, NDArray, operand, raw
from jnd._core.dtypes import DType, narrow_dtype


def beside(x: Any, other: Any, widen: bool = False) -> Any:
    """`x` as an operand to be combined with `other`.

    A Python int must fit the integer dtype of `other`, unless `widen` is set: that suits ops whose
    result does not have that dtype.
    """
    if type(x) is not int or 0 <= x < 128 or not hasattr(other, "dtype"):
        return x.data if type(x) is NDArray else operand(x)
    dtype = other.dtype
    limits = _integer_limits(dtype)
    if limits is None:
        return operand(x if dtype == np.bool_ or abs(x) < 2**31 else float(x))
    if limits[0] <= x <= limits[1]:
        return x if abs(x) < 2**31 else operand(dtype.type(x))
    wide = operand(np.asarray(x))
    if not widen:
        raise OverflowError(f"{x} does not fit in {dtype}: convert the array with astype first")
    return wide


def check_promotion(*dtypes: DType) -> None:
    """Refuse integers whose common dtype is not available: JAX would wrap the unsigned ones."""
    if {dtype.kind for dtype in dtypes} == {"i", "u"}:
        common = np.result_type(*dtypes)
        if narrow_dtype(common) != common:
            raise TypeError(
                f"{' and '.join(map(str, dtypes))} have no common dtype without jax_enable_x64: "
                "convert one with astype"
            )


def comparable(x1: ArrayLike, x2: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Traced operands that JAX can compare without wrapping a Python int into a narrow dtype."""
    a, b = raw(x1), raw(x2)
    if a.weak_type or b.weak_type:
        a, b = (x.astype(int) if x.dtype.kind in "iu" and x.itemsize < 4 else x for x in (a, b))
    else:
        check_promotion(a.dtype, b.dtype)
    return a, b


@functools.cache
def _integer_limits(dtype: DType) -> tuple[int, int] | None:
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
