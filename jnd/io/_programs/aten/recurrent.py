"""LSTMs, GRUs and plain recurrent layers, and the packing of their sequences."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnd._core.array import raw, wrap
from jnd.io._programs.aten.random import Draw
from jnd.io._programs.aten.table import Kind, aten, define
from jnd.nn.functional._recurrent import CellWeights, recurrence


def _layers(kind: str, draw: Draw, input: Array, *args: Any) -> Any:
    if not isinstance(args[2], bool):  # Packed data, followed by its batch sizes.
        padded, lengths = _pad_packed(input, args[0], False, 0.0, -1)
        output, *states = _padded_layers(kind, draw, padded, lengths, *args[1:])
        return _pack_padded(output, lengths, False)[0], *states
    if not args[-1]:
        return _padded_layers(kind, draw, input, None, *args[:-1])
    output, *states = _padded_layers(kind, draw, input.swapaxes(0, 1), None, *args[:-1])
    return output.swapaxes(0, 1), *states


def _padded_layers(kind: str, draw: Draw, input: Any, lengths: Any, *args: Any) -> Any:
    hx, params, has_biases, layers, dropout, train, bidirectional = args
    each = len(params) // (layers * (1 + bidirectional))
    groups = [list(map(wrap, params[i : i + each])) for i in range(0, len(params), each)]
    cells = [CellWeights(*(g if has_biases else [*g[:2], None, None, *g[2:]])) for g in groups]
    key = draw() if train and dropout and layers > 1 else None
    initial = hx if kind == "lstm" else [hx]
    output, states = recurrence(kind, input, initial, cells, bidirectional, lengths, dropout, key)
    return output.data, *states


def _cell(kind: str, input: Any, hx: Any, *weights: Any) -> Any:
    initial = [wrap(h[None]) for h in (hx if kind == "lstm" else [hx])]
    cell = CellWeights(*(w if w is None else wrap(w) for w in weights))  # type: ignore[arg-type]
    states = tuple(raw(state)[0] for state in recurrence(kind, input[None], initial, [cell])[1])
    return states if kind == "lstm" else states[0]


@aten("_pack_padded_sequence")
def _pack_padded(input: Array, lengths: Any, batch_first: bool) -> Any:
    ends = np.asarray(lengths)
    if (np.diff(ends) > 0).any() or ends.min() < 1:
        raise ValueError(f"the lengths must be positive and in decreasing order, got {ends}")
    present = np.arange(ends[0])[:, None] < ends
    steps = input.swapaxes(0, 1) if batch_first else input
    return steps[: ends[0]][present], present.sum(1)


@aten("_pad_packed_sequence")
def _pad_packed(
    data: Array, batch_sizes: Sequence[int], batch_first: bool, value: float, total_length: int
) -> Any:
    sizes = np.asarray(batch_sizes)
    sizes = np.pad(sizes, (0, max(total_length - len(sizes), 0)))
    present = np.arange(sizes[0]) < sizes[:, None]
    padded = jnp.full((*present.shape, *data.shape[1:]), value, data.dtype).at[present].set(data)
    return padded.swapaxes(0, 1) if batch_first else padded, present.sum(0)


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _kind = _name.removeprefix("rnn_")
    define({_name: functools.partial(_layers, _kind)}, Kind.RANDOM)
    define({f"{_name}_cell": functools.partial(_cell, _kind)})
