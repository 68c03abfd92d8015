"""Safetensors files, and the metadata that jnd adds to them."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jnd._core.dtypes import DType
from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, parsing
from jnd.io._base.lazy_array import Host, Stored, byte_count, checked_shape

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

    The library checks the header. The data is read here, since the library would put it where JAX
    has to copy it, and has no float8 for NumPy.
    """
    from safetensors import safe_open

    offset = 8 + int.from_bytes(source.peek(0, 8), "little")
    source.check_range(0, offset, "the safetensors header")
    entries: dict[str, Any] = {}
    with (
        _on_disk(source, min(offset, _LONGEST_HEADER)) as path,
        parsing("the safetensors file"),
        safe_open(path, "numpy", backend="pread") as file,
    ):
        metadata = file.metadata() or {}
        for name in file.offset_keys():  # The format allows no gaps between tensors.
            header = file.get_slice(name)
            if (dtype := _DTYPES.get(header.get_dtype())) is None:
                raise LoadError(f"{name!r:.120} has the unsupported dtype {header.get_dtype()}")
            shape = checked_shape(header.get_shape(), source.limits)
            count = byte_count(shape, dtype)
            entries[name] = Stored(shape, dtype, partial(_fetch, source, offset, count, dtype))
            offset += count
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


def _fetch(source: Source, offset: int, count: int, dtype: DType) -> Host:
    return source.buffer(offset, count).view(dtype)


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


@contextmanager
def _on_disk(source: Source, header_size: int) -> Iterator[Path]:
    """A path for the library: the file's own, or a sparse one with the same header and length."""
    path = source.path
    if path and path.is_file() and os.path.samestat(path.stat(), os.fstat(source.file.fileno())):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header")
        path.write_bytes(source.peek(0, header_size))
        os.truncate(path, source.size)
        yield path
