"""From texts to a model's arguments, and from ids back to text."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jnd._core.errors import as_int
from jnd.models._inputs.tokenizer import special_tokens

Batch = dict[str, npt.NDArray[np.int32]]

IGNORED = -100
_SHORTEST = 16
# Files give a huge number where they mean no limit.
_UNLIMITED = 10**9


def tokenize(model: Any, text: Any, pair: Any, max_length: int | None) -> Batch:
    """`Model.tokenize`."""
    firsts, most = as_texts("text", text), limit(model, max_length)
    seconds = None if pair is None else as_texts("pair", pair)
    if seconds is not None and (len(seconds), type(pair) is str) != (
        len(firsts),
        type(text) is str,
    ):
        raise ValueError(f"pair must have one text for each of the {len(firsts)}, got {pair!r:.60}")
    found = encoded(model._files, firsts, seconds, most)
    rows = [{"input_ids": each.ids} for each in found]
    if pair is not None and "token_type_ids" in inspect.signature(model.__call__).parameters:
        rows = [row | {"token_type_ids": x.type_ids} for row, x in zip(rows, found, strict=True)]
    return collated(model, rows, most, alone=isinstance(text, str))


def as_texts(name: str, given: Any) -> list[str]:
    """One text or several, as a list."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    texts = list(given) if is_many else [given]
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            at = f" at index {i}" if is_many else ""
            raise TypeError(f"{name} must be a string or a list of them, got {text!r:.60}{at}")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise ValueError(f"{name} has bytes that are not UTF-8, in {text!r:.60}")
    return list(map(str, texts))


def limit(model: Any, asked: int | None) -> int | None:
    """The most tokens that a text may keep."""
    own = getattr(model, "max_length", None)
    if asked is not None:
        if as_int("max_length", asked, 1) > (own or asked):
            raise ValueError(f"the model has positions for {own} tokens, got max_length={asked}")
        return asked
    settings = model._files.tokenizer_settings
    stated = settings.get("model_max_length") or settings.get("max_len")
    limits = [int(n) for n in (own, stated) if isinstance(n, int | float) and 0 < n < _UNLIMITED]
    return min(limits, default=None)


def encoded(
    files: Any, firsts: list[str], seconds: list[str] | None, most: int | None
) -> list[Any]:
    """The tokenizer's encodings, with the special tokens, and cut to `most` tokens."""
    with files.plain_tokenizer() as tokenizer:
        side = files.tokenizer_settings.get("truncation_side", "right")
        return _encoded(tokenizer, firsts, seconds, most, side)


def _encoded(
    tokenizer: Any, firsts: list[str], seconds: list[str] | None, most: int | None, side: str
) -> list[Any]:
    inputs = (
        [(text,) for text in firsts] if seconds is None else list(zip(firsts, seconds, strict=True))
    )
    found: list[Any] = tokenizer.encode_batch_fast(firsts if seconds is None else inputs)
    for i, texts in enumerate(inputs):
        if most is not None and len(found[i]) > most:
            room = most - tokenizer.num_special_tokens_to_add(seconds is not None)
            if room < len(texts):
                raise ValueError(f"max_length={most} leaves no room beside the special tokens")
            parts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            # The longer of a pair is cut first.
            for count, part in zip((len(parts), 1), sorted(parts, key=len), strict=False):
                part.truncate(room // count, direction=side)
                room -= len(part)
            found[i] = tokenizer.post_process(*parts)
    return found


def padded_length(longest: int, most: int | None) -> int:
    """The least of a few lengths that holds `longest` tokens."""
    length = max(1 << (longest - 1).bit_length(), _SHORTEST)
    return length if most is None else min(length, most)


def collated(model: Any, rows: list[dict[str, Any]], most: int | None, alone: bool) -> Batch:
    """Rows of ids, and of what goes with them, as arrays with a mask."""
    if not rows:
        raise ValueError("there is nothing to tokenize: the list is empty")
    lengths = np.array([len(row["input_ids"]) for row in rows])
    length = lengths[0] if alone else padded_length(int(lengths.max()), most)
    mask = np.arange(length) < lengths[:, None]
    fills = {"input_ids": pad_id(model), "labels": IGNORED}
    batch = {name: np.full(mask.shape, fills.get(name, 0), np.int32) for name in rows[0]}
    for name, array in batch.items():
        array[mask] = [token for row in rows for token in row[name]]
    batch = {"input_ids": batch["input_ids"], "attention_mask": mask.astype(np.int32)} | batch
    return {name: x[0] for name, x in batch.items()} if alone else batch


def pad_id(model: Any) -> int:
    """A token to fill rows with. Masks hide it, and decoding leaves it out if it is special."""
    named = special_tokens(model._files.tokenizer_settings)
    ids = [model.tokenizer.token_to_id(named.get(name, "")) for name in ("pad_token", "eos_token")]
    ids.insert(1, getattr(model.config, "pad_token_id", None))
    size = getattr(model.config, "vocab_size", _UNLIMITED)
    return next((int(i) for i in ids if i is not None and i < size), 0)


def detokenize(files: Any, ids: Any) -> Any:
    """`Model.detokenize`."""
    rows = ids if isinstance(ids, Sequence) else np.asarray(ids)
    if len(rows) and np.ndim(rows[0]):
        return [detokenize(files, row) for row in rows]
    tokens = np.asarray(rows)
    if tokens.size and (tokens.dtype.kind not in "iu" or tokens.min() < 0):
        raise ValueError(f"ids must be integers from 0 up, got {tokens.tolist()!r:.60}")
    text = files.tokenizer.decode(tokens.tolist())
    if files.model_type == "whisper":  # Its timestamps are not marked as special.
        text = re.sub(r"<\|\d+\.\d+\|>", "", text)
    is_lossless = type(files.tokenizer.model).__name__ == "BPE"
    if files.tokenizer_settings.get("clean_up_tokenization_spaces") and not is_lossless:
        text = re.sub(r" ([.?!,])", r"\1", text).replace(" ' ", "'")
        text = re.sub(r" (n't|'m|'s|'ve|'re)", r"\1", text)
    return text
