"""The training loop."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jnd import nn
from jnd._core.errors import as_int
from jnd.nn.functional import cross_entropy
from jnd.training._batches import Batch, Data, as_dataset, batches
from jnd.training._history import History, Means
from jnd.training._state import TrainState, donatable
from jnd.training._step import (
    Metric,
    Objective,
    Scores,
    evaluation_step,
    training_step,
    wrapped,
)

T = TypeVar("T")


def fit(
    state: TrainState,
    data: Data,
    *,
    epochs: int = 1,
    batch_size: int = 64,
    loss: Metric = cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    validation: Data | None = None,
    progress: bool = True,
) -> tuple[TrainState, History]:
    """Train for some passes over the data, shuffled anew for each.

    Args:
        state: From `TrainState.create`, or from an earlier `fit`. It is not changed.
        data: A tuple of arrays `(inputs, *targets)`, or a `Dataset`.
        epochs: The number of passes.
        batch_size: The number of samples in a step.
        loss: Called as `loss(output, *targets)`, it returns a scalar.
        metrics: Further such functions to report, by name. With the default loss, `accuracy`.
        validation: Data to evaluate after each epoch.
        progress: Whether to show a bar.

    Returns:
        The new state, whose `model` is the trained one, and the scores of each epoch.

    Raises:
        FloatingPointError: The loss became NaN or infinite.

    >>> import optax
    >>> x, key = np.float32([[0, 1], [1, 0]]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> state, history = jnd.training.fit(state, (x, [0, 1]), epochs=20, progress=False)
    >>> history["accuracy"][-1]
    1.0
    """
    if not isinstance(state, TrainState):
        raise TypeError(
            "fit: state must come from TrainState.create(model, optimizer, key=key), "
            f"got {type(state).__name__}"
        )
    objective, dataset = Objective.of(loss, metrics), as_dataset(data)
    held_out = None if validation is None else as_dataset(validation)
    steps = math.ceil(len(dataset) / as_int("batch_size", batch_size, 1))
    step, history = training_step(objective), History()
    state = donatable(state)

    def run(epoch_batches: Iterable[Batch]) -> Iterator[tuple[Batch, Scores]]:
        nonlocal state
        for batch in epoch_batches:
            state, scores = step(state, batch)
            yield batch, scores

    for epoch in range(1, as_int("epochs", epochs, 0) + 1):
        means = Means()
        # Dropout folds counts from 1 upwards into the step's key, which leaves 0 for this.
        shuffled = batches(dataset, batch_size, key=jax.random.fold_in(state.key, 0))
        with tqdm(total=steps, desc=f"epoch {epoch}/{epochs}", disable=not progress) as bar:
            for done, (batch, scores) in enumerate(_one_behind(run(shuffled)), 1):
                if not math.isfinite(value := float(scores["loss"])):
                    where = f"the loss became {value} in step {done} of epoch {epoch}"
                    _explain_divergence(where, state.model, batch, objective)
                means.add(scores, int(batch.count))
                bar.set_postfix(_formatted(means.result()), refresh=False)
                bar.update()
            result = means.result()
            if held_out is not None:
                scored = evaluate(
                    state.model, held_out, batch_size=batch_size, loss=loss, metrics=metrics
                )
                result |= {f"val_{name}": value for name, value in scored.items()}
            bar.set_postfix(_formatted(result), refresh=False)
        history.record(result)
    return state, history


def evaluate(
    model: nn.Layer,
    data: Data,
    *,
    batch_size: int = 256,
    loss: Metric = cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
) -> dict[str, float]:
    """The mean loss and metrics of `model` over `data`, in inference. Arguments are as in `fit`."""
    if not isinstance(model, nn.Layer):
        raise TypeError(f"evaluate: expected a layer, such as state.model, got {type(model)}")
    objective, means = Objective.of(loss, metrics), Means()
    score = evaluation_step(objective)
    for batch, scores in _one_behind((b, score(model, b)) for b in batches(data, batch_size)):
        if math.isnan(scores["loss"]):
            _check_targets(model, batch, objective)
        means.add(scores, int(batch.count))
    return means.result()


def _one_behind(items: Iterable[T]) -> Iterator[T]:
    """Each item once the next is under way, so that reading its scores never idles the device."""
    waiting: list[T] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


def _formatted(scores: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.4f}" for name, value in scores.items()}


def _check_targets(model: nn.Layer, batch: Batch, objective: Objective) -> None:
    """Run the loss uncompiled, where a label out of range raises rather than giving NaN."""
    inputs, *targets = wrapped(batch.arrays)
    output = jax.tree.map(jnp.zeros_like, jax.eval_shape(model, inputs))
    objective.loss(output, *targets)


def _explain_divergence(
    where: str, model: nn.Layer, batch: Batch, objective: Objective
) -> NoReturn:
    cause = "Lower the learning rate, clip the gradients, or scale the inputs to about 1"
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(batch.arrays)):
        cause = "That batch of the data holds NaN or infinity"
    try:
        _check_targets(model, batch, objective)
    except IndexError as error:
        cause = f"A label does not fit the model's outputs ({error})"
    raise FloatingPointError(f"fit: {where.replace('nan', 'NaN')}. {cause}")
