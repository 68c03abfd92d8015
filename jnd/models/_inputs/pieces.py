"""Text from tokens as they come."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_CONTEXT = 8


def pieces(tokenizer: Any, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
    """The text of `tokens`, which follow those `before`, in pieces that end at whole characters.

    Bytes that make no character become U+FFFD.
    """
    # How a token is spelt can depend on the one before it.
    shown, waiting = list(before[-_CONTEXT:]), list[int]()

    def new_text() -> str:
        old, whole = tokenizer.decode(shown), tokenizer.decode(shown + waiting)
        # A stray byte can spoil the characters before it, which are out already.
        return str(whole[len(old) :] if whole.startswith(old) else tokenizer.decode(waiting))

    for token in tokens:
        waiting.append(token)
        if (text := new_text()) and not text.endswith("\ufffd"):
            yield text
            shown, waiting = waiting, []
    yield new_text()
