"""Laying out the texts of each batch in fewer rows, for a model that can leave out the padding."""

from typing import Any, NamedTuple

import numpy as np

from jnd.nn._layers.repacking import Packing
from jnd.training._data import lengths
from jnd.training._data.lengths import Sizes

# In a row of this many tokens, attention costs about as much as the rest of a block.
_ATTENTION_TOKENS = 800


class Repacker(NamedTuple):
    """The number of rows, and the widths that they may have."""

    rows: int
    widths: list[int]

    def __call__(self, texts: Sizes) -> Packing | None:
        """The layout for texts of these lengths, or None if they are too long."""
        (row,), (start,), (needed,) = _shared_out(texts[None], self.rows)
        if (width := next((width for width in self.widths if needed <= width), None)) is None:
            return None
        starts = row * width + start
        return Packing(starts.astype(np.int32), texts.astype(np.int32), self.rows, width)


def choose_repacker(batches: Sizes, count: float, padded: list[int]) -> Repacker | None:
    """The layout that makes a pass cheapest, if it saves more than a compilation.

    Args:
        batches: The lengths of the texts of some batches, `(batches, batch size)`.
        count: The number of batches that each stands for.
        padded: The lengths to which they would be padded otherwise.
    """

    def cost(rows: int, needed: Sizes, widths: list[int]) -> float:
        used = np.array(widths)[np.searchsorted(widths, needed)]
        tokens = rows * count * (used * (1 + used / _ATTENTION_TOKENS)).sum()
        return float(tokens) + lengths.TOKENS_A_COMPILATION * len(widths)

    size, best = batches.shape[1], None
    least = cost(size, batches.max(1), padded) - lengths.TOKENS_A_COMPILATION
    for rows in sorted({max(1, size // n) for n in (2, 3, 4, 6, 8)}):
        needed = _shared_out(batches, rows)[2]
        # One compilation is kept in hand, for a batch that does not fit.
        buckets = lengths.choose_buckets(needed[:, None], rows * count, lengths.MOST_BUCKETS - 1)
        widths = [int(width) for (width,) in buckets]
        if (price := cost(rows, needed, widths)) < least:
            least, best = price, Repacker(rows, widths)
    return best


def _shared_out(batches: Sizes, rows: int) -> tuple[Any, Any, Any]:
    """Each text's row and start, and each batch's fullest row. The longest go first."""
    each, ends = np.arange(len(batches)), np.zeros((len(batches), rows), np.int64)
    row, start = np.empty_like(batches), np.empty_like(batches)
    for text in np.argsort(-batches, 1, kind="stable").T:
        row[each, text] = emptiest = ends.argmin(1)
        start[each, text] = ends[each, emptiest]
        ends[each, emptiest] += batches[each, text]
    return row, start, ends.max(1)
