"""Saying where an error happened, and checks that many ops share."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from jnd._core.dtypes import is_floating
from jnd._core.fork import check_not_forked
from jnd._core.torch_spellings import KEYWORDS, respelled

P = ParamSpec("P")
T = TypeVar("T")


class BoundsError(ValueError, IndexError):
    """An axis or a block that the array lacks. As in NumPy, it is caught as either error."""


_PLAIN_ERRORS = (ValueError, TypeError, IndexError, OverflowError, RuntimeError, BoundsError)
_MIXED = (
    "An NDArray and a bare array are different pytrees to JAX. Return `x.data`, or use jnd.scan, "
    "jnd.while_loop, jnd.fori_loop or jnd.cond, which take either kind"
)


def has_plain_message(error: Exception) -> bool:
    """Whether `error` is only its message, so that the message can be extended."""
    return type(error) in _PLAIN_ERRORS and len(error.args) == 1 and isinstance(error.args[0], str)


def explain_mixed_kinds(error: Exception) -> None:
    """Add the fix to the error of JAX's loop or branch that has met both kinds of array."""
    text = error.args[0] if has_plain_message(error) else ""
    is_mixed = "pytree" in text and ("CustomNode(NDArray" in text or ".NDArray'>" in text)
    if is_mixed and ("carry" in text or "cond" in text) and _MIXED not in text:
        error.args = (f"{text.rstrip()}\n\n{_MIXED}",)


def printable(text: object, allowed: str = "") -> str:
    """Text from a file, with whatever could steer a terminal spelt out."""
    return "".join(c if c.isprintable() or c in allowed else repr(c)[1:-1] for c in str(text))


def name_op(error: Exception, name: str) -> None:
    """Start the message of `error` with the name of the op that it came from."""
    explain_mixed_kinds(error)
    if not has_plain_message(error):
        error.add_note(f"in {name}")
    elif not error.args[0].startswith(f"{name}: "):
        error.args = (f"{name}: {error.args[0]}",)


def naming(f: Callable[P, T]) -> Callable[P, T]:
    """Like `op`, name `f` in its errors and let it take `dim=`, but leave it uncompiled."""

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        check_not_forked()
        try:
            if kwargs and not KEYWORDS.keys().isdisjoint(kwargs):
                return f(*args, **respelled(f, kwargs))
            return f(*args, **kwargs)
        except Exception as error:
            name_op(error, f.__name__.lstrip("_"))
            raise

    return call


def check_rank(name: str, shape: tuple[int, ...], ranks: Collection[int]) -> None:
    """Raise unless the argument `name`, of this shape, has one of the ranks."""
    if len(shape) in ranks:
        return
    wanted = " or ".join(map(str, sorted(ranks)))
    message = f"{name} must have rank {wanted}, got rank {len(shape)} with shape {tuple(shape)}"
    if len(shape) + 1 in ranks:
        message += f". If a batch or channel axis is missing, add it: {name}[None], {name}[:, None]"
    raise ValueError(message)


def check_floating(name: str, x: jax.Array) -> None:
    """Raise unless the argument `name` holds floats."""
    if is_floating(x.dtype):
        return
    fix = f"Convert it with {name}.astype(jnd.float32)"
    if x.dtype == "uint8":
        fix = f"If these are pixels, scale them: {name}.astype(jnd.float32) / 255"
    raise TypeError(f"{name} must have a floating dtype, got {x.dtype}. {fix}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise unless the argument `name` is one of the choices."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {name}={value!r}")


def as_int(name: str, value: Any, minimum: int | None = None) -> int:
    """The argument `name` as an int, no smaller than `minimum`. A symbolic length will do."""
    try:
        symbolic: bool = jax.export.is_symbolic_dim(value)
        number: int = value if symbolic else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {name}={value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {name}={value!r}")
    return number


def as_ints(name: str, value: int | Sequence[int], count: int, minimum: int) -> tuple[int, ...]:
    """The argument `name` as `count` ints; a single one stands for them all."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, count) or not all(hasattr(v, "__index__") for v in values):
        raise ValueError(f"{name} must be an int or {count} ints, got {name}={value!r}")
    if min(values) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {name}={value!r}")
    return tuple(map(operator.index, values)) * (count // len(values))


def as_axis(name: str, axis: int, rank: int) -> int:
    """The argument `name` as an axis counted from the front."""
    if not -rank <= as_int(name, axis) < rank:
        raise BoundsError(f"{name}={axis} is out of range for an array of rank {rank}")
    return axis % rank


def as_axes(name: str, axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """The argument `name` as distinct axes counted from the front; None means them all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(name, a, rank) for a in (axes if isinstance(axes, Sequence) else [axes]))
    if len(set(found)) < len(found):
        raise ValueError(f"{name}={axes} names an axis twice")
    return found


def as_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    """The argument `name` as a shape; a single int is a length."""
    lengths = shape if isinstance(shape, Sequence) else (shape,)
    if not all(hasattr(n, "__index__") or jax.export.is_symbolic_dim(n) for n in lengths):
        raise TypeError(f"{name} must be an int or a sequence of ints, got {name}={shape!r}")
    if any(n < 0 for n in lengths):
        raise ValueError(f"{name} cannot have a negative length, got {name}={shape!r}")
    return tuple([n if type(n) is int else as_int(name, n) for n in lengths])


def check_broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to which the named arguments broadcast together; an error if there is none."""
    try:
        return tuple(jax.lax.broadcast_shapes((), *shapes.values()))
    except ValueError:
        listed = " and ".join(f"{name} with shape {tuple(s)}" for name, s in shapes.items())
        raise ValueError(f"cannot broadcast {listed}") from None
