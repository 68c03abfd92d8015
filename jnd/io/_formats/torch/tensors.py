"""Builders for each kind of tensor that torch pickles."""

from typing import Any

import numpy as np

from jnd._core.shape import Shape
from jnd.io._base.errors import LoadError, parsing
from jnd.io._base.lazy_array import Host, Stored
from jnd.io._base.placeholder import Placeholder
from jnd.io._formats.torch import sparse
from jnd.io._formats.torch.dtypes import dtype_named
from jnd.io._formats.torch.storage import Storage
from jnd.io._formats.torch.unpickler import Builder, Unpickler


def _tensor(u: Unpickler, storage: Any, offset: Any, shape: Any, strides: Any) -> Any:
    if isinstance(storage, Placeholder) and storage.args is not None:  # Of an unknown dtype.
        return NotImplemented
    if not isinstance(storage, Storage):
        raise LoadError("it is damaged: a tensor has no storage")
    return storage.view(offset, shape, strides, storage.dtype, u.limits)


def _tensor_v2(u: Unpickler, *args: Any) -> Any:
    """After the view come `requires_grad`, hooks and perhaps flags."""
    return _with_flags(_tensor(u, *args[:4]), *args[6:])


def _tensor_v3(
    u: Unpickler, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any
) -> Any:
    _requires_grad, _hooks, dtype, *flags = rest
    if (known := dtype_named(dtype.name)) is None:
        return NotImplemented
    return _with_flags(storage.view(offset, shape, strides, known, u.limits), *flags)


def _with_flags(tensor: Stored, flags: Any = None) -> Stored:
    """torch conjugates and negates lazily, and saves the values from before."""
    if not flags:
        return tensor
    conjugate, negate = bool(flags.get("conj")), bool(flags.get("neg"))

    def fetch() -> Host:
        values = tensor.read()
        with parsing("a conjugated or negated tensor"):
            if conjugate:
                np.conjugate(values, out=values)
            return np.negative(values, out=values) if negate else values

    return Stored(tensor.shape, tensor.dtype, fetch, tensor.scratch)


def _subclass(u: Unpickler, function: Any, cls: Any, args: Any, state: Any) -> Any:
    tensor = u.call(function, args)
    if isinstance(tensor, Placeholder):  # A wrapper, whose values are among its attributes.
        return Placeholder(cls.name, (), state)
    return tensor


def _quantised(u: Unpickler, *args: Any) -> Any:
    """The floats that a quantised tensor stands for."""
    if (levels := _tensor(u, *args[:4])) is NotImplemented:
        return levels
    _scheme, scale, zero, *axis = args[4]
    parts = [part for part in (levels, scale, zero) if isinstance(part, Stored)]

    def along_axis(part: Any) -> Host:
        shape = [-1 if [i] == axis else 1 for i in range(len(levels.shape))]
        if isinstance(part, Stored):
            return part.read().reshape(shape)
        return np.reshape([float(n) for n in (part if axis else [part])], shape)

    def fetch() -> Host:
        with parsing("a quantised tensor"), np.errstate(all="ignore"):
            values = levels.read().astype(np.float32)
            values -= along_axis(zero).astype(np.float32)
            values *= along_axis(scale).astype(np.float32)
            return values  # type: ignore[no-any-return]

    return Stored(levels.shape, np.dtype(np.float32), fetch, sum(part.cost for part in parts))


def _first(u: Unpickler, data: Any, *rest: Any) -> Any:
    return data


def _device(u: Unpickler, kind: Any, index: Any = None) -> str:
    return ":".join([kind] if index is None else [kind, str(int(index))])


def _size(u: Unpickler, sizes: Any) -> Any:
    return Shape(sizes) if all(type(n) is int for n in sizes) else NotImplemented


BUILDERS: dict[str, Builder] = {
    "torch.Size": _size,
    "torch.device": _device,
    "torch.serialization._get_layout": _first,
    "torch.nn.parameter.Parameter": _first,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_sparse_tensor": sparse.rebuild,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
}
