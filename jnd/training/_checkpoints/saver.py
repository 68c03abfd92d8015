"""The checkpoints of one call of `fit`, and telling its run from another."""

import contextlib
import warnings
import zlib
from typing import Any

import jax
import numpy as np

from jnd.training._checkpoints import folder, storage
from jnd.training._checkpoints.format import Checkpoint, Memories, crc, split_memories
from jnd.training._checkpoints.leaves import by_position, checksums
from jnd.training._checkpoints.options import Checkpoints
from jnd.training._data.batches import Arrays
from jnd.training._data.feed import Feed
from jnd.training._progress import Progress

# Of a larger array, evenly spaced rows of about this many bytes are checksummed.
_MOST_BYTES = 2**26
_WORDS = {
    "start": "seed or starting state",
    "data": "data",
    "program": "optimiser, loss or number of devices",
}


class Saver:
    """Holds a run's folder until `stack` closes. Only runs with equal `settings` resume each other.

    Runs that differ in their fingerprints do too, but the user is told. These are checksums of the
    starting state, the data and the compiled step, and None where there is no way to tell.
    """

    def __init__(
        self, options: Checkpoints, settings: dict[str, Any], stack: contextlib.ExitStack
    ) -> None:
        self.options, self._settings, self._stack = options, settings, stack
        self._folder = storage.resolved(options.folder)
        self._ours: dict[str, int | None] = dict.fromkeys(_WORDS)
        self._theirs: dict[str, int | None] | None = None
        stack.enter_context(storage.locked(self._folder))

    def resume(
        self, state: Any, progress: Progress, key: Any, feeds: list[Feed]
    ) -> tuple[Any, Progress, Memories]:
        """The run that the folder holds, or else the new one that is given."""
        self._ours["start"] = crc(checksums(by_position((state, key))))
        self._ours["data"] = _data_fingerprint(feeds)
        found = folder.newest(self._folder, state, self._settings, jax.process_count())
        self._writer = folder.Writer(self._folder, self.options.keep, found[2] if found else [])
        self._stack.callback(self._writer.close)
        self._saved: int | None = progress.step
        if found is None:
            return state, progress, {}
        (state, record, memories), step, _ = found
        resumed = Progress.from_record(record["progress"], record.get("step", step))
        self._saved, self._theirs = resumed.step, record.get("fingerprints", {})
        if progress.step != resumed.first_step:  # Only starting states can be compared.
            self._ours["start"] = None
        return state, resumed, memories

    def check_memories(self, memories: Memories) -> None:
        """Raise if a callback remembers something that cannot be saved."""
        split_memories(memories)

    def note_program(self, text: str | None) -> None:
        """Take the fingerprint of the compiled step, which holds the rates and the loss."""
        self._ours["program"] = None if text is None else zlib.crc32(text.encode())

    def warn_of_another_run(self, *, is_finished: bool) -> None:
        """Warn if the resumed run may not be the one that was asked for."""
        if self._theirs is None:
            return
        pairs = {name: {self._theirs.get(name), ours} for name, ours in self._ours.items()}
        differing = [name for name, pair in pairs.items() if len(pair) > 1 and None not in pair]
        # A run may go on at another rate, or on other devices.
        named = [_WORDS[name] for name in differing if is_finished or name != "program"]
        other = f"It had a different {', and different '.join(named)}. " if named else ""
        if is_finished and (named or any(None in pair for pair in pairs.values())):
            message = (
                f"fit: the run in {self.options.folder} is finished, so its result is returned and "
                f"nothing is trained. {other}To go on, ask for more epochs or steps; for a new "
                "run, give a new folder"
            )
        elif named:
            message = (
                f"fit: resuming the run in {self.options.folder}. {other}For a new run, give a new "
                "folder"
            )
        else:
            return
        warnings.warn(message, stacklevel=5)

    def save(self, state: Any, progress: Progress, memories: Memories) -> None:
        """Start to save the run, unless this step has been saved."""
        if progress.step == self._saved:
            return
        start = (self._theirs or self._ours).get("start")
        record = {
            "step": progress.step,
            "settings": self._settings,
            "progress": progress.to_record(),
            "fingerprints": self._ours | {"start": start},
        }
        self._writer.save(progress.step, Checkpoint(state, record, memories))
        self._saved = progress.step

    def wait(self) -> None:
        """Wait until all is on disk."""
        saved, self._saved = self._saved, None  # A save that fails may be tried again.
        self._writer.wait()
        self._saved = saved

    def describe(self) -> str:
        """Where a run that has failed would go on from."""
        return f"The same call of fit resumes from step {self._saved}, in {self.options.folder}"


def _data_fingerprint(feeds: list[Feed]) -> int | None:
    total = 0
    for data in (source.dataset for source in feeds):
        if not isinstance(data, Arrays):
            return None
        for x in data.leaves:
            rows = np.ascontiguousarray(x[:: 1 + x.nbytes // _MOST_BYTES])
            total = zlib.crc32(rows.view(np.uint8).data, total)
    return total
