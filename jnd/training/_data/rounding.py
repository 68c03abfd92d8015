"""Rounding ready-made batches of text up to a few lengths."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jnd.training._data import lengths
from jnd.training._data.lengths import Sizes
from jnd.training._data.text import MASKS, text_fill
from jnd.training._data.traits import Traits

# The lengths are chosen from this many batches, which are read ahead, or from this many bytes.
_WINDOW, _WINDOW_BYTES = 64, 2**26


class Read(NamedTuple):
    """A batch's arrays, their tree and their rows; and if they were padded, their shapes before."""

    leaves: list[Any]
    structure: Any
    rows: int
    given: list[tuple[int, ...]] | None = None


class Rounder:
    """Pads the batches of one source, if they have an `attention_mask` and only text varies.

    A batch gets longer than any in the data only if the model says what its limit is.
    """

    def __init__(self, traits: Traits) -> None:
        self._traits, self._buckets = traits, list[Sizes]()
        self._full = 0

    def __call__(self, batches: Iterator[Read], wanted: float, is_list: bool) -> Iterator[Read]:
        """The batches. Past the first `wanted`, none is read before it is asked for."""
        for first in batches:
            window, names = [first], _names(first)
            if "attention_mask" not in names:
                yield first
                yield from batches
                return
            size = sum(x.nbytes for x in first.leaves)
            ahead = min(math.inf if is_list else _WINDOW, wanted, _WINDOW_BYTES // max(size, 1)) - 1
            try:
                window.extend(itertools.islice(batches, max(int(ahead), 0)))
            except Exception:  # The batches before a bad one are still to be trained on.
                yield from self._padded(window, names)
                raise
            wanted -= len(window)
            yield from self._padded(window, names)

    def _padded(self, window: list[Read], names: list[Any]) -> Iterator[Read]:
        first, pad_id = window[0], self._traits.pad_id
        fills: list[Any] = [
            text_fill(name, x.dtype, pad_id) if x.ndim == 2 else None
            for name, x in zip(names, first.leaves, strict=True)
        ]
        text = [i for i, fill in enumerate(fills) if fill is not None]
        # An array of unknown meaning that is as long as the mask must stay so.
        mask = names.index("attention_mask")
        follows_mask = (
            all(b.leaves[i].shape[1:2] == b.leaves[mask].shape[1:2] for b in window)
            for i in range(len(names))
            if i not in text
        )
        if not all(_may_grow(batch, first, names, text) for batch in window) or any(follows_mask):
            yield from window
            return
        sizes = np.array([[batch.leaves[i].shape[1] for i in text] for batch in window])
        self._full = self._full or first.rows
        self._make_room(sizes)
        for batch, needed in zip(window, sizes, strict=True):
            # A short batch is compiled apart in any case, so it keeps to one length.
            buckets = self._buckets if batch.rows >= self._full else self._buckets[-1:]
            bucket, leaves = lengths.first_that_holds(buckets, needed), list(batch.leaves)
            assert bucket is not None
            for i, extra in zip(text, bucket - needed, strict=True):
                if extra:
                    widths = (0, 0), (0, extra)
                    leaves[i] = np.pad(np.asarray(leaves[i]), widths, constant_values=fills[i])
            yield batch._replace(leaves=leaves, given=[x.shape for x in batch.leaves])

    def _make_room(self, sizes: Sizes) -> None:
        needed, limit = sizes.max(0), self._traits.limit
        if not self._buckets or len(self._buckets[0]) != len(needed):
            # One bucket is kept in hand, since later batches may well be longer.
            self._buckets = lengths.choose_buckets(sizes, self._full, lengths.MOST_BUCKETS - 1)
        elif (needed > (top := self._buckets[-1])).any():
            self._buckets.append(
                lengths.outgrown(top, needed, limit) if limit else np.maximum(top, needed)
            )


def _names(batch: Read) -> list[Any]:
    paths = jax.tree.leaves_with_path(batch.structure.unflatten(batch.leaves))
    return [getattr(path[-1], "key", None) if path else None for path, _ in paths]


def _may_grow(batch: Read, first: Read, names: list[Any], text: list[int]) -> bool:
    """Whether more padding at the end of its text would mean nothing."""
    if batch.structure != first.structure:
        return False
    for i, (name, x, other) in enumerate(zip(names, batch.leaves, first.leaves, strict=True)):
        if x.ndim != other.ndim or (i not in text and x.shape[1:] != other.shape[1:]):
            return False
        # A batch that is padded on the left is read from its last position.
        if name in MASKS.values() and (i not in text or not np.asarray(x)[:, :1].all()):
            return False
    return True
