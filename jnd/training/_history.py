"""The record of a run."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any


class History(dict[str, list[float]]):
    """Each score's value at each epoch: "loss", the metrics, and the same after "val_".

    Training scores are means over the epoch, taken while the model changed and with dropout on.
    """

    def record(self, scores: Mapping[str, float]) -> None:
        """Add an epoch."""
        for name, value in scores.items():
            self.setdefault(name, []).append(value)


class Means:
    """Running means of batch scores, each batch weighed by its number of samples."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self.samples = 0

    def add(self, scores: Mapping[str, Any], samples: int) -> None:
        """Count a batch. This waits for its scores."""
        self.samples += samples
        for name, value in scores.items():
            self.totals[name] += float(value) * samples

    def result(self) -> dict[str, float]:
        """The means so far, the loss first."""
        names = sorted(self.totals, key=lambda name: name != "loss")
        return {name: self.totals[name] / self.samples for name in names}
