"""`Samples` as batches of a few shapes, for one batch size and one model."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jnd.nn._layers.repacking import Packing
from jnd.training._data import lengths
from jnd.training._data.collate import Collator
from jnd.training._data.lengths import Sizes
from jnd.training._data.packing import packed
from jnd.training._data.repacking import Repacker, choose_repacker
from jnd.training._data.samples import MOST_MEASURED, Samples, naming_sample
from jnd.training._data.traits import Traits

Indices = npt.NDArray[np.int64]

# With `group`, this many batches are sorted together.
_GROUPED_BATCHES = 50
_SIMULATED_BATCHES = 256


class Padded(NamedTuple):
    """A batch; the shapes that its arrays need, if those of text are longer; and its packing."""

    tree: Any
    given: list[tuple[int, ...]] | None = None
    packing: Packing | None = None


class Batcher:
    """`Samples` as a `Dataset`.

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
        self._repacker = self._chosen_repacker() if traits.repacks and not by_length else None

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
        return self.padded(indices).tree

    def padded(self, indices: Indices) -> Padded:
        """That batch, with what is known of its padding."""
        samples, pad_id = self._samples, self._traits.pad_id
        if samples._pack is not None:
            rows = [list(samples._texts(samples._rows[i])) for i in indices]
            return Padded(packed(rows, samples._pack, pad_id))
        read = list(samples._read(indices, self._traits.names))
        for i, sample in zip(indices, read, strict=True):
            with naming_sample(i):
                self._collate.check(sample)
        each = np.array([sample.sizes for sample in read], np.int64)
        needed, is_full = each.max(0), len(indices) == self._size
        # A short batch is compiled apart in any case, so it keeps to one length.
        buckets = self._buckets if is_full and not self._repacker else self._buckets[-1:]
        sizes, packing = lengths.first_that_holds(buckets, needed), None
        sizes = self._beyond(needed) if sizes is None else sizes
        if self._repacker and is_full and self._is_one_text(each):
            packing = self._repacker(each[:, self._varies.argmax()])
        if packing is not None:
            sizes = np.where(self._varies, np.minimum(sizes, packing.width), sizes)
        tree = self._collate(read, sizes, pad_id)
        return Padded(tree, self._collate.text_shapes(tree, needed), packing)

    def _is_one_text(self, sizes: Sizes) -> bool:
        """Whether all that varies is as long as the token ids."""
        column, varying = self._collate.column_of("input_ids"), sizes[:, self._varies]
        return column is not None and self._varies[column] and (varying == sizes[:, [column]]).all()

    def _simulated(self) -> Sizes:
        """The sizes of the samples of some full batches, drawn as in an epoch."""
        sizes, count, rng = self._known, len(self) // self._size, np.random.default_rng(0)
        if not (self._is_sorted or self._samples._group):
            return sizes[rng.integers(len(sizes), size=(_SIMULATED_BATCHES, self._size))]
        order = self.reordered(rng.permutation(len(sizes)), True)
        return sizes[order[: count * self._size].reshape(count, self._size)]

    def _chosen_repacker(self) -> Repacker | None:
        if len(self) < self._size or not self._is_one_text(self._known):
            return None
        batches, column = self._simulated(), self._varies.argmax()
        padded = [int(bucket[column]) for bucket in self._buckets]
        return choose_repacker(batches[..., column], len(self) / self._size / len(batches), padded)

    def _chosen_buckets(self) -> list[Sizes]:
        size, top, is_whole = self._size, self._known.max(0), len(self._known) == len(self)
        if len(self) < size:
            return [top]
        batches = self._simulated().max(1)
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
        if len(self) <= MOST_MEASURED:  # A length that the data has is sure to suit the model.
            top = np.maximum(top, self._samples._sizes.max(0))
        return lengths.outgrown(top, needed, self._traits.limit)
