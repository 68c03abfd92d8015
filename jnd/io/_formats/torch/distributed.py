"""Folders from `torch.distributed.checkpoint`.

The pickle `.metadata` lists the chunks of each entry. A chunk is a whole zip checkpoint, at some
offset in one of the `.distcp` files.
"""

import math
from typing import Any

import numpy as np

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, naming, parsing
from jnd.io._base.lazy_array import Host, Stored, allocate, checked_shape
from jnd.io._base.placeholder import Placeholder
from jnd.io._base.zip_archive import Archive
from jnd.io._formats import shards
from jnd.io._formats.torch import checkpoint
from jnd.io._formats.torch.dtypes import dtype_named
from jnd.io._formats.torch.unpickler import Unpickler

METADATA = ".metadata"


def matches(head: bytes) -> bool:
    """Whether a file starts as `.metadata` does."""
    return head.startswith(b"\x80") and b"torch.distributed.checkpoint.metadata" in head


def refuse_shard(source: Source) -> None:
    """Raise for a `.distcp` file, whose last chunk would pass for a checkpoint."""
    if source.name.endswith(".distcp"):
        raise LoadError(
            "it is one shard of a torch.distributed.checkpoint, and has no names or shapes. Load "
            f"the folder that holds it and {METADATA}"
        )


def read(source: Source) -> Any:
    """The entries, nested as they were saved. The chunks of a tensor are not read yet."""
    pickled = source.read(0, source.size, "the metadata")
    with parsing("the distributed checkpoint"):
        metadata = Unpickler(source, checkpoint.BUILDERS, _no_storage).loads(pickled).state
        chunks = _Chunks(source, metadata["storage_data"])
        tree: dict[Any, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            with naming(f"{name!r:.120}"):
                is_tensor = entry.name.endswith(".TensorStorageMetadata")
                value = _tensor(name, entry.state, chunks) if is_tensor else chunks.read(name, None)
            *path, last = (metadata.get("planner_data") or {}).get(name, (name,))
            node = tree
            for step in path:
                node = node.setdefault(step, {})
            node[last] = value
        return _with_lists(tree)


class _Chunks:
    """Finds each chunk by its entry's name and its place in that entry."""

    def __init__(self, source: Source, storage: dict[Any, Any]) -> None:
        self.source = source
        self._places = {
            (k.state["fqn"], k.state.get("offset")): v.state for k, v in storage.items()
        }
        names = dict.fromkeys(place["relative_path"] for place in self._places.values())
        self._files = {name: shards.open_shard(source, name) for name in names}

    def read(self, name: str, offsets: Any) -> Any:
        place = self._places[name, offsets]
        if steps := place.get("transform_descriptors"):
            raise LoadError(f"it was saved with the extensions {steps!r:.80}, which jnd lacks")
        file = self._files[place["relative_path"]]
        with naming(f"shard {place['relative_path']!r:.120}"):
            archive = Archive(file.part(place["offset"], place["length"]))
            return checkpoint.read_zip(archive, checkpoint.find_root(archive) or "")


def _tensor(name: str, entry: dict[str, Any], chunks: _Chunks) -> Stored | Placeholder:
    shape = checked_shape(entry["size"], chunks.source.limits)
    properties = entry["properties"].state
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if (dtype := dtype_named(kind.name)) is None:
        return Placeholder("torch.Tensor", (shape, kind))
    parts = [(c.state["offsets"], c.state["sizes"]) for c in entry["chunks"]]
    parts = [(offsets, sizes) for offsets, sizes in parts if 0 not in sizes]
    _check_cover(shape, parts)

    def part(offsets: Any, sizes: Any) -> Host:
        stored = chunks.read(name, offsets)
        if not isinstance(stored, Stored) or (stored.shape, stored.dtype) != (sizes, dtype):
            raise LoadError(f"its chunk at {offsets} is not what {METADATA} says")
        chunks.source.check_expansion(stored.cost)
        return stored.read()

    def fetch() -> Host:
        with naming(f"{name!r:.120}"), parsing("its data"):
            if len(parts) == 1:
                return part(*parts[0])
            whole = allocate(shape, dtype)
            for offsets, sizes in parts:
                window = tuple(slice(i, i + n) for i, n in zip(offsets, sizes, strict=True))
                whole[window] = part(offsets, sizes)
            return whole

    return Stored(shape, dtype, fetch)


def _check_cover(shape: tuple[int, ...], parts: list[tuple[Any, Any]]) -> None:
    """Raise unless each element lies in exactly one chunk."""
    bounds = np.array(parts, np.int64).reshape(len(parts), 2, len(shape)).cumsum(1)
    starts, ends = bounds[:, 0], bounds[:, 1]
    inside = (starts >= 0).all() and (ends > starts).all() and (ends <= shape).all()
    apart = all(((starts < end) & (ends > start)).all(1).sum() == 1 for start, end in bounds)
    if not (inside and apart and sum(math.prod(sizes) for _, sizes in parts) == math.prod(shape)):
        raise LoadError(f"its chunks do not make up its shape {shape}: the checkpoint is not whole")


def _with_lists(node: Any) -> Any:
    """Saving spells the keys of dicts as strings, so a level that has integers was a list."""
    if not isinstance(node, dict):
        return node
    items = {key: _with_lists(value) for key, value in node.items()}
    is_list = items and items.keys() == set(range(len(items)))
    return [items[i] for i in range(len(items))] if is_list else items


def _no_storage(identity: Any) -> Any:
    raise LoadError("it is damaged: its metadata refers to a storage")
