"""Cutting data into batches of one shape."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np
import numpy.typing as npt
from flax import struct

from jnd._core.array import NDArray, operand
from jnd._core.errors import as_int


@runtime_checkable
class Dataset(Protocol):
    """Samples that are fetched by position, such as an `io.ImageFolder`."""

    def __len__(self) -> int:
        """The number of samples."""

    def take(self, indices: npt.NDArray[np.int64], /) -> tuple[Any, ...]:
        """`(inputs, *targets)` for these samples."""


# In a tuple `(inputs, *targets)`, each is an array or a pytree of them, with one row a sample.
Samples: TypeAlias = tuple[Any, ...] | Dataset
# An iterable yields such tuples as its batches. A function makes one for each epoch.
Data: TypeAlias = Samples | Iterable[Any] | Callable[[int], Iterable[Any]]


class Batch(struct.PyTreeNode):
    """Rows of data, of which only the first `count` are this batch's own.

    A short last batch is filled up with other samples, so that the step compiles once. Losses and
    metrics leave those out; batch norm's statistics do see them.

    Attributes:
        arrays: `(inputs, *targets)`.
        count: The number of real rows.
        short: What `count` is in the short batch of this data, or 0 if there is none. Static.
    """

    arrays: tuple[Any, ...]
    count: Any
    short: int = struct.field(pytree_node=False, default=0)


def batches(data: Samples, batch_size: int, *, key: jax.Array | None = None) -> Iterator[Batch]:
    """One pass over `data` in batches of one shape: shuffled by `key`, or else in order.

    >>> [int(batch.count) for batch in jnd.training.batches((np.zeros((10, 3)),), 4)]
    [4, 4, 2]
    """
    dataset = as_dataset(data)
    size = min(as_int("batch_size", batch_size, 1), len(dataset))
    return (
        Batch(on_host(tuple(dataset.take(indices))), np.int32(count), len(dataset) % size)
        for indices, count in batch_indices(len(dataset), size, key)
    )


def batch_indices(
    length: int, size: int, key: jax.Array | None
) -> list[tuple[npt.NDArray[np.int64], int]]:
    """The `size` samples of each batch, and how many of them are not padding."""
    order = np.arange(length)
    if key is not None:
        np.random.default_rng(np.asarray(jax.random.key_data(key))).shuffle(order)
    padded = np.resize(order, (-(-length // size), size))
    return [(indices, min(size, length - i * size)) for i, indices in enumerate(padded)]


def as_dataset(data: Any) -> Dataset:
    """`data` as a `Dataset` with at least one sample."""
    dataset = _Arrays(data) if isinstance(data, tuple) else data
    if not isinstance(dataset, Dataset) or hasattr(dataset, "dtype"):
        raise TypeError(
            "data must be a tuple such as (images, labels), or an object with __len__ and take, "
            f"got {type(data).__name__}"
        )
    if not len(dataset):
        raise ValueError("the data has no samples")
    return dataset


def row_count(arrays: Any) -> int:
    """The number of samples in a tree of arrays."""
    shapes = [x.shape for x in jax.tree.leaves(arrays)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(f"the data's arrays must have one row a sample, got shapes {shapes}")
    return int(shapes[0][0])


def take_rows(arrays: tuple[Any, ...], indices: npt.NDArray[np.int64]) -> tuple[Any, ...]:
    """These rows of every array."""
    rows: tuple[Any, ...] = jax.tree.map(lambda x: x[indices], arrays)
    return rows


def on_host(tree: Any) -> Any:
    """The arrays of `tree` as NumPy's, with 64-bit values narrowed as JAX needs."""
    return jax.tree.map(
        lambda x: np.asarray(operand(x)), tree, is_leaf=lambda x: isinstance(x, NDArray | list)
    )


class _Arrays:
    def __init__(self, arrays: tuple[Any, ...]) -> None:
        self._arrays = on_host(arrays)
        self._length = row_count(self._arrays)

    def __len__(self) -> int:
        return self._length

    def take(self, indices: npt.NDArray[np.int64], /) -> tuple[Any, ...]:
        return take_rows(self._arrays, indices)
