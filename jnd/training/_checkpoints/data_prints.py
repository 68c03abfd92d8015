"""Fingerprints of a run's data, which a loader that shuffles or augments at random keeps.

A fingerprint is a list of numbers, mostly one for each array of a batch. Those that differ between
readings of the same data say nothing, and are not compared.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, TypeAlias

import jax
import numpy as np

from jnd._core.dtypes import narrow_dtype
from jnd.training._data.batches import Arrays, take_flat
from jnd.training._data.feed import Feed
from jnd.training._data.trees import FlatBatch, pieces
from jnd.training._processes import local

Print: TypeAlias = list[int]
# The head of the first epoch ends with the batch that reaches one of these.
MOST_BATCHES, _MOST_ROWS, _MOST_BYTES = 256, 2**16, 2**25
# This many samples are read of data that is not in memory.
_SAMPLES = 32
# Data that seems to differ is read this many times more, in case it is random.
_READINGS = 3


def differs(saved: Print | None, ours: Print | None, again: Callable[[], Print | None]) -> bool:
    """Whether the data of which `ours` is a reading is not that which was saved."""
    if saved is None or ours is None:
        return False
    suspects = {i for i, (a, b) in enumerate(itertools.zip_longest(saved, ours)) if a != b}
    for _ in range(_READINGS):
        if suspects:
            other = again() or []
            suspects = {i for i in suspects if other[i : i + 1] == ours[i : i + 1]}
    return bool(suspects)


class Head:
    """The first batches of a run. A loader's may have their rows in any order."""

    def __init__(self, source: Feed) -> None:
        self._is_in_order = source.dataset is not None
        self._prints: list[Print] = []
        self._rows = self._bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether further batches are left out."""
        is_large = self._rows >= _MOST_ROWS or self._bytes >= _MOST_BYTES
        return is_large or len(self._prints) >= MOST_BATCHES

    def add(self, batch: FlatBatch) -> None:
        """Count the next batch. Every process must call this."""
        arrays = [np.atleast_1d(x) for x in jax.device_get(local(batch.leaves))]
        if batch.given is not None:
            arrays = [
                x[:, : s[1]] if len(s) == 2 else x for x, s in zip(arrays, batch.given, strict=True)
            ]
        if len({len(x) for x in arrays}) == 1:  # A mesh may have padded them.
            arrays = [x[: batch.rows] for x in arrays]
        if self._is_in_order:
            self._prints.append(list(map(_crc, arrays)))
        else:  # Whole rows, since the labels alone of two random draws may add up alike.
            columns = ([_crc(x[i : i + 1]) for i in range(len(x))] for x in arrays)
            rows = itertools.zip_longest(*columns, fillvalue=0)
            self._prints.append([sum(_crc(np.array(row, np.uint32)) for row in rows)])
        self._rows += batch.rows
        self._bytes += sum(x.nbytes for x in arrays)

    def print(self, batches: int | None = None) -> Print:
        """The fingerprint of this many of them, or of all."""
        return [sum(column) for column in zip(*self._prints[:batches], strict=False)]


def whole_print(source: Feed, has_head: bool) -> Print | None:
    """That of data in memory, or of a spread of its samples. None if it can only be iterated."""
    if isinstance(source.dataset, Arrays):
        return list(map(_crc_of_view, source.dataset.leaves))
    if source.dataset is not None:
        if has_head:  # Which is a spread of its samples already.
            return None
        count = len(source.dataset)
        return [count, *map(_crc, take_flat(source.dataset, _spread(count))[0])]
    if jax.process_count() > 1:  # Each has its own part, which depends on how many they are.
        return None
    if isinstance(data := source.data, list):
        return [sum(map(_crc_of_any, source.listed()))]
    samples = getattr(data, "dataset", None)  # As in torch's `DataLoader`.
    if not isinstance(samples, Sized) or not hasattr(samples, "__getitem__") or not len(samples):
        return None
    chosen = np.sort(getattr(getattr(data, "sampler", None), "indices", ()))
    fields = (_fields(samples[i]) for i in _spread(len(samples)).tolist())
    return [len(samples), _crc_of_any(chosen), *map(_crc_of_any, zip(*fields, strict=False))]


def released_print(feeds: list[Feed]) -> int | None:
    """What release ce49804 kept of data in memory: of a large array, only evenly spaced rows."""
    total = 0
    for data in (source.dataset for source in feeds):
        if not isinstance(data, Arrays):
            return None
        for x in data.leaves:
            size = x.size * narrow_dtype(x.dtype).itemsize
            total = _crc_of_view(x[:: 1 + size // 2**26], total)
    return total


def _spread(count: int) -> Any:
    return np.unique(np.linspace(0, count - 1, _SAMPLES).astype(np.int64))


def _fields(sample: Any) -> Iterable[Any]:
    if isinstance(sample, Mapping):
        return sample.values()
    return sample if isinstance(sample, tuple | list) else (sample,)


def _crc_of_any(value: Any) -> int:
    total = 0
    for leaf in jax.tree.leaves(value):
        try:
            x = np.asarray(leaf)
        except (TypeError, ValueError, RuntimeError):  # Only the loader's `collate_fn` can read it.
            continue
        total = total if x.dtype.hasobject else _crc(x, total)
    return total


def _crc_of_view(x: Any, total: int = 0) -> int:
    for piece in pieces(x):
        total = _crc(piece, total)
    return total


def _crc(x: Any, start: int = 0) -> int:
    return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, start)
