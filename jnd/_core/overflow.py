"""Integer arithmetic that wraps."""

from collections.abc import Callable
from typing import Any

import jax

from jnd._core.bounds import OVERFLOW, is_checking
from jnd._core.dtypes import ENABLE_X64, DType


def has_wrapped(y: Any, estimate: Any) -> Any:
    """Whether some integer of `y` has wrapped, given the same computation in floats."""
    # Wrapping moves a value by a multiple of 2**bits, which is far more than rounding does.
    return (abs(estimate - y.astype(estimate.dtype)) > 2.0 ** (8 * y.dtype.itemsize - 1)).any()


def overflow_text(dtype: DType) -> str:
    """What to say of a result that has wrapped."""
    remedy = ENABLE_X64 if dtype.itemsize == 4 else "convert the operands with astype"
    return f"the result {OVERFLOW} {dtype}: use floats, or {remedy}"


def check_overflow(name: str, wrapped: Any, dtype: DType) -> bool:
    """Under `checked`, make it an error if `wrapped` holds. Says whether that is in force."""
    if is_checking():
        from jax.experimental import checkify

        checkify.check(~wrapped, f"{name}: {overflow_text(dtype)}")
    return is_checking()


def watching_overflow(
    name: str, f: Callable[..., jax.Array], in_floats: Callable[..., jax.Array] | None = None
) -> Callable[..., jax.Array]:
    """The function `f` of bare arrays, whose integer results must not wrap under `checked`.

    `in_floats` is the same function for floats, where `f` takes none.
    """

    def call(*operands: jax.Array) -> jax.Array:
        y = f(*operands)
        if is_checking() and y.dtype.kind in "iu":
            estimate = (in_floats or f)(*(x.astype(float) for x in operands))
            check_overflow(name, has_wrapped(y, estimate), y.dtype)
        return y

    return call
