"""Recurrences on `lax.scan`, with torch's gate order."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, Rank3, raw, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.op import op
from jnd._kernels.recurrent import Recurrence
from jnd._ops.numerics import wide_gradients
from jnd.nn.functional._arguments import check_shape, floating, integers, shaped_weights, weights
from jnd.nn.functional._dropout import dropout
from jnd.nn.functional._linear import linear

# `(h,)`, or for an LSTM `(h, c)`.
State = tuple[jax.Array, ...]


class CellWeights(NamedTuple):
    """The weights of one layer in one direction."""

    weight_ih: NDArray
    weight_hh: NDArray
    bias_ih: NDArray | None = None
    bias_hh: NDArray | None = None
    weight_hr: NDArray | None = None


GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _check_lengths(input: ArrayLike, lengths: ArrayLike | None) -> None:
    if lengths is not None:
        check_concrete("length", lengths, 0, raw(input).shape[0] + 1)


@op(static_argnames="dropout_p", check=_check_lengths)
def recurrence(
    kind: str,
    input: Rank3,
    initial: Sequence[NDArray] | None,
    cells: list[CellWeights],
    bidirectional: bool = False,
    lengths: ArrayLike | None = None,
    dropout_p: float = 0.0,
    key: jax.Array | None = None,
) -> tuple[NDArray, tuple[NDArray, ...]]:
    """Run a stack of recurrent layers over `(L, N, features)` input.

    `cells` and the first axis of each state run over layers, and within a layer over directions.
    It returns the last layer's outputs and the final states.
    """
    x = floating("input", input)
    hidden = cells[0].weight_hh.shape
    widths = [hidden[1], *[hidden[0] // 4] * (kind == "lstm")]
    shapes = [(len(cells), x.shape[1], width) for width in widths]
    if initial is None:
        states = [jnp.zeros(shape, x.dtype) for shape in shapes]
    else:
        named = zip(("h", "c"), initial, shapes, strict=False)
        states = [shaped_weights(f"the initial {name}", s, x, shape) for name, s, shape in named]

    live = None
    if lengths is not None:
        ends = integers("lengths", lengths)
        check_shape("lengths", ends, x.shape[1:2])
        valid = in_range("length", ends, 0, x.shape[0] + 1)[None, :, None]
        live = (jnp.arange(x.shape[0])[:, None] < ends[None])[..., None]
        # Whatever the padding holds, it must not reach the gradients.
        x = jnp.where(valid, jnp.where(live, x, 0), jnp.nan)

    directions, finals = 1 + bidirectional, []
    for first in range(0, len(cells), directions):
        if first and dropout_p and key is not None:
            x = dropout(x, dropout_p, key=jax.random.fold_in(key, first)).data
        outputs = []
        for i in range(first, first + directions):
            final, y = _one_way(kind, x, tuple(s[i] for s in states), cells[i], live, i > first)
            finals.append(final)
            outputs.append(y)
        x = jnp.concatenate(outputs, -1)
    return wrap(x), tuple(wrap(jnp.stack(each)) for each in zip(*finals, strict=True))


def _one_way(
    kind: str, x: jax.Array, start: State, cell: CellWeights, live: jax.Array | None, reverse: bool
) -> tuple[State, jax.Array]:
    # The input's share of every step is one large product.
    from_input = linear(x, cell.weight_ih, cell.bias_ih if kind == "gru" else None).data
    h, c = start if kind == "lstm" else (start[0], start[0][:, :0])
    bias = jnp.zeros(from_input.shape[2]) if cell.bias_hh is None else cell.bias_hh
    # These cells sum both gate terms, so the two biases can be added once.
    if kind != "gru" and cell.bias_ih is not None:
        bias = weights("bias", bias, x) + weights("bias", cell.bias_ih, x)
    own = [cell.weight_hh, bias, *([] if cell.weight_hr is None else [cell.weight_hr])]
    weight, bias, *projection = (weights("weight", each, x) for each in own)
    steps = jnp.ones(x.shape[:2], bool) if live is None else live[..., 0]
    kernel = Recurrence(kind, reverse)
    # With a projection, autodiff adds up the weights' gradients step by step.
    run = wide_gradients(kernel.__call__) if projection else kernel
    states = run(from_input, h, c, weight, bias, steps, *projection)
    final = (
        tuple(s[0 if reverse else -1] for s in states[: len(start)]) if x.shape[0] != 0 else start
    )
    return final, states[0] if live is None else jnp.where(live, states[0], 0)
