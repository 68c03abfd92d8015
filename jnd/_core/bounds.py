"""Values out of range: an error when concrete, under `checked`, or in a program of jnd's own."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import operand
from jnd._core.faults import RangeError, required

P = ParamSpec("P")
T = TypeVar("T")

# Part of jit's cache key, so that programs outside `checked` carry no checks.
_checking = jax.make_user_context(False)
_OUT_OF_RANGE = "is out of range"
OVERFLOW = "does not fit in"


def is_checking() -> bool:
    """Whether the code that is being traced runs under `checked`."""
    return bool(_checking.value)


def concrete(*values: Any) -> list[Any] | None:
    """The values as NumPy arrays, or None if any is traced."""
    operands = [operand(value, copy=False) for value in values]
    if any(isinstance(value, jax.core.Tracer) for value in operands):
        return None
    return list(map(np.asarray, operands))


def check_probability(name: str, p: Any) -> None:
    """Raise if the argument `name` is concrete and leaves the range from 0 to 1."""
    if type(p) is float and 0 <= p <= 1:
        return
    for values in concrete(p) or ():
        if (outside := ~((values >= 0) & (values <= 1))).any():
            given = p if values.ndim == 0 else values[outside][0]
            raise ValueError(f"{name} must be from 0 to 1, got {name}={given}")


def check_concrete(name: str, index: Any, low: int, high: int, ignore: int | None = None) -> None:
    """Raise `IndexError` if `index` is concrete and leaves `low <= index < high`."""
    if (known := concrete(index)) is None:
        return
    (values,) = known
    if values.dtype.kind not in "iu":
        return  # The op says what is wrong with the dtype.
    outside = (values < low) | (values >= high)
    if ignore is not None:
        outside &= values != ignore
    if outside.any():
        raise IndexError(f"{name} {values[outside].flat[0]} {_range_text(low, high)}")


def in_range(
    name: str, index: jax.Array, low: int, high: int, ignored: jax.Array | None = None
) -> jax.Array:
    """Where `low <= index < high` or `ignored` holds. Anywhere else is an error under `checked`,
    and in `fit` and its kin.

    The caller's result must depend on this, with NaN wherever it is False.
    """
    # A bound need not fit in a narrow index dtype, and would wrap.
    wide = index.astype(jnp.int32) if index.dtype.itemsize < 4 else index
    unsigned = jnp.issubdtype(wide.dtype, jnp.unsignedinteger)
    valid = (wide < high) if unsigned and low <= 0 else (wide >= low) & (wide < high)
    if ignored is not None:
        valid |= ignored
    message = f"{name} {{}} {_range_text(low, high)}"
    if _checking.value and valid.size:
        from jax.experimental import checkify

        culprit = jnp.broadcast_to(index, valid.shape).ravel()[jnp.argmin(valid.ravel())]
        checkify.check(valid.all(), message, culprit)
    return required(valid, index, RangeError, message)


def checked(f: Callable[P, T]) -> Callable[P, T]:
    """Make `f` raise `IndexError` for a traced index out of range, and `OverflowError` for
    integer arithmetic that wraps.

    Without this the first gives NaN and the second goes unseen, since compiled code cannot raise.
    Apply it outermost, around `jit` and `grad`. It waits for the result of each call, so it is
    meant for finding a fault.

    Args:
        f: The function.

    >>> pick = jax.jit(lambda x, i: x[i])
    >>> jnd.checked(pick)(jnd.zeros(3), 7)
    Traceback (most recent call last):
    IndexError: index 7 is out of range...
    """
    from jax.experimental import checkify

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # The arguments are closed over, so those that are static in `f` stay static.
        with _checking(True):
            error, result = checkify.checkify(lambda: f(*args, **kwargs))()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(error)):
            raise TypeError(
                "checked: compiled code cannot raise. Put it outermost: jnd.checked(jax.jit(f))"
            )
        message = error.get()
        for words, kind in ((_OUT_OF_RANGE, IndexError), (OVERFLOW, OverflowError)):
            if message is not None and words in message:
                raise kind(message.removesuffix(" (`check` failed)"))
        error.throw()
        return result

    return call


def _range_text(low: int, high: int) -> str:
    if high <= low:
        return f"{_OUT_OF_RANGE}: the axis is empty"
    return f"{_OUT_OF_RANGE}: it must be from {low} to {high - 1}"
