"""The columns that transformers' tokenizers make, and columns of strings."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

IGNORED = -100
LABELS = ("labels", "label")
# The mask that goes with each column of token ids.
MASKS = {"input_ids": "attention_mask", "decoder_input_ids": "decoder_attention_mask"}
_FILLS = dict.fromkeys((*MASKS.values(), "token_type_ids", "position_ids"), 0)
_FILLS |= {"special_tokens_mask": 1} | dict.fromkeys(LABELS, IGNORED)


def text_fill(name: Any, dtype: Any, pad_id: int) -> int | None:
    """What pads a column of this name, or None if it is not one of text."""
    if name in LABELS and dtype.kind != "i":
        return None
    return pad_id if name in MASKS else _FILLS.get(name)


def is_text(batch: Any) -> bool:
    """Whether `batch`, a model's inputs, is a dict with tokens in it."""
    names = *MASKS, "attention_mask", "labels"  # A decoder's input is made of its labels.
    return isinstance(batch, Mapping) and any(name in batch for name in names)


def mask_of(batch: Any) -> Any:
    """The `attention_mask` of a dict, or of a tuple's inputs. None if it has none."""
    inputs = batch[0] if type(batch) is tuple and batch else batch
    return inputs.get("attention_mask") if isinstance(inputs, Mapping) else None


def without_strings(tree: Any, taken: Collection[str] = ()) -> Any:
    """A batch or a sample without its entries of strings, of which none may be needed."""
    if type(tree) in (tuple, list) and any(isinstance(item, Mapping) for item in tree):
        return tuple(without_strings(item, taken) for item in tree)
    if not isinstance(tree, Mapping) or not any(map(holds_strings, tree.values())):
        return tree
    for name, value in tree.items():
        if (name in LABELS or name in taken) and holds_strings(value):
            remedy = "Number the classes" if name in LABELS else "Tokenize it"
            raise TypeError(f"the entry {name!r} holds strings, where numbers are needed. {remedy}")
    return {name: value for name, value in tree.items() if not holds_strings(value)}


def holds_strings(value: Any) -> bool:
    """Whether `value` is a string, or a column of strings, of their lists or of chat messages."""
    if isinstance(value, np.ndarray):
        kind = value.dtype.kind
        return kind in "UST" or (kind == "O" and value.size > 0 and holds_strings(value.flat[0]))
    if isinstance(value, list | tuple):
        return bool(value) and holds_strings(value[0])
    if isinstance(value, Mapping):
        return bool(value) and all(map(holds_strings, value.values()))
    return isinstance(value, str | bytes)
