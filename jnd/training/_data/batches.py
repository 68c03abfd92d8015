"""Cutting samples into batches."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np
import numpy.typing as npt

from jnd._core.errors import as_int
from jnd.training._data.batcher import Batcher
from jnd.training._data.kinds import recognised
from jnd.training._data.samples import Samples
from jnd.training._data.text import without_strings
from jnd.training._data.traits import Traits
from jnd.training._data.trees import (
    host_view,
    is_list,
    map_arrays,
    narrowed,
    on_host,
    row_count,
    take_rows,
)


@runtime_checkable
class Dataset(Protocol):
    """Samples that are fetched by position, such as an `io.ImageFolder`.

    Any object with `__len__` and `take` is one, and need not subclass this. `fit` shuffles the
    positions for each pass, and fetches the next batches in a thread while the devices work.

    >>> class Squares:
    ...     def __len__(self):
    ...         return 5
    ...     def take(self, indices):
    ...         return indices, indices**2
    >>> [y.tolist() for x, y in jnd.training.batches(Squares(), 3)]
    [[0, 1, 4], [9, 16]]
    """

    def __len__(self) -> int:
        """The number of samples."""

    def take(self, indices: npt.NDArray[np.int64], /) -> Any:
        """The batch of these samples: `(inputs, *targets)`, or any pytree for an objective."""


# A tuple, a dict or another pytree of arrays with one row a sample; `Samples`; or a `Dataset`.
Rows: TypeAlias = Any
# An iterable yields batches. A function makes such an iterable for each epoch.
Data: TypeAlias = Rows | Iterable[Any] | Callable[[int], Iterable[Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch of a tuple of arrays. It unpacks and indexes as that tuple, at its true size.

    `batches` makes these. All those of one pass have the same shapes inside, so they can be
    stacked, and a step that was compiled ahead of time takes each of them.

    Args:
        arrays: The tuple at the full batch size. In a short last batch, other samples fill it up.
        count: The number of rows that are this batch's own.
        short: What `count` is in the short batch of this data, or 0 if there is none. Static, and
            the same in every batch, so that they can be stacked.

    >>> *_, last = jnd.training.batches((np.zeros((10, 3)), np.arange(10)), 4)
    >>> x, labels = last
    >>> x.shape, last.arrays[0].shape, int(last.count)
    ((2, 3), (4, 3), 2)
    """

    arrays: tuple[Any, ...]
    count: Any
    short: int = dataclasses.field(default=0, metadata={"static": True})

    def replace(self, **updates: Any) -> "Batch":
        """A copy with these fields changed."""
        return dataclasses.replace(self, **updates)

    def __iter__(self) -> Iterator[Any]:
        yield from unpadded(self)

    def __getitem__(self, index: int | slice) -> Any:
        return unpadded(self)[index]

    def __len__(self) -> int:
        return len(self.arrays)


def unpadded(batch: Batch) -> Any:
    """The arrays of `batch`, with its own rows alone. With no `count`, `short` is their number."""
    if not batch.short:
        return batch.arrays
    if isinstance(batch.count, jax.core.Tracer):
        raise TypeError(
            "under jit, a batch's size is not known if its data ends in a short one. Unpack it "
            "before the call, as in f(*batch)"
        )
    rows = batch.short if batch.count is None else int(batch.count)
    return map_arrays(lambda x: x[:rows], batch.arrays)


def batches(data: Rows, batch_size: int, *, key: jax.Array | None = None) -> Iterator[Any]:
    """One pass over `data` in batches: shuffled by `key`, or else in order. The last may be short.

    Args:
        data: A tuple, a dict or another pytree of arrays with one row a sample; `Samples`; or a
            `Dataset`.
        batch_size: The number of samples in each batch.
        key: Decides the order. Give each pass a new one.

    Yields:
        For a tuple a `Batch`, which unpacks like one. A dict or another pytree keeps its form.

    >>> [len(x) for x, labels in jnd.training.batches((np.zeros((10, 3)), np.arange(10)), 4)]
    [4, 4, 2]
    """
    size = as_int("batch_size", batch_size, 1)
    dataset = as_dataset(Samples(data) if is_list(data) else recognised(data), size, Traits())
    length = len(dataset)
    size, order = min(size, length), sample_order(dataset, key)

    def batch(first: int) -> Any:
        count = min(size, length - first)
        indices = order.take(np.arange(first, first + size), mode="wrap")
        leaves, structure = take_flat(dataset, indices)
        arrays = jax.tree.unflatten(structure, leaves)
        padded = Batch(arrays, np.int32(count), length % size)
        return (
            padded
            if isinstance(arrays, tuple) and not hasattr(arrays, "_fields")
            else unpadded(padded)
        )

    return map(batch, range(0, length, size))


def sample_order(dataset: Sized, key: Any) -> npt.NDArray[np.int64]:
    """The positions of the samples, shuffled if there is a key or the data of one."""
    order = np.arange(len(dataset))
    if key is not None:
        seed = key if isinstance(key, np.ndarray) else np.asarray(jax.random.key_data(key))
        np.random.default_rng(seed).shuffle(order)
    return dataset.reordered(order, key is not None) if isinstance(dataset, Batcher) else order


class Arrays:
    """Samples in the caller's own memory, whose rows are `narrowed` as they are taken."""

    def __init__(self, arrays: Any) -> None:
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(map_arrays(host_view, arrays, is_list))
        self._length = row_count(self.leaves)

    def __len__(self) -> int:
        return self._length


def holds_samples(data: Any) -> bool:
    """Whether `data` is to be cut into batches, rather than a source of them."""
    batched = isinstance(data, Iterable) or callable(data)
    return (
        not batched or isinstance(data, tuple | Dataset | str | Mapping) or hasattr(data, "dtype")
    )


def as_dataset(
    data: Any, batch_size: int, traits: Traits, *, bare_array: bool = False, by_length: bool = False
) -> Dataset | Arrays:
    """`data` with at least one sample. It may be one array only if `bare_array` says so."""
    is_array = hasattr(data, "dtype")
    is_tree = isinstance(data, Mapping) or not jax.tree_util.all_leaves([data])
    dataset: Dataset | Arrays
    if isinstance(data, Samples):
        if not len(data.dataset):
            raise ValueError("the data has no samples")
        dataset = Batcher(data, batch_size, traits, by_length=by_length)
    elif isinstance(data, Dataset) and not is_array:
        dataset = data
    elif bare_array if is_array else is_tree and not isinstance(data, list | None):
        dataset = Arrays(without_strings(data, traits.names))
    else:
        raise TypeError(
            "data must be a tuple such as (images, labels), a dict of arrays, training.Samples, or "
            f"an object with __len__ and take, got {type(data).__name__}"
        )
    if not len(dataset):
        raise ValueError("the data has no samples")
    return dataset


def take_flat(dataset: Dataset | Arrays, indices: npt.NDArray[np.int64]) -> tuple[list[Any], Any]:
    """The host arrays of these samples, and their tree."""
    if isinstance(dataset, Arrays):
        return list(map(narrowed, take_rows(dataset.leaves, indices))), dataset.structure
    taken = without_strings(dataset.take(indices))
    leaves, structure = jax.tree.flatten(on_host(tuple(taken) if type(taken) is list else taken))
    if (rows := row_count(leaves)) != len(indices):
        raise ValueError(f"the dataset's take gave {rows} samples for {len(indices)} indices")
    return leaves, structure
