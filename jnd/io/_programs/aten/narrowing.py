"""From int64 to int32, which is all that a caller holds while JAX's 64-bit types are off."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jnd._core.dtypes import ENABLE_X64
from jnd._core.overflow import check_overflow
from jnd.io._base.errors import NeedsInt64
from jnd.io._programs.aten import wide

_INT32 = np.iinfo(np.int32)


def in_range(values: Any) -> bool:
    """Whether every one of these known integers fits in 32 bits."""
    values = np.asarray(values)
    return bool(((values >= _INT32.min) & (values <= _INT32.max)).all())


def clipped(x: jax.Array) -> jax.Array:
    """`x` as int32, where an index that is out of range stays so."""
    return wide.convert(lambda x: jnp.clip(x, _INT32.min, _INT32.max).astype(np.int32), x)


def exact(x: jax.Array, what: str) -> jax.Array:
    """`x` as int32, or else an error. Compiled code raises it when it is run."""
    y, lost = wide.convert(lambda x: (x.astype(np.int32), (x.astype(np.int32) != x).any()), x)
    if not isinstance(lost, jax.core.Tracer):
        _fail_if(lost, what)
        return y
    if check_overflow(what, lost, y.dtype):
        return y
    # The result has to depend on the check, or else the compiler would drop it.
    return jnp.where(_fail_p.bind(lost, what=what), 0, y)


def _fail_if(lost: Any, what: str) -> Any:
    if np.any(lost):
        raise OverflowError(f"{what} is an int64 that does not fit in int32: {ENABLE_X64}")
    return lost


def _lower(ctx: Any, lost: Any, what: str) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # A file cannot call back into Python.
        raise NeedsInt64(
            f"{what} is an int64 that may not fit in int32, which an exported program cannot "
            f"check. Use jnd.export, or {ENABLE_X64}"
        )

    def fail(flag: jax.Array) -> Any:
        # Under `shard_map`, `flag |` gives both branches the same type.
        return flag | jax.pure_callback(functools.partial(_fail_if, what=what), flag, flag)

    check = mlir.lower_fun(lambda flag: [lax.cond(flag.any(), fail, lambda flag: flag, flag)])
    return check(ctx, lost)


# A primitive, so that the host is called only after an overflow, under `vmap` too.
_fail_p = Primitive("jnd_fail_on_overflow")
_fail_p.def_abstract_eval(lambda lost, what: lost)
_fail_p.def_impl(_fail_if)
mlir.register_lowering(_fail_p, _lower)
batching.primitive_batchers[_fail_p] = lambda args, axes, what: (
    _fail_p.bind(*args, what=what),
    axes[0],
)
