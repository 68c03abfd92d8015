"""Bringing data to the devices, an epoch at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, operand
from jnd._core.errors import as_int
from jnd.training._data.batcher import Batcher
from jnd.training._data.batches import (
    Arrays,
    Batch,
    Data,
    as_dataset,
    holds_samples,
    sample_order,
    take_flat,
    unpadded,
)
from jnd.training._data.kinds import check_is_batch, recognised
from jnd.training._data.prefetch import in_background
from jnd.training._data.rounding import Read, Rounder
from jnd.training._data.samples import Samples
from jnd.training._data.text import without_strings
from jnd.training._data.traits import Traits
from jnd.training._data.trees import (
    FlatBatch,
    is_list,
    leading_rows,
    map_arrays,
    row_count,
    take_rows,
)
from jnd.training._processes import from_each
from jnd.training._sharding import Sharding, round_up
from jnd.training._steps.accumulate import parts_for


class Start(NamedTuple):
    """A place in the data: an epoch, and the batches and samples of it that are done."""

    epoch: int = 0
    batches: int = 0
    samples: int = 0


class Needs(NamedTuple):
    """What a step asks of its batches.

    Attributes:
        sharding: Where they go.
        any_tree: Whether they may be other than `(inputs, *targets)`.
        parts: In training, the number of parts into which a full batch must divide on each device.
        home: With no mesh, the devices that hold the model.
        traits: Those of the model.
    """

    sharding: Sharding
    any_tree: bool
    parts: int | None = None
    home: frozenset[Any] = frozenset()
    traits: Traits = Traits()


class DefaultSize(int):
    """A batch size that the user did not give."""


class SampleFeed:
    """Batches of samples, of which each process reads only the rows for its own devices."""

    is_single_use = False

    def __init__(self, data: Any, batch_size: int, needs: Needs) -> None:
        self._size, self._needs = int(as_int("batch_size", batch_size, 1)), needs
        self.dataset = as_dataset(
            data, self._size, needs.traits, bare_array=needs.any_tree, by_length=not needs.parts
        )
        is_packed = isinstance(data, Samples) and data._pack is not None
        if is_packed and not (needs.any_tree or needs.traits.is_language_model):
            raise ValueError("Samples: pack= is for a language model, or an objective of your own")
        if needs.parts:
            needs.sharding.check_divides(self._size, needs.parts)
        self._firsts = range(0, len(self.dataset), self._size)
        self.steps: int | None = len(self._firsts)
        self.settings: dict[str, Any] = {"samples": len(self.dataset), "batch_size": self._size}

    def epoch(
        self, start: Start, key: Callable[[], Any] | None = None, wanted: float = math.inf
    ) -> Iterator[FlatBatch]:
        """The batches from `start` to the end of its epoch, shuffled by `key()` if there is one."""
        order = sample_order(self.dataset, key and key())
        spans = itertools.pairwise(itertools.chain(self._firsts[start.batches :], [len(order)]))
        read = (self._read(order[first:end]) for first, end in spans)
        in_memory = isinstance(self.dataset, Arrays)
        return _placed(read if in_memory else in_background(read, wanted), self._needs.sharding)

    def head(self, count: int, key: Callable[[], Any] | None = None) -> Iterator[FlatBatch]:
        """The first batches of the first epoch."""
        return itertools.islice(self.epoch(Start(), key, count), count)

    def sample(self, rows: int | None = None) -> FlatBatch:
        """A batch to check a step with: of the usual size, or of this one."""
        first = self._read(sample_order(self.dataset, None)[: rows or self._size])
        return next(_placed(iter([first]), self._needs.sharding))

    @property
    def order(self) -> Any:
        """The samples of an epoch that is not shuffled, by position; None if in turn."""
        return sample_order(self.dataset, None) if isinstance(self.dataset, Batcher) else None

    @property
    def ends_in_one_sample(self) -> bool:
        """Whether the last batch has one sample, where the others have more."""
        return self._size > 1 and 0 < self._firsts[-1] == len(self.dataset) - 1

    def join_last_batches(self) -> None:
        """Make one batch of the last two."""
        self._firsts = self._firsts[:-1]
        self.steps = len(self._firsts)

    def _read(self, indices: Any) -> FlatBatch:
        rows, sharding = len(indices), self._needs.sharding
        if isinstance(self.dataset, Batcher) and (sharding.mesh is None or self.dataset.is_ragged):
            # Every process must pad alike, and so reads the whole batch.
            tree, given, packing = self.dataset.padded(indices)
            batch = _flat(*jax.tree.flatten(tree), rows, self._size, self._needs, given)
            if sharding.mesh is not None:
                own = sharding.own_rows(round_up(rows, sharding.devices)) % rows
                batch.leaves = take_rows(batch.leaves, own)
            batch.packing = packing
            return batch
        if sharding.mesh is not None:
            indices = indices[sharding.own_rows(round_up(rows, sharding.devices)) % rows]
        return _flat(*take_flat(self.dataset, indices), rows, self._size, self._needs)


class StreamFeed:
    """Batches that the user has made. Each process's iterable yields its part of every batch."""

    dataset = order = None

    def __init__(self, data: Any, needs: Needs) -> None:
        self.data, self._needs, self._rounder = data, needs, Rounder(needs.traits)
        self.is_single_use = isinstance(data, Iterator)
        self.steps: int | None = None
        if isinstance(data, Sized):
            with suppress(TypeError):  # A torch loader over a stream has a `__len__` that fails.
                self.steps = len(data)
        self.settings: dict[str, Any] = {"samples": None, "batch_size": None}

    def epoch(
        self, start: Start, key: Callable[[], Any] | None = None, wanted: float = math.inf
    ) -> Iterator[FlatBatch]:
        """The batches from `start` to the end of its epoch. Earlier ones are read and dropped."""
        source = self._source(start.epoch)
        read = self._rounded(map(self._copied, source), start.batches + wanted)
        if not isinstance(source, list | tuple):
            read = in_background(read, start.batches + wanted)
        batches = self._joined(read)
        skipped = sum(batch.rows for batch in itertools.islice(batches, start.batches))
        if skipped != start.samples:
            raise ValueError(
                f"the checkpoint was saved after {start.batches} batches with {start.samples} "
                f"samples in them, but this data has {skipped} samples in as many batches. "
                "Resume with the same data and the same total batch size"
            )
        return _placed(batches, self._needs.sharding)

    def head(self, count: int, key: Callable[[], Any] | None = None) -> Iterator[FlatBatch]:
        """The first batches of the first epoch. An iterator gets them back."""
        source, taken = self._source(0), list[Any]()
        if self.is_single_use:
            self.data = itertools.chain(taken, source)

        def read(item: Any) -> Read:
            batch = self._copied(item)
            if self.is_single_use:
                taken.append(jax.tree.unflatten(batch.structure, batch.leaves))
            return batch

        batches: Iterator[Read] = map(read, source)
        if self.steps is not None:  # Else the lengths would be chosen from these few alone.
            batches = self._rounded(batches, math.inf)
        return _placed(itertools.islice(self._joined(batches), count), self._needs.sharding)

    def sample(self) -> FlatBatch:
        """A batch to check a step with."""
        return next(self.head(1))

    def listed(self) -> Iterator[list[Any]]:
        """The arrays of each batch of data that is a list."""
        return (self._copied(item)[0] for item in self.data)

    def _source(self, epoch: int) -> Iterable[Any]:
        source: Iterable[Any] = self.data if isinstance(self.data, Iterable) else self.data(epoch)
        if isinstance(source, Samples):
            raise TypeError(
                "a function of the epoch must give batches. Pass the Samples themselves"
            )
        return source

    def _rounded(self, batches: Iterator[Read], wanted: float) -> Iterator[Read]:
        if self._needs.sharding.processes > 1:  # Each would choose lengths of its own.
            return batches
        return self._rounder(
            batches, wanted if self.steps is None else math.inf, is_list(self.data)
        )

    def _copied(self, item: Any) -> Read:
        """A loader's batch in arrays of our own, since the loader may write into its own again."""
        needs = self._needs
        batch = unpadded(item) if isinstance(item, Batch) else item
        if type(batch) is not tuple or not batch or not hasattr(batch[0], "dtype"):
            check_is_batch(batch)
            batch = tuple(batch) if isinstance(batch, list) else batch
            batch = without_strings(batch, needs.traits.names)
        leaves, structure = jax.tree.flatten(
            map_arrays(functools.partial(_copy, needs), batch, is_list)
        )
        may_be_ragged = needs.any_tree and needs.sharding.mesh is None and needs.parts in (None, 1)
        if not (rows := leading_rows(leaves) if may_be_ragged else row_count(leaves)):
            raise ValueError("the data gave a batch with no samples")
        return Read(leaves, structure, rows)

    def _joined(self, source: Iterator[Read]) -> Iterator[FlatBatch]:
        """This process's rows of each batch, once the rows of all processes have been counted."""
        needs, sharding = self._needs, self._needs.sharding
        full, shares_rows = 0, sharding.shares < sharding.processes
        leaves: list[Any] = []
        structure = None
        while True:
            # A process that has run out keeps taking part, or the others would wait for ever.
            leaves, structure, rows, given = next(source, Read(leaves, structure, 0))
            counts, started = [rows], [structure is not None]
            if sharding.processes > 1:
                counts, started = from_each(np.array([rows, *started]), sharding.processes).T
            if not all(started):
                raise ValueError(
                    "the data gave no batches. An iterable must start afresh for each epoch, and "
                    "give at least one batch in each process"
                )
            if not (total := int(sum(counts))):
                return
            if not full and needs.parts:
                sharding.check_divides(total, needs.parts)
            full, own = full or total, leaves
            if total % sharding.devices or min(counts) != max(counts) or shares_rows:
                own = _shared_out(leaves, np.asarray(counts), sharding)
            yield _flat(own, structure, total, full, needs, given)


