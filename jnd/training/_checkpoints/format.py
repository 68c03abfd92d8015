"""What one checkpoint holds, and how it is checked. docs/checkpoints.md describes the format."""

import contextlib
import json
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jnd import nn
from jnd._core.counter import with_counters, with_plain_counts
from jnd.nn._base.layer import named_layers
from jnd.training._checkpoints.leaves import by_position, checksums, from_plain
from jnd.training._checkpoints.storage import Folder
from jnd.training._diagnosis import array_name
from jnd.training._state import TrainState, model_of
from jnd.training._state_tree import masters_of

FORMAT = 1
# Each callback's memory, under the callback's name.
Memories = dict[str, dict[str, Any]]


class MismatchError(ValueError):
    """A sound checkpoint that this run cannot use."""


class Checkpoint(NamedTuple):
    """What is saved of a run: its state, a `record` of JSON values, and its callbacks' memories."""

    state: Any
    record: dict[str, Any]
    memories: Memories


def items(checkpoint: Checkpoint) -> Any:
    """The Orbax arguments that save a checkpoint."""
    arrays = by_position(checkpoint.state)
    described, remembered = split_memories(checkpoint.memories)
    record = checkpoint.record | {
        "model": _layout(checkpoint.state),
        "checksums": checksums(arrays) | checksums(remembered),
        "callbacks": described,
    }
    sealed = {"format": FORMAT, "crc32": crc(record), "record": record}
    extra = {"callbacks": ocp.args.StandardSave(remembered)} if remembered else {}
    return ocp.args.Composite(
        state=ocp.args.StandardSave(arrays), run=ocp.args.JsonSave(sealed), **extra
    )


def split_memories(memories: Memories) -> tuple[dict[str, Any], dict[str, Any]]:
    """The callbacks' memories as JSON, in which each array has only its type; and the arrays."""
    described: dict[str, Any] = {}
    arrays: dict[str, Any] = {}
    for owner, memory in memories.items():
        values, types = described[owner] = {}, {}
        for name, value in memory.items():
            try:
                if isinstance(value, np.generic) or not hasattr(value, "dtype"):
                    values[name] = json.loads(json.dumps(value, default=np.generic.item))
                    continue
                array = np.array(value)
            except TypeError as error:
                raise TypeError(
                    f"{owner}.memory[{name!r}] cannot be saved: it must be one array of numbers, "
                    f"or a value that JSON can hold, and is a {type(value).__name__}"
                ) from error
            types[name] = [item := f"memory{len(arrays)}", array.dtype.name, list(array.shape)]
            arrays[item] = array
    return described, {item: array for item, array in arrays.items() if array.size}


def read_record(folder: Folder) -> dict[str, Any]:
    """The record of a checkpoint. Any error but `MismatchError` means that it is damaged."""
    sealed = json.loads((folder / "run" / "metadata").read_bytes())
    if sealed["format"] > FORMAT:
        raise MismatchError(
            f"{folder} has format {sealed['format']}, but this jnd reads up to {FORMAT}: upgrade it"
        )
    record: dict[str, Any] = sealed["record"]
    if crc(record) != sealed["crc32"]:
        raise ValueError("its record does not match its checksum")
    return record


def check_same_run(
    folder: Folder, record: dict[str, Any], like: Any, settings: dict[str, Any]
) -> None:
    """Raise `MismatchError` unless the record is of a state such as `like`, with these settings."""
    for what, saved, ours in [
        ("model or optimiser", record["model"], _layout(like, record)),
        ("run", {name: record["settings"][name] for name in settings}, settings),
    ]:
        for name in saved | ours:
            if saved.get(name) != ours.get(name):
                raise MismatchError(
                    f"the checkpoint {folder} is of a different {what}: {name} is "
                    f"{saved.get(name)} there and {ours.get(name)} here. Give a new run a "
                    "new folder"
                )


