"""Telling the run in a folder from the one that `fit` was asked for."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax

from jnd.training._checkpoints import data_prints, format, step_prints
from jnd.training._checkpoints.leaves import by_position, checksums
from jnd.training._data.feed import Feed
from jnd.training._data.trees import FlatBatch
from jnd.training._progress import Progress

# A run remembers its first state, and this many of the later ones from which `fit` was called.
_MOST_STARTS = 4
# Called as `f(state, batch)` with their shapes, it gives the traced step, or None.
Trace: TypeAlias = Callable[[Any, FlatBatch], Any]
# Called as `f(n)`, it reads the first `n` batches of the run.
FirstBatches: TypeAlias = Callable[[int], Iterator[FlatBatch]]


class Identity:
    """The fingerprints of one call of `fit`: its starting state, its data and its step.

    Attributes:
        is_later_state: Whether `fit` was given a state that the resumed run had reached.
        is_certain: Whether the resumed run's step is known to be this one.
    """

    def __init__(self, state: Any, key: Any, feeds: list[Feed], record: dict[str, Any]) -> None:
        """`record` is that of the checkpoint that is resumed, or empty."""
        self._key, self._feeds, self._theirs = key, feeds, record.get("identity", {})
        self._released = record.get("fingerprints", {})
        self._shapes = jax.tree.map(_shape_of, state)
        self._starts = [step_prints.sketch((state, key))]
        self._read_whole = [
            functools.partial(data_prints.whole_print, source, has_head=source is feeds[0])
            for source in feeds
        ]
        self._whole = [read() for read in self._read_whole]
        self._head = data_prints.Head(feeds[0])
        self._step: dict[str, Any] | None = None
        self._has_batch = self.is_later_state = self.is_certain = False
        if self._theirs:
            self._is_first_state = step_prints.are_alike(self._starts[0], self._theirs["starts"][0])
        elif (start := self._released.get("start")) is not None:
            arrays = by_position((format.as_stored(state, record), key))
            self._is_first_state = start == format.crc(checksums(arrays))
        else:
            self._is_first_state = True

    def note(self, batch: FlatBatch, trace: Trace) -> None:
        """Count the next batch of the first epoch."""
        if not self._has_batch and (jaxpr := trace(self._shapes, batch)) is not None:
            self._step = step_prints.step_print(jaxpr)
        self._has_batch = True
        if not self._head.is_full:
            self._head.add(batch)

    def differences(
        self, resumed: Any, progress: Progress, first_batches: FirstBatches, trace: Trace
    ) -> list[str]:
        """In what the resumed run is not this one."""
        most = data_prints.MOST_BATCHES
        count = min(progress.batches, most) if progress.epoch == 0 else most

        def read_head() -> data_prints.Print:
            self._head = data_prints.Head(self._feeds[0])
            for batch in first_batches(count):
                self.note(batch, trace)
                if self._head.is_full:
                    break
            return self._head.print()

        is_other_data = data_prints.differs(self._theirs.get("head"), read_head(), read_head)
        for prints in zip(
            self._theirs.get("whole", ()), self._whole, self._read_whole, strict=False
        ):
            is_other_data = is_other_data or data_prints.differs(*prints)
        if (saved := self._released.get("data")) is not None:
            is_other_data = data_prints.released_print(self._feeds) not in (saved, None)
        is_other_step = step_prints.is_another_step(self._step, self._theirs.get("step"))
        self.is_certain = is_other_step is False
        found = {
            "other starting weights or another key": not self._is_own_state(resumed),
            "other data": is_other_data,
            "another optimiser, learning rate, loss, augmentation or model": is_other_step,
        }
        return [words for words, is_so in found.items() if is_so]

    def allow_mended_data(self) -> None:
        """From now on, hold a resumed run only to the batches that have been trained on."""
        self._whole = []

    def to_record(self, progress: Progress) -> dict[str, Any]:
        """The fingerprints of the run so far, for JSON."""
        head = self._head.print(progress.batches if progress.epoch == 0 else None)
        return {"starts": self._starts, "whole": self._whole, "head": head, "step": self._step}

    def _is_own_state(self, resumed: Any) -> bool:
        """Whether `fit` was given the run's first state or a later one, which is then noted."""
        (given,), known = self._starts, self._theirs.get("starts", [])
        if self._is_first_state:
            self._starts = known or self._starts
            return True
        later = [*known[1:], step_prints.sketch((resumed, self._key))]
        self.is_later_state = any(step_prints.are_alike(given, each) for each in later)
        if self.is_later_state:
            others = [each for each in known[1:] if not step_prints.are_alike(given, each)]
            self._starts = [known[0] if known else [], *[*others, given][-_MOST_STARTS:]]
        return self.is_later_state


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype)
