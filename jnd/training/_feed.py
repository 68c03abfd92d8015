"""Bringing data to the devices, an epoch at a time."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from jnd._core.errors import as_int
from jnd.training._batches import (
    Batch,
    Data,
    Dataset,
    as_dataset,
    batch_indices,
    on_host,
    row_count,
    take_rows,
)
from jnd.training._layout import Layout, round_up
from jnd.training._prefetch import in_background, one_ahead, with_last
from jnd.training._processes import from_each


class Start(NamedTuple):
    """A place in the data: after so many batches, which held so many samples, of an epoch."""

    epoch: int = 0
    batches: int = 0
    samples: int = 0


class SampleFeed:
    """Batches of a `Dataset`, of which each process reads only the rows for its own devices."""

    def __init__(self, data: Any, batch_size: int, layout: Layout, parts: int | None) -> None:
        self._dataset, self._layout = as_dataset(data), layout
        length, multiple = len(self._dataset), layout.devices * (parts or 1)
        batch_size = as_int("batch_size", batch_size, 1)
        if parts:
            layout.check_divides(batch_size, parts)
        self._size = round_up(min(batch_size, length), multiple)
        self.steps: int | None = -(-length // self._size)
        self.settings: dict[str, Any] = {"samples": length, "batch_size": batch_size}

    def epoch(self, start: Start, key: jax.Array | None) -> Iterator[Batch]:
        """The batches from `start` to the end of its epoch, shuffled by `key` if there is one."""
        length, own = len(self._dataset), self._layout.own_rows(self._size)
        plan = batch_indices(length, self._size, key)[start.batches :]
        read = in_background((self._dataset.take(indices[own]), n) for indices, n in plan)
        return one_ahead(
            Batch(self._layout.place_own(on_host(tuple(rows))), np.int32(n), length % self._size)
            for rows, n in read
        )


class StreamFeed:
    """Batches that the user has made. Each process's iterable yields its part of every batch."""

    def __init__(self, data: Any, layout: Layout, parts: int | None) -> None:
        self._data, self._layout, self._parts = data, layout, parts
        self.steps: int | None = None
        if isinstance(data, Sized):
            with suppress(TypeError):  # A torch loader over a stream has a `__len__` that fails.
                self.steps = len(data)
        self.settings: dict[str, Any] = {"samples": None, "batch_size": None}

    def epoch(self, start: Start, key: jax.Array | None) -> Iterator[Batch]:
        """The batches from `start` to the end of its epoch. Earlier ones are read and dropped."""
        source = self._data if isinstance(self._data, Iterable) else self._data(start.epoch)
        batches = self._padded(in_background(map(_copied, source)))
        skipped = sum(int(batch.count) for batch in itertools.islice(batches, start.batches))
        if skipped != start.samples:
            raise ValueError(
                f"the checkpoint was saved after {start.batches} batches with {start.samples} "
                f"samples in them, but this data has {skipped} samples in as many batches. "
                "Resume with the same data and the same total batch size"
            )
        return one_ahead(b.replace(arrays=self._layout.place_own(b.arrays)) for b in batches)

    def _padded(self, source: Iterator[Batch]) -> Iterator[Batch]:
        """This process's rows of each batch. A short last one is filled to the size before it."""
        layout, marked = self._layout, with_last(source)
        arrays: tuple[Any, ...] = ()
        size = 0
        while True:
            batch, last = next(marked, (None, True))
            count = 0 if batch is None else batch.count
            # A process that has run out keeps taking part, or the others would wait for ever.
            arrays = arrays if batch is None else on_host(batch.arrays)
            held = row_count(arrays) if arrays else 0
            counts, helds, ends = from_each(np.array([count, held, last]), layout.processes).T
            if not helds.all():
                raise ValueError(
                    "the data gave no batches. An iterable must start afresh for each epoch, and "
                    "give at least one batch in each process"
                )
            if not (total := int(counts.sum())):
                return
            size = max(size if ends.any() else 0, int(helds[counts > 0].sum()))
            if self._parts:
                layout.check_divides(size, self._parts)
            size = round_up(size, layout.devices)
            own = arrays
            if (counts * layout.processes != size).any():
                own = _shared_out(arrays, counts, size, layout)
            yield Batch(own, np.int32(total), total % size)


def feed(
    data: Data, batch_size: int, layout: Layout, *, parts: int | None = None, passes: int = 1
) -> SampleFeed | StreamFeed:
    """The feed for any kind of data.

    In training, a batch must divide into `parts` on each device. Evaluation has no `parts`, and
    pads a batch that does not divide.
    """
    batched = isinstance(data, Iterable) or callable(data)
    if not batched or isinstance(data, tuple | Dataset | str | Mapping) or hasattr(data, "dtype"):
        return SampleFeed(data, batch_size, layout, parts)
    if isinstance(data, Iterator) and passes > 1:
        raise ValueError(
            f"the data is a {type(data).__name__}, which can be read only once, but there are "
            f"{passes} epochs. Pass a list, a loader, or a function of the epoch's number that "
            "makes the batches, such as `lambda epoch: generate()`"
        )
    return StreamFeed(data, layout, parts)


def _copied(item: Any) -> Batch:
    """A loader's batch in arrays of our own, since the loader may write into its own again."""
    arrays = item.arrays if isinstance(item, Batch) else item
    if not isinstance(arrays, tuple | list):
        raise TypeError(
            f"each batch must be a tuple or list (inputs, *targets), got {type(item).__name__}. "
            "Data that is not yet in batches must be a tuple such as (images, labels)"
        )

    def copy(x: Any) -> Any:
        # Loaders turn tuples of arrays into lists.
        if isinstance(x, list) and x and all(getattr(part, "ndim", 0) for part in x):
            return tuple(map(copy, x))
        return np.asarray(x).copy()

    arrays = jax.tree.map(
        copy, tuple(arrays), is_leaf=lambda x: isinstance(x, list) or hasattr(x, "dtype")
    )
    if not (rows := row_count(arrays)):
        raise ValueError("the data gave a batch with no samples")
    return Batch(arrays, int(item.count) if isinstance(item, Batch) else rows)


def _shared_out(arrays: tuple[Any, ...], counts: Any, size: int, layout: Layout) -> tuple[Any, ...]:
    """This process's share of a batch of `size` that starts with the real rows of all processes."""
    most = counts.max()
    stacked = from_each(take_rows(arrays, np.arange(most) % row_count(arrays)), layout.processes)
    real = jax.tree.map(lambda x: x[np.arange(most) < counts[:, None]], stacked)
    return take_rows(real, layout.own_rows(size) % counts.sum())
