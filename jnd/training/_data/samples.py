"""`Samples`: any collection of samples, which are read and measured as they are needed."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from jnd._core.errors import as_int, name_op
from jnd.training._data.collate import Collator, Sample
from jnd.training._data.lengths import Sizes
from jnd.training._data.packing import check_packable, pack_rows

# Of samples that may be slow to load, a sixteenth is measured beforehand, within these bounds.
_LEAST_PROBED, _MOST_PROBED = 128, 2048
# If a longer one turns up, all are measured, unless they are more than this.
MOST_MEASURED = 16384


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
            with naming_sample(i):
                sample = Sample.of(item, taken, self._places)
            yield sample

    def _measured(self, indices: Any) -> Sizes:
        """The sizes of these samples, of which only one is held at a time."""
        first = next(self._read([0]))
        check, rows = Collator(first, np.zeros(len(first.sizes), bool), {}, None).check, []
        for i, sample in zip(indices, self._read(indices), strict=True):
            with naming_sample(i):
                check(sample)
            rows.append(sample.sizes)
        return np.array(rows, np.int64)

    @functools.cached_property
    def _probed(self) -> Sizes:
        """The sizes of all samples if those are quick to find, or else of a random few."""
        count = min(max(self._count // 16, _LEAST_PROBED), _MOST_PROBED)
        is_at_hand = isinstance(self.dataset, list | tuple | _Columns) and self._function is None
        if self._count <= (MOST_MEASURED if is_at_hand else count):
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
def naming_sample(index: Any) -> Iterator[None]:
    """Start the messages of errors with the sample's position."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        name_op(error, f"sample {index}")
        raise
