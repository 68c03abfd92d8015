"""Reading a .pt2 archive."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jnd.io._base.errors import LoadError, UnsupportedOps
from jnd.io._base.lazy_array import Stored
from jnd.io._base.zip_archive import Archive
from jnd.io._formats.torch.checkpoint import find_root, read_zip
from jnd.io._formats.torch.storage import Storage
from jnd.io._programs import aten
from jnd.io._programs.aten.run import Run
from jnd.io._programs.pt2 import backward, control
from jnd.io._programs.pt2.graph import Graph, dtype_numbered
from jnd.io._programs.pt2.signature import Signature, unflatten
from jnd.io._programs.saved_model import Program
from jnd.io._programs.state import Slot, State
from jnd.io._programs.weights import Role, Weights

__all__ = ["control", "read_export"]  # Importing `control` adds its ops to the table.

_SCHEMA = 8
_STRIDED = 7
_MUTATIONS = ("buffer_mutation", "parameter_mutation")


class Exported(Program):
    """A graph, with what feeds each of its inputs and what each output is for."""

    # The keys of the state that no output depends on. Pickles from earlier releases lack it.
    unread: Sequence[str] = ()

    def __init__(
        self, program: dict[str, Any], stored: dict[str, Stored], weights: Weights
    ) -> None:
        module = program["graph_module"]
        self.graph = Graph(module["graph"])
        backward.fold(self.graph)
        if not all(map(aten.is_supported, self.graph.ops(branches=False))):
            raise UnsupportedOps(op for op in self.graph.ops() if not aten.is_supported(op))
        specs = [next(iter(spec.items())) for spec in module["signature"]["input_specs"]]
        outputs = [next(iter(spec.items())) for spec in module["signature"]["output_specs"]]
        # After decomposition, a write is an output that names the tensor which it replaces.
        mutated = {i: _key(spec) for i, (kind, spec) in enumerate(outputs) if kind in _MUTATIONS}
        state = {_key(specs[i][1]) for i in self.graph.written_inputs()} | set(mutated.values())
        # None marks an input that the caller gives.
        self.slots = [_slot(kind, spec, stored, weights, state) for kind, spec in specs]
        given = zip(module["graph"]["inputs"], self.slots, strict=True)
        self.signature = Signature(program, [value for value, slot in given if slot is None])
        slots = {_key(spec): slot for (_, spec), slot in zip(specs, self.slots, strict=True)}
        self.returned = [i for i, (kind, _) in enumerate(outputs) if kind == "user_output"]
        self.written = {i: slots[key] for i, key in mutated.items()}
        kept = {i: slot.key for i, slot in enumerate(self.slots) if slot and slot.key in state}
        self.unread = [kept[i] for i in sorted(self.graph.unread_inputs(kept, self.returned))]
        weights.note(self.graph, self.signature, module["signature"])
        super().__init__(weights.digest(), weights.source.limits)

    def weights_of(self, op: str, position: int) -> list[str]:
        read = {node.args[position] for node in self.graph.nodes if node.op == op}
        slots = zip(self.graph.inputs, self.slots, strict=True)
        return [slot.key for name, slot in slots if slot and slot.static is None and name in read]

    def __call__(self, run: Run, state: State, args: Any, kwargs: dict[str, Any]) -> Any:
        given = iter(self.signature.flatten(args, kwargs))
        inputs = [next(given) if slot is None else state[slot] for slot in self.slots]
        outputs = self.graph(run, inputs)
        state.unread.update(self.unread)
        new = {slot: outputs[i].value.data for i, slot in self.written.items() if slot}
        for slot, value in new.items():
            state[slot].write(value)
        return unflatten(self.signature.output, (outputs[i] for i in self.returned))


def read_export(archive: Archive, root: str, weights: Weights) -> Program:
    """The program of an archive from `torch.export.save`."""
    folder = f"{root}models/"
    names = [name[len(folder) : -5] for name in archive if name.startswith(folder)]
    if len(names) != 1 and "model" not in names:
        raise LoadError(
            f"it holds {len(names)} exported programs, not one. A package that was compiled by "
            "AOTInductor has only machine code: save the program with torch.export.save"
        )
    name = "model" if "model" in names else names[0]
    program = json.loads(archive.read(f"{folder}{name}.json"))
    if (version := program["schema_version"]["major"]) != _SCHEMA:
        raise LoadError(f"it has version {version!r:.20} of the export schema; jnd reads {_SCHEMA}")
    stored = _tensors(archive, root, "weights", name) | _tensors(archive, root, "constants", name)
    return Exported(program, stored, weights)


def _tensors(archive: Archive, root: str, kind: str, name: str) -> dict[str, Stored]:
    folder, config = f"{root}data/{kind}/", f"{name}_{kind}_config.json"
    if f"{folder}{name}.pt" in archive:  # torch 2.8 puts a whole checkpoint there.
        inner = Archive(archive.part(f"{folder}{name}.pt"))
        return read_zip(inner, find_root(inner) or "")  # type: ignore[no-any-return]
    if folder + config not in archive:
        raise LoadError(f"it is damaged: it lacks {config}")
    big_endian = archive.peek(root + "byteorder", 3) == b"big"
    storages: dict[str, Storage] = {}
    stored = {}
    for key, entry in json.loads(archive.read(folder + config))["config"].items():
        meta, record = entry["tensor_meta"], folder + entry["path_name"]
        if entry["use_pickle"] or meta["layout"] != _STRIDED:
            raise LoadError(f"{key!r:.120} is not a plain dense tensor, which is not supported")
        if record not in storages:
            fetch = partial(archive.buffer, record)
            size, compressed = archive.size(record), archive.is_compressed(record)
            storages[record] = Storage(np.dtype(np.uint8), size, fetch, big_endian, compressed)
        shape, strides = ([n["as_int"] for n in meta[part]] for part in ("sizes", "strides"))
        offset, dtype = meta["storage_offset"]["as_int"], dtype_numbered(meta["dtype"])
        stored[key] = storages[record].view(offset, shape, strides, dtype, archive.source.limits)
    return stored


def _key(spec: dict[str, Any]) -> str | None:
    """The dotted name of the model's tensor that an input or output stands for, if any."""
    return spec.get("parameter_name") or spec.get("buffer_name") or spec.get("tensor_constant_name")


def _slot(
    kind: str, spec: Any, stored: dict[str, Stored], weights: Weights, state: set[str | None]
) -> Slot | None:
    if kind in ("user_input", "constant_input"):
        return None
    if kind not in ("parameter", "buffer", "tensor_constant"):
        raise LoadError(f"its graph takes a {kind!r:.40}, which is not supported")
    key = spec[f"{kind}_name"]
    if kind == "tensor_constant":
        add = weights.add if key in state else weights.add_constant
        return add(key, stored[key], Role.TRANSIENT)
    if kind == "parameter":
        return weights.add(key, stored[key], Role.PARAMETER)
    return weights.add(key, stored[key], Role.BUFFER if spec["persistent"] else Role.TRANSIENT)
