"""The record of a run."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

from jnd._core.extras import pyplot


class History(dict[str, list[float]]):
    """Each score's value at each entry: "loss", the metrics or logs, and the same after "val_".

    An entry is an epoch, or `validate_every` steps. Training scores are means over those steps,
    taken while the model changed and with dropout on.

    Attributes:
        steps: The step at which each entry was made, in a run that counts steps. Else empty.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> _, history = jnd.training.fit(state, data, epochs=3, validation=data)
    >>> list(history), len(history["loss"])
    (['loss', 'accuracy', 'val_loss', 'val_accuracy'], 3)
    """

    steps: Sequence[int] = ()

    def record(self, scores: Mapping[str, float]) -> None:
        """Add an entry."""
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
        by_step = all(len(values) == len(self.steps) for values in self.values())
        for axis, name in zip(axes.flat, names, strict=True):
            for label, values in {
                "training": self[name],
                "validation": self.get(f"val_{name}"),
            }.items():
                if values:
                    at = self.steps if by_step else range(1, len(values) + 1)
                    axis.plot(at, values, marker=".", label=label)
            axis.set_title(name, parse_math=False)
            axis.set_xlabel("step" if by_step else "epoch")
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
