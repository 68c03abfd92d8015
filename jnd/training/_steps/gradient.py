"""The gradient of a batch's loss: at once, or summed over the batch's parts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.faults import unwatched
from jnd._ops.numerics import widened
from jnd.nn._base.parameters import buffers, overlay
from jnd.training._data.trees import leading_rows, ordered, row_count
from jnd.training._gathering import grad_gathered
from jnd.training._sharding import Sharding
from jnd.training._steps.accumulate import Stacks, joined_outputs, scan_parts
from jnd.training._steps.objective import ROW_MEANS, Criterion, OutputLoss, plain_function
from jnd.training._steps.scores import Scores, joined

# Called as `f(model, part, key)`, it gives the scores, the trained model and a result to keep.
_Part = Callable[[nn.Layer, Any, jax.Array], tuple[Scores, nn.Layer, Any]]


def gradient(
    criterion: Criterion,
    model: nn.Layer,
    batch: Any,
    key: jax.Array,
    parts: int,
    sharding: Sharding,
) -> tuple[jax.Array, Scores, nn.Layer, Any]:
    """The loss, the scores, the model's new buffers and the gradients, in float32 at least."""
    if parts == 1 or (
        isinstance(criterion, OutputLoss) and not _is_mean_over_rows(criterion.loss, batch)
    ):

        def loss_of(model: nn.Layer) -> tuple[jax.Array, tuple[Scores, nn.Layer]]:
            loss, scores, trained = criterion.train(model, batch, key, parts, sharding)
            # Keep the statistics whole, or XLA would shard them and gather them for the gradient.
            return loss, (scores, sharding.gathered(buffers(trained)))

        (loss, (scores, written)), grads = grad_gathered(loss_of, model, sharding)
        return loss, scores, written, jax.tree.map(widened, grads)

    def train_part(model: nn.Layer, part: Any, key: jax.Array) -> tuple[Scores, nn.Layer, Any]:
        if not isinstance(criterion, OutputLoss):
            _, scores, trained = criterion.train(model, part, key, 1, sharding)
            return scores, trained, scores
        output, trained = criterion.forward(model, part[0], key)
        scores = dataclasses.replace(criterion, metrics=()).measure(lambda _: (output, None), part)[
            1
        ]
        return scores, trained, output

    written, grads, results = _summed(train_part, model, batch, key, parts, sharding)
    if isinstance(criterion, OutputLoss):  # A metric may compare samples, so it sees them all.
        output = joined_outputs(results, row_count(batch), parts, sharding)
        scores = criterion.measure(lambda _: (output, None), batch)[1]
    else:
        scores = joined([stack for _, stack in results])
    return scores.value("loss"), scores, written, grads


def _summed(
    f: _Part, model: nn.Layer, batch: Any, key: jax.Array, parts: int, sharding: Sharding
) -> tuple[nn.Layer, Any, Stacks]:
    """The new buffers, the gradients and the results, from one forward pass of each part."""

    def count(state: nn.Layer, part: Any, key: jax.Array) -> tuple[nn.Layer, Any]:
        scores, trained, _ = f(overlay(model, state), part, key)
        return buffers(trained), scores.divisors

    # A part's share of each mean depends on the counts of all the parts, so count first. If the
    # counts depend on the labels alone, the compiler drops the model from this pass.
    with unwatched():
        _, counts = scan_parts(count, buffers(model), batch, key, parts, sharding)
    divisors, rows = jnp.concatenate([stack for _, stack in counts]).sum(0), row_count(batch)

    def add_part(carry: tuple[nn.Layer, Any], part: Any, key: jax.Array) -> tuple[Any, Any]:
        def share_of(model: nn.Layer) -> tuple[jax.Array, Any]:
            scores, trained, result = f(model, part, key)
            written = sharding.gathered(buffers(trained))
            return scores.share_of_loss(divisors, rows), (written, ordered(result))

        (_, (state, result)), grads = grad_gathered(share_of, overlay(model, carry[0]), sharding)
        return (state, sharding.scattered(jax.tree.map(jnp.add, carry[1], grads))), result

    start = buffers(model), jax.tree.map(lambda x: jnp.zeros_like(widened(x)), nn.parameters(model))
    (written, sums), results = scan_parts(add_part, start, batch, key, parts, sharding)
    return written, sums, results


def _is_mean_over_rows(loss: Any, batch: Any) -> bool:
    """Whether `loss` is known to be one. Any other function may compare samples."""
    loss, settings = plain_function(loss)
    if loss not in ROW_MEANS or not isinstance(batch, tuple | list) or len(batch) != 2:
        return False
    may_weigh_rows = loss not in ROW_MEANS[:2] and any(
        jnp.ndim(value) > 0 for name, value in settings.items() if name.endswith("weight")
    )
    has_rows = getattr(batch[1], "shape", ())[:1] == (leading_rows(jax.tree.leaves(batch[0])),)
    return has_rows and not may_weigh_rows and settings.get("reduction") != "sum"
