"""Builders for the Python and NumPy values that training checkpoints hold beside tensors."""

import re
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np

from jnd._core.dtypes import DType
from jnd.io._base.lazy_array import Stored, checked_shape
from jnd.io._base.limits import Limits
from jnd.io._base.placeholder import Placeholder
from jnd.io._formats.torch.unpickler import Builder, Unpickler


def resolve_numpy(node: Placeholder, limits: Limits) -> Any:
    """The NumPy array or dtype that `node` stands for, or else `node`.

    These get their contents after they are made, so no builder can return them.
    """
    built: Any = None
    if node.name == "numpy._core.multiarray._reconstruct" and isinstance(node.state, tuple):
        shape, dtype, column_major, data = node.state[-4:]
        built = _array(data, dtype, checked_shape(shape, limits), "F" if column_major else "C")
    elif node.name == "numpy.dtype":
        built = _dtype(node)
    return node if built is None or built is NotImplemented else built


def _dtype(node: Any) -> DType | None:
    """A plain dtype. Structured ones and those that hold objects are not built."""
    if not isinstance(node, Placeholder) or node.name != "numpy.dtype" or not node.args:
        return None
    if not re.fullmatch(r"[biufcSU][1-9]\d*", code := node.args[0]):
        return None
    return np.dtype(code).newbyteorder(node.state[1])  # type: ignore[no-any-return]


def _array(data: Any, dtype_node: Any, shape: tuple[int, ...], order: Any) -> Any:
    if (dtype := _dtype(dtype_node)) is None or order not in ("C", "F"):
        return NotImplemented
    values = np.frombuffer(_raw(data), dtype).reshape(shape, order=order)
    return Stored(shape, dtype, values.copy)


def _array_from_buffer(
    u: Unpickler, data: Any, dtype: Any, shape: Any, order: Any, *axes: Any
) -> Any:
    shape = checked_shape(shape, u.limits)
    if order != "K":
        return _array(data, dtype, shape, order)
    if (stored := _array(data, dtype, shape, "C")) is NotImplemented:
        return stored
    values = stored.read().transpose(*axes)
    return Stored(values.shape, values.dtype, values.copy)


def _scalar(u: Unpickler, dtype: Any, data: Any = b"") -> Any:
    stored = _array(data, dtype, (), "C")
    return stored if stored is NotImplemented else stored.read()[()]


def _raw(data: Any) -> bytes | bytearray:
    """Bytes, which come as text from Python 2 if they happen to be valid UTF-8."""
    if not isinstance(data, str | bytes | bytearray):
        raise TypeError(f"expected bytes, got {type(data).__name__}")
    return data.encode() if isinstance(data, str) else data


def _bytes(kind: type, u: Unpickler, data: Any = b"", encoding: Any = None) -> Any:
    if encoding not in (None, "latin1", "latin-1"):
        return NotImplemented
    return kind(str.encode(data, "latin-1") if encoding else _raw(data))


def _listed(items: Any) -> list[Any] | tuple[Any, ...]:
    if not isinstance(items, list | tuple):
        raise TypeError(f"expected a list, got {type(items).__name__}")
    return items


def _dict(u: Unpickler, items: Any = ()) -> dict[Any, Any]:
    pairs = items.items() if isinstance(items, dict) else _listed(items)
    return {u.key(key): value for key, value in pairs}


def _path(flavour: type[PurePath], u: Unpickler, *parts: Any) -> PurePath:
    return (Path if isinstance(Path(), flavour) else flavour)(*parts)


def _reconstruct(u: Unpickler, cls: Any, base: Any, state: Any) -> Any:
    """How protocols 0 and 1 make an instance."""
    return u.call(cls, () if state is None else (state,))


BUILDERS: dict[str, Builder] = {
    "_codecs.encode": partial(_bytes, bytes),
    "argparse.Namespace": lambda u: Namespace(),
    "builtins.bytearray": partial(_bytes, bytearray),
    "builtins.bytes": partial(_bytes, bytes),
    "builtins.complex": lambda u, real, imaginary: complex(real, imaginary),
    "builtins.frozenset": lambda u, items=(): frozenset(map(u.key, _listed(items))),
    "builtins.range": lambda u, *bounds: range(*bounds),
    "builtins.set": lambda u, items=(): set(map(u.key, _listed(items))),
    "builtins.xrange": lambda u, *bounds: range(*bounds),
    "collections.Counter": lambda u, counts=(): Counter(_dict(u, counts)),
    "collections.OrderedDict": _dict,
    "collections.defaultdict": lambda u, factory=None: {},
    "collections.deque": lambda u, items=(), most=None: list(_listed(items)),
    "copyreg._reconstructor": _reconstruct,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array_from_buffer,
    "pathlib.PosixPath": partial(_path, PurePosixPath),
    "pathlib.PurePosixPath": lambda u, *parts: PurePosixPath(*parts),
    "pathlib.PureWindowsPath": lambda u, *parts: PureWindowsPath(*parts),
    "pathlib.WindowsPath": partial(_path, PureWindowsPath),
    "types.SimpleNamespace": lambda u: SimpleNamespace(),
}
