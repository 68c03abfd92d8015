"""Sets of shards: a JSON index whose "weight_map" gives the file of each tensor."""

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from jnd.io._base.atomic import writing
from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, naming, parsing
from jnd.io._base.lazy_array import Host
from jnd.io._formats import safetensors

INDEX_SUFFIX = ".safetensors.index.json"


class MissingShardError(LoadError, FileNotFoundError):
    """An index names a file that is not there."""


def read(source: Source, read_shard: Callable[[Source], Any]) -> dict[str, Any]:
    """The tensors that an index lists. Only the shards' headers are read."""
    places = _weight_map(source.peek(0, source.size))
    shards = {}
    for name in dict.fromkeys(places.values()):
        shard = open_shard(source, name)
        with naming(f"shard {name!r:.120}"):
            shards[name] = read_shard(shard)
    tensors = {}
    for tensor, name in places.items():
        if not isinstance(shards[name], dict) or tensor not in shards[name]:
            raise LoadError(f"the index puts {tensor!r:.120} in {name!r}, which does not hold it")
        tensors[tensor] = shards[name][tensor]
    return tensors


def open_shard(index: Source, name: str) -> Source:
    """The file of this name beside an index."""
    _check_inside(name)
    with naming(f"shard {name!r:.120}"):
        try:
            return index.sibling(name)
        except OSError as error:
            kind = MissingShardError if isinstance(error, FileNotFoundError) else LoadError
            raise kind(f"{error.strerror}. Every shard must lie beside the index") from error


def write(index: Path, entries: dict[str, Any], shard_bytes: int) -> None:
    """Write a set. New shards never replace old ones, so replacing the index switches sets."""
    if "" in entries:
        raise TypeError("a set of shards needs named arrays: pass a dict or a model")
    stem = index.name[: -len(INDEX_SUFFIX)]
    groups = _grouped(entries, shard_bytes)
    names = [f"{stem}-{i + 1:05}-of-{len(groups):05}" for i in range(len(groups))]
    taken = any(index.with_name(f"{name}.safetensors").exists() for name in names)
    mark = f"-{secrets.token_hex(4)}" if taken else ""
    shards = {f"{name}{mark}.safetensors": group for name, group in zip(names, groups, strict=True)}
    listing = {
        "metadata": {"total_size": sum(map(_size, entries.values()))},
        "weight_map": {tensor: name for name, group in shards.items() for tensor in group},
    }
    old = _own_shards(index, stem)
    try:
        for name, group in shards.items():
            with writing(index.with_name(name)) as file:
                safetensors.write(file, group)
        with writing(index) as file:
            file.write(json.dumps(listing, indent=2).encode())
    finally:
        # Whichever set the index names now is the one to keep.
        for name in {*old, *shards} - _own_shards(index, stem):
            with suppress(OSError):
                index.with_name(name).unlink()


def _weight_map(text: bytes) -> dict[str, str]:
    with parsing("the JSON"):
        places = json.loads(text).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise LoadError('it is JSON, but not an index of shards, which has a "weight_map"')
    for name in set(places.values()):
        _check_inside(name)
    return places


def _check_inside(name: str) -> None:
    path = PureWindowsPath(name)  # Knows both kinds of separator.
    if path.anchor or ".." in path.parts or not name.isprintable():
        raise LoadError(f"the shard {name!r:.120} lies outside the folder of the index")


def _own_shards(index: Path, stem: str) -> set[str]:
    """The files that `index` lists and that are named after it."""
    try:
        names = _weight_map(index.read_bytes()).values()
    except (FileNotFoundError, LoadError):
        return set()
    pattern = re.escape(stem) + r"-\d+-of-\d+(-\w+)?\.safetensors"
    return {name for name in names if re.fullmatch(pattern, name)}


def _grouped(entries: dict[str, Any], shard_bytes: int) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []
    room = 0
    for name, value in entries.items():
        if not groups or _size(value) > room:
            groups.append({})
            room = shard_bytes
        groups[-1][name] = value
        room -= _size(value)
    return groups


def _size(value: Host | complex) -> int:
    return np.asarray(value).nbytes
