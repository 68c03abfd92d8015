"""The two layouts of `torch.save`: a zip archive, and the legacy run of pickles."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from jnd._core.dtypes import DType
from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, cut_off, parsing
from jnd.io._base.lazy_array import Host, Stored
from jnd.io._base.nested_containers import leaves, rebuild
from jnd.io._base.placeholder import Placeholder
from jnd.io._base.zip_archive import Archive
from jnd.io._formats.torch import objects, tensors
from jnd.io._formats.torch.dtypes import DTYPES, STORAGE_DTYPES
from jnd.io._formats.torch.storage import Storage
from jnd.io._formats.torch.unpickler import Builder, Unpickler

BUILDERS = objects.BUILDERS | tensors.BUILDERS

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
_MARKERS = ("data.pkl", "archive_format", "model.json")


def find_root(archive: Archive) -> str | None:
    """What the names of a torch archive's records start with. None for any other archive."""
    found = (name.rpartition("/") for name in archive)
    roots = [folder + slash for folder, slash, last in found if last in _MARKERS]
    return min(roots, key=len, default=None)


def refuse_2019_layout() -> NoReturn:
    """Raise for an archive that has `model.json` in place of `data.pkl`."""
    raise LoadError(
        "it is TorchScript in the legacy layout of 2019 (model.json), which torch itself no "
        "longer reads: convert it with torch 1.x"
    )


def read_zip(archive: Archive, root: str) -> Any:
    """What a zip checkpoint holds, or the tensors of a TorchScript archive that has no code."""
    if root + "archive_format" in archive:
        raise LoadError("it is a program from torch.export: open it with io.load_model")
    if root + "data.pkl" not in archive:
        refuse_2019_layout()
    if root + "constants.pkl" not in archive:
        return _resolve(unpickle_record(archive, root, "data"), archive.source)
    code = (name for name in archive if name.startswith(root + "code/") and name.endswith(".py"))
    if any(b" def " in archive.read(name) for name in code):
        raise LoadError("it is a TorchScript model: open it with io.load_model")
    return _tensors(unpickle_record(archive, root, "data"), archive.source, _attributes)


def unpickle_record(
    archive: Archive, root: str, name: str, builders: dict[str, Builder] = BUILDERS
) -> Any:
    """The object in the record `<name>.pkl`, whose storages lie in the folder `<name>/`."""
    big_endian = root + "byteorder" in archive and archive.read(root + "byteorder") == b"big"
    storages: dict[tuple[str, DType], Storage] = {}

    def persistent(identity: Any) -> Storage | Placeholder:
        if identity[1].name.rpartition(".")[2] not in STORAGE_DTYPES:
            return Placeholder(identity[1].name, ())  # Its tensors become placeholders too.
        key, dtype, size = _storage_identity(identity)
        if (key, dtype) not in storages:
            record = f"{root}{name}/{key}"
            if size > (present := archive.size(record)):
                raise cut_off(f"the storage {key!r:.40}", size, present)
            fetch = partial(archive.buffer, record)
            compressed = archive.is_compressed(record)
            storages[key, dtype] = Storage(dtype, size, fetch, big_endian, compressed)
        return storages[key, dtype]

    return Unpickler(archive.source, builders, persistent).loads(archive.read(f"{root}{name}.pkl"))


def is_legacy(head: bytes) -> bool:
    """Whether a file starts with torch's magic number, pickled in any protocol."""
    return _LEGACY_MAGIC.to_bytes(10, "little") in head[:24] or b"%d" % _LEGACY_MAGIC in head[:26]


def read_legacy(source: Source) -> Any:
    """What a legacy checkpoint holds. Where its storages lie is known only after the pickles."""
    storages: dict[str, Storage] = {}
    starts: dict[str, int] = {}

    def fetch(key: str, skipped: int, offset: int, count: int) -> Host:
        return source.buffer(starts[key] + skipped + offset, count)

    def persistent(identity: Any) -> Any:
        if identity[0] == "module":  # A class, followed by its source code.
            return identity[1]
        key, dtype, size = _storage_identity(identity)
        storage = storages.setdefault(key, Storage(dtype, size, partial(fetch, key, 0)))
        if storage.dtype != dtype:
            return Storage(dtype, storage.size, storage.fetch)
        if identity[5] is None:
            return storage
        # Before torch 0.4, a storage could be a part of another.
        skipped, size = (_count(n) * dtype.itemsize for n in identity[5][1:])
        if skipped + size > storage.size:
            raise LoadError("it is damaged: a storage reaches past the one that it is part of")
        return Storage(dtype, size, partial(fetch, key, skipped))

    source.file.seek(0)
    unpickler = Unpickler(source, BUILDERS, persistent)
    _magic, version, _system, tree, keys = (
        unpickler.load(source.file, source.size) for _ in range(5)
    )
    if version != _LEGACY_VERSION:
        raise LoadError("it is damaged: it has an unknown version of torch's legacy layout")
    listed = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not listed or sorted(keys) != sorted(storages):
        raise LoadError("it is damaged: its list of storages does not match its tensors")
    position = source.file.tell()
    for key in keys:
        storage, what = storages[key], f"the storage {key!r:.40}"
        count = int.from_bytes(source.read(position, 8, what), "little")
        if count * storage.dtype.itemsize != storage.size:
            raise LoadError(f"it is damaged: {what} is not of the size that its tensors expect")
        starts[key] = position + 8
        source.check_range(starts[key], storage.size, what)
        position = starts[key] + storage.size
    return _resolve(tree, source)


def _storage_identity(identity: Any) -> tuple[str, DType, int]:
    """The key, dtype and bytes of a storage. The device that it was on does not matter."""
    tag, kind, key, _device, count = identity[:5]
    if tag != "storage" or not isinstance(key, str):
        raise LoadError("it is damaged: its pickle refers to something that is not a storage")
    if (dtype := STORAGE_DTYPES.get(kind.name.rpartition(".")[2])) is None:
        raise LoadError(f"it holds a {kind.name!r:.80}, which is not supported")
    return key, dtype, _count(count) * dtype.itemsize


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise LoadError("it is damaged: a storage has an impossible size")
    return value


def _resolve(tree: Any, source: Source) -> Any:
    """`tree` with modules as state dicts, and storages, dtypes and NumPy arrays made whole."""

    def resolve(node: Any) -> Any:
        if isinstance(node, Storage):
            return node.whole(source.limits)
        if not isinstance(node, Placeholder):
            return node
        if _module_members(node) is not None:
            return _tensors(node, source, _module_members)
        return DTYPES.get(node.name) or objects.resolve_numpy(node, source.limits)

    with parsing("the checkpoint"):
        return rebuild(tree, resolve, source.limits)


def _tensors(module: Any, source: Source, members: Callable[[Any], Any]) -> dict[str, Any]:
    found = leaves(module, source, members)
    return {name: leaf for name, leaf in found if isinstance(leaf, Stored | Placeholder)}


def _attributes(node: Any) -> Iterable[tuple[Any, Any]] | None:
    has_state = isinstance(node, Placeholder) and isinstance(node.state, dict)
    return node.state.items() if has_state else None


def _module_members(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a pickled `nn.Module` would put in its state dict. None for anything else."""
    groups = ("_parameters", "_buffers", "_modules")
    if _attributes(node) is None or not all(isinstance(node.state.get(g), dict) for g in groups):
        return None
    transient = node.state.get("_non_persistent_buffers_set", ())
    return [item for g in groups for item in node.state[g].items() if item[0] not in transient]
