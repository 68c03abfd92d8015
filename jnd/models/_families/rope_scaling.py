"""The rotary embedding that a config asks for, with the schemes that lengthen a model's reach."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jnd import nn
from jnd._core.errors import check_choice
from jnd.models._hub.config import check_field

_TRAINED = "original_max_position_embeddings"
# For each `rope_type`, the settings that it needs, and those that it may have.
_SETTINGS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (_TRAINED,)),
    "yarn": (("factor",), (_TRAINED, "attention_factor", "beta_fast", "beta_slow")),
}


def rotary(
    dim: int, base: float, scaling: Mapping[str, Any] | None, length: int
) -> nn.RotaryEmbedding:
    """For heads of width `dim`, in a model whose `max_position_embeddings` is `length`."""
    given = {name: value for name, value in (scaling or {}).items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    check_choice("rope_type", kind, tuple(_SETTINGS))
    needed, optional = _SETTINGS[kind]
    if unknown := given.keys() - {*needed, *optional}:
        raise ValueError(f"{min(unknown)!r:.80} is not supported with rope_type={kind!r}")
    for name in {*needed, *given}:
        check_field(f"rope_scaling's {name}", given.get(name), float)
    factor, trained = given.get("factor", 1.0), given.get(_TRAINED, length)
    pairs = np.arange(dim // 2)
    kept, gain = np.zeros(len(pairs)), 1.0  # The share of each frequency that is left as it is.
    if kind == "llama3":
        turns = trained / (2 * math.pi * base ** (2 * pairs / dim))
        kept = np.interp(turns, [given["low_freq_factor"], given["high_freq_factor"]], [0, 1])
    elif kind == "yarn":
        # The pairs that turn this many times within the trained length.
        fast, slow = (
            dim / 2 * math.log(trained / (2 * math.pi * turns), base)
            for turns in (given.get("beta_fast") or 32, given.get("beta_slow") or 1)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), dim - 1)
        kept = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        gain = given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    stretch = 1 / (kept + (1 - kept) / factor)
    return nn.RotaryEmbedding(dim, base, stretch=stretch.tolist() if given else 1.0, gain=gain)
