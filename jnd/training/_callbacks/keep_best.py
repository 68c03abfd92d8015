"""Keeping the best model of a run, and of the runs that go on from it."""

import math
import os
import tempfile
from io import BytesIO
from pathlib import Path
from typing import Any, Protocol, cast

import jax
import numpy as np

from jnd import io
from jnd.io._base.leaf_names import is_key
from jnd.training._callbacks.monitors import Monitor
from jnd.training._callbacks.protocol import Run
from jnd.training._checkpoints.leaves import by_position, checksums, from_plain, plain
from jnd.training._locations import Location, located, set_aside, write_whole
from jnd.training._processes import local
from jnd.training._state import TrainState
from jnd.training._steps.schedule_free import model_to_score


class _Loop(Run, Protocol):
    """What `fit`'s own `Run` has besides."""

    @property
    def first_step(self) -> int: ...

    def validated(self, model: Any) -> dict[str, float] | None: ...


class KeepBest(Monitor):
    """Keep the model that had the best score: in this callback, in checkpoints, and in a file.

    When a trained state is trained on, the best so far stays until it is beaten, whether this
    callback or the file holds it. It is scored again on the new validation data. A new run starts
    afresh, and keeps another run's file as `best.1.safetensors` for `best.safetensors`.

    Args:
        monitor: The score's name in the history.
        path: A file or a `gs://` URL, to which `io.save` writes each new best model.
        mode: "min" or "max". It may be left out for a loss, an accuracy and the like.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> best = jnd.training.KeepBest("val_loss")
    >>> _ = jnd.training.fit(state, data, epochs=3, validation=data, callbacks=[best])
    >>> best.step, best.model.weight.shape
    (3, (2, 2))
    """

    # What the last run left: its memory, and for a state that counts no steps, its checksums.
    _last_memory: dict[str, Any] | None = None
    _last_checksums: dict[str, int] | None = None

    def __init__(
        self,
        monitor: str = "val_loss",
        path: str | os.PathLike[str] | None = None,
        *,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.path: Location = None if path is None else located(path)

    @property
    def score(self) -> float | None:
        """The best score so far, or None before there is one."""
        return self.memory.get("score")

    @property
    def step(self) -> int | None:
        """The step at which the score was best. For a model from the file, the run's first."""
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
        model = local(model_to_score(state := run.state))
        leaves, self._structure = jax.tree.flatten(model)
        self._keys = [x if is_key(x) else None for x in leaves]
        self._writes = self.path is not None and jax.process_index() == 0
        stored = self._stored(model) if self._writes else None
        if self.score is None:
            self._take_over(cast(_Loop, run), state, model, stored)
        if not self._writes:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._owns_file = stored is not None and self._is_best(stored)
        if self.score is None:
            self._try_to_save(model)
        elif not self._owns_file:
            self._save(self.model)

    def on_scores(self, run: Run) -> None:
        self._check_name(run)
        score, best = run.scores[self.monitor], self.score
        if self._last_checksums is not None:
            self._last_checksums = checksums(by_position(run.state))
        if self._sign * score < (math.inf if best is None else self._sign * best):
            self._remember(model := local(model_to_score(run.state)), score, run.step)
            if self._writes:
                self._save(model)

    def on_end(self, run: Run) -> None:
        self._last_memory = self.memory

    def _take_over(self, run: _Loop, state: Any, model: Any, stored: Any) -> None:
        """Start from the best model so far, if this run goes on from the one that found it."""
        last = self._last_memory or {}
        if isinstance(state, TrainState):
            goes_on = run.first_step >= last.get("step", 1)
        else:  # Such a state does not count its steps, so it is known by its arrays.
            before, self._last_checksums = self._last_checksums, checksums(by_position(state))
            goes_on = before == self._last_checksums
        if not goes_on:
            return
        if _types(last) == _types(_arrays(model)):
            self.memory = dict(last)
            best, step, score = self.model, last["step"], last["score"]
        elif stored is not None and jax.process_count() == 1:
            best, step, score = stored, run.first_step, math.nan
        else:
            return
        if self.monitor.startswith("val_"):
            score = (run.validated(best) or {}).get(self.monitor, score)
        self.memory = {}
        if not math.isnan(score):
            self._remember(best, score, step)

    def _remember(self, model: Any, score: float, step: int) -> None:
        self.memory = {"score": score, "step": step} | _arrays(model)

    def _is_best(self, model: Any) -> bool:
        pairs = ((x, self.memory.get(name)) for name, x in _arrays(model).items())
        return all(kept is not None and x.tobytes() == kept.tobytes() for x, kept in pairs)

    def _stored(self, like: Any) -> Any:
        """The model in the file, or None if there is none of this kind."""
        path = self.path
        try:
            return io.load(
                path if isinstance(path, Path) else BytesIO(path.read_bytes()), like=like
            )
        except (FileNotFoundError, io.LoadError):
            return None

    def _save(self, model: Any) -> None:
        path = self.path
        if not self._owns_file and path.exists():
            set_aside(path)
        self._owns_file = True
        if isinstance(path, Path):
            io.save(path, model)
        else:
            io.save(file := BytesIO(), model, format=path.suffix)
            write_whole(path, file.getvalue())

    def _try_to_save(self, model: Any) -> None:
        """Fail before any training if the name or the folder is bad."""
        path = self.path
        if isinstance(path, Path):
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".trial-") as folder:
                io.save(Path(folder, path.name), model)
        else:
            io.save(BytesIO(), model, format=path.suffix)


def _arrays(model: Any) -> dict[str, Any]:
    on_host = jax.device_get(list(map(plain, jax.tree.leaves(model))))
    return {str(i): x for i, x in enumerate(on_host)}


def _types(memory: dict[str, Any]) -> dict[str, Any]:
    return {name: (x.shape, x.dtype) for name, x in memory.items() if isinstance(x, np.ndarray)}
