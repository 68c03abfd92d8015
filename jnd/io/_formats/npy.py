"""NumPy's .npy, and .npz, which is a zip of them."""

import zipfile
from collections.abc import Callable
from io import BytesIO
from typing import IO

import numpy as np
from numpy.lib import format as npy

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, cut_off, naming, parsing
from jnd.io._base.lazy_array import Host, Stored, byte_count, checked_shape
from jnd.io._base.limits import Limits
from jnd.io._base.zip_archive import Archive

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_240  # NumPy parses no more than 10,000 characters.


def read_npy(source: Source) -> Stored:
    """The array of a .npy file."""
    head = source.peek(0, _LONGEST_HEADER)
    return _array(head, source.size, lambda h, n: source.buffer(len(h), n), source.limits)


def read_npz(archive: Archive) -> dict[str, Stored]:
    """The arrays of a .npz file."""

    def member(name: str) -> Stored:
        def data(header: bytes, count: int) -> Host:
            return archive.buffer(name, len(header), count, header=header)

        with naming(f"{name!r:.120}"):
            head = archive.peek(name, _LONGEST_HEADER)
            return _array(head, archive.size(name), data, archive.source.limits)

    return {name.removesuffix(".npy"): member(name) for name in archive if name.endswith(".npy")}


def write_npy(file: IO[bytes], values: Host) -> None:
    """Write one array."""
    if values.dtype.type.__module__ != "numpy":
        raise TypeError(
            f"NumPy's files cannot hold {values.dtype}: cast it to float32, or save as .safetensors"
        )
    # NumPy's own writer goes around `file`, and reports a full disk without its cause.
    values = np.asarray(values, order="C")
    npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(values))
    file.write(values.reshape(-1).view(np.uint8).data)


def write_npz(file: IO[bytes], arrays: dict[str, Host]) -> None:
    """Write named arrays. A lone one gets the name that `numpy.savez` would give it."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name or 'arr_0'}.npy", "w", force_zip64=True) as member:
                write_npy(member, values)


def _array(head: bytes, size: int, data: Callable[[bytes, int], Host], limits: Limits) -> Stored:
    """The array of `size` bytes that starts with `head`; `data(header, count)` reads on."""
    with parsing("the .npy header"):
        stream = BytesIO(head)
        major, minor = npy.read_magic(stream)
        if major not in (1, 2, 3):
            raise LoadError(f".npy version {major}.{minor} is not supported")
        parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        claimed, column_major, dtype = parse(stream)
    shape, header = checked_shape(claimed, limits), head[: stream.tell()]
    count = byte_count(shape, dtype)
    if len(header) + count > size and not dtype.hasobject:
        raise cut_off(f"an array of shape {shape}", count, size - len(header))

    def fetch() -> Host:
        if dtype.hasobject:
            raise LoadError(
                "it holds a pickled object array, which is never unpickled. Save it again as "
                "numbers, or pick another entry with key="
            )
        with parsing("the .npy data"):
            values = data(header, count).view(dtype)
            return values.reshape(shape, order="F" if column_major else "C")

    return Stored(shape, dtype, fetch)
