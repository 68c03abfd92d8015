"""JAX's elementwise primitives, in ONNX's ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd.export._onnx.node import Unwritable, node, nodes

_ALIKE = "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul "
_ALIKE += "neg pow sign sin sinh sqrt sub tan tanh"
# Those that are one op of ONNX's.
DIRECT = {name: name.title() for name in _ALIKE.split()} | {"add_any": "Add", "logistic": "Sigmoid"}
DIRECT |= {
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "eq": "Equal",
}


def _logic(op: str, y: Any, *xs: jax.Array) -> Any:
    return node(op if y.dtype == bool else f"Bitwise{op}", y.shape, *xs)


def _select_n(y: Any, which: jax.Array, result: jax.Array, *others: jax.Array) -> Any:
    for i, other in enumerate(others, 1):
        is_taken = which if which.dtype == bool else which == i
        if y.dtype == bool:  # ONNX Runtime's `Where` does not take them.
            result = (is_taken & other) | (~is_taken & result)
        else:
            (result,) = nodes("Where", [(y.shape, y.dtype)], is_taken, other, result)
    return result


def _integer_pow(_: Any, x: jax.Array, *, y: int) -> Any:
    if 0 < y <= 4:
        return functools.reduce(lax.mul, [x] * y)
    return node("Pow", x.shape, x, jnp.asarray(y, x.dtype) + 0)


def _round(y: Any, x: jax.Array, rounding_method: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return node("Round", y.shape, x)
    return jnp.sign(x) * jnp.floor(abs(x) + 0.5)


def _log1p(x: jax.Array) -> jax.Array:
    # The second factor undoes the rounding of the sum.
    total = 1 + x
    return jnp.where((total == 1) | (x == jnp.inf), x, jnp.log(total) * (x / (total - 1)))


def _atan2(a: jax.Array, b: jax.Array) -> jax.Array:
    turn = jnp.where(b < 0, jnp.where(a < 0, -math.pi, math.pi), 0).astype(a.dtype)
    return jnp.where(a == 0, 0, jnp.arctan(a / b)) + turn


def _shift(direction: str, y: Any, x: jax.Array, count: jax.Array) -> Any:
    if y.dtype.kind == "u":
        return node("BitShift", y.shape, x, count, direction=direction)
    wide = _shift(direction, jax.ShapeDtypeStruct(y.shape, "uint32"), *map(jnp.uint32, (x, count)))
    if y.dtype.itemsize != 4:
        raise Unwritable(f"it shifts {y.dtype}")
    return wide.astype(y.dtype)


def _bitcast(y: Any, x: jax.Array, **_: Any) -> Any:
    if x.dtype.itemsize != y.dtype.itemsize:
        raise Unwritable("it changes the width of its elements")
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return x.astype(y.dtype)
    if x.dtype != jnp.uint16:
        raise Unwritable(f"it reads the bits of {x.dtype}")
    table = jnp.asarray(np.arange(1 << 16, dtype=np.uint16).view(y.dtype)) + 0
    return node("Gather", y.shape, table, x.astype(jnp.int32))


def _plain(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands, **settings: f(*operands)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "ne": lambda a, b: ~(a == b),
    # The total order, in which NaN is the largest.
    "eq_to": lambda a, b: (a == b) | ((a != a) & (b != b)),
    "lt_to": lambda a, b: (a < b) | ((a == a) & (b != b)),
    "le_to": lambda a, b: (a <= b) | (b != b),
    "square": lambda x: x * x,
    "rsqrt": lambda x: node("Reciprocal", x.shape, lax.sqrt(x)),
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: 2.0**x,
    "expm1": lambda x: jnp.where(abs(x) < 1, jnp.tanh(x / 2) * (jnp.exp(x) + 1), jnp.exp(x) - 1),
    "log1p": _log1p,
    "erfc": lambda x: 1 - lax.erf(x),
    "atan2": _atan2,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "real": lambda x: x,
    "shift_right_arithmetic": lambda x, n: x // lax.shift_left(jnp.ones_like(n), n),
}
# Each takes the type of the result, and then the primitive's operands and parameters.
RULES: dict[str, Callable[..., Any]] = {
    **{name: _plain(f) for name, f in _FORMULAS.items()},
    **{name: functools.partial(_logic, name.title()) for name in ("and", "or", "xor", "not")},
    "select_n": _select_n,
    "integer_pow": _integer_pow,
    "round": _round,
    "rem": lambda y, a, b: node("Mod", y.shape, a, b, fmod=1),
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right_logical": functools.partial(_shift, "RIGHT"),
    "bitcast_convert_type": _bitcast,
}
