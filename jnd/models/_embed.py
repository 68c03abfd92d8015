"""From texts to vectors."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jnd._core.array import NDArray, raw, wrap
from jnd._core.faults import check_fault, first_fault
from jnd._core.programs import Program
from jnd.models._inputs import texts as text_inputs
from jnd.models._model import Model
from jnd.models._pooling import Pooling
from jnd.nn._base.fusion import fused

# Texts are tokenized and sorted this many at a time, so that memory does not grow with them.
_TEXTS_AT_ONCE = 16384
_TOKENS_A_BATCH = 2048
# Rows have at least the second length, but for a lone short text.
_SHORT, _USUAL = 32, 128


def embed(
    model: Any,
    texts: str | Sequence[str],
    *,
    prompt: str | None = None,
    normalize: bool | None = None,
    max_length: int | None = None,
) -> NDArray:
    """A float32 vector for each text, `(N, width)`, or `(width,)` for one string.

    A model of sentence-transformers is cut, pooled and normalised as its files say. For any other,
    a vector is the mean of the last hidden state, or a language model's last token. Texts are
    packed into rows in which they do not see each other, so that one or two shapes are compiled.

    Args:
        model: A model of text with a tokenizer, as from `pretrained`.
        texts: A string, or a list of them.
        prompt: What to put before each, such as "query: ". By default the model's own, if any.
        normalize: Whether to scale the vectors to length 1. By default, as the model says.
        max_length: Where to cut a text, in tokens. By default at the model's `max_seq_length`.

    >>> model = jnd.models.pretrained("sentence-transformers/all-MiniLM-L6-v2")  # doctest: +SKIP
    >>> jnd.models.embed(model, ["A cat.", "Two dogs run."]).shape  # doctest: +SKIP
    (2, 384)
    """
    if (
        not isinstance(model, Model)
        or not hasattr(model, "features")
        or hasattr(model, "preprocess")
    ):
        raise TypeError(
            f"embed takes a model of text from models.pretrained, got a {type(model).__name__}"
        )
    given, pooling = text_inputs.as_texts("texts", texts), Pooling(model, prompt, normalize)
    stated = min(
        filter(None, (pooling.max_length, getattr(model, "max_length", None))), default=None
    )
    most = text_inputs.limit(
        model, (stated if pooling.max_length else None) if max_length is None else max_length
    )
    program, vectors = Program(_hidden, model), []
    for start in range(0, len(given) or 1, _TEXTS_AT_ONCE):
        some = [pooling.prepared(text) for text in given[start : start + _TEXTS_AT_ONCE] or ["a"]]
        rows = [each.ids for each in text_inputs.encoded(model._files, some, None, most)]
        if not all(rows):
            raise ValueError(f"text {start + rows.index([])} has no tokens, and so no vector")
        found = dict(_pooled(program, model, rows, pooling))
        vectors.append(pooling.finished(np.stack([found[i] for i in range(len(rows))])))
    whole = np.concatenate(vectors)[: len(given)]
    return wrap(jax.device_put(whole[0] if isinstance(texts, str) else whole))


def _pooled(
    program: Program, model: Any, texts: list[list[int]], pooling: Pooling
) -> Iterator[tuple[int, Any]]:
    """Each text's number and vector."""
    pending: list[Any] = []
    for length, rows in _batches(model, list(map(len, texts))):
        ids, mask, positions = np.zeros((3, len(rows), length), np.int32)
        places = []
        for r, row in enumerate(rows):
            end = 0
            for i in row:
                span, end = slice(end, end + len(texts[i])), end + len(texts[i])
                ids[r, span], mask[r, span], positions[r, span] = texts[i], 1, range(len(texts[i]))
                places.append((i, r, span))
        # The next batch runs while the last is pooled.
        ready, pending = pending, [(program(ids, mask, positions), places)]
        yield from _of_batches(ready, pooling)
    yield from _of_batches(pending, pooling)


def _of_batches(batches: list[Any], pooling: Pooling) -> Iterator[tuple[int, Any]]:
    for (hidden, fault), places in batches:
        check_fault(fault)
        states = np.asarray(hidden, np.float32)
        yield from ((i, pooling.pooled(states[r, span])) for i, r, span in places)


def _batches(model: Any, lengths: list[int]) -> Iterator[tuple[int, list[list[int]]]]:
    """A length, and rows of the numbers of texts that fit into it, with the longest texts first."""
    left = sorted((n, i) for i, n in enumerate(lengths))
    is_packed, most = hasattr(model, "_packed_features"), getattr(model, "max_length", None)
    least = _USUAL if is_packed and sum(lengths) > _USUAL else _SHORT
    # A few rows go one at a time, through the program that a lone text has too.
    is_few = sum(lengths) <= _TOKENS_A_BATCH // 2
    while left:
        length = text_inputs.padded_length(max(left[-1][0], least), most)
        rows: list[list[int]] = [
            [] for _ in range(1 if is_few else max(_TOKENS_A_BATCH // length, 1))
        ]
        for row in rows:
            room = length
            while (is_packed or not row) and (fitting := bisect.bisect(left, (room + 1,))):
                size, i = left.pop(fitting - 1)
                row.append(i)
                room -= size
        yield length, rows


def _hidden(model: Any, ids: jax.Array, mask: jax.Array, positions: jax.Array) -> Any:
    if hasattr(model, "_packed_features"):
        return raw(fused(model._packed_features, (ids, mask, positions), {})), first_fault()
    return raw(model.features(ids, mask)), first_fault()
