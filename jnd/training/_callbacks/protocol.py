"""What a callback is, and what it sees of a run."""

from collections.abc import Callable
from typing import Any, Protocol

from jnd._core.errors import as_int
from jnd.training._history import History


class Run(Protocol):
    """A run of `fit`, as its callbacks see it.

    Attributes:
        state: A copy of the state reached, which may be kept. Assign to it to go on from another.
        step: The number of steps taken, including those that a `TrainState` came with.
        scores: In `on_step` those of the last step, and in `on_scores` the history's new entry.
        names: The names of all the scores. With `step=`, it is empty before the first step.

    >>> class StopAtFive(jnd.training.Callback):
    ...     def on_step(self, run: jnd.training.Run):
    ...         if run.step == 5:
    ...             run.stop()
    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> int(jnd.training.fit(state, data, steps=100, callbacks=[StopAtFive()])[0].step)
    5
    """

    state: Any
    step: int
    scores: dict[str, float]
    names: list[str]

    @property
    def epoch(self) -> int:
        """The epoch of the last step, counted from 1."""

    @property
    def history(self) -> History:
        """The history so far."""

    def stop(self) -> None:
        """End the run after the present step."""


class Callback:
    """Code that `fit` calls between steps. Override any of the four methods.

    Attributes:
        every: The number of steps between calls of `on_step`, each of which waits for the devices.
            None for no calls.
        memory: A dict that is saved with the run, of JSON values and arrays. `fit` sets it before
            `on_start`: empty in a new run, and as it was saved in a resumed one.

    >>> class CountEntries(jnd.training.Callback):
    ...     def on_scores(self, run):
    ...         self.memory["entries"] = self.memory.get("entries", 0) + 1
    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> _ = jnd.training.fit(state, data, epochs=3, callbacks=[counter := CountEntries()])
    >>> counter.memory
    {'entries': 3}
    """

    every: int | None = 1
    memory: dict[str, Any]

    def on_start(self, run: Run) -> None:
        """Called before the first step, of a resumed run too."""

    def on_step(self, run: Run) -> None:
        """Called after each step whose number is a multiple of `every`."""

    def on_scores(self, run: Run) -> None:
        """Called when the history gains an entry: after an epoch, or `validate_every` steps."""

    def on_end(self, run: Run) -> None:
        """Called last, however the run ends."""


class Every(Callback):
    """Call a function with the state, at a fixed interval of steps.

    Args:
        steps: The number of steps between calls.
        f: Called as `f(state)`. The state is a copy, which it may keep.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> report = jnd.training.Every(2, lambda state: print(state.step))
    >>> _ = jnd.training.fit(state, data, steps=5, callbacks=[report], progress=False)
    2
    4
    """

    def __init__(self, steps: int, f: Callable[[Any], object]) -> None:
        if not callable(f):
            raise TypeError(f"Every: f must be a function of the state, got {f!r}")
        self.every, self._f = as_int("steps", steps, 1), f

    def on_step(self, run: Run) -> None:
        self._f(run.state)
