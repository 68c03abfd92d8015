"""Telling a file's format from its content."""

import os
import re
from pathlib import Path
from typing import Any

from jnd.io._base import zip_archive
from jnd.io._base.byte_reader import File, Source
from jnd.io._base.errors import LoadError, listing
from jnd.io._formats import chdata, idx, npy, pillow_images, safetensors, shards
from jnd.io._formats.torch import checkpoint, distributed
from jnd.io._formats.wrong_files import refuse_foreign_zip, refuse_impostor


def entry_point(file: File) -> File:
    """The file to open: `file`, or the metadata in a folder from torch.distributed.checkpoint."""
    if not isinstance(file, str | os.PathLike) or not (folder := Path(file).expanduser()).is_dir():
        return file
    if (folder / distributed.METADATA).is_file():
        return folder / distributed.METADATA
    if any(folder.glob("*.distcp")):
        raise LoadError(
            f"{folder}: it has shards of a torch.distributed.checkpoint, but not the hidden file "
            f"{distributed.METADATA}: the save did not finish, or a copy left that file out"
        )
    return file


def read(source: Source) -> Any:
    """What a file holds, with a `Stored` for each array."""
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*["}][^\0]*\Z', source.peek(0, 64)):
        return shards.read(source, _read_one)
    return _read_one(source)


def _read_one(source: Source) -> Any:
    head = source.peek(0, 64)
    # These two start with a length, whose low bytes may look like any short magic number.
    if chdata.fits(source):
        return chdata.read(source)
    if safetensors.matches(head):
        return safetensors.read(source)
    if head.startswith(npy.MAGIC):
        return npy.read_npy(source)
    if head.startswith(zip_archive.MAGICS):
        distributed.refuse_shard(source)
        return _read_zip(zip_archive.Archive(source))
    if distributed.matches(head):
        return distributed.read(source)
    if checkpoint.is_legacy(head):
        return checkpoint.read_legacy(source)
    if head.startswith(idx.GZIP_MAGIC):
        return idx.read_gzipped(source)
    if idx.matches(head):
        return idx.read(source)
    if chdata.resembles(head):
        return chdata.read(source)
    refuse_impostor(source)
    if image := pillow_images.read(source, "RGB"):
        return image
    raise LoadError(
        f"it is cut off or in an unknown format: it starts with {head[:16]!r}. jnd reads PyTorch "
        "checkpoints, safetensors, .npy, .npz, .chdata, IDX and images"
    )


def _read_zip(archive: zip_archive.Archive) -> Any:
    names = list(archive)
    if not archive.is_whole_file:
        raise LoadError(
            "it is cut off, or is several zip archives in a row. A shard of a "
            "torch.distributed.checkpoint is like that: load the folder that holds it"
        )
    if (root := checkpoint.find_root(archive)) is not None:
        return checkpoint.read_zip(archive, root)
    if not names or any(name.endswith(".npy") for name in names):
        return npy.read_npz(archive)
    refuse_foreign_zip(names)
    raise LoadError(
        f"it is a zip, but not a checkpoint or .npz. Unpack it: it holds {listing(names, 5)}"
    )
