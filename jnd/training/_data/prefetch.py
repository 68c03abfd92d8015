"""Reading data ahead, on another thread."""

import math
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_READ_AHEAD = 2


def in_background(items: Iterator[T], wanted: float = math.inf) -> Iterator[T]:
    """`items`, drawn a few ahead on another thread. Their errors are raised here, in order.

    Past the first `wanted`, an item is drawn only when it is asked for, so that an endless
    iterator loses none between one use and the next.
    """
    requests: SimpleQueue[bool] = SimpleQueue()
    results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def read() -> None:
        try:
            while requests.get():
                results.put((next(items), None))
        except BaseException as error:
            results.put((None, error))

    # A daemon, so that a loader that hangs cannot keep the process from ending.
    threading.Thread(target=read, name="jnd-data", daemon=True).start()
    asked = given = 0
    try:
        while True:
            while asked <= given or asked < min(given + 1 + _READ_AHEAD, wanted):
                requests.put(True)
                asked += 1
            item, error = results.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            given += 1
            yield item
    finally:
        requests.put(False)