Feed: TypeAlias = SampleFeed | StreamFeed


def feed(data: Data, batch_size: int, needs: Needs) -> Feed:
    """The feed for any kind of data."""
    data = recognised(data, None if isinstance(batch_size, DefaultSize) else batch_size)
    return SampleFeed(data, batch_size, needs) if holds_samples(data) else StreamFeed(data, needs)


def _flat(
    leaves: list[Any], structure: Any, rows: int, full: int, needs: Needs, given: Any = None
) -> FlatBatch:
    return FlatBatch(leaves, structure, rows, parts_for(rows, full, needs.parts or 1), given)


def _placed(batches: Iterator[FlatBatch], sharding: Sharding) -> Iterator[FlatBatch]:
    for batch in batches:
        if sharding.mesh is not None:
            batch.leaves = sharding.place_own(batch.leaves)
        yield batch


def _copy(needs: Needs, x: Any) -> Any:
    # Loaders turn tuples of arrays into lists.
    if isinstance(x, list) and x and all(getattr(part, "ndim", 0) for part in x):
        return tuple(_copy(needs, part) for part in x)
    x = x.data if isinstance(x, NDArray) else x
    if isinstance(x, jax.Array) and _is_at_hand(x, needs):
        copy = jnp.copy(x)  # A step of the user's own may consume its batch.
        # On a CPU the array may be a view of the loader's memory.
        return copy.block_until_ready() if jax.default_backend() == "cpu" else copy
    values = np.asarray(x)
    # Labels are mostly int64, and for a small batch this test is far quicker than the general one.
    if values.dtype == np.int64 and jax.dtypes.canonicalize_dtype(values.dtype) == np.int32:
        narrow = values.astype(np.int32)
        if (narrow == values).all():
            return narrow
    return operand(values.copy())


def _is_at_hand(x: jax.Array, needs: Needs) -> bool:
    """Whether `x` lies on devices of the step, so that it need not pass through the host."""
    mesh = needs.sharding.mesh
    return x.devices() == needs.home if mesh is None else x.devices() <= set(mesh.local_devices)


def home_of(model: Any) -> frozenset[Any]:
    """The devices that hold `model`, or the one to which JAX will send it."""
    arrays = (x for x in jax.tree.leaves(model) if isinstance(x, jax.Array))
    return frozenset(next((x.devices() for x in arrays), jax.local_devices()[:1]))


def _shared_out(leaves: list[Any], counts: Any, sharding: Sharding) -> list[Any]:
    """This process's share of the rows of all processes, padded to divide among the devices."""
    most, total = counts.max(), counts.sum()
    stacked = from_each(take_rows(leaves, np.arange(most) % row_count(leaves)), sharding.processes)
    real = [x[np.arange(most) < counts[:, None]] for x in stacked]
    return take_rows(real, sharding.own_rows(round_up(total, sharding.devices)) % total)
