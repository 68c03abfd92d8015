"""Safetensors files, and the metadata that jnd adds to them."""

import json
import math
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, naming, parsing
from jnd.io._base.lazy_array import Host, Stored, byte_count, checked_shape
from jnd.io._base.raw_dtypes import raw_dtype

FORMAT_VERSION = "1"
_LONGEST_HEADER = 100_000_000  # The format's own limit.

_DTYPES = {
    code: jnp.dtype(name)
    for code, name in {
        "BOOL": "bool",
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
    }.items()
}


def matches(head: bytes) -> bool:
    """Whether a file starts with a length and then a JSON object."""
    return head[8:9] == b"{" and head[9:].lstrip()[:1] in (b'"', b"}", b"")


def read(source: Source) -> Any:
    """The entries of a file, by name.

    The header is parsed here. The library maps the whole file into the address space, and refuses
    all of it for one dtype that it does not know.
    """
    length = int.from_bytes(source.peek(0, 8), "little")
    source.check_range(8, length, "the safetensors header")
    if length > _LONGEST_HEADER:
        raise LoadError(f"it is damaged: its header has {length:,} bytes, more than any may have")
    entries, end = {}, 0
    with parsing("the safetensors file"):
        header = json.loads(source.peek(8, length))
        metadata = dict(header.pop("__metadata__", None) or {})
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = entry["data_offsets"]
            with naming(f"{name!r:.120}"):
                if type(start) is not int or type(stop) is not int or start != end:
                    raise LoadError("it is damaged: its data does not follow that before it")
                entries[name], end = _entry(source, entry, 8 + length + start, stop - start), stop
    if spare := source.size - 8 - length - end:
        raise LoadError(f"it is damaged: {spare:,} bytes follow its last tensor")
    return _apply_metadata(dict(sorted(entries.items())), metadata)


def write(file: IO[bytes], entries: dict[str, Host | complex]) -> None:
    """Write named arrays and Python numbers."""
    from safetensors.numpy import save

    arrays = {name: np.asarray(value, order="C") for name, value in entries.items()}
    for name, values in arrays.items():
        if name == "__metadata__":
            raise ValueError("safetensors keeps the name '__metadata__' for itself")
        if values.dtype.newbyteorder("=") not in _DTYPES.values():
            raise TypeError(f"safetensors cannot hold {name!r}, of dtype {values.dtype}: use .pt")
    # "pt" says that the layouts are torch's, which Hugging Face's loaders ask for.
    metadata = {"format": "pt", "jnd_format_version": FORMAT_VERSION}
    if numbers := [name for name, value in entries.items() if not isinstance(value, np.ndarray)]:
        metadata["jnd_numbers"] = json.dumps(numbers)
    file.write(save(arrays, metadata))


def _entry(source: Source, entry: dict[str, Any], offset: int, count: int) -> Stored:
    source.check_range(offset, count, "its data")
    shape = checked_shape(entry["shape"], source.limits)
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        # An unknown dtype loads as raw bytes, keeping its rows if the bytes divide evenly.
        dtype, rows = raw_dtype(entry["dtype"]), math.prod(shape[:-1])
        shape = (*shape[:-1], count // rows) if rows and count % rows == 0 else (count,)
    if byte_count(shape, dtype) != count:
        raise LoadError(f"it is damaged: {count:,} bytes do not fit the shape {shape} of {dtype}")
    return Stored(shape, dtype, lambda: source.buffer(offset, count).view(dtype))


def _apply_metadata(entries: dict[str, Any], metadata: dict[str, str]) -> Any:
    if (version := metadata.get("jnd_format_version")) is None:
        return entries
    if version != FORMAT_VERSION:
        raise LoadError(
            f"it has format version {version!r:.20}, and this jnd reads version {FORMAT_VERSION}: "
            "upgrade jnd"
        )
    with parsing("the metadata"):
        for name in json.loads(metadata.get("jnd_numbers", "[]")):
            # A tool that rewrites the tensors may have kept the metadata as it was.
            if isinstance(entry := entries.get(name), Stored) and entry.shape == ():
                entries[name] = entry.read().item()
    return entries[""] if list(entries) == [""] else entries
