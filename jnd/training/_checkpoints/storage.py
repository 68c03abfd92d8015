"""What differs between a folder on a disk and one in a bucket, where nothing is atomic."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import filelock
import jax
import numpy as np

from jnd.training._locations import Location, located
from jnd.training._processes import from_each

Folder: TypeAlias = Location
# Orbax writes to a disk under this suffix, and then renames.
UNFINISHED = ".orbax-checkpoint-tmp"
INDEX, COMMITTED = "_CHECKPOINT_METADATA", "commit_success.txt"


def resolved(folder: str | os.PathLike[str]) -> Folder:
    """The folder's absolute path."""
    path = located(folder)
    return path.resolve() if isinstance(path, Path) else path


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The system frees the lock of a killed run."""
    folder.mkdir(parents=True, exist_ok=True)
    if not isinstance(folder, Path):  # A bucket has no lock that a killed run would free.
        yield
        return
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


def is_file(path: Folder) -> bool:
    """`Path.is_file`, which a bucket's paths lack."""
    return bool(path.exists() and not path.is_dir())


def is_link(path: Folder) -> bool:
    """`Path.is_symlink`, likewise."""
    return isinstance(path, Path) and path.is_symlink()


def was_cut_off(checkpoint: Folder) -> bool:
    """Whether its save never ended. In a bucket, Orbax writes in place and then marks the end."""
    if isinstance(checkpoint, Path) or (checkpoint / COMMITTED).exists():
        return False
    try:  # A checkpoint copied from a disk may lack the mark, but its index has a commit time.
        return json.loads((checkpoint / INDEX).read_bytes())["commit_timestamp_nsecs"] is None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return False


def delete(checkpoint: Folder) -> None:
    """Delete it. On a disk, what a kill leaves of it is not taken for a checkpoint."""
    if not isinstance(checkpoint, Path):
        checkpoint.rmtree()
    elif checkpoint.suffix == UNFINISHED:
        shutil.rmtree(checkpoint)
    else:
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(checkpoint.name + UNFINISHED)))


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot delete an open file.
        path.unlink()
