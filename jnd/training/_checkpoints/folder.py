"""A folder of checkpoints, which may hold the user's files too. Importing this is slow (Orbax)."""

import itertools
import logging
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from jnd.training._checkpoints import format, storage
from jnd.training._checkpoints.format import Checkpoint, MismatchError
from jnd.training._checkpoints.storage import COMMITTED, INDEX, UNFINISHED, Folder
from jnd.training._processes import from_each

# A step's number, with a suffix if the user has something of that name.
_NAME = re.compile(r"([0-9]+)(?:_[0-9]+)?")
_ENTRIES = {"state", "run", "callbacks", INDEX, COMMITTED}


class Found(NamedTuple):
    """A sound checkpoint, and what is wrong with each one after it."""

    checkpoint: Checkpoint
    step: int
    path: Folder
    damaged: dict[Folder, str]


def newest(folder: Folder, like: Any, settings: dict[str, Any], processes: int) -> Found | None:
    """The newest sound checkpoint."""
    found = _checkpoints(folder)
    if len(set(from_each(np.int32(found[0][0] if found else -1), processes))) > 1:
        raise ValueError(f"the processes see different checkpoints in {folder}: it must be shared")
    damaged: dict[Folder, str] = {}
    for step, path in found:
        cause = ""
        try:
            record = format.read_record(path)
            format.check_same_run(path, record, like, settings)
            arrays = format.read_arrays(path, record, like)
        except MismatchError as error:
            raise ValueError(str(error)) from None
        except Exception as error:  # Orbax, TensorStore and json each have errors of their own.
            cause = f"{type(error).__name__}: {error!s:.200}"
        if from_each(np.bool_(cause), processes).any():
            damaged[path] = cause or "another process could not read it"
        elif (checkpoint := format.verified(record, *arrays, like)) is None:
            damaged[path] = "its arrays do not match their checksums"
        else:
            return Found(checkpoint, step, path, damaged)
    if damaged:
        causes = "; ".join(f"{path.name}: {why}" for path, why in damaged.items())
        raise ValueError(
            f"every checkpoint in {folder} is damaged, or is not jnd's ({causes}). "
            "To start again, give the run a new folder"
        )
    return None


class Writer:
    """Saves in the background. Once a save is complete, it deletes all but the last `keep`."""

    def __init__(self, folder: Folder, keep: int, damaged: list[Folder]) -> None:
        self._folder, self._keep = folder, keep
        if jax.process_index() == 0:
            for path in damaged:
                _set_aside(path)
            for path in _entries(folder):
                if _is_unfinished(path) and _holds_only_ours(path):
                    storage.delete(path)
        from_each(np.True_, jax.process_count())  # The other processes wait for the clean-up.
        # Orbax finds the files of its packed format by a glob that includes the folder's own name.
        self._is_packed = "[" not in str(folder)
        logging.getLogger("absl").addFilter(self._is_worth_logging)
        arrays = ocp.StandardCheckpointHandler(use_ocdbt=self._is_packed)
        handlers = {"state": arrays, "callbacks": arrays, "run": ocp.JsonCheckpointHandler()}
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(**handlers))
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jnd-checkpoints")
        self._under_way: Future[None] | None = None

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Start a save. On return the arrays have been copied, and the next step may reuse them."""
        self.wait()
        names = itertools.chain([str(step)], (f"{step}_{n}" for n in itertools.count(1)))
        path = _unused(self._folder, names)
        self._orbax.save(path, args=format.items(checkpoint))
        self._under_way = self._thread.submit(self._finish, path)

    def wait(self) -> None:
        """Wait for the last save, and raise its error if it failed."""
        under_way, self._under_way = self._under_way, None
        if under_way is not None:
            under_way.result()

    def close(self) -> None:
        """Let go of the threads."""
        self._thread.shutdown()
        self._orbax.close()
        logging.getLogger("absl").removeFilter(self._is_worth_logging)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Orbax warns of every save that is not in its packed format."""
        return self._is_packed or "Skipping merge of OCDBT" not in str(record.msg)

    def _finish(self, saved: Folder) -> None:
        self._orbax.wait_until_finished()
        if jax.process_index() > 0:
            return
        ours, kept = format.read_record(saved), 0
        for step, path in _checkpoints(self._folder):
            try:
                record = format.read_record(path)
            except (OSError, ValueError, LookupError, TypeError):
                _set_aside(path)
                continue
            # A copy under another number, or a folder to which the user has added, is the user's.
            same_run = all(record[part] == ours[part] for part in ("model", "settings"))
            if same_run and record.get("step", step) == step and _holds_only_ours(path):
                kept += 1
                if kept > self._keep:
                    storage.delete(path)


def _checkpoints(folder: Folder) -> list[tuple[int, Folder]]:
    """What looks like a checkpoint of jnd's, sound or not, with its step. The newest is first."""
    named = ((_NAME.fullmatch(path.name), path) for path in _entries(folder))
    found = [(int(name[1]), path) for name, path in named if name and _has_our_layout(path)]
    return sorted((each for each in found if not storage.was_cut_off(each[1])), reverse=True)


def _entries(folder: Folder) -> list[Folder]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _has_our_layout(path: Folder) -> bool:
    return storage.is_file(path / "run" / "metadata") or (
        storage.is_file(path / INDEX) and b'"run"' in (path / INDEX).read_bytes()
    )


def _is_unfinished(path: Folder) -> bool:
    if path.suffix == UNFINISHED:
        return bool(_NAME.fullmatch(path.stem))
    return bool(_NAME.fullmatch(path.name)) and _has_our_layout(path) and storage.was_cut_off(path)


def _holds_only_ours(path: Folder) -> bool:
    if storage.is_link(path) or not path.is_dir():
        return False
    return {entry.name.removesuffix(UNFINISHED) for entry in path.iterdir()} <= _ENTRIES


def _set_aside(path: Folder) -> None:
    """Rename a damaged checkpoint. It is kept, in case the fault was in the reading."""
    path.rename(_unused(path.parent, (f"damaged-{path.name}-{n}" for n in itertools.count(1))))


def _unused(folder: Folder, names: Iterator[str]) -> Folder:
    return next(folder / name for name in names if not (folder / name).exists())
