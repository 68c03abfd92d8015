"""Holding Ctrl-C, SIGTERM and SIGHUP back until the run can be saved."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

# Those that end a process. Windows has no SIGHUP.
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(BaseException):
    """SIGTERM or SIGHUP, on its way to where the run is saved. The process then ends by it."""


class Signals:
    """In this context the signals wait, unless `is_open`. Then their own handlers get them.

    Attributes:
        is_open: Whether a signal may raise at once.
        held: The signal that is waiting, or 0.
        was_forced: Whether a second Ctrl-C has raised where the first was told to wait.
    """

    def __init__(self) -> None:
        self.is_open, self.held, self.was_forced = True, 0, False
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *_ENDING):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._restore()
        if isinstance(error, Terminated):
            signal.raise_signal(error.args[0])
            # Process 1 of a container is not ended by a signal that it does not handle.
            raise SystemExit(128 + error.args[0])
        if self.held in _ENDING:
            signal.raise_signal(self.held)

    def deliver(self, frame: FrameType | None = None) -> None:
        """Hand on the signal that is waiting, if one is."""
        number, self.held = self.held, 0
        if not number:
            return
        if not callable(handler := self._previous.get(number)):
            raise Terminated(number)
        handler(number, frame)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A loader's forked worker has no run to save.
            self._restore()
            signal.raise_signal(number)
            return
        is_forced = self.held == number == signal.SIGINT and not self.is_open
        self.held, self.was_forced = number, self.was_forced or is_forced
        if self.is_open or is_forced:
            self.deliver(frame)

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._receive:  # Unless a callback has set its own.
                signal.signal(number, handler)
