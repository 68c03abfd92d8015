"""Choosing the few lengths to which batches are padded, since each one costs a compilation."""

import itertools
import math
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

# A row for each sample or batch, and a column for each axis of each of its arrays.
Sizes: TypeAlias = npt.NDArray[np.int64]

MOST_BUCKETS = 3
# On a CPU, compiling a model takes about as long as training it on this many tokens.
TOKENS_A_COMPILATION = 4096
_CANDIDATES, _MULTIPLE = 24, 8


def total_length(sizes: Sizes) -> Sizes:
    """What each row costs: the sum of the axes that vary, with those that agree counted once."""
    varying = sizes[:, (sizes != sizes[0]).any(0)]
    columns = {column.tobytes(): column for column in varying.T}
    total: Sizes = sum(columns.values(), np.zeros(len(sizes), np.int64))
    return total


def choose_buckets(batches: Sizes, rows: float, most: int = MOST_BUCKETS) -> list[Sizes]:
    """The sizes, each holding the one before, that make a pass over such batches cheapest.

    Args:
        batches: What each batch needs. The last bucket is just what they all need.
        rows: The number of samples that each stands for.
        most: The most buckets.
    """
    ends = np.maximum.accumulate(batches[np.argsort(total_length(batches), kind="stable")])
    spread = np.linspace(0, len(ends) - 1, _CANDIDATES).round().astype(int)
    candidates = np.unique(np.minimum(-(-ends[spread] // _MULTIPLE) * _MULTIPLE, ends[-1]), axis=0)
    price = total_length(np.concatenate([candidates, batches]))[: len(candidates)] * rows
    held = [int((batches <= each).all(1).sum()) for each in candidates]

    def cost(chosen: tuple[int, ...]) -> float:
        counts = np.diff([0, *(held[i] for i in chosen)])
        return float(counts @ price[list(chosen)]) + TOKENS_A_COMPILATION * len(chosen)

    last = len(candidates) - 1
    choices = (
        (*shorter, last)
        for count in range(most)
        for shorter in itertools.combinations(range(last), count)
    )
    return [candidates[i] for i in min(choices, key=cost)]


def first_that_holds(buckets: list[Sizes], needed: Sizes) -> Sizes | None:
    """The smallest of the buckets in which `needed` fits."""
    return next((bucket for bucket in buckets if (needed <= bucket).all()), None)


def outgrown(bucket: Sizes, needed: Sizes, limit: float | None) -> Sizes:
    """`bucket`, with each axis that is too short raised to a power of two or to the limit."""
    powers = 2 ** np.ceil(np.log2(np.maximum(needed, 1)))
    roomy = np.maximum(needed, np.minimum(powers, limit or math.inf).astype(np.int64))
    return np.where(needed > bucket, roomy, bucket)
