"""Telling the user when batches keep coming in new shapes, each of which is compiled."""

import warnings
from typing import Any

import jax

from jnd.training._data.trees import FlatBatch

# `Samples` and a short last batch stay below this.
_TOO_MANY = 6


class ShapeWatch:
    """The shapes of a run's batches, and the time that the first step of each has taken."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[Any, ...], float] = {}

    def note(self, batch: FlatBatch, seconds: float) -> None:
        """Count a step that took this long to start. It warns once."""
        if len(self._seconds) >= _TOO_MANY:
            return
        self._seconds.setdefault(tuple(x.shape for x in batch.leaves), seconds)
        if len(self._seconds) == _TOO_MANY:
            warnings.warn(
                f"fit: the step has been compiled for {_TOO_MANY} shapes of batch, which took "
                f"{sum(self._seconds.values()):.1f} s, and each new one costs as much again. "
                f"{self._cause(batch)} Pad the batches to a few sizes, or give the samples to "
                "training.Samples, which does",
                stacklevel=7,
            )

    def _cause(self, batch: FlatBatch) -> str:
        paths = jax.tree.leaves_with_path(batch.structure.unflatten(batch.leaves))
        axes = [
            (sorted({shape[axis] for shape in shapes}), axis, jax.tree_util.keystr(path))
            for (path, _), shapes in zip(paths, zip(*self._seconds, strict=False), strict=False)
            for axis in range(min(map(len, shapes)))
        ]
        sizes, axis, name = max(axes, key=lambda each: len(each[0]), default=([], 0, ""))
        return f"Axis {axis} of batch{name} varies: it has had the sizes {sizes}."
