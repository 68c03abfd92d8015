"""Gradient accumulation: a batch that goes through the model a part at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd import nn
from jnd.nn._base.parameters import buffers, overlay
from jnd.training._batches import row_count
from jnd.training._layout import Layout


def train_in_parts(
    model: nn.Layer, inputs: Any, key: jax.Array, parts: int, layout: Layout
) -> tuple[Any, nn.Layer]:
    """`nn.train`, holding the activations of only one of the `parts` of the batch at a time.

    The outputs are joined before the loss sees them, and the backward pass runs each part again.
    An average of the parts' own gradients would be wrong for a loss that weighs its samples,
    ignores some, or compares them.
    """
    if parts == 1:
        return nn.train(model, inputs, key=key)
    layout.check_divides(rows := row_count(inputs), parts)

    def train_part(state: nn.Layer, part: tuple[Any, jax.Array]) -> tuple[nn.Layer, Any]:
        output, trained = nn.train(overlay(model, state), part[0], key=part[1])
        return buffers(trained), output

    def cut(x: jax.Array) -> jax.Array:
        # A part takes every nth row, so that each device has its share of it already.
        return x.reshape(rows // parts, parts, *x.shape[1:]).swapaxes(0, 1)

    def join(y: jax.Array) -> jax.Array:
        if y.ndim == 1:  # A scalar, such as an auxiliary loss.
            return jnp.mean(y)
        if y.shape[1] != rows // parts:
            raise ValueError(
                f"with accumulate={parts}, each output of the model must be a scalar or have one "
                f"row a sample, but for {rows // parts} samples one has shape {y.shape[1:]}"
            )
        return layout.split_along(y.swapaxes(0, 1).reshape(rows, *y.shape[2:]), 0)

    each = layout.split_along(jax.tree.map(cut, inputs), 1), jax.random.split(key, parts)
    state, outputs = lax.scan(jax.checkpoint(train_part, prevent_cse=False), buffers(model), each)
    return jax.tree.map(join, outputs), overlay(model, state)
