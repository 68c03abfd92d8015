"""Watching one score, and stopping early by it."""

import math

from jnd._core.errors import as_int, check_choice
from jnd.training._callbacks.protocol import Callback, Run

_DIRECTIONS = {
    **dict.fromkeys(["loss", "error", "mse", "mae", "l1", "perplexity"], "min"),
    **dict.fromkeys(["accuracy", "acc", "auc", "f1", "iou"], "max"),
}


class Monitor(Callback):
    """A callback that watches one score."""

    def __init__(self, monitor: str, mode: str | None) -> None:
        mode = mode or _DIRECTIONS.get(monitor.rpartition("_")[2])
        if mode is None:
            raise ValueError(
                f'{type(self).__name__}: say whether {monitor!r} is to fall or to rise: mode="min" '
                'or mode="max"'
            )
        check_choice("mode", mode, ("min", "max"))
        self.monitor, self._sign = monitor, 1 if mode == "min" else -1
        self.memory = {}

    def _check_name(self, run: Run) -> None:
        if run.names and self.monitor not in run.names:
            hint = ". It needs validation=" * (f"val_{run.names[0]}" not in run.names)
            raise ValueError(
                f"{type(self).__name__}: the run has no score {self.monitor!r}, only "
                f"{', '.join(run.names)}{hint if self.monitor.startswith('val_') else ''}"
            )


class EarlyStopping(Monitor):
    """Stop the run once a score has ceased to improve. `KeepBest` keeps the model from before.

    Args:
        monitor: The score's name in the history.
        patience: Stop after this many entries in a row without improvement.
        min_delta: By how much an entry must beat the best so far to be an improvement.
        mode: "min" or "max". It may be left out for a loss, an accuracy and the like.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> stop = jnd.training.EarlyStopping("val_accuracy", patience=3)
    >>> _, history = jnd.training.fit(state, data, epochs=100, validation=data, callbacks=[stop])
    >>> history["val_accuracy"][-4:], len(history["loss"]) < 10
    ([1.0, 1.0, 1.0, 1.0], True)
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        if not min_delta >= 0:
            raise ValueError(f"min_delta cannot be negative, got min_delta={min_delta}")
        self.patience, self.min_delta = as_int("patience", patience, 0), min_delta

    def on_start(self, run: Run) -> None:
        # Check the restored history at once, so that a run that stopped early stays stopped.
        self.on_scores(run)

    def on_scores(self, run: Run) -> None:
        self._check_name(run)
        best, waited = math.inf, 0
        for score in run.history.get(self.monitor, ()):
            improved = self._sign * score < best - self.min_delta
            best, waited = (self._sign * score, 0) if improved else (best, waited + 1)
        if waited >= max(self.patience, 1):
            run.stop()
