"""A folder of checkpoints, which may hold the user's files too. Importing this is slow (Orbax)."""

import contextlib
import itertools
import logging
import re
import shutil
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp

from jnd.training._checkpoints import format
from jnd.training._checkpoints.format import Checkpoint, MismatchError
from jnd.training._processes import from_each

# A step's number, with a suffix if the user has something of that name.
_NAME = re.compile(r"([0-9]+)(?:_[0-9]+)?")
_UNFINISHED = ".orbax-checkpoint-tmp"
_ENTRIES = {"state", "run", "callbacks", "_CHECKPOINT_METADATA", "commit_success.txt"}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The system frees the lock of a killed run."""
    folder.mkdir(parents=True, exist_ok=True)
    lock, is_taken = filelock.FileLock(path := folder / ".jnd.lock"), False
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            try:
                stack.enter_context(lock.acquire(blocking=False))
                stack.callback(_unlink, path)
            except filelock.Timeout:
                is_taken = True
        if from_each(np.bool_(is_taken), jax.process_count()).any():
            raise ValueError(
                f"another run is saving its checkpoints in {folder}. Stop it, or give this run a "
                "folder of its own"
            )
        yield


def newest(
    folder: Path, like: Any, settings: dict[str, Any], processes: int
) -> tuple[Checkpoint, int, list[Path]] | None:
    """The newest sound checkpoint, its step, and the damaged ones after it."""
    found = _checkpoints(folder)
    if len(set(from_each(np.int32(found[0][0] if found else -1), processes))) > 1:
        raise ValueError(f"the processes see different checkpoints in {folder}: it must be shared")
    damaged: dict[Path, str] = {}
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
            for bad, why in damaged.items():
                message = f"the checkpoint {bad} is damaged ({why}); falling back to {path}"
                warnings.warn(message, stacklevel=2)
            return checkpoint, step, list(damaged)
    if damaged:
        causes = "; ".join(f"{path.name}: {why}" for path, why in damaged.items())
        raise ValueError(
            f"every checkpoint in {folder} is damaged, or is not jnd's ({causes}). "
            "To start again, give the run a new folder"
        )
    return None


class Writer:
    """Saves in the background. Once a save is complete, it deletes all but the last `keep`."""

    def __init__(self, folder: Path, keep: int, damaged: list[Path]) -> None:
        self._folder, self._keep = folder, keep
        if jax.process_index() == 0:
            for path in damaged:
                _set_aside(path)
            for path in folder.glob(f"*{_UNFINISHED}"):
                if _NAME.fullmatch(path.stem) and _holds_only_ours(path):
                    shutil.rmtree(path)
        from_each(np.True_, jax.process_count())  # Nobody lists the folder before that is done.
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

    def _finish(self, saved: Path) -> None:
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
                    shutil.rmtree(path.rename(path.with_name(path.name + _UNFINISHED)))


def _checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """What looks like a checkpoint of jnd's, sound or not, with its step. The newest is first."""
    named = ((_NAME.fullmatch(path.name), path) for path in folder.glob("*"))
    found = [(int(name[1]), path) for name, path in named if name and _has_our_layout(path)]
    return sorted(found, reverse=True)


def _has_our_layout(path: Path) -> bool:
    index = path / "_CHECKPOINT_METADATA"
    return (path / "run" / "metadata").is_file() or (
        index.is_file() and b'"run"' in index.read_bytes()
    )


def _holds_only_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir():
        return False
    return {entry.name.removesuffix(_UNFINISHED) for entry in path.iterdir()} <= _ENTRIES


def _set_aside(path: Path) -> None:
    """Rename a damaged checkpoint. It is kept, in case the fault was in the reading."""
    path.rename(_unused(path.parent, (f"damaged-{path.name}-{n}" for n in itertools.count(1))))


def _unused(folder: Path, names: Iterator[str]) -> Path:
    return next(folder / name for name in names if not (folder / name).exists())


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot delete an open file.
        path.unlink()
