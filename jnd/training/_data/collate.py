"""Joining samples into a batch, with their ragged axes padded."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jnd._core.array import operand
from jnd._core.dtypes import cast_exactly
from jnd.training._data.lengths import Sizes
from jnd.training._data.text import MASKS, text_fill, without_strings
from jnd.training._data.trees import InOrder, is_list, map_arrays


class Sample(NamedTuple):
    """A sample's arrays, on the host, and their tree."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, sample: Any, taken: Collection[str], places: dict[Any, int]) -> "Sample":
        """That of a dict, a tuple or an array, without its strings.

        `places` gives the order of a dict's keys, and is told of new ones.
        """
        if isinstance(sample, str):
            raise TypeError(
                "it is a string. Give a function that makes numbers of it, as in "
                "training.Samples(texts, model.tokenize)"
            )
        if is_list(sample) and sample and np.ndim(sample[0]) and hasattr(sample[0], "dtype"):
            sample = tuple(sample)  # As in a loader's batch, `[inputs, target]`.
        sample = without_strings(sample, taken)
        if isinstance(sample, Mapping):
            names = sorted(sample, key=lambda name: places.setdefault(name, len(places)))
            sample = {name: sample[name] for name in names}
        arrays = map_arrays(_array, sample, is_list)
        leaves, structure = jax.tree.flatten(arrays)
        if not leaves:
            raise TypeError("it holds no numbers. Give Samples a function that makes them")
        return cls(leaves, structure)

    @property
    def sizes(self) -> list[int]:
        """The shapes of all its arrays, end to end."""
        return [n for x in self.leaves for n in x.shape]


class Collator:
    """Stacks samples that are like the given ones.

    Args:
        first: Any of them.
        varies: Which of their `sizes` differ.
        fill: The values that pad arrays other than text, by key or position.
        axis: The axis of those whose lengths are wanted, if it is known.
    """

    def __init__(
        self, first: Sample, varies: Any, fill: Mapping[Any, float], axis: int | None
    ) -> None:
        self._structure, self._ranks = first.structure, [x.ndim for x in first.leaves]
        self._paths = [
            tuple(map(_key, path))
            for path, _ in jax.tree.leaves_with_path(first.structure.unflatten(first.leaves))
        ]
        self._names = [path[-1] if path else 0 for path in self._paths]
        if unknown := [name for name in fill if name not in self._names]:
            raise ValueError(f"Samples: fill names {unknown[0]!r}, but a sample has {self._names}")
        self._fill, self._varies = fill, self._by_array(varies)
        self._axes = {
            i: _length_axes(name, self._varies[i], axis)
            for i, name in enumerate(self._names)
            if name in fill
        }

    def check(self, sample: Sample) -> None:
        """Raise unless `sample` has the arrays that the others have."""
        if sample.structure != self._structure or [x.ndim for x in sample.leaves] != self._ranks:
            shapes = sample.structure.unflatten([x.shape for x in sample.leaves])
            others = self._structure.unflatten([("n",) * rank for rank in self._ranks])
            raise ValueError(f"it has the shapes {shapes}, but another has {others}")

    def __call__(self, samples: Sequence[Sample], sizes: Sizes, pad_id: int) -> Any:
        """The batch, in which each sample's arrays have these sizes."""
        arrays, extras = [], {}
        for i, shape in enumerate(self._by_array(sizes)):
            column, name, path = [s.leaves[i] for s in samples], self._names[i], self._paths[i]
            filled = [x for x in column if x.size] or column  # An empty list has no true dtype.
            dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{x.dtype for x in filled}))
            is_ragged = any(self._varies[i]) or any(x.shape != shape for x in column)
            fill = self._fill.get(name, text_fill(name, dtype, pad_id))
            if is_ragged and (fill is None or (name not in self._fill and len(shape) != 1)):
                raise ValueError(
                    f"Samples: {name!r} differs in shape from one sample to another. Name the "
                    f"value that pads it, as in fill={{{name!r}: 0}}, and batches give its lengths"
                )
            arrays.append(stacked(column, shape, dtype, fill if is_ragged else None))
            if name in MASKS and name not in self._fill:
                if is_ragged and (*path[:-1], MASKS[name]) not in self._paths:
                    present = [np.ones(len(x), np.int32) for x in column]
                    extras[path] = MASKS[name], stacked(present, shape, np.int32, 0)
            elif i in self._axes:
                lengths = np.array([x.shape for x in column], np.int32)[:, self._axes[i]]
                extras[path] = f"{name}_lengths", lengths
        batch = self._structure.unflatten(arrays)
        if () in extras:  # A bare array is the inputs, and its lengths are no target.
            return ((batch, extras[()][1]),)
        for path, (name, extra) in extras.items():
            batch = _beside(batch, path, name, extra)
        return batch

    def column_of(self, name: str) -> int | None:
        """Which of a sample's `sizes` is the length of its one vector of this name, if any."""
        found = [i for i, each in enumerate(self._names) if each == name and self._ranks[i] == 1]
        return sum(self._ranks[: found[0]]) if len(found) == 1 else None

    def text_shapes(self, batch: Any, needed: Sizes) -> list[tuple[int, ...]] | None:
        """The shapes of the batch's arrays, with those of text no longer than is `needed`."""
        if (column := self.column_of("input_ids")) is None:
            return None
        return [
            (len(x), min(x.shape[1], int(needed[column])))
            if x.ndim == 2 and text_fill(_key(path[-1]), x.dtype, 0) is not None
            else x.shape
            for path, x in jax.tree.leaves_with_path(batch)
        ]

    def _by_array(self, sizes: Any) -> list[tuple[Any, ...]]:
        ends = np.cumsum(self._ranks)
        return [
            tuple(sizes[end - n : end].tolist()) for n, end in zip(self._ranks, ends, strict=True)
        ]


