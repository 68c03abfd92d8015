"""Errors out of compiled code, for the programs that jnd compiles itself.

An op marks a condition with `required`, which compiles to nothing. `run_watched` turns the marks
into a record of the first that failed, the program returns it, and the host raises the error.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir

from jnd._core.jaxprs import Body, Loops, Replay, all_equations

# A fault is the number of its message, or 0 for none, and the two halves of the offending value.
NO_FAULT = np.zeros(3, np.uint32)
_UNWATCHED = "jnd_unwatched"
_messages: dict[int, tuple[type[Exception], str]] = {}


class RangeError(IndexError, FloatingPointError):
    """An index or a class out of range. It makes a compiled loss NaN, so it is both errors."""


def required(valid: jax.Array, values: jax.Array, kind: type[Exception], message: str) -> jax.Array:
    """`valid`, marked so that a False in it is an error. The caller's result must depend on it.

    `message` is formatted with one of the integer `values` at which it is False.
    """
    if not isinstance(valid, jax.core.Tracer) or jax.typeof(valid).size == 0:
        return valid
    values = jnp.broadcast_to(values, valid.shape)
    marked: jax.Array = _required_p.bind(valid, values, kind=kind, message=message)
    return marked


def depending_on(valid: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, in a way that keeps JAX from dropping the mark on `valid` as unused."""
    return jnp.where(valid, x, x) if isinstance(valid, jax.core.Tracer) else x


def first_fault() -> jax.Array:
    """Under `run_watched`, the first fault up to this point of the program. Elsewhere, none."""
    fault: jax.Array = _first_fault_p.bind()
    return fault


def or_unexplained(fault: jax.Array, has_failed: jax.Array) -> jax.Array:
    """`fault`, or if that is none and `has_failed` holds, one that has no message."""
    return jnp.where(fault[0] != 0, fault, has_failed.astype(fault.dtype))


def is_range_error(fault: jax.Array) -> jax.Array:
    """Whether the fault is an index or a class out of range."""
    return fault[0] & 3 == 3


def unwatched() -> Any:
    """A context whose marks are left out, for work that the program does again elsewhere."""
    return jax.named_scope(_UNWATCHED)


def may_fail(body: Body) -> bool:
    """Whether the program has any mark."""
    return any(equation.primitive is _required_p for equation in all_equations(body.equations))


def run_watched(body: Body, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of a traced program, in which `first_fault` tells of the marks before it."""
    rules = {_required_p: _noted, _first_fault_p: lambda _, __, fault, ___: ([fault], fault)}
    replay = Replay(
        rules, skips=lambda equation: _UNWATCHED in str(equation.source_info.name_stack)
    )
    return replay.run(body, inputs, jnp.zeros_like(NO_FAULT))[0]


def error_of(fault: Any) -> Exception | None:
    """The error that a fault stands for, if it has a message. This waits for the device."""
    number, low, high = np.asarray(fault).tolist()
    if number not in _messages:
        return None
    kind, message = _messages[number]
    return kind(message.format(low + (high << 32) - (high >> 31 << 64)))


def check_fault(fault: Any) -> None:
    """Raise `error_of(fault)`, if there is one."""
    if (error := error_of(fault)) is not None:
        raise error


def _noted(equation: JaxprEqn, inputs: list[Any], fault: jax.Array, _: Loops) -> Any:
    # Numbered by its text, so that every process compiles the same program.
    kind, message = equation.params["kind"], equation.params["message"]
    number = zlib.crc32(message.encode()) & ~1 | 2 | (kind is RangeError)
    _messages[number] = kind, message
    return inputs[:1], _earlier(fault, np.uint32(number), *inputs)


@jax.jit
def _earlier(fault: jax.Array, number: jax.Array, valid: jax.Array, values: jax.Array) -> jax.Array:
    """`fault` if it is one, or else that which `valid` may hold."""
    # One reduction, since picking out an element would gather an array that is in shards.
    values = values.astype(np.int32) if values.dtype.itemsize < 4 else values
    least = np.iinfo(values.dtype).min
    value = jnp.where(valid, least, jnp.maximum(values, least + 1)).max()
    new = jnp.stack([number, *(x.astype(np.uint32) for x in (value, value >> 32))])
    return jnp.where((value == least) | (fault[0] != 0), fault, new)


def _required_under_vmap(axis: Any, operands: Any, dims: Any, **settings: Any) -> Any:
    if all(dim is None for dim in dims):
        return _required_p.bind(*operands, **settings), None
    stacked = [
        jnp.broadcast_to(x, (axis.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    return _required_p.bind(*stacked, **settings), 0


_required_p = Primitive("jnd_required")
_required_p.def_impl(lambda valid, values, **_: valid)
_required_p.def_abstract_eval(lambda valid, values, **_: valid)
mlir.register_lowering(_required_p, lambda ctx, valid, values, **_: [valid])
batching.fancy_primitive_batchers[_required_p] = _required_under_vmap

_first_fault_p = Primitive("jnd_first_fault")
_first_fault_p.def_impl(lambda: jnp.asarray(NO_FAULT))
_first_fault_p.def_abstract_eval(lambda: jax.typeof(NO_FAULT))
mlir.register_lowering(_first_fault_p, mlir.lower_fun(_first_fault_p.impl, multiple_results=False))
