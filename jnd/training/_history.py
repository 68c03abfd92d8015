"""The record of a run."""

from collections import defaultdict
from collections.abc import Mapping
from io import BytesIO
from typing import Any

from jnd._core.extras import pyplot


class History(dict[str, list[float]]):
    """Each score's value at each epoch: "loss", the metrics, and the same after "val_".

    Training scores are means over the epoch, taken while the model changed and with dropout on.
    """

    def record(self, scores: Mapping[str, float]) -> None:
        """Add an epoch."""
        for name, value in scores.items():
            self.setdefault(name, []).append(value)

    def plot(self) -> Any:
        """A Matplotlib figure with a panel for each score. A notebook shows it by itself."""
        plt = pyplot()
        names = [name for name in self if name.removeprefix("val_") not in self.keys() - {name}]
        if not names:
            raise ValueError("History.plot: no epoch has been recorded")
        figure, axes = plt.subplots(
            1, len(names), figsize=(4.2 * len(names), 3), squeeze=False, layout="constrained"
        )
        for axis, name in zip(axes.flat, names, strict=True):
            for label, values in {
                "training": self[name],
                "validation": self.get(f"val_{name}"),
            }.items():
                if values:
                    axis.plot(range(1, len(values) + 1), values, marker=".", label=label)
            axis.set_title(name, parse_math=False)
            axis.set_xlabel("epoch")
            axis.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axis.legend()
        if "inline" in plt.get_backend():
            plt.close(figure)  # Or a notebook would show it twice.
        return figure

    def _repr_png_(self) -> bytes | None:
        try:
            figure = self.plot()
        except (ImportError, ValueError):
            return None  # The notebook prints the numbers instead.
        picture = BytesIO()
        figure.savefig(picture, format="png")
        pyplot().close(figure)
        return picture.getvalue()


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
