"""The outputs of a model for all the samples of some data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jnd import nn
from jnd._core.faults import check_fault, first_fault
from jnd._core.programs import Program
from jnd.nn._base.context import call
from jnd.training._data.batcher import Batcher
from jnd.training._data.batches import Data
from jnd.training._data.feed import DefaultSize, Needs, Start, feed, home_of
from jnd.training._data.text import mask_of
from jnd.training._data.traits import Traits
from jnd.training._data.trees import FlatBatch, concatenated, ordered, wrapped
from jnd.training._gathering import call_gathered
from jnd.training._inference.evaluate import check_model, one_behind
from jnd.training._processes import local
from jnd.training._rules import Rules
from jnd.training._sharding import Sharding
from jnd.training._steps.calling import (
    Arguments,
    arguments,
    explained,
    inputs_in_tuple,
    split_targets,
    takes_keywords,
    with_decoder_inputs,
)
from jnd.training._tracebacks import users_frames_only

_BATCH_SIZE = DefaultSize(256)


@users_frames_only
def predict(
    model: nn.Layer,
    data: Data,
    *,
    batch_size: int = _BATCH_SIZE,
    mesh: Mesh | None = None,
    fsdp: bool = False,
    rules: Rules | None = None,
) -> Any:
    """The outputs of `model` for all of `data`, in inference and in order.

    Args:
        model: A model whose outputs, an array or a pytree of them, have one row a sample.
        data: An array, a dict of the model's arguments, or any data that `fit` takes, whose targets
            are not used. A tuple holds the arguments that the model requires, or token ids and
            their mask, and then any targets.
        batch_size: The number of samples that go through the model at once.
        mesh: The devices among which to split each batch.
        fsdp: Whether to split the model among them too, and gather a few weights at a time.
        rules: Partition specs for tensor parallelism, as in `fit`.

    Returns:
        The outputs, joined along their first axis. Those for each token of texts of several lengths
        are padded with zeros to the longest.

    Raises:
        IndexError: An index was out of range.

    >>> model = nn.Linear(3, 2, key=jax.random.key(0))
    >>> jnd.training.predict(model, np.ones((10, 3)), batch_size=4).shape
    (10, 2)
    """
    check_model("predict", model)
    sharding, traits = Sharding.of(mesh, fsdp, rules), Traits.of(model)
    with sharding.active():
        model = sharding.place_model(model)
        source = feed(data, batch_size, Needs(sharding, True, home=home_of(model), traits=traits))
        step, outputs, masks = Program(_prediction_step, sharding, model), [], []
        was_rounded = False

        def started(batch: FlatBatch) -> Any:
            return batch, step(_inputs_alone(model, batch))

        for batch, (result, fault) in one_behind(map(started, source.epoch(Start()))):
            check_fault(fault)
            outputs.append(jax.device_get(local(result)))
            masks.append(_mask_of(batch))
            was_rounded |= _was_rounded(batch)
        is_ragged = isinstance(source.dataset, Batcher) and source.dataset.is_ragged
        has_masks = (
            all(mask is not None for mask in masks) and "decoder_input_ids" not in traits.names
        )
        if has_masks and (is_ragged or was_rounded or len({mask.shape[1] for mask in masks}) > 1):
            outputs = _without_padding(outputs, masks, lambda: _shorter(step, model, batch))
        return wrapped(concatenated(outputs, 0, source.order))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Inputs:
    """A batch, and if that is a tuple, how many of its items are the model's arguments."""

    batch: FlatBatch
    count: int = dataclasses.field(metadata={"static": True})


def _inputs_alone(model: nn.Layer, batch: FlatBatch) -> _Inputs:
    tree = batch.structure.unflatten(batch.leaves)
    if type(tree) is not tuple or len(tree) == 1:
        return _Inputs(batch, 1)
    return _Inputs(batch, inputs_in_tuple(model, local(tree)))


def _prediction_step(sharding: Sharding, model: nn.Layer, inputs: _Inputs) -> Any:
    rows, tree = inputs.batch.rows, wrapped(sharding.unflattened(inputs.batch))
    if inputs.count > 1:
        given = Arguments(tree[: inputs.count], {})
    elif isinstance(tree, Mapping) and takes_keywords(model, tree):
        given = arguments(model, with_decoder_inputs(model, *split_targets(tree)))
    else:
        given = arguments(model, tree[0] if type(tree) is tuple else tree)
    with explained(model, given):
        outputs = call_gathered(lambda model: ordered(call(model, *given, None)), model, sharding)
    for y in jax.tree.leaves(outputs):
        if np.shape(y)[:1] != (rows,):
            raise ValueError(
                f"predict: each output of the model must have one row a sample, but for "
                f"{rows} samples one has shape {np.shape(y)}. Leave it out, as in "
                "nn.Sequential(model, lambda outputs: outputs[0])"
            )
    return outputs, sharding.replicated(first_fault())


def _mask_of(batch: FlatBatch) -> Any:
    mask = mask_of(batch.structure.unflatten(batch.leaves))
    return np.asarray(local(mask))[: batch.rows] != 0 if np.ndim(mask) == 2 else None


def _was_rounded(batch: FlatBatch) -> bool:
    return any(a[1:] != x.shape[1:] for a, x in zip(batch.given or (), batch.leaves, strict=False))


def _shorter(step: Program, model: nn.Layer, batch: FlatBatch) -> list[Any]:
    """The shapes of the outputs, were the batch one token shorter."""
    length = _mask_of(batch).shape[1]
    leaves = [x[:, :-1] if x.shape[1:2] == (length,) else x for x in batch.leaves]
    inputs = _inputs_alone(model, dataclasses.replace(batch, leaves=leaves))
    return [y.shape for y in jax.tree.leaves(step.traced(inputs).shapes[0])]


def _without_padding(outputs: list[Any], masks: list[Any], shorter: Any) -> list[Any]:
    """The outputs, of which those for each token are zero at the padding and end with the text."""
    lengths = [mask.shape[1:] for mask in masks]
    shapes = ([y.shape[1:2] for y in jax.tree.leaves(output)] for output in outputs)
    by_token = [list(column) == lengths for column in zip(*shapes, strict=True)]
    if any(by_token) and len(set(lengths)) == 1 and lengths[0] > (1,):  # It may be so by chance.
        by_token = [a and b[1:2] != lengths[0] for a, b in zip(by_token, shorter(), strict=True)]

    def cleared(y: Any, mask: Any) -> Any:
        end = np.flatnonzero(mask.any(0)).max(initial=-1) + 1
        kept = mask[:, :end].reshape(len(y), end, *[1] * (y.ndim - 2))
        return np.where(kept, y[:, :end], np.zeros((), y.dtype))

    structure: Any = jax.tree.structure(outputs[0])
    for i, mask in enumerate(masks):  # In place, so that they are not all held twice.
        pairs = zip(jax.tree.leaves(outputs[i]), by_token, strict=True)
        outputs[i] = structure.unflatten(cleared(y, mask) if is_so else y for y, is_so in pairs)
    return outputs
