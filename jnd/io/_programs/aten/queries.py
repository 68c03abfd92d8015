"""Ops that ask about a tensor or the gradient mode, and give plain values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import wrap
from jnd.io._programs.aten import wide
from jnd.io._programs.aten.promotion import code_of
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.table import Function, Kind, aten, define
from jnd.io._programs.aten.tensor import Tensor


@aten("item _local_scalar_dense ScalarImplicit", Kind.DIRECT)
def _item(run: Run, x: Tensor) -> Any:
    """A traced number stays a tensor, which serves for anything but sizes and control flow."""
    data = x.value.data
    if isinstance(data, jax.core.Tracer):
        data = jax.lax.stop_gradient(jax.lax.reshape(data, ()))
    return Tensor.of(wrap(data)) if isinstance(data, jax.core.Tracer) else np.asarray(data).item()


def _number(kind: type, dtype: type) -> Function:
    def convert(run: Run, x: Tensor) -> Any:
        number = _item(run, x)
        if not isinstance(number, Tensor):
            return kind(number)
        return Tensor.of(wrap(wide.cast(number.value.data, dtype)))

    return convert


def _set_grad_enabled(run: Run, enabled: bool) -> None:
    run.grad_enabled = enabled


define(
    {
        "size sym_size": lambda run, x, dim=None: list(x.shape) if dim is None else x.shape[dim],
        "stride sym_stride": lambda run, x, dim=None: (
            list(x.layout.strides) if dim is None else x.layout.strides[dim]
        ),
        "storage_offset sym_storage_offset": lambda run, x: x.offset,
        "dim": lambda run, x: len(x.shape),
        "len": lambda run, x: x.shape[0],
        "numel sym_numel": lambda run, x: x.layout.size,
        "is_same_size": lambda run, x, other: x.shape == other.shape,
        "is_floating_point": lambda run, x: bool(jnp.issubdtype(x.dtype, jnp.floating)),
        "is_complex": lambda run, x: x.dtype.kind == "c",
        "prim::dtype": lambda run, x: code_of(x.dtype),
        "prim::tolist": lambda run, x, *types: x.value.tolist(),
        "Int IntImplicit sym_int": _number(int, np.int64),
        "Float FloatImplicit sym_float": _number(float, np.float32),
        "Bool is_nonzero": _number(bool, np.bool_),
        "is_grad_enabled": lambda run: run.grad_enabled,
        "set_grad_enabled": _set_grad_enabled,
    },
    Kind.DIRECT,
)
