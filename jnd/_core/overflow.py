"""Integer arithmetic that wraps."""

import contextvars
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, raw, wrap
from jnd._core.bounds import OVERFLOW, is_checking
from jnd._core.dtypes import ENABLE_X64, DType
from jnd._core.torch_spellings import respelled

F = TypeVar("F", bound=Callable[..., NDArray])

# Set while a torch program runs, whose hashes wrap on purpose.
wrapping = contextvars.ContextVar("wrapping", default=False)


@jax.jit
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


def watched(
    *operands: str, in_floats: Callable[..., NDArray] | None = None, total: bool = False
) -> Callable[[F], F]:
    """Make an op refuse integer results that have wrapped, which it finds by repeating in floats.

    A concrete signed result is always checked. Under `checked`, every result is.

    Args:
        *operands: The names of the arguments that the op computes with.
        in_floats: The same op for floats, if it takes none itself.
        total: Whether NumPy and torch give the result 64 bits, whatever the operand has.
    """

    def decorate(f: F) -> F:
        @functools.wraps(f)
        def call(*args: Any, **kwargs: Any) -> NDArray:
            y = f(*args, **kwargs)
            if y.data.dtype.kind not in "iu" or wrapping.get():
                return y
            bound = _signature(f).bind(*args, **respelled(f, kwargs))
            x, widens = bound.args[0], total and bound.arguments.get("dtype") is None
            if widens and getattr(x, "dtype", None) == np.bool_:
                return y

            def estimate() -> jax.Array:
                for name in bound.arguments.keys() & operands:
                    bound.arguments[name] = jax.tree.map(_as_float, bound.arguments[name])
                bound.arguments.pop("dtype", None)
                return (in_floats or f)(*bound.args, **bound.kwargs).data

            name = f.__name__.lstrip("_")
            if widens and _outgrows(raw(x), y.data, name) and not is_checking():
                return wrap(_refused_when_run(name, y.data, estimate()))
            refuse_wrapped(name, y.data, estimate, unsigned=widens)
            return y

        return cast(F, call)

    return decorate


def refuse_wrapped(
    name: str, y: jax.Array, estimate: Callable[[], jax.Array], unsigned: bool = False
) -> None:
    """Raise if the integers `y` have wrapped, as far as that can be known here."""
    if is_checking():
        check_overflow(name, has_wrapped(y, estimate()), y.dtype)
    elif not isinstance(y, jax.core.Tracer) and (unsigned or y.dtype.kind == "i"):
        _raise_if(name, y, has_wrapped(y, estimate()))


def _outgrows(x: jax.Array, y: jax.Array, name: str) -> bool:
    """Whether a traced total of 8 or 16 bits has terms enough to pass the dtype that it is in."""
    if not isinstance(y, jax.core.Tracer) or x.itemsize >= 4 or not isinstance(x.size, int):
        return False
    terms = x.size // max(y.size, 1) if y.size < x.size else max(x.shape, default=1)
    largest = jnp.iinfo(x.dtype).max + 1
    bits = terms * math.log2(largest) if "prod" in name else math.log2(max(terms, 1) * largest)
    return bool(bits > math.log2(jnp.iinfo(y.dtype).max))


def _refused_when_run(name: str, y: jax.Array, estimate: jax.Array) -> jax.Array:
    check = functools.partial(_raise_if, name)
    checked: jax.Array = jax.pure_callback(
        check, y, y, has_wrapped(y, estimate), vmap_method="expand_dims"
    )
    return checked


def _raise_if(name: str, y: Any, wrapped: Any) -> Any:
    if np.asarray(wrapped).any():
        raise OverflowError(f"{name}: {overflow_text(y.dtype)}")
    return y


def _as_float(x: Any) -> Any:
    return float(x) if isinstance(x, int) else raw(x).astype(float)


_signature = functools.cache(inspect.signature)
