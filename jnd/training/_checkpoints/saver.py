"""The checkpoints of one call of `fit`."""

import contextlib
import warnings
from typing import Any

import jax

from jnd.training._checkpoints import folder, storage
from jnd.training._checkpoints.format import Checkpoint, Memories, split_memories
from jnd.training._checkpoints.identity import FirstBatches, Identity, Trace
from jnd.training._checkpoints.options import Checkpoints
from jnd.training._data.feed import Feed
from jnd.training._progress import Progress


class Saver:
    """Holds a run's folder until `stack` closes. Call `resume`, then `begin`, and then `save`.

    Attributes:
        identity: The fingerprints of the run, once it has been resumed.
    """

    identity: Identity

    def __init__(
        self, options: Checkpoints, settings: dict[str, Any], stack: contextlib.ExitStack
    ) -> None:
        self.options, self._settings, self._stack = options, settings, stack
        self._folder = storage.resolved(options.folder)
        stack.enter_context(storage.locked(self._folder))

    def resume(
        self, state: Any, progress: Progress, key: Any, feeds: list[Feed]
    ) -> tuple[Any, Progress, Memories]:
        """The run that the folder holds, or else the new one that is given."""
        found = folder.newest(self._folder, state, self._settings, jax.process_count())
        self.identity = Identity(state, key, feeds, found.checkpoint.record if found else {})
        self._source, self._damaged = found and found.path, found.damaged if found else {}
        memories: Memories = {}
        if found is not None:
            state, record, memories = found.checkpoint
            progress = Progress.from_record(record["progress"], record.get("step", found.step))
        self._saved: int | None = progress.step
        return state, progress, memories

    def begin(
        self, state: Any, progress: Progress, first_batches: FirstBatches, trace: Trace
    ) -> None:
        """Raise if the folder holds another run. Nothing in it has been changed so far."""
        if self._source is not None:
            differences = self.identity.differences(state, progress, first_batches, trace)
            if differences and self.options.strict:
                raise ValueError(
                    f"fit: the checkpoints in {self.options.folder} are of a run with "
                    f"{', and '.join(differences)}. Give each run a folder of its own. To go on "
                    "with that run in spite of the change, pass "
                    "checkpoints=training.Checkpoints(folder, strict=False)"
                )
        for path, cause in self._damaged.items():
            message = f"the checkpoint {path} is damaged ({cause}); falling back to {self._source}"
            warnings.warn(message, stacklevel=5)
        self._writer = folder.Writer(self._folder, self.options.keep, list(self._damaged))
        self._stack.callback(self._writer.close)

    def check_memories(self, memories: Memories) -> None:
        """Raise if a callback remembers something that cannot be saved."""
        split_memories(memories)

    def check_finished(self) -> None:
        """For a call that has nothing left to train, raise or warn if training may be expected."""
        if self._source is None or not self.options.strict:
            return
        finished = f"fit: the run in {self.options.folder} is finished"
        advice = "Ask for more epochs or steps, which count from its start, or give a new folder"
        if self.identity.is_later_state:
            raise ValueError(f"{finished}, so this state would not be trained on. {advice}")
        if not self.identity.is_certain:
            message = f"{finished}, so its result is returned and nothing is trained. {advice}"
            warnings.warn(message, stacklevel=5)

    def expect_mended_data(self) -> None:
        """Have the next save let the data change, but for the batches that were trained on."""
        self.identity.allow_mended_data()
        self._saved = None

    def save(self, state: Any, progress: Progress, memories: Memories) -> None:
        """Start to save the run, unless this step has been saved."""
        if progress.step == self._saved:
            return
        record = {
            "step": progress.step,
            "settings": self._settings,
            "progress": progress.to_record(),
            "identity": self.identity.to_record(progress),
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
