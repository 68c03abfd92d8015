"""The callbacks of one run."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jnd._core.errors import as_int
from jnd.training._callbacks.protocol import Callback, Every, Run


class Hooks:
    """Calls the callbacks in their order, and keeps their memories under stable names.

    Attributes:
        periods: The numbers of steps after which `on_step` is due.
        runs_users_code: Whether any callback is not simply one of jnd's.
    """

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._named: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in [callbacks] if isinstance(callbacks, Callback) else callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(
                    f"each callback must be a training.Callback, got {callback!r}. To call a "
                    "function with the state, pass training.Every(steps, function)"
                )
            seen[name := type(callback).__name__] += 1
            self._named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self._stepping = [
            (as_int("every", callback.every, 1), callback)
            for callback in self._named.values()
            if callback.every is not None and type(callback).on_step is not Callback.on_step
        ]
        self.periods = [every for every, _ in self._stepping]
        self.runs_users_code = any(
            isinstance(each, Every) or not type(each).__module__.startswith("jnd.")
            for each in self._named.values()
        )

    def __bool__(self) -> bool:
        return bool(self._named)

    def memories(self) -> dict[str, dict[str, Any]]:
        """A copy of what each callback remembers. Arrays are shared."""
        return {
            name: {k: v if hasattr(v, "dtype") else copy.deepcopy(v) for k, v in c.memory.items()}
            for name, c in self._named.items()
        }

    def remember(self, memories: dict[str, dict[str, Any]]) -> None:
        """Give each callback its memory, or an empty one."""
        for name, callback in self._named.items():
            callback.memory = memories.get(name, {})

    def start(self, run: Run, stack: contextlib.ExitStack) -> None:
        """Call `on_start`, and have `stack` call `on_end` of those that have started."""
        for callback in self._named.values():
            callback.on_start(run)
            stack.callback(callback.on_end, run)

    def step(self, run: Run) -> None:
        """Call `on_step` where it is due."""
        for every, callback in self._stepping:
            if run.step % every == 0:
                callback.on_step(run)

    def scores(self, run: Run) -> None:
        """Call `on_scores`."""
        for callback in self._named.values():
            callback.on_scores(run)
