"""Telling a file's format from its content."""

import re
from typing import Any

from jnd.io import _chdata, _idx, _numpy, _pixels, _safetensors, _shards, _zip
from jnd.io._errors import LoadError, listing
from jnd.io._impostors import refuse_impostor
from jnd.io._source import Source
from jnd.io._torch import checkpoint


def read(source: Source) -> Any:
    """What a file holds, with a `Stored` for each array."""
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*["}][^\0]*\Z', source.peek(0, 64)):
        return _shards.read(source, _read_one)
    return _read_one(source)


def _read_one(source: Source) -> Any:
    head = source.peek(0, 64)
    # These two start with a length, whose low bytes may look like any short magic number.
    if _chdata.fits(source):
        return _chdata.read(source)
    if _safetensors.matches(head):
        return _safetensors.read(source)
    if head.startswith(_numpy.MAGIC):
        return _numpy.read_npy(source)
    if head.startswith(_zip.MAGICS):
        return _read_zip(_zip.Archive(source))
    if checkpoint.is_legacy(head):
        return checkpoint.read_legacy(source)
    if head.startswith(_idx.GZIP_MAGIC):
        return _idx.read_gzipped(source)
    if _idx.matches(head):
        return _idx.read(source)
    if _chdata.resembles(head):
        return _chdata.read(source)
    refuse_impostor(source)
    if image := _pixels.read(source, "RGB"):
        return image
    raise LoadError(
        f"it is cut off or in an unknown format: it starts with {head[:16]!r}. jnd reads PyTorch "
        "checkpoints, safetensors, .npy, .npz, .chdata, IDX and images"
    )


def _read_zip(archive: _zip.Archive) -> Any:
    names = list(archive)
    if (root := checkpoint.find_root(archive)) is not None:
        return checkpoint.read_zip(archive, root)
    if not names or any(name.endswith(".npy") for name in names):
        return _numpy.read_npz(archive)
    raise LoadError(
        f"it is a zip, but not a checkpoint or .npz. Unpack it: it holds {listing(names, 5)}"
    )
