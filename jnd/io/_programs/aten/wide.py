"""Computing with int64 while JAX's 64-bit types are off.

`enable_x64` alone is not enough. Under `jit`, an op is batched and lowered after that context has
ended, and JAX's rules then mix in 32-bit values. So traced work is sealed in a primitive whose own
rules enter the context again. Between two such steps, JAX passes an int64 array on unharmed.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from jnd._core.dtypes import DType, enable_x64, narrow_dtype

T = TypeVar("T")

INT64 = np.dtype(np.int64)

_borrowed = contextvars.ContextVar("borrowed", default=False)
_constant = jax.jit(lambda: False)


def is_on() -> bool:
    """Whether JAX's 64-bit types are on."""
    return narrow_dtype(INT64) == INT64


def held_as(dtype: DType) -> DType:
    """`narrow_dtype`, for which `call` widens only the integers."""
    if _borrowed.get() and dtype in (np.float64, np.complex128):
        return np.dtype(f"{dtype.kind}{dtype.itemsize // 2}")
    return narrow_dtype(dtype)


def call(f: Callable[[], T]) -> T:
    """`f()` with 64-bit integers. Nothing that it reads may carry a gradient."""
    if is_on():
        return f()
    with _borrowing():
        return _sealed(f) if isinstance(_constant(), jax.core.Tracer) else f()


def convert(f: Callable[[jax.Array], T], x: jax.Array) -> T:
    """`call` for a function of one array. If that is known under `jit`, so is the result."""
    if isinstance(x, jax.core.Tracer):
        # Under an eager `vmap`, older JAX keeps NumPy's int64 behind a tracer of int32.
        x = x.copy() if x.dtype == np.int32 else jax.lax.stop_gradient(x)
        return call(lambda: f(x))
    with jax.ensure_compile_time_eval():
        return call(lambda: f(x))


def cast(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype)`, where either dtype may be int64."""
    if x.dtype == dtype:
        return x
    return convert(lambda x: x.astype(dtype), x) if INT64 in (x.dtype, dtype) else x.astype(dtype)


@contextmanager
def _borrowing() -> Iterator[None]:
    token = _borrowed.set(True)
    try:
        with enable_x64(True):
            yield
    finally:
        _borrowed.reset(token)


def _sealed(f: Callable[[], T]) -> T:
    leaves: list[Any] = []
    structures: list[Any] = []

    def traced() -> list[Any]:  # What `f` works out on the host stays known.
        found, structure = jax.tree.flatten(f())
        structures.append(structure)
        leaves.extend(None if isinstance(x, jax.core.Tracer) else x for x in found)
        return [x for x in found if isinstance(x, jax.core.Tracer)]

    closed = jax.make_jaxpr(traced)()
    if closed.effects:  # The checks of `jnd.checked`, which cannot get out.
        unchecked = checkify.checkify(jaxpr_as_fun(closed))
        closed = jax.make_jaxpr(lambda: unchecked()[1])()
    results = iter(_wide_p.bind(*closed.consts, jaxpr=closed.jaxpr))
    return structures[0].unflatten(next(results) if x is None else x for x in leaves)  # type: ignore[no-any-return]


def _evaluate(*operands: Any, jaxpr: Any) -> Any:
    with enable_x64(True):
        return jax.core.eval_jaxpr(jaxpr, operands)


def _lower(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    if ctx.dim_var_values:  # Symbolic sizes have the width of the default integer.
        size = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
        ctx = ctx.replace(dim_var_values=[stablehlo.convert(size, n) for n in ctx.dim_var_values])
    with enable_x64(True):
        return mlir.lower_fun(_evaluate)(ctx, *operands, jaxpr=jaxpr)


def _vmap(operands: Any, axes: Any, *, jaxpr: Any) -> Any:
    mapped = jax.vmap(functools.partial(_evaluate, jaxpr=jaxpr), tuple(axes))
    with _borrowing():  # Not `call`: this may run inside one, which has turned the types on.
        results = _sealed(lambda: mapped(*operands))
    return results, [0] * len(results)


_wide_p = Primitive("jnd_with_int64")
_wide_p.multiple_results = True
_wide_p.def_abstract_eval(lambda *operands, jaxpr: [var.aval for var in jaxpr.outvars])
_wide_p.def_impl(_evaluate)
mlir.register_lowering(_wide_p, _lower)
batching.primitive_batchers[_wide_p] = _vmap
