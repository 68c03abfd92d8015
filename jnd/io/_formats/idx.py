"""IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes and the data, big-endian."""

import gzip
import struct
from typing import IO, cast

import numpy as np

from jnd._core.dtypes import cast_exactly
from jnd.io._base.byte_reader import Source, drain
from jnd.io._base.errors import LoadError, parsing
from jnd.io._base.lazy_array import Host, Stored, byte_count, checked_shape
from jnd.io._base.limits import DEFLATE_MAX_RATIO

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LONGEST_HEADER = 4 + 4 * 255
GZIP_MAGIC = b"\x1f\x8b\x08"


def matches(head: bytes) -> bool:
    """Whether a file that starts so is IDX."""
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _DTYPES


def read(source: Source) -> Stored:
    """The array of a plain IDX file."""
    shape, dtype, start = _header(source.peek(0, _LONGEST_HEADER), source)
    count = byte_count(shape, dtype)
    source.check_range(start, count, f"IDX data of shape {shape}")
    if start + count < source.size:
        raise _too_long(shape)
    return Stored(shape, dtype, lambda: source.buffer(start, count).view(dtype))


def read_gzipped(source: Source) -> Stored:
    """The array of a gzipped IDX file."""

    def unpacked() -> IO[bytes]:
        source.file.seek(0)
        return cast(IO[bytes], gzip.GzipFile(fileobj=source.file, mode="rb"))

    def fetch() -> Host:
        with parsing("the gzip stream"), unpacked() as stream:
            stream.seek(start)
            data = drain(stream, count)
            if stream.read(1):  # Reaching the end also checks the CRC.
                raise _too_long(shape)
        return data.view(dtype)

    with parsing("the gzip stream"), unpacked() as stream:
        head = stream.read(_LONGEST_HEADER)
    if not matches(head):
        raise LoadError("it is gzipped, and only IDX files are read that way: gunzip it first")
    shape, dtype, start = _header(head, source)
    count = byte_count(shape, dtype)
    source.check_range(0, count // DEFLATE_MAX_RATIO, f"gzipped IDX data of shape {shape}")
    return Stored(shape, dtype, fetch)


def write(file: IO[bytes], values: Host) -> None:
    """Write an array, in the narrowest IDX type that is sure to hold it."""
    if values.dtype.kind == "c":
        raise TypeError(f"IDX cannot hold {values.dtype}: save it as .npy")
    fitting = (code for code, name in _DTYPES.items() if np.can_cast(values.dtype, name))
    wide_integer = values.dtype.kind in "iu" and not np.can_cast(values.dtype, np.int32)
    code = 0x0C if wide_integer else next(fitting)
    data = cast_exactly(values, np.dtype(_DTYPES[code]), "save it as .npy")
    file.write(struct.pack(f">HBB{values.ndim}I", 0, code, values.ndim, *values.shape))
    file.write(data.tobytes())


def write_gzipped(file: IO[bytes], values: Host) -> None:
    """Write an array as gzipped IDX."""
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as stream:
        write(cast(IO[bytes], stream), values)


def _header(head: bytes, source: Source) -> tuple[tuple[int, ...], np.dtype[np.generic], int]:
    with parsing("the IDX header"):
        shape = struct.unpack_from(f">{head[3]}I", head, 4)
    return checked_shape(shape, source.limits), np.dtype(_DTYPES[head[2]]), 4 + 4 * len(shape)


def _too_long(shape: tuple[int, ...]) -> LoadError:
    return LoadError(f"it is damaged: there is more data than its IDX shape {shape} needs")
