"""The progress bar."""

from collections.abc import Callable, Mapping
from typing import Any

from tqdm.auto import tqdm


class Bar:
    """One bar at a time, which costs nothing while it is hidden."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._tqdm: Any = None

    def open(self, title: str, total: int | None, done: int) -> None:
        """Start a bar, unless there is one."""
        if self._is_shown and self._tqdm is None:
            self._tqdm = tqdm(total=total, initial=done, desc=title)

    def update(self, steps: int, scores: Callable[[], Mapping[str, float]]) -> None:
        """Move the bar on, and show the scores beside it."""
        if self._tqdm is not None:
            shown = {
                name: f"{v:.4f}" if not 0 < abs(v) < 1e-3 else f"{v:.1e}"
                for name, v in scores().items()
            }
            self._tqdm.set_postfix(shown, refresh=False)
            self._tqdm.update(steps)

    def close(self) -> None:
        """Leave the bar as it stands."""
        if self._tqdm is not None:
            self._tqdm.close()
            self._tqdm = None
