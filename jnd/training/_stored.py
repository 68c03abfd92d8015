"""What one checkpoint holds, and how it is checked. docs/scaling.md describes the format."""

import json
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jnd.io._base.leaf_names import is_key
from jnd.nn._base.layer import named_layers
from jnd.training._state import TrainState

FORMAT = 1


class MismatchError(ValueError):
    """A sound checkpoint that this run cannot use."""


def contents(state: TrainState, record: dict[str, Any]) -> Any:
    """The Orbax arguments that save `state`, along with a `record` of the run."""
    arrays = _arrays(state)
    record = record | {"model": _outline(state), "checksums": _checksums(arrays)}
    sealed = {"format": FORMAT, "crc32": _crc(record), "record": record}
    return ocp.args.Composite(state=ocp.args.StandardSave(arrays), run=ocp.args.JsonSave(sealed))


def read(folder: Path, like: TrainState, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arrays of a checkpoint, laid out as in `like`, and its record.

    This waits for no other process. Any error but `MismatchError` means that it is damaged.
    """
    sealed = json.loads((folder / "run" / "metadata").read_bytes())
    if sealed["format"] > FORMAT:
        raise MismatchError(
            f"{folder} has format {sealed['format']}, but this jnd reads up to {FORMAT}: upgrade it"
        )
    record = sealed["record"]
    if _crc(record) != sealed["crc32"]:
        raise ValueError("its record does not match its checksum")
    _check_same(folder, "model or optimiser", record["model"], _outline(like))
    _check_same(folder, "run", {name: record["settings"][name] for name in settings}, settings)
    wanted = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for name, x in _arrays(like).items()
    }
    path = epath.Path(folder / "state")
    return ocp.StandardCheckpointHandler().restore(
        path, args=ocp.args.StandardRestore(wanted)
    ), record


def verified(arrays: dict[str, Any], record: dict[str, Any], like: TrainState) -> TrainState | None:
    """The state that `read` found, or None if its arrays are not those that were saved."""
    if _checksums(arrays) != record["checksums"]:
        return None

    def restored(position: int, old: Any) -> Any:
        new = arrays.get(str(position), old)
        typed = is_key(old) and new is not old
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if typed else new

    leaves, structure = jax.tree.flatten(like)
    state: TrainState = jax.tree.unflatten(structure, [restored(*x) for x in enumerate(leaves)])
    return state


def _arrays(state: TrainState) -> dict[str, jax.Array]:
    """The leaves by position, without the empty ones, which Orbax refuses."""
    leaves = enumerate(jax.tree.leaves(state))
    return {str(i): jax.random.key_data(x) if is_key(x) else x for i, x in leaves if x.size}


def _outline(state: TrainState) -> dict[str, str]:
    """The type of each array and the class of each layer, by path."""
    outline = {}
    for i, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".data")
        outline[f"array {i}"] = f"{name} {x.dtype}{list(x.shape)}"
    return outline | {f"layer {at!r}": type(x).__name__ for at, x in named_layers(state.model)}


def _check_same(folder: Path, what: str, saved: dict[str, Any], ours: dict[str, Any]) -> None:
    for name in saved | ours:
        if saved.get(name) != ours.get(name):
            raise MismatchError(
                f"the checkpoint {folder} is of a different {what}: {name} is {saved.get(name)} "
                f"there and {ours.get(name)} here. Give a new run a new folder"
            )


def _crc(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _checksums(arrays: dict[str, jax.Array]) -> dict[str, int]:
    """A sum for each array that is the same however it is sharded. Orbax misses a flipped bit."""
    return {name: int(np.asarray(total)) for name, total in _weighted_sums(arrays).items()}


@jax.jit
def _weighted_sums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    def total(x: jax.Array) -> jax.Array:
        words = jnp.atleast_1d(x).view(f"uint{8 * min(x.dtype.itemsize, 4)}").astype(jnp.uint32)
        # An odd weight cannot hide a change modulo 2³², and distinct ones catch a reordering.
        weights = 2 * jnp.arange(words.size, dtype=jnp.uint32).reshape(words.shape) + 1
        return jnp.sum(words * weights, dtype=jnp.uint32)

    return {name: total(x) for name, x in arrays.items()}
