"""Saving a run as it goes, and taking it up again."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax

from jnd._core.errors import as_int
from jnd.training._feed import Start
from jnd.training._history import History, Means
from jnd.training._layout import Layout
from jnd.training._state import TrainState, donatable


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves its run. If the folder holds one, `fit` resumes it.

    Attributes:
        folder: A folder for this run alone, which every process can see.
        every: The number of steps between saves. By default there is one after each epoch. The end
            of the run is always saved.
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

    def restore(self, like: TrainState) -> TrainState:
        """The newest sound state in the folder, which is only read. `like` gives its structure."""
        from jnd.training import _store

        found = _store.newest(_path(self), donatable(like), {}, processes=1)
        if found is None:
            raise FileNotFoundError(f"there is no checkpoint in {self.folder}")
        return found[0]


@dataclasses.dataclass
class Progress:
    """How far a run has come: its whole epochs, and the batches and scores of the one under way."""

    epoch: int = 0
    batches: int = 0
    history: History = dataclasses.field(default_factory=History)
    means: Means = dataclasses.field(default_factory=Means)

    @property
    def start(self) -> Start:
        """Where the data goes on from."""
        return Start(self.epoch, self.batches, self.means.samples)

    def end_epoch(self, scores: dict[str, float]) -> None:
        """Record an epoch's scores, and begin the next."""
        self.history.record(scores)
        self.epoch, self.batches, self.means = self.epoch + 1, 0, Means()

    def to_record(self) -> dict[str, Any]:
        """A copy for JSON. Scores are kept as pairs, so that they stay in order."""
        history = [[name, list(values)] for name, values in self.history.items()]
        totals = [list(pair) for pair in self.means.totals.items()]
        return self.start._asdict() | {"history": history, "totals": totals}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Progress":
        """The inverse of `to_record`."""
        progress = cls(record["epoch"], record["batches"], History(record["history"]))
        progress.means.totals.update(record["totals"])
        progress.means.samples = record["samples"]
        return progress


class Saver:
    """The checkpoints of one call of `fit`. Only runs with equal `settings` resume each other."""

    def __init__(self, options: Checkpoints, settings: dict[str, Any], layout: Layout) -> None:
        if layout.processes != jax.process_count():
            raise ValueError("with several processes, checkpoints need a mesh that spans them all")
        self._options, self._settings = options, settings

    def resume(self, state: TrainState) -> tuple[TrainState, Progress]:
        """Open the folder, and give the run that it holds, or else the start of a new one."""
        from jnd.training import _store

        folder = _path(self._options)
        found = _store.newest(folder, state, self._settings, jax.process_count())
        state, record, damaged = found or (state, None, [])
        self._writer = _store.Writer(folder, self._options.keep, damaged)
        self._saved = int(state.step)
        return state, Progress.from_record(record["progress"]) if record else Progress()

    def is_due(self, step: int, *, ends_epoch: bool = False) -> bool:
        """Whether the state after this step should be saved."""
        every = self._options.every
        return step != self._saved and (ends_epoch if every is None else step % every == 0)

    def save(self, step: int, state: TrainState, progress: Progress) -> None:
        """Start to save the state after this step."""
        record = {"settings": self._settings, "progress": progress.to_record()}
        self._writer.save(step, state, record)
        self._saved = step

    def close(self) -> None:
        """Wait until all is on disk."""
        self._writer.close()


def _path(options: Checkpoints) -> Path:
    return Path(options.folder).expanduser().resolve()