def read_arrays(folder: Folder, record: dict[str, Any], like: Any) -> tuple[Any, Any]:
    """The state's arrays, laid out as in `like`, and the callbacks'. This waits for no process."""
    halves = _stored_in_half(like, record)
    wanted = {
        name: jax.ShapeDtypeStruct(x.shape, halves.get(int(name), x.dtype), sharding=x.sharding)
        for name, x in by_position(like).items()
    }
    remembered = {
        item: np.empty(shape, jnp.dtype(dtype))
        for _, types in record.get("callbacks", {}).values()
        for item, dtype, shape in types.values()
    }
    stored = {item: x for item, x in remembered.items() if x.size}
    restored = _restore(folder / "callbacks", stored) if stored else {}
    return _restore(folder / "state", wanted), remembered | restored


def verified(record: dict[str, Any], arrays: Any, remembered: Any, like: Any) -> Checkpoint | None:
    """The checkpoint that was read, or None if its arrays are not those that were saved."""
    stored = {item: x for item, x in remembered.items() if x.size}
    if checksums(arrays) | checksums(stored) != record["checksums"]:
        return None
    leaves, structure = jax.tree.flatten(with_plain_counts(like))
    leaves = [from_plain(arrays[str(i)], x) if x.size else x for i, x in enumerate(leaves)]
    for i in _stored_in_half(like, record):
        leaves[i] = leaves[i].astype(jnp.float32)
    memories = {
        owner: values | {name: remembered[item] for name, (item, *_) in types.items()}
        for owner, (values, types) in record.get("callbacks", {}).items()
    }
    return Checkpoint(with_counters(jax.tree.unflatten(structure, leaves), like), record, memories)


def as_stored(state: Any, record: dict[str, Any]) -> list[Any]:
    """The leaves of `state`, in the dtypes that the record's release gave them."""
    halves = _stored_in_half(state, record)
    leaves = jax.tree.leaves(with_plain_counts(state))
    return [x.astype(halves[i]) if i in halves else x for i, x in enumerate(leaves)]


def crc(value: Any) -> int:
    """The CRC-32 of a JSON value."""
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def _restore(item: Folder, wanted: dict[str, Any]) -> Any:
    with _with_manifest(item) as path:
        arguments = ocp.args.StandardRestore(wanted)
        return ocp.StandardCheckpointHandler().restore(epath.Path(path), args=arguments)


@contextlib.contextmanager
def _with_manifest(item: Folder) -> Iterator[Folder]:
    """The item, or links to its files if Orbax left them unmerged, as brackets in a path do."""
    own = item / "ocdbt.process_0"
    if not isinstance(item, Path) or (item / "manifest.ocdbt").exists() or not own.exists():
        yield item
        return
    with tempfile.TemporaryDirectory() as links:
        for path in (*item.iterdir(), *own.iterdir()):
            if not (link := Path(links, path.name)).exists():
                link.symlink_to(path)
        yield Path(links)


def _stored_in_half(like: Any, record: dict[str, Any]) -> dict[int, Any]:
    """The dtypes of the float32 leaves that a release without masters stored in half precision."""
    if (
        "masters" in record["model"]
        or not isinstance(like, TrainState)
        or not masters_of(like).dtypes
    ):
        return {}
    found = {}
    for i, x in enumerate(jax.tree.leaves(like)):
        half = re.search(r" (b?float16)\[[^[]*$", record["model"].get(f"array {i}", ""))
        if half and x.dtype == jnp.float32:
            found[i] = jnp.dtype(half[1])
    return found


def _layout(state: Any, record: dict[str, Any] | None = None) -> dict[str, str]:
    """The type of each array and the class of each layer, by path, as `record`'s release had it."""
    layout, halves = {}, _stored_in_half(state, record) if record else {}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(with_plain_counts(state))):
        x = jnp.asarray(leaf)
        layout[f"array {i}"] = f"{array_name(path)} {halves.get(i, x.dtype)}{list(x.shape)}"
    model, dtypes = masters_of(state) if isinstance(state, TrainState) else (model_of(state), ())
    if dtypes and not halves:
        layout["masters"] = "kept for " + " and ".join(sorted({str(each) for _, each in dtypes}))
    layers = named_layers(model) if isinstance(model, nn.Layer) else ()
    return layout | {f"layer {at!r}": type(x).__name__ for at, x in layers}
