"""Callbacks that watch one score: early stopping, and keeping the best model."""

import math
import os
from pathlib import Path
from typing import Any

import jax

from jnd import io
from jnd._core.errors import as_int, check_choice
from jnd.io._base.leaf_names import is_key
from jnd.training._callbacks.protocol import Callback, Run
from jnd.training._checkpoints.leaves import from_plain, plain
from jnd.training._processes import local
from jnd.training._state import model_of

_DIRECTIONS = {
    **dict.fromkeys(["loss", "error", "mse", "mae", "l1", "perplexity"], "min"),
    **dict.fromkeys(["accuracy", "acc", "auc", "f1", "iou"], "max"),
}


class _Monitor(Callback):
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


class EarlyStopping(_Monitor):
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


class KeepBest(_Monitor):
    """Keep the model that had the best score: in this callback, in checkpoints, and in a file.

    Args:
        monitor: The score's name in the history.
        path: A file to which `io.save` writes each new best model.
        mode: "min" or "max". It may be left out for a loss, an accuracy and the like.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> best = jnd.training.KeepBest("val_loss")
    >>> _ = jnd.training.fit(state, data, epochs=3, validation=data, callbacks=[best])
    >>> best.step, best.model.weight.shape
    (3, (2, 2))
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        path: str | os.PathLike[str] | None = None,
        *,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.path = None if path is None else Path(path).expanduser()

    @property
    def score(self) -> float | None:
        """The best score so far, or None before there is one."""
        return self.memory.get("score")

    @property
    def step(self) -> int | None:
        """The step at which the score was best."""
        return self.memory.get("step")

    @property
    def model(self) -> Any:
        """The state's `model` at that step, or the whole of a state that has none."""
        if self.score is None:
            raise ValueError(f"KeepBest: no run has had a score {self.monitor!r} yet")
        kept = [jax.device_put(self.memory[str(i)]) for i in range(len(self._keys))]
        return jax.tree.unflatten(self._structure, map(from_plain, kept, self._keys))

    def on_start(self, run: Run) -> None:
        self._check_name(run)
        model = local(model_of(run.state))
        leaves, self._structure = jax.tree.flatten(model)
        self._keys = [x if is_key(x) else None for x in leaves]
        if self.path is not None and jax.process_index() == 0:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.score is not None:  # A resumed run: the file may be newer than the checkpoint.
                io.save(self.path, self.model)
                return
            # Save a trial file, so that a bad name or folder fails before any training.
            io.save(trial := self.path.with_name(f".trial-{os.getpid()}-{self.path.name}"), model)
            trial.unlink()

    def on_scores(self, run: Run) -> None:
        self._check_name(run)
        score = run.scores[self.monitor]
        if not self._sign * score < (math.inf if self.score is None else self._sign * self.score):
            return
        model = local(model_of(run.state))
        on_host = jax.device_get(list(map(plain, jax.tree.leaves(model))))
        self.memory = {"score": score, "step": run.step} | {
            str(i): x for i, x in enumerate(on_host)
        }
        if self.path is not None and jax.process_index() == 0:
            io.save(self.path, model)
