"""The loss of a language model, which never holds the logits of all its tokens."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd import nn
from jnd._core.array import raw, wrap
from jnd.nn import functional as F
from jnd.nn._base.context import call
from jnd.training._data.text import IGNORED
from jnd.training._steps.calling import arguments
from jnd.training._steps.metrics import weighted_mean

# About this many logits are held at once, but enough rows are taken for a quick product.
_MOST_LOGITS, _LEAST_ROWS = 1 << 23, 128


def has_separate_head(model: Any) -> bool:
    """Whether the model's call is just `model.logits(model.features(...))`."""
    owner = next(cls for cls in type(model).__mro__ if "__call__" in vars(cls))
    return "features" in vars(owner) and "logits" in vars(owner)


def next_tokens(inputs: Mapping[str, Any], targets: tuple[Any, ...]) -> Any:
    """The label for each position but the last, `(N, T - 1)`. With no labels, all are learnt."""
    if "input_ids" not in inputs:
        raise TypeError(f"a language model needs input_ids, but the batch has {list(inputs)}")
    ids, mask = raw(inputs["input_ids"]), inputs.get("attention_mask")
    labels = raw(targets[0]) if targets else ids
    if labels.shape != ids.shape or ids.ndim != 2:
        raise ValueError(
            f"a language model's input_ids and labels must both be (N, T), got {ids.shape} and "
            f"{labels.shape}. The labels are shifted for it"
        )
    labels = labels[:, 1:].astype(jnp.result_type(int))
    if mask is not None and raw(mask).shape == ids.shape:
        present = raw(mask) != 0
        labels = jnp.where(present[:, 1:] & present[:, :-1], labels, IGNORED)
    if not targets and (positions := inputs.get("position_ids")) is not None:
        labels = jnp.where(jnp.diff(raw(positions)) > 0, labels, IGNORED)  # A new text begins.
    return wrap(labels)


def next_token_scores(
    names: tuple[str, ...], is_sharded: bool, model: Any, batch: Any, ctx: nn.Context
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """An objective: the cross entropy of `(inputs, labels)`, and the accuracy under each name."""
    inputs, labels = batch[0], raw(batch[1]).ravel()
    hidden = raw(call(model.features, *arguments(model, inputs), ctx))[:, :-1]
    hidden, head = hidden.reshape(len(labels), hidden.shape[-1]), _Head(model)
    classes = jax.eval_shape(lambda x: head(x, ctx.inference()), hidden[:1]).shape[-1]
    pieces = max(1, -(-len(labels) // max(_LEAST_ROWS, _MOST_LOGITS // classes)))
    size = -(-len(labels) // (8 * pieces)) * 8
    order = jnp.arange(size * pieces)
    labels = jnp.pad(labels, (0, len(order) - len(labels)), constant_values=IGNORED)
    hidden = jnp.pad(hidden, ((0, len(order) - len(hidden)), (0, 0)))
    if is_sharded:  # Each piece takes rows from all over, so that every device has its share.
        hidden, labels = (
            x.reshape(size, pieces, *x.shape[1:]).swapaxes(0, 1) for x in (hidden, labels)
        )
    else:  # Padding and prompts go last, into pieces that are skipped.
        order = jnp.argsort(labels == IGNORED, stable=True).reshape(pieces, size)
        hidden, labels = (x.at[order].get(unique_indices=True) for x in (hidden, labels))

    def scored(x: jax.Array, y: jax.Array, key: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        logits = head(x, ctx.inference()) if key is None else nn.train(head, x, key=key)[0]
        logits = raw(logits).astype(jnp.result_type(x, jnp.float32))
        return F.cross_entropy(logits, y, reduction="none").data, logits.argmax(1) == y

    def skipped(x: jax.Array, y: jax.Array, key: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(size, jnp.result_type(x, jnp.float32)), jnp.zeros(size, bool)

    @jax.checkpoint
    def piece(each: Any) -> Any:
        return lax.cond((each[1] != IGNORED).any(), scored, skipped, *each)

    keys = jax.random.split(ctx.key(), pieces) if ctx.training else None
    losses, hits = lax.map(piece, (hidden, labels, keys))
    counted = labels != IGNORED
    return weighted_mean(losses, counted), {name: weighted_mean(hits, counted) for name in names}


class _Head(nn.Layer):
    """The last part of a language model as a layer, so that `nn.train` can give it keys."""

    _wrapped = "model"

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, hidden: Any, ctx: nn.Context | None = None) -> Any:
        return self.model.logits(wrap(raw(hidden)), ctx)
