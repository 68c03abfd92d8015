"""Telling the run in a folder from the one that `fit` was asked for."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jnd.training._checkpoints import data_prints, format, step_prints
from jnd.training._checkpoints.leaves import by_position, checksums
from jnd.training._data.feed import Feed
from jnd.training._data.trees import FlatBatch
from jnd.training._progress import Progress

# A run remembers its first state, and this many of the later ones from which `fit` was called.
_MOST_STARTS = 4


class Identity:
    """The fingerprints of one call of `fit`: its starting state, its data and its step.

    Attributes:
        is_later_state: Whether `fit` was given a state that the resumed run had reached.
        is_certain: Whether the resumed run's step is known to be this one.
    """

    def __init__(self, state: Any, key: Any, feeds: list[Feed], record: dict[str, Any]) -> None:
        """`record` is that of the checkpoint that is resumed, or empty."""
        self._key, self._feeds, self._theirs = key, feeds, record.get("identity", {})
        self._shapes = jax.tree.map(_shape_of, state)
        self._starts = [step_prints.sketch((state, key))]
        self._whole = list(map(data_prints.whole_print, feeds))
        self._head = data_prints.Head()
        self._step: dict[str, Any] | None = None
        self._has_batch = self.is_later_state = self.is_certain = False
        self._released = released = record.get("fingerprints", {})
        self._is_first_state = released.get("start") is None
        if self._theirs:
            self._is_first_state = step_prints.are_alike(self._starts[0], self._theirs["starts"][0])
        elif not self._is_first_state:
            stored = format.as_stored(state, record)
            self._is_first_state = released["start"] == format.crc(
                checksums(by_position((stored, key)))
            )

    def note(self, batch: FlatBatch, trace: Callable[[Any, FlatBatch], Any]) -> None:
        """Count the next batch of the first epoch. `trace(state, batch)` gives the step or None."""
        if not self._has_batch and (jaxpr := trace(self._shapes, batch)) is not None:
            self._step = step_prints.step_print(jaxpr)
        self._has_batch = True
        if not self._head.is_full:
            self._head.add(batch)

    def differences(
        self,
        resumed: Any,
        progress: Progress,
        first_batches: Callable[[int], Iterator[FlatBatch]],
        trace: Callable[[Any, FlatBatch], Any],
    ) -> list[str]:
        """In what the resumed run is not this one. `first_batches(n)` reads the data's head."""
        theirs, found = self._theirs, []
        if not self._is_own_state(resumed):
            found.append("other starting weights, or another key")

        count = min(data_prints.MOST_BATCHES, progress.batches if progress.epoch == 0 else 2**31)
        for batch in first_batches(count):
            self.note(batch, trace)
            if self._head.is_full:
                break
        is_other = data_prints.differs(
            theirs.get("head"),
            self._head.print(),
            lambda: data_prints.Head(first_batches(count)).print(),
        )
        for source, ours, saved in zip(
            self._feeds, self._whole, theirs.get("whole", ()), strict=False
        ):
            again = functools.partial(data_prints.whole_print, source)
            is_other = is_other or data_prints.differs(saved, ours, again)
        if (saved := self._released.get("data")) is not None:
            is_other = data_prints.released_print(self._feeds) not in (saved, None)
        if is_other:
            found.append("other data")

        if self._step is not None and theirs.get("step") is not None:
            is_another = step_prints.is_another_step(self._step, theirs["step"])
            self.is_certain = is_another is False
            if is_another:
                found.append("another optimiser, learning rate, loss, augmentation or model")
        return found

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
        later = itertools.chain(known[1:], map(step_prints.sketch, [(resumed, self._key)]))
        self.is_later_state = any(step_prints.are_alike(given, each) for each in later)
        if self.is_later_state:
            others = [each for each in known[1:] if not step_prints.are_alike(given, each)]
            self._starts = [known[0] if known else [], *[*others, given][-_MOST_STARTS:]]
        return self.is_later_state


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype)
