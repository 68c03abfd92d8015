"""Iterators that run ahead of their reader."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_READ_AHEAD = 2
_END = object()


def in_background(items: Iterator[T]) -> Iterator[T]:
    """`items`, drawn a few ahead on another thread. Their errors are raised here, in order."""
    reader = ThreadPoolExecutor(1, thread_name_prefix="jnd-data")

    def draw() -> Any:
        return next(items, _END)

    try:
        waiting = deque(reader.submit(draw) for _ in range(_READ_AHEAD))
        while (item := waiting.popleft().result()) is not _END:
            waiting.append(reader.submit(draw))
            yield item
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def with_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Each item once the next has been drawn, and whether it is the last."""
    waiting: list[T] = []
    for item in items:
        yield from ((earlier, False) for earlier in waiting)
        waiting = [item]
    yield from ((last, True) for last in waiting)


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Each item once the next is under way, so that the devices need not wait for it."""
    return (item for item, _ in with_last(items))
