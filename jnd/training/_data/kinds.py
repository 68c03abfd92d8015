"""Telling samples from batches."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jnd.training._data.samples import Samples, is_indexed
from jnd.training._data.text import LABELS, holds_strings, without_strings
from jnd.training._data.trees import is_list

_HOW = "For samples, pass training.Samples(data). For batches that are ready, leave out batch_size="


def recognised(data: Any, batch_size: int | None = None) -> Any:
    """`data`, as `Samples` if it is a collection of them. `batch_size` is what the user gave."""
    if isinstance(data, Samples | str) or hasattr(data, "dtype"):
        return data
    if isinstance(data, Mapping):
        return Samples(data) if any(map(_is_ragged, data.values())) else data
    if isinstance(data, list):
        return Samples(data) if data and _lists_samples(data, batch_size) else data
    if is_indexed(data):
        # That of `datasets` can be iterated, and has a `take` of another kind.
        is_by_position = not isinstance(data, Iterable) and not hasattr(data, "take")
        if is_by_position or hasattr(data, "column_names"):
            return Samples(data)
    return data


def check_is_batch(item: Any) -> None:
    """Raise if what an iterable has given is plainly one sample."""
    if _is_sample(item):
        raise TypeError(
            "the data gave one sample where a batch was expected. Have it yield batches, or pass "
            "training.Samples(list(data))"
        )


def _is_sample(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return isinstance(item, str)
    is_one_text = "input_ids" in item and len(_shape(item["input_ids"])) == 1
    is_one_text &= "label" not in item or not _shape(item["label"])
    return is_one_text or any(name in item and not _shape(item[name]) for name in LABELS)


def _lists_samples(data: list[Any], batch_size: int | None) -> bool:
    if _is_sample(first := data[0]):
        return True
    if batch_size is None:
        return False
    parts = without_strings(tuple(first) if is_list(first) else first)
    shapes = [_shape(x) for x in jax.tree.leaves(_plain(parts), is_leaf=is_list)]
    if () in shapes:
        return True
    if not shapes or (shapes[0][0] == batch_size and max(map(len, shapes)) > 1):
        return False
    doubt = (
        f"batch_size={batch_size} was given with a list whose first item has the shapes {shapes}"
    )
    if len(data) >= batch_size:
        raise ValueError(f"{doubt}, and may be a sample or a batch. {_HOW}")
    warnings.warn(f"{doubt}. Its few items are taken for batches. {_HOW}", stacklevel=6)
    return False


def _plain(tree: Any) -> Any:
    return tuple(tree.values()) if isinstance(tree, Mapping) else tree


def _shape(x: Any) -> tuple[int, ...]:
    """That of an array, or of nested lists by their first items."""
    if isinstance(x, list | tuple):
        return (len(x), *(_shape(x[0]) if x else ()))
    return tuple(getattr(x, "shape", ()))


def _is_ragged(column: Any) -> bool:
    if hasattr(column, "column_names"):
        return True
    is_nested = isinstance(column, list) or (
        isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1
    )
    return is_nested and not holds_strings(column) and len(set(map(_shape, column))) > 1
