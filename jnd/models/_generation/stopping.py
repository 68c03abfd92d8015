"""Telling when a sequence has ended."""

import math
import time
from collections.abc import Sequence
from typing import Any

from jnd.models._generation.settings import Decoding


class Stopping:
    """A call's stop tokens, stop strings and time limit."""

    def __init__(self, model: Any, decoding: Decoding) -> None:
        self._tokens, self._strings = frozenset(decoding.stops), decoding.stop_strings
        self._deadline = time.monotonic() + decoding.seconds
        self.needs_the_host = bool(self._strings) or decoding.seconds < math.inf
        if self._strings:
            if not hasattr(type(model), "tokenizer") and not hasattr(model, "tokenizer"):
                raise TypeError("stop_strings needs a model with a tokenizer: use stop_tokens")
            self._tokenizer = model.tokenizer
            # A token is at least a byte, and the first may be spelt otherwise.
            self._reach = max(len(text.encode()) for text in self._strings) + 1

    def is_late(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() > self._deadline

    def ends(self, row: Sequence[int], token: int) -> bool:
        """Whether `token`, after `row`, is a stop token or completes a stop string."""
        if token in self._tokens or not self._strings:
            return token in self._tokens
        tail = list(row[-self._reach :])
        before, text = (self._tokenizer.decode(x, False) for x in (tail, [*tail, token]))
        old = len(before.rstrip("\ufffd"))  # That stands for the first bytes of a character.
        return any(each in text[max(old - len(each) + 1, 0) :] for each in self._strings)
