"""Packing short texts into full rows, in which each sees only itself."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jnd.training._data.text import IGNORED
from jnd.training._data.trees import InOrder

_COLUMNS = ("input_ids", "attention_mask", "labels")


def pack_rows(lengths: Sequence[int], width: int) -> list[list[int]]:
    """The texts of each row. The longest go first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []
    for text in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if (length := lengths[text]) > width:
            raise ValueError(
                f"Samples: sample {text} has {length} tokens, more than pack={width}. Raise pack, "
                "or cut the text"
            )
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            room, row = width, list[int]()
            rows.append(row)
        else:
            row = with_room[room := rooms[at]].pop()
            if not with_room[room]:
                del rooms[at]
        row.append(text)
        if not with_room.setdefault(room - length, []):
            bisect.insort(rooms, room - length)
        with_room[room - length].append(row)
    return rows


def check_packable(text: Any) -> None:
    """Raise unless `text` has token ids, and nothing that packing would misplace."""
    is_dict = isinstance(text, Mapping) and "input_ids" in text
    if not is_dict or any(name not in _COLUMNS or np.ndim(x) != 1 for name, x in text.items()):
        raise ValueError(
            "Samples: with pack=, a sample is a dict of input_ids, and perhaps an attention_mask "
            f"and labels, with a value for each token. Got {_shapes(text)}"
        )


def packed(rows: Sequence[Sequence[Any]], width: int, pad_id: int) -> InOrder:
    """The batch of these rows of texts. The positions start again with each text."""
    ids, labels, positions, mask = (
        np.full((len(rows), width), fill, np.int32) for fill in (pad_id, IGNORED, 0, 0)
    )
    for i, row in enumerate(rows):
        end = 0
        for text in row:
            kept = np.flatnonzero(text.get("attention_mask", np.ones(len(text["input_ids"]))))
            start, end = end, end + len(kept)
            if end > width:
                raise ValueError("Samples: with pack=, a sample must be the same each time")
            ids[i, start:end], mask[i, start:end] = text["input_ids"][kept], 1
            positions[i, start:end] = np.arange(len(kept))
            # The first token is not to be predicted from the text before.
            labels[i, start + 1 : end] = text.get("labels", text["input_ids"])[kept[1:]]
    return InOrder(input_ids=ids, attention_mask=mask, position_ids=positions, labels=labels)


def _shapes(text: Any) -> Any:
    return {k: np.shape(x) for k, x in text.items()} if isinstance(text, Mapping) else "no dict"
