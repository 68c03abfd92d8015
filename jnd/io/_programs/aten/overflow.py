"""Integer results that torch holds in 64 bits, and that must not wrap in JAX's 32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jnd._core.array import NDArray, raw
from jnd._core.overflow import check_overflow, has_wrapped, overflow_text
from jnd.io._programs.aten.promotion import dtype_of
from jnd.io._programs.aten.table import Function, qualified
from jnd.io._programs.aten.tensor import map_nested

_ARITHMETIC = (
    "add sub subtract rsub mul multiply pow square addcmul sum nansum prod cumsum cumprod diff "
    "matmul linalg_matmul mm bmm mv dot vdot inner outer ger addmm addmv baddbmm einsum "
    "tensordot linalg_vecdot kron trace linear"
)
# For each op that can pass 32 bits: the same op on floats, or None where the op itself takes them.
_IN_FLOATS: dict[str, Function | None] = {
    **dict.fromkeys(_ARITHMETIC.split()),
    "bitwise_left_shift": lambda a, b: a * 2.0**b,
    "__lshift__": lambda a, b: a * 2.0**b,
    "lcm": lambda a, b: abs(a * b) / jnp.maximum(jnp.gcd(jnp.int32(a), jnp.int32(b)), 1),
}
_CASTS = ("aten::_to_copy", "aten::copy")
# The ops that write by index, each with the position of that index, which must not become a float.
_INDEXED = {
    qualified(name): 1 if name == "index_put" else 2
    for name in (
        "scatter",
        "scatter_add",
        "scatter_reduce",
        "index_add",
        "index_reduce",
        "index_put",
    )
}
_WATCHED = {qualified(name): f for name, f in _IN_FLOATS.items()} | dict.fromkeys(
    (*_CASTS, *_INDEXED)
)


def guarded(name: str, function: Function, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The `result` of an op, unless it has wrapped. Compiled code then raises when it is run."""
    if name not in _WATCHED or not getattr(result, "dtype", None) == np.int32 == dtype_of(np.int64):
        return result
    y = raw(result)
    if name in _CASTS:
        source = args[name == "aten::copy"]
        if getattr(source, "dtype", y.dtype) == y.dtype or source.dtype.itemsize < 2:
            return result
        # A cast stops at the largest integer. Past 64 bits, torch has no answer either.
        values = _as_float(source)
        wrapped = (((values >= 2.0**31) | (values < -(2.0**31))) & (abs(values) < 2.0**63)).any()
    else:
        floats = list(map_nested(_as_float, args))
        if name in _INDEXED:
            if not _accumulates(name, (*args[3:], *kwargs.values())):
                return result
            floats[_INDEXED[name]] = args[_INDEXED[name]]
        settings = {k: v for k, v in kwargs.items() if k != "dtype"}
        wrapped = has_wrapped(y, raw((_WATCHED[name] or function)(*floats, **settings)))
    if not isinstance(wrapped, jax.core.Tracer):
        if wrapped:
            raise OverflowError(overflow_text(y.dtype))
        return result
    if check_overflow(name, wrapped, y.dtype):
        return result
    # The result has to depend on the check, or else the compiler would drop it.
    return jnp.where(_fail_p.bind(wrapped, name=name), 0, y)


def _accumulates(name: str, settings: tuple[Any, ...]) -> bool:
    """Whether a write by index combines values, as `accumulate=True` or a reduction's name asks."""
    return name.endswith("_add") or any(x is True or isinstance(x, str) for x in settings)


def _as_float(x: Any) -> Any:
    is_array = isinstance(x, NDArray | jax.Array)
    return lax.stop_gradient(raw(x)).real.astype(jnp.float32) if is_array else x


def _fail_if(wrapped: Any, name: str) -> Any:
    if np.any(wrapped):
        raise OverflowError(f"{name}: {overflow_text(np.dtype(np.int32))}")
    return wrapped


def _lower(ctx: Any, wrapped: Any, name: str) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # A file cannot call back into Python.
        return mlir.lower_fun(lambda flag: [jnp.zeros_like(flag)])(ctx, wrapped)

    def fail(flag: jax.Array) -> Any:
        # Under `shard_map`, `flag |` gives both branches the same type.
        return flag | jax.pure_callback(functools.partial(_fail_if, name=name), flag, flag)

    check = mlir.lower_fun(lambda flag: [lax.cond(flag.any(), fail, lambda flag: flag, flag)])
    return check(ctx, wrapped)


# A primitive, so that the host is called only after an overflow, under `vmap` too.
_fail_p = Primitive("jnd_fail_on_overflow")
_fail_p.def_abstract_eval(lambda wrapped, name: wrapped)
_fail_p.def_impl(_fail_if)
mlir.register_lowering(_fail_p, _lower)
batching.primitive_batchers[_fail_p] = lambda args, axes, name: (
    _fail_p.bind(*args, name=name),
    axes[0],
)
