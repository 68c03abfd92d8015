"""`Samples`: any collection of samples, as batches of a few shapes."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import numpy.typing as npt

from jnd._core.errors import as_int, name_op
from jnd.training._data import lengths
from jnd.training._data.collate import Collator, Sample
from jnd.training._data.lengths import Sizes
from jnd.training._data.packing import check_packable, pack_rows, packed
from jnd.training._data.traits import Traits

Indices = npt.NDArray[np.int64]

# Of samples that may be slow to load, a sixteenth is measured beforehand, within these bounds.
_LEAST_PROBED, _MOST_PROBED = 128, 2048
# If a longer one turns up, all are measured, unless they are more than this.
_MOST_MEASURED = 16384
# With `group`, this many batches are sorted together.
_GROUPED_BATCHES = 50
_SIMULATED_BATCHES = 512


class Samples:
    """Samples of any length, which `fit`, `evaluate`, `predict` and `batches` join into batches.

    A sample is a dict or a tuple of arrays, lists and numbers, or one array. Entries of strings are
    left out. Axes whose size varies are padded at their end, to at most three lengths that are
    chosen from the data, so that a run compiles only a few times.

    Text is known by transformers' names: `input_ids` get an `attention_mask`, and `labels` are
    padded with -100. Any other array that varies needs a `fill`.

    Args:
        samples: Anything with a length and an index, such as a list, a torch `Dataset` or a
            `datasets.Dataset`; or a dict of columns. Samples are read as they are needed.
        function: Makes a sample of each item, whenever it is read.
        fill: The value that pads an array, by its key or its position in the tuple. Batches then
            hold its lengths, `(N,)`, or `(N, k)` if `k` axes vary: `"audio"` gets
            `"audio_lengths"`, and an item of a tuple becomes the pair `(padded, lengths)`.
        axis: The axis of those arrays whose lengths are given. By default, all that vary.
        group: Whether training draws each batch from samples of similar length, to save padding.
        pack: A number of tokens. Texts for a language model are then packed into rows of this
            length, and a row counts as one sample. `position_ids` start again with each text, which
            tells jnd's language models not to look past its start.

    >>> rows = [{"input_ids": [5, 6, 7], "label": 1}, {"input_ids": [8], "label": 0}]
    >>> batch = next(jnd.training.batches(jnd.training.Samples(rows), 2))
    >>> batch["input_ids"].tolist(), batch["attention_mask"].tolist()
    ([[5, 6, 7], [8, 0, 0]], [[1, 1, 1], [1, 0, 0]])
    """

    def __init__(
        self,
        samples: Any,
        function: Callable[[Any], Any] | None = None,
        *,
        fill: Mapping[Any, float] | None = None,
        axis: int | None = None,
        group: bool = False,
        pack: int | None = None,
    ) -> None:
        if isinstance(samples, Mapping):
            samples = _Columns(samples)
        if isinstance(samples, str) or not is_indexed(samples):
            raise TypeError(
                "Samples takes a collection with a length and an index, such as a list or a "
                f"Dataset, got a {type(samples).__name__}. For an iterator, pass list(...)"
            )
        if function is not None and not callable(function):
            raise TypeError(f"Samples: function must be one of a sample, got {function!r:.60}")
        if fill is not None and not isinstance(fill, Mapping):
            raise TypeError(f'Samples: fill must be a dict such as {{"audio": 0.0}}, got {fill!r}')
        if pack is not None and (fill or group):
            raise ValueError("Samples: pack= fills every row, so takes neither fill= nor group=")
        self.dataset, self._function, self._fill = samples, function, dict(fill or {})
        self._axis = None if axis is None else as_int("axis", axis)
        self._group, self._pack = bool(group), None if pack is None else as_int("pack", pack, 2)
        self._count, self._places = len(samples), dict[Any, int]()

    def __len__(self) -> int:
        """The number of samples; with `pack`, of rows."""
        return self._count if self._pack is None else len(self._rows)

    def _read(self, indices: Any, taken: Collection[str] = ()) -> Iterator[Sample]:
        for i in map(int, indices):
            item = self.dataset[i]
            item = item if self._function is None else self._function(item)
            with _naming(i):
                sample = Sample.of(item, taken, self._places)
            yield sample

    def _measured(self, indices: Any) -> Sizes:
        """The sizes of these samples, of which only one is held at a time."""
        first = next(self._read([0]))
        check, rows = Collator(first, np.zeros(len(first.sizes), bool), {}, None).check, []
        for i, sample in zip(indices, self._read(indices), strict=True):
            with _naming(i):
                check(sample)
            rows.append(sample.sizes)
        return np.array(rows, np.int64)

    @functools.cached_property
    def _probed(self) -> Sizes:
        """The sizes of all samples if those are quick to find, or else of a random few."""
        count = min(max(self._count // 16, _LEAST_PROBED), _MOST_PROBED)
        is_at_hand = isinstance(self.dataset, list | tuple | _Columns) and self._function is None
        if self._count <= (_MOST_MEASURED if is_at_hand else count):
            return self._measured(range(self._count))
        return self._measured(np.sort(np.random.default_rng(0).choice(self._count, count, False)))

    @functools.cached_property
    def _sizes(self) -> Sizes:
        is_whole = len(self._probed) == self._count
        return self._probed if is_whole else self._measured(range(self._count))

    @functools.cached_property
    def _rows(self) -> list[list[int]]:
        assert self._pack is not None
        texts = self._texts(range(self._count))
        counts = [np.sum(t.get("attention_mask", len(t["input_ids"]))) for t in texts]
        return pack_rows(list(map(int, counts)), self._pack)

    def _texts(self, indices: Any) -> Iterator[Any]:
        for leaves, structure in self._read(indices):
            check_packable(text := structure.unflatten(leaves))
            yield text


class Batcher:
    """`Samples` as a `Dataset`, for one batch size and one model.

    A batch's shape depends only on its samples, so a run that is resumed pads as it would have.

    Attributes:
        is_ragged: Whether the samples are known to differ in shape.
    """

    def __init__(self, samples: Samples, size: int, traits: Traits, *, by_length: bool) -> None:
        self._samples, self._size, self._traits = samples, size, traits
        self.is_ragged = self._is_sorted = False
        if samples._pack is not None:
            return
        sizes = samples._probed
        self.is_ragged = bool((sizes != sizes[0]).any())
        self._is_sorted = by_length and self.is_ragged
        if self.is_ragged and (by_length or samples._group):
            sizes = samples._sizes
        self._varies, self._known = (sizes != sizes[0]).any(0), sizes
        self._collate = Collator(
            next(samples._read([0])), self._varies, samples._fill, samples._axis
        )
        self._buckets = self._chosen_buckets() if self.is_ragged else [sizes[0]]

    def __len__(self) -> int:
        return len(self._samples)

    def reordered(self, order: Indices, is_shuffled: bool) -> Indices:
        """The samples of `order`, with those of similar length together if that is wanted."""
        if not self.is_ragged or not (self._is_sorted or (self._samples._group and is_shuffled)):
            return order
        totals, size = lengths.total_length(self._known), self._size
        span = len(order) if self._is_sorted else size * _GROUPED_BATCHES
        whole = len(order) if self._is_sorted else len(order) // size * size
        parts = np.split(order[:whole], range(span, whole, span))
        grouped = np.concatenate([part[np.argsort(totals[part], kind="stable")] for part in parts])
        if not self._is_sorted:  # The shuffled order is the source of a second shuffle.
            grouped = grouped.reshape(-1, size)[np.argsort(order[: whole // size])].ravel()
        return np.concatenate([grouped, order[whole:]])

    def take(self, indices: Indices, /) -> Any:
        """The batch of these samples."""
        samples, pad_id = self._samples, self._traits.pad_id
        if samples._pack is not None:
            rows = [list(samples._texts(samples._rows[i])) for i in indices]
            return packed(rows, samples._pack, pad_id)
        read = list(samples._read(indices, self._traits.names))
        for i, sample in zip(indices, read, strict=True):
            with _naming(i):
                self._collate.check(sample)
        needed = np.array([sample.sizes for sample in read], np.int64).max(0)
        # A short batch is compiled apart in any case, so it keeps to one length.
        buckets = self._buckets if len(indices) == self._size else self._buckets[-1:]
        sizes = lengths.first_that_holds(buckets, needed)
        return self._collate(read, self._beyond(needed) if sizes is None else sizes, pad_id)

    def _chosen_buckets(self) -> list[Sizes]:
        sizes, size, rng = self._known, self._size, np.random.default_rng(0)
        top, count, is_whole = sizes.max(0), len(self) // size, len(sizes) == len(self)
        if not count:
            return [top]
        if self._is_sorted or self._samples._group:
            order = self.reordered(rng.permutation(len(sizes)), True)
            drawn = order[: count * size].reshape(count, size)
        else:
            drawn = rng.integers(len(sizes), size=(_SIMULATED_BATCHES, size))
        batches = sizes[drawn].max(1)
        if self._is_sorted:  # The very longest are in the short batch.
            return [*lengths.choose_buckets(batches, size), top]
        # One bucket is kept in hand for samples that are longer than any that was measured.
        most = lengths.MOST_BUCKETS - (not is_whole)
        buckets = lengths.choose_buckets(np.vstack([batches, top]), len(self) / len(batches), most)
        if not is_whole and (limit := self._traits.limit):
            roomy = np.maximum(top, np.minimum(top + top // 8, limit).astype(np.int64))
            buckets[-1] = np.where(self._varies, roomy, top)
        return buckets

    def _beyond(self, needed: Sizes) -> Sizes:
        """The sizes for a batch that is longer than any bucket."""
        top = self._buckets[-1]
        if len(self) <= _MOST_MEASURED:  # A length that the data has is sure to suit the model.
            top = np.maximum(top, self._samples._sizes.max(0))
        return lengths.outgrown(top, needed, self._traits.limit)


def is_indexed(data: Any) -> bool:
    """Whether `data` has a length and an index."""
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


class _Columns:
    """A dict of columns, as its rows."""

    def __init__(self, columns: Mapping[Any, Sequence[Any]]) -> None:
        for name, column in columns.items():
            if hasattr(column, "column_names"):
                raise TypeError(f"the data has several splits. Choose one, as in data[{name!r}]")
        counts = {name: len(c) if is_indexed(c) else None for name, c in columns.items()}
        if len(set(counts.values())) != 1 or None in counts.values():
            raise ValueError(f"Samples: the columns must have one item a sample, got {counts}")
        self._columns = dict(columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return {name: column[index] for name, column in self._columns.items()}


@contextlib.contextmanager
def _naming(index: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        name_op(error, f"sample {index}")
        raise
