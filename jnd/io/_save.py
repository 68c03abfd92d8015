"""Writing a file in the format that its name asks for."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import jax

from jnd._core.errors import as_int
from jnd.io import _image
from jnd.io._base.atomic import writing
from jnd.io._base.byte_reader import File, name_of, name_to_write
from jnd.io._base.lazy_array import Host
from jnd.io._base.leaf_names import NUMBERS, is_array, named_leaves, on_host
from jnd.io._formats import chdata, idx, npy, safetensors, shards
from jnd.io._formats.torch import writer

_SHARD_BYTES = 2**32


def save(
    path: File,
    value: Any,
    *,
    format: str | None = None,
    legacy: bool = False,
    shard_bytes: int | None = None,
) -> None:
    """Write an array, a model or any pytree, in the format that the extension names.

    The write is atomic: if it fails or is killed, the old file stays whole.

    Args:
        path: A path or a binary file. `.safetensors`, `.safetensors.index.json` (shards), `.pt` (or
            `.pth`, `.bin`, `.ckpt`, `.pth.tar`) and `.npz` take any pytree. `.npy`, `.chdata`,
            `.idx`, `.idx.gz` and images take one array.
        value: What to save. A model is saved as its state dict.
        format: An extension such as `"npy"`, in place of the one that the name has.
        legacy: Write the older form of .chdata, which has no field for the bits per element.
        shard_bytes: The most data in one shard, unless one array is larger. 4 GiB by default.

    >>> model = nn.Linear(2, 3, key=jax.random.key(0))
    >>> io.save("model.safetensors", model)
    >>> list(io.inspect("model.safetensors"))
    ['bias', 'weight']
    >>> model = io.load("model.safetensors", like=model)
    """
    name = name_to_write(path, format)
    if legacy and not name.endswith(".chdata"):
        raise ValueError("legacy= is only for .chdata files")
    sharded = name.endswith(shards.INDEX_SUFFIX) and format is None
    if sharded and isinstance(path, str | os.PathLike):
        size = _SHARD_BYTES if shard_bytes is None else as_int("shard_bytes", shard_bytes, 1)
        shards.write(Path(path).expanduser(), _entries(value), size)
        return
    if shard_bytes is not None:
        raise ValueError(f"shard_bytes= needs a path that ends in {shards.INDEX_SUFFIX}")
    if (write := _writer(name, legacy)) is None:
        raise ValueError(
            f"cannot tell what format to write from {format or name_of(path)!r}: use .safetensors, "
            '.pt, .npz, .npy, .chdata, .idx or an image\'s extension, or pass one as format="npy"'
        )
    with writing(path) as file:
        write(file, value)


def _writer(name: str, legacy: bool) -> Callable[[IO[bytes], Any], None] | None:
    if name.endswith(".safetensors"):
        return lambda file, value: safetensors.write(file, _entries(value))
    if name.endswith((".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar")):
        return writer.write
    if name.endswith(".npz"):
        return lambda file, value: npy.write_npz(file, _arrays(value))
    write = _array_writer(name, legacy)
    return None if write is None else lambda file, value: write(file, on_host(value))


def _array_writer(name: str, legacy: bool) -> Callable[[IO[bytes], Host], None] | None:
    if name.endswith(".npy"):
        return npy.write_npy
    if name.endswith(".chdata"):
        return partial(chdata.write, legacy=legacy)
    if re.search(r"[.-]idx\d*(-\w+)?(\.gz)?$", name):  # As in "t10k-images-idx3-ubyte.gz".
        return idx.write_gzipped if name.endswith(".gz") else idx.write
    image_format = _image.pillow_format(name)
    return partial(_image.write, format=image_format) if image_format else None


def _entries(value: Any) -> dict[str, Any]:
    """Each leaf by name: a NumPy array, or a Python number that fits in one."""
    entries = {}
    for name, leaf in named_leaves(value).items():
        array = on_host(leaf, name)
        entries[name] = leaf if type(leaf) in NUMBERS else array
    return entries


def _arrays(value: Any) -> dict[str, Host]:
    """Each leaf by name. As in `numpy.savez`, a list of numbers is one array."""

    def is_leaf(node: Any) -> bool:
        numbers = jax.tree.leaves(node) if isinstance(node, list) else []
        return is_array(node) or (bool(numbers) and all(type(n) in NUMBERS for n in numbers))

    return {name: on_host(leaf, name) for name, leaf in named_leaves(value, is_leaf).items()}
