"""How far a run has come."""

import copy
import dataclasses
from typing import Any

from jnd.training._data.feed import Start
from jnd.training._history import History
from jnd.training._steps.scores import Means


@dataclasses.dataclass
class Progress:
    """All that a run needs besides its state, counting only the steps whose scores have been read.

    Attributes:
        step: The number of the last step.
        first_step: What `step` was when the run began.
        epoch_step: What `step` was when the present epoch began.
        entry_step: What `step` was at the history's last entry.
        epoch: The number of whole epochs.
        batches: The number of batches of the present epoch.
        samples: The number of samples in them.
        owed: The last step's scores, while the callbacks and validation due after it have not run.
        history: The history.
        means: The scores since its last entry.
    """

    step: int
    first_step: int
    epoch_step: int
    entry_step: int
    epoch: int = 0
    batches: int = 0
    samples: int = 0
    owed: list[tuple[str, float]] | None = None
    history: History = dataclasses.field(default_factory=History)
    means: Means = dataclasses.field(default_factory=Means)

    @property
    def start(self) -> Start:
        """Where the data goes on from."""
        return Start(self.epoch, self.batches, self.samples)

    @property
    def owes_entry(self) -> bool:
        """Whether there have been steps since the history's last entry."""
        return self.step > self.entry_step

    def add_entry(self, scores: dict[str, float], *, by_step: bool) -> None:
        """Put scores in the history, and begin the next means."""
        self.history.record(scores)
        if by_step:
            self.history.steps = [*self.history.steps, self.step]
        self.entry_step, self.means = self.step, Means()

    def end_epoch(self) -> None:
        """Begin the next epoch."""
        self.epoch, self.batches, self.samples, self.epoch_step = self.epoch + 1, 0, 0, self.step

    def copy(self) -> "Progress":
        """A copy that later changes leave alone."""
        history = copy.copy(self.history)
        history.update({name: list(values) for name, values in history.items()})
        return dataclasses.replace(self, history=history, means=Means(self.means.sums()))

    def to_record(self) -> dict[str, Any]:
        """A copy for JSON. Scores are kept as pairs, so that they stay in order."""
        return self.start._asdict() | {
            "history": [[name, list(values)] for name, values in self.history.items()],
            "history_steps": list(self.history.steps),
            "totals": [[name, mean * self.samples] for name, mean in self.means.result().items()],
            "sums": self.means.sums(),
            "marks": [self.first_step, self.epoch_step, self.entry_step],
            "owed": self.owed,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], step: int) -> "Progress":
        """The inverse of `to_record`. A record may lack the fields that the first release did."""
        epoch, batches, samples = (record[name] for name in Start._fields)
        first, epoch_step, entry_step = record.get("marks", [0, step - batches, step - batches])
        sums = record.get("sums", [[name, 0, total, samples] for name, total in record["totals"]])
        history = History(record["history"])
        if record.get("history_steps"):
            history.steps = record["history_steps"]
        counts = step, first, epoch_step, entry_step, epoch, batches, samples
        return cls(*counts, record.get("owed"), history, Means(sums))
