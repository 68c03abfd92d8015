"""Ops that make tensors from sizes and numbers, or fill them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnd._core.array import raw
from jnd.io._programs.aten.promotion import cast, dtype_of, long, result_type
from jnd.io._programs.aten.table import Function, aten, define


@aten("full")
def _full(size: Any, fill_value: Any, dtype: Any = None) -> Array:
    return jnp.broadcast_to(cast(fill_value, dtype_of(dtype)), [int(n) for n in size])


@aten("full_like fill")
def _full_like(self: Array, fill_value: Any, dtype: Any = None) -> Array:
    return _full(self.shape, fill_value, dtype_of(dtype, self.dtype))


@aten("new_full")
def _new_full(self: Array, size: Any, fill_value: Any, dtype: Any = None) -> Array:
    return _full(size, fill_value, dtype_of(dtype, self.dtype))


def _filled(name: str, value: float) -> dict[str, Function]:
    return {
        name: lambda size, dtype=None: _full(size, value, dtype),
        f"{name}_like": lambda self, dtype=None: _full_like(self, value, dtype),
        f"new_{name}": lambda self, size, dtype=None: _new_full(self, size, value, dtype),
    }


@aten("arange")
def _arange(*bounds: Any, step: Any = 1, dtype: Any = None) -> Array:
    numbers = [np.asarray(n).item() for n in ((0, *bounds) if len(bounds) == 1 else bounds)]
    start, end, step = (*numbers, step)[:3]
    count = max(math.ceil((end - start) / step), 0)
    # On the host, where the steps are taken in float64 as they are in torch.
    values = start + step * np.arange(count)
    return raw(values).astype(dtype_of(dtype, result_type(start, end, step)))


def _spaced(start: Any, end: Any, steps: int, dtype: Any, base: float | None = None) -> Array:
    values = np.linspace(np.asarray(start).item(), np.asarray(end).item(), steps)
    return jnp.asarray(values if base is None else base**values, dtype_of(dtype, np.float32))


@aten("tensor as_tensor prim::NumToTensor")
def _tensor(data: Any, dtype: Any = None) -> Array:
    if not isinstance(data, list):
        return cast(data, dtype_of(dtype))
    values = raw(data)
    return cast(values, dtype_of(dtype, np.float32 if values.dtype.kind == "f" else None))


@aten("resize")
def _resize(self: Array, size: Any) -> Array:
    count = math.prod(size)
    return jnp.pad(self.ravel()[:count], (0, max(count - self.size, 0))).reshape(size)


def _window(cosines: tuple[float, ...]) -> Function:
    def window(length: int, periodic: bool = True, *given: float, dtype: Any = None) -> Array:
        angles = 2 * np.pi * np.arange(length) / max(length - (not periodic), 1)
        terms = enumerate((*given, *cosines[len(given) :]))
        values = sum((-1) ** k * weight * np.cos(k * angles) for k, weight in terms)
        return jnp.asarray(values if length > 1 else np.ones(length), dtype_of(dtype, np.float32))

    return window


def _triangle(indices: Function) -> Function:
    return lambda row, col, offset=0, dtype=None: cast(
        long(jnp.asarray(np.stack(indices(row, offset, col)))), dtype_of(dtype)
    )


define(_filled("zeros", 0.0) | _filled("ones", 1.0) | _filled("empty", 0.0))
define(
    {
        "zero": jnp.zeros_like,
        "scalar_tensor": lambda s, dtype=None: cast(s, dtype_of(dtype, np.float32)),
        "empty_strided empty_permuted": lambda size, stride, dtype=None: _full(size, 0.0, dtype),
        "new_empty_strided": lambda self, size, stride, dtype=None: _new_full(self, size, 0, dtype),
        "copy": lambda self, src, non_blocking=False: _full_like(self, src),
        "eye": lambda n, m=None, dtype=None: jnp.eye(n, m, dtype=dtype_of(dtype, np.float32)),
        "linspace": lambda start, end, steps, dtype=None: _spaced(start, end, steps, dtype),
        "logspace": lambda start, end, steps, base=10.0, dtype=None: _spaced(
            start, end, steps, dtype, base
        ),
        "hann_window": _window((0.5, 0.5)),
        "hamming_window": _window((0.54, 0.46)),
        "blackman_window": _window((0.42, 0.5, 0.08)),
        "tril_indices": _triangle(np.tril_indices),
        "triu_indices": _triangle(np.triu_indices),
    }
)
