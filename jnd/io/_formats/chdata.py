"""ChAI's .chdata: the rank, the sizes, perhaps the bits per element, then floats; little-endian."""

import math
import struct
from typing import IO

import numpy as np

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, cut_off
from jnd.io._base.lazy_array import NUMPY_MAX_RANK, Host, Stored, checked_shape

_BITS = (16, 32, 64)
_LONGEST_HEADER = 8 * (NUMPY_MAX_RANK + 2)


def resembles(head: bytes) -> bool:
    """Whether a file starts with what could be a rank. The format has no magic number."""
    return len(head) >= 8 and int.from_bytes(head[:8], "little") <= NUMPY_MAX_RANK


def fits(source: Source) -> bool:
    """Whether the file's length is exactly what its start, read as .chdata, calls for."""
    try:
        _layout(source)
    except LoadError:
        return False
    return True


def read(source: Source) -> Stored:
    """The array of a file in either form."""
    claimed, start, itemsize = _layout(source)
    shape, dtype = checked_shape(claimed, source.limits), np.dtype(f"<f{itemsize}")
    return Stored(shape, dtype, lambda: source.buffer(start, source.size - start).view(dtype))


def write(file: IO[bytes], values: Host, *, legacy: bool = False) -> None:
    """Write an array in the newer form, or in the older one, which has no 16-bit floats."""
    data = _as_floats(values, (4, 8) if legacy else (2, 4, 8))
    header = [data.ndim, *data.shape] + ([] if legacy else [8 * data.itemsize])
    payload = data.tobytes()
    if legacy and _bits_field(payload[:8]):
        raise ValueError("the first element would be read as the newer form's field: drop legacy=")
    file.write(struct.pack(f"<{len(header)}q", *header))
    file.write(payload)


def _layout(source: Source) -> tuple[tuple[int, ...], int, int]:
    """The shape, where the elements start, and the bytes of each."""
    head = source.peek(0, _LONGEST_HEADER)
    rank = int.from_bytes(head[:8], "little")
    start = 8 + 8 * rank
    if not resembles(head) or len(head) < start:
        raise cut_off(f"a .chdata header of rank {rank}", start, source.size)
    shape = struct.unpack_from(f"<{rank}q", head, 8)
    if any(n < 0 for n in shape):
        raise LoadError(f"it is damaged: its .chdata shape {shape} has a negative size")
    count, present = math.prod(shape), source.size - start
    # As floats these fields would be tiny denormals, so a short file that has one was cut off.
    if bits := _bits_field(head[start : start + 8]):
        needed = count * bits // 8
        if present - 8 == needed:
            return shape, start + 8, bits // 8
        if present - 8 < needed:
            raise cut_off(f".chdata of shape {shape}", needed, present - 8)
    for itemsize in (4, 8):
        if present == count * itemsize:
            return shape, start, itemsize
    raise LoadError(
        f"it is cut off or damaged: {present:,} bytes follow the .chdata shape {shape}, which fits "
        "neither float32 or float64 elements, nor a field of 16, 32 or 64 bits and its elements"
    )


def _bits_field(field: bytes) -> int | None:
    bits = int.from_bytes(field, "little")
    return bits if len(field) == 8 and bits in _BITS else None


def _as_floats(values: Host, itemsizes: tuple[int, ...]) -> Host:
    """The same values as IEEE floats: of their own width where allowed, else 32 or 64 bits."""
    if values.dtype.kind == "c":
        raise TypeError(f".chdata holds real floats, not {values.dtype}: save it as .npy")
    if values.dtype.type in (np.float16, np.float32, np.float64) and values.itemsize in itemsizes:
        return values.astype(f"<f{values.itemsize}", copy=False)
    for dtype in ("<f4", "<f8"):
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(dtype)
            if np.can_cast(values.dtype, dtype) and values.itemsize < 8:
                return cast
            if np.array_equal(cast.astype(values.dtype), values):
                return cast
    raise ValueError(".chdata holds floats, which would round these integers: save it as .npy")
