"""Where and how often a run is saved."""

import dataclasses
import os
from pathlib import Path
from typing import TypeVar

from jnd._core.errors import as_int
from jnd.training._state import donatable

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves its run. If the folder holds one, `fit` resumes it.

    Attributes:
        folder: A folder that no other run uses, and that every process can see.
        every: The number of steps between saves. By default there is one with each entry of the
            history. The end of the run is always saved, and so is a run that is interrupted.
        keep: How many of the newest to keep.
    """

    folder: str | os.PathLike[str]
    every: int | None = None
    keep: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"checkpoints must be a folder or a Checkpoints, got {self.folder!r}")
        if "://" in str(self.folder):
            raise ValueError(f"checkpoints need a folder, not a URL: mount {self.folder} as one")
        as_int("keep", self.keep, 1)
        if self.every is not None:
            as_int("every", self.every, 1)

    def restore(self, like: T) -> T:
        """The newest sound state in the folder, which is only read. `like` gives its structure."""
        from jnd.training._checkpoints.folder import newest

        found = newest(resolved_folder(self), donatable(like), {}, processes=1)
        if found is None:
            raise FileNotFoundError(f"there is no checkpoint in {self.folder}")
        state: T = found[0].state
        return state


def resolved_folder(options: Checkpoints) -> Path:
    """The folder's absolute path."""
    return Path(options.folder).expanduser().resolve()