def stacked(arrays: Sequence[Any], shape: Sequence[int], dtype: Any, fill: float | None) -> Any:
    """The arrays along a new first axis, each at the start of a block of `shape` and `fill`."""
    if fill is None:
        return np.stack(arrays).astype(dtype, copy=False)
    value = cast_exactly(np.asarray(fill), np.dtype(dtype), "name another fill")
    batch = np.full((len(arrays), *shape), value)
    for row, x in zip(batch, arrays, strict=True):
        row[tuple(map(slice, x.shape))] = x
    return batch


def _array(x: Any) -> Any:
    if type(x) is list and x and type(x[0]) is int:  # A quick way for token ids.
        x = np.array(x)
    return np.asarray(operand(np.asarray(x) if type(x) in (int, float) else x))


def _key(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name))


def _length_axes(name: Any, varies: tuple[bool, ...], axis: int | None) -> int | list[int]:
    if not varies or (axis is not None and not -len(varies) <= axis < len(varies)):
        raise ValueError(f"Samples: {name!r} has {len(varies)} axes, so no such axis to pad")
    axes = [i for i, differs in enumerate(varies) if differs or len(varies) == 1]
    if axis is None and not axes:
        raise ValueError(
            f"Samples: {name!r} has one shape in the samples that were read. Say which of its axes "
            "has the lengths, as in axis=0"
        )
    return axis if axis is not None else axes[0] if len(axes) == 1 else axes


def _beside(tree: Any, path: tuple[Any, ...], name: str, extra: Any) -> Any:
    """`tree` with `extra` under `name` beside the array at `path`; in a tuple, paired with it."""
    first, *rest = path
    if isinstance(tree, Mapping):
        if not rest and name in tree:
            raise ValueError(f"Samples: the lengths of {first!r} would replace the entry {name!r}")
        added = {first: _beside(tree[first], tuple(rest), name, extra)} if rest else {name: extra}
        return InOrder({**tree, **added})
    item = _beside(tree[first], tuple(rest), name, extra) if rest else (tree[first], extra)
    return (*tree[:first], item, *tree[first + 1 :])
