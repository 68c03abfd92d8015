"""The scores of a model over data, in inference."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jnd import nn
from jnd._core.array import ArrayLike
from jnd._core.faults import check_fault
from jnd._core.programs import Program, is_eager
from jnd.nn._base.context import as_step
from jnd.nn.functional import cross_entropy
from jnd.training._data.batches import Data
from jnd.training._data.feed import DefaultSize, Feed, Needs, Start, feed, home_of
from jnd.training._data.traits import Traits
from jnd.training._data.trees import FlatBatch
from jnd.training._rules import Rules
from jnd.training._sharding import Sharding
from jnd.training._state import check_key
from jnd.training._steps.compiled import evaluation_step
from jnd.training._steps.objective import (
    Criterion,
    Metric,
    ObjectiveFunction,
    UserObjective,
    criterion_of,
)
from jnd.training._steps.over_all import Outputs
from jnd.training._steps.scores import Means, Scores
from jnd.training._tracebacks import users_frames_only

T = TypeVar("T")
_BATCH_SIZE = DefaultSize(256)


@users_frames_only
def evaluate(
    model: nn.Layer,
    data: Data,
    *,
    batch_size: int = _BATCH_SIZE,
    loss: Metric = cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    mesh: Mesh | None = None,
    objective: ObjectiveFunction | None = None,
    key: jax.Array | None = None,
    fsdp: bool = False,
    rules: Rules | None = None,
    step: ArrayLike | None = None,
) -> dict[str, float]:
    """The mean loss and metrics of `model` over `data`, in inference.

    Args:
        model: The model, such as `state.model`.
        data: A tuple of arrays `(inputs, *targets)`, or any other data that `fit` takes.
        batch_size: The number of samples that go through the model at once.
        loss: Called as `loss(output, *targets)`, it returns the batch's mean.
        metrics: Further such functions, or those of `over_all`, by name. With the default loss,
            `accuracy`.
        mesh: The devices among which to split each batch.
        objective: In place of `loss` and `metrics`, a function `objective(model, batch, ctx)` that
            returns the loss, or the loss and a dict of scalars.
        key: The source of the objective's keys. By default it is `jnd.random.key(0)`, as in the
            validation of `fit`, so that two models are scored on the same noise.
        fsdp: Whether to split the model among the devices too, and gather a few weights at a time.
        rules: Partition specs for tensor parallelism, as in `fit`.
        step: What `ctx.step` gives the objective, such as `state.step`.

    Returns:
        "loss" and each metric, by name.

    Raises:
        IndexError: An index or a label was out of range.

    >>> jnd.training.evaluate(nn.Identity(), (np.eye(4), [0, 1, 2, 0]))["accuracy"]
    0.75
    """
    check_model("evaluate", model)
    criterion, sharding = criterion_of(loss, metrics, objective), Sharding.of(mesh, fsdp, rules)
    with sharding.active():
        evaluator = Evaluator(
            criterion, data, batch_size, sharding, home_of(model), Traits.of(model), key
        )
        return evaluator.scores(sharding.place_model(model), as_step(step))


class Evaluator:
    """The scoring of one set of data, which may be repeated."""

    def __init__(
        self,
        criterion: Criterion,
        data: Data,
        batch_size: int,
        sharding: Sharding,
        home: frozenset[Any],
        traits: Traits,
        key: Any = None,
    ) -> None:
        if key is not None:
            check_key(key)
        self.criterion, self.program = criterion, Program(evaluation_step, criterion, sharding)
        needs = Needs(sharding, isinstance(criterion, UserObjective), home=home, traits=traits)
        self.feed: Feed = feed(data, batch_size, needs)
        self._key = jax.random.key(0) if key is None else key

    def names(self, model: Any) -> list[str]:
        """The names of the scores, found by tracing, which raises any mistake in a shape."""
        if is_eager():
            return list(self.scores(model, 0, self.feed.sample()))
        traced = self.program.traced(model, self.feed.sample(), self._key, np.int32(0), np.int32(0))
        scores: Scores = traced.shapes[0]
        return scores.names

    def scores(self, model: Any, step: Any, only: FlatBatch | None = None) -> dict[str, float]:
        """The means over all the data, or over one batch."""
        means, batches = Means(), enumerate(self.feed.epoch(Start()) if only is None else [only])
        step = None if step is None else np.int32(step)
        results = (self.program(model, batch, self._key, np.int32(n), step) for n, batch in batches)
        outputs = Outputs(dict(getattr(self.criterion, "metrics", ())))
        for scores, fault in one_behind(results):
            check_fault(fault)
            means.add(scores.terms, np.asarray(scores.table).tolist())
            outputs.add(scores.held_for, scores.held)
        return means.result() | outputs.scores(self.feed.order if only is None else None)


def one_behind(results: Iterable[T]) -> Iterator[T]:
    """Each of `results` once the next is under way, so that reading it never idles the devices."""
    waiting: list[T] = []
    for result in results:
        yield from waiting
        waiting = [result]
    yield from waiting


def check_model(caller: str, model: object) -> None:
    """Raise unless `model` is a layer."""
    if not isinstance(model, nn.Layer):
        raise TypeError(f"{caller}: expected a layer, such as state.model, got {type(model)}")
