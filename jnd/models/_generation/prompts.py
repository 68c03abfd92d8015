"""What `generate` is given to go on from, in any of its forms."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jnd._core.bounds import check_concrete
from jnd._core.faults import check_fault, first_fault
from jnd._core.programs import Program
from jnd.models._generation.rows import EMPTY, Tokens
from jnd.models._inputs.texts import padded_length


class Prompts(NamedTuple):
    """The start of each row.

    Attributes:
        rows: The tokens that the model goes on from, without padding.
        padded: The same as the array that the result begins with, or None if it is to be a list.
        is_single: Whether the input had no axis for the batch.
        source: The tokens that were given, which for an encoder-decoder are not `rows`.
        encoded: The further arguments of `decode`.
    """

    rows: list[Tokens]
    padded: Any
    is_single: bool
    source: list[Tokens] | None
    encoded: tuple[Any, ...] = ()


def has_encoder(model: Any) -> bool:
    """Whether the model's `decode` takes what its `encode` gives."""
    decode = getattr(model, "decode", None)
    return callable(decode) and "encoded" in inspect.signature(decode).parameters


def prompts_of(model: Any, given: Any, mask: Any, settings: dict[str, Any]) -> Prompts:
    """A model of speech takes its own entries out of `settings`, and may add to its "rules"."""
    is_sound = has_encoder(model) and "input_features" in inspect.signature(model.encode).parameters
    main = "input_features" if is_sound else "input_ids"
    inputs = dict(given) if isinstance(given, Mapping) else {main: given}
    inputs.pop("labels", None)
    known = {main, "attention_mask", *(["decoder_input_ids"] if has_encoder(model) else [])}
    if main not in inputs or inputs.keys() - known:
        raise TypeError(
            f"generate takes a dict with {sorted(known)}, got one with {sorted(inputs)}"
        )
    mask = inputs.get("attention_mask") if mask is None else mask
    if is_sound:
        features = np.asarray(inputs[main])
        is_single, is_list, source = features.ndim == 2, False, None
        arguments = {main: features[None] if is_single else features}
    else:
        source, is_list = _rows(model, inputs[main], mask), _is_list(inputs[main])
        is_single = not is_list and np.ndim(inputs[main]) == 1
        if not has_encoder(model):
            padded = None if is_list else np.atleast_2d(np.asarray(inputs[main], np.int32))
            return Prompts(source, padded, is_single, source)
        ids = stacked(source, padded_length(max(map(len, source)), None))
        arguments = {main: ids.clip(0), "attention_mask": (ids != EMPTY).astype(np.int32)}
    encoded, fault = Program(_encode, model)(arguments)
    check_fault(fault)
    starts = _first_tokens(model, settings, encoded, inputs.get("decoder_input_ids"))
    starts = np.broadcast_to(starts, (len(arguments[main]), starts.shape[1]))
    return Prompts(list(starts), None if is_list else starts, is_single, source, (encoded,))


def stacked(rows: list[Tokens], length: int) -> Tokens:
    """Rows as one array, with `EMPTY` after the end of each."""
    return np.stack([np.pad(row, (0, length - len(row)), constant_values=EMPTY) for row in rows])


def _first_tokens(model: Any, settings: dict[str, Any], encoded: Any, given: Any) -> Tokens:
    """Those of the decoder, `(N, T)` or `(1, T)`."""
    config = getattr(model, "config", None)
    start = settings.get("decoder_start_token_id", getattr(config, "decoder_start_token_id", None))
    if given is not None:
        given = np.stack(_rows(model, np.asarray(given), None))
        if start is not None and (given[:, 0] != start).all():  # As transformers does.
            given = np.pad(given, ((0, 0), (1, 0)), constant_values=start)
    elif start is None:
        raise ValueError("the model's config has no decoder_start_token_id: pass that setting")
    settings["decoder_start_token_id"] = start
    if hasattr(model, "_first_tokens"):
        given = model._first_tokens(settings, encoded, given)
    return np.asarray([[start]] if given is None else given, np.int32)


def _is_list(ids: Any) -> bool:
    return isinstance(ids, list | tuple) and any(np.ndim(row) for row in ids)


def _rows(model: Any, ids: Any, mask: Any) -> list[Tokens]:
    rows = [np.asarray(row) for row in (ids if _is_list(ids) else np.atleast_2d(np.asarray(ids)))]
    if any(row.size and row.dtype.kind not in "iu" for row in rows):
        raise TypeError(
            "ids must be integer token ids, or the dict from model.tokenize(text) or "
            "model.tokenize_chat(messages)"
        )
    if mask is not None:
        kept = [
            np.asarray(row) != 0
            for row in (mask if _is_list(mask) else np.atleast_2d(np.asarray(mask)))
        ]
        if [row.shape for row in rows] != [row.shape for row in kept]:
            raise ValueError(
                f"attention_mask must have the shape of ids, got rows of {kept[0].shape}"
            )
        rows = [row[own] for row, own in zip(rows, kept, strict=True)]
    if not rows or any(row.ndim != 1 or not row.size for row in rows):
        raise ValueError(
            "ids must hold one or more prompts, each a row of one or more tokens, got shapes "
            f"{[row.shape for row in rows][:8]}"
        )
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2**31)
    check_concrete("token", np.concatenate(rows), 0, vocabulary)
    return [row.astype(np.int32) for row in rows]


def _encode(model: Any, arguments: dict[str, jax.Array]) -> tuple[Any, jax.Array]:
    return model.encode(**arguments), first_fault()
