"""Writing a zip checkpoint that `torch.load(weights_only=True)` reads."""

import pickle
import struct
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import IO, Any

import numpy as np

from jnd._core.array import NDArray
from jnd._core.shape import Shape
from jnd.io._base.lazy_array import Host
from jnd.io._base.leaf_names import is_array, members, on_host, unsavable
from jnd.io._base.nested_containers import join
from jnd.io._base.zip_archive import LOCAL_HEADER
from jnd.io._formats.torch.dtypes import DTYPES, STORAGE_CLASSES

_ALIGNMENT = 64  # As torch aligns records, for `torch.load(mmap=True)`.
_ZIP64_FIELD = 20


def write(file: IO[bytes], value: Any) -> None:
    """Write arrays as tensors, models as state dicts, and plain data as it is."""
    pickler = _Pickler()
    data = pickle.PROTO + b"\x02" + pickler.dump(value, "") + pickle.STOP
    with zipfile.ZipFile(file, "w") as archive:
        _add(archive, "data.pkl", memoryview(data))
        _add(archive, "byteorder", memoryview(b"little"))
        for key, values in enumerate(pickler.storages):
            little = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
            _add(archive, f"data/{key}", little.reshape(-1).view(np.uint8).data)
        _add(archive, "version", memoryview(b"3\n"))


def _add(archive: zipfile.ZipFile, name: str, data: memoryview) -> None:
    info, large = zipfile.ZipInfo(f"archive/{name}"), len(data) > 2**30
    header = LOCAL_HEADER.size + len(info.filename) + 4 + large * _ZIP64_FIELD
    padding = -(archive.start_dir + header) % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=large) as record:
        record.write(data)


class _Pickler:
    """Emits protocol 2 by hand, since `pickle` would import torch to check each name."""

    def __init__(self) -> None:
        self.storages: list[Host] = []
        self._keys: dict[int, tuple[Any, int]] = {}  # Holds each array, so its id stays its own.

    def dump(self, value: Any, name: str) -> bytes:
        """The opcodes that push `value`, which messages call `name`."""
        if isinstance(value, np.generic) and not isinstance(value, np.void):
            value = value.item()
        if value is None or type(value) in (bool, int, float, complex, str):
            return pickle.dumps(value, 2)[2:-1]
        if is_array(value):
            return self._tensor(value, name)
        if isinstance(value, PurePath):
            return self.dump(str(value), name)
        if isinstance(value, bytes):
            return _call("_codecs.encode", *self._each((value.decode("latin-1"), "latin1"), name))
        if isinstance(value, np.dtype) and f"torch.{value.name}" in DTYPES:
            return _global(f"torch.{value.name}")
        if isinstance(value, set | frozenset):
            return _call("builtins.set", self.dump(list(value), name))
        if isinstance(value, Shape):
            return _call("torch.Size", self.dump(tuple(value), name))
        if type(value) is tuple:
            return _tuple(self._each(value, name))
        if isinstance(value, list):
            return b"".join(
                [pickle.EMPTY_LIST, pickle.MARK, *self._each(value, name), pickle.APPENDS]
            )
        if (inside := members(value)) is None:
            raise unsavable(name, value, "arrays, numbers, strings, containers and models")
        pairs = (self.dump(key, name) + self.dump(item, join(name, key)) for key, item in inside)
        table = b"".join([pickle.EMPTY_DICT, pickle.MARK, *pairs, pickle.SETITEMS])
        return _call("collections.Counter", table) if isinstance(value, Counter) else table

    def _each(self, values: Iterable[Any], name: str) -> list[bytes]:
        return [self.dump(value, join(name, i)) for i, value in enumerate(values)]

    def _tensor(self, array: Any, name: str) -> bytes:
        array = array.data if isinstance(array, NDArray) else array
        if id(array) not in self._keys:  # Tied weights share one storage.
            values = on_host(array, name)
            if name.endswith("num_batches_tracked") and values.dtype == np.int32:
                values = values.astype(np.int64)
            self._keys[id(array)] = array, len(self.storages)
            self.storages.append(values)
        key = self._keys[id(array)][1]
        values = self.storages[key]
        if (dtype := f"torch.{values.dtype.name}") not in DTYPES:
            raise TypeError(f"cannot save {name!r}: torch has no dtype {values.dtype}")
        typed = STORAGE_CLASSES.get(values.dtype.name)
        kind = _global(f"torch.{typed or 'storage.UntypedStorage'}")
        tag, *place = self._each(
            ("storage", str(key), "cpu", values.size if typed else values.nbytes), name
        )
        args = [
            _tuple([tag, kind, *place]) + pickle.BINPERSID,
            *self._each((0, values.shape, Shape(values.shape).strides, False), name),
            _call("collections.OrderedDict"),
        ]
        if typed:
            return _call("torch._utils._rebuild_tensor_v2", *args)
        return _call("torch._utils._rebuild_tensor_v3", *args, _global(dtype))


def _global(name: str) -> bytes:
    module, _, last = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{last}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])


def _call(name: str, *args: bytes) -> bytes:
    return _global(name) + _tuple(args) + pickle.REDUCE
