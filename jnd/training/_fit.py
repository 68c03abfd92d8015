"""The training loop."""

import dataclasses
import math
import os
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import jax
from jax.sharding import Mesh
from tqdm.auto import tqdm

from jnd import nn
from jnd._core.errors import as_int
from jnd.nn.functional import cross_entropy
from jnd.training._batches import Batch, Data
from jnd.training._checkpoints import Checkpoints, Progress, Saver
from jnd.training._divergence import check_targets, explain_divergence
from jnd.training._feed import SampleFeed, Start, StreamFeed, feed
from jnd.training._history import History, Means
from jnd.training._layout import Layout
from jnd.training._prefetch import one_ahead
from jnd.training._processes import local
from jnd.training._state import TrainState, donatable
from jnd.training._step import Metric, Objective, Scores, Step, evaluation_step, training_step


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
    mesh: Mesh | None = None,
    fsdp: bool = False,
    accumulate: int = 1,
    checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
) -> tuple[TrainState, History]:
    """Train for some passes over the data.

    Args:
        state: From `TrainState.create`, or from an earlier `fit`. It is not changed.
        data: A tuple of arrays `(inputs, *targets)` or a `Dataset`, which is shuffled anew for each
            pass. Or an iterable of such tuples as batches, or a function that makes one from the
            epoch's number, counted from 0.
        epochs: The number of passes, including any that the checkpoints have seen.
        batch_size: The number of samples in a step, over all devices. An iterable sets its own.
        loss: Called as `loss(output, *targets)`, it returns a scalar.
        metrics: Further such functions to report, by name. With the default loss, `accuracy`.
        validation: Data to evaluate after each epoch.
        progress: Whether to show a bar.
        mesh: The devices among which to split each batch, along all of its axes.
        fsdp: Whether to split the model and the optimiser's state among them too.
        accumulate: The number of parts in which a batch goes through the model, to save memory.
        checkpoints: A folder or a `Checkpoints`, in which to save the run and from which to resume.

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
    objective, layout = Objective.of(loss, metrics), Layout.of(mesh, fsdp)
    epochs, parts = as_int("epochs", epochs, 0), as_int("accumulate", accumulate, 1)
    source, held_out = feed(data, batch_size, layout, parts=parts, passes=epochs), None
    if validation is not None:
        held_out = feed(validation, -(-batch_size // parts), layout, passes=epochs)

    with layout.active(), ExitStack() as stack:
        step = training_step(objective, layout, parts)
        run = _Run(layout.place(donatable(state)), step, objective)
        if checkpoints is not None:
            if not isinstance(checkpoints, Checkpoints):
                checkpoints = Checkpoints(checkpoints)
            settings = source.settings | objective.names() | {"accumulate": parts}
            run.saver = Saver(checkpoints, settings | {"validation": bool(held_out)}, layout)
            run.state, run.progress = run.saver.resume(run.state)
            stack.callback(run.saver.close)
            _check_resumed(run.progress, epochs, int(state.step), checkpoints)

        hidden = not progress or jax.process_index() > 0
        for epoch in range(run.progress.epoch + 1, epochs + 1):
            title, done = f"epoch {epoch}/{epochs}", run.progress.batches
            with tqdm(total=source.steps, initial=done, desc=title, disable=hidden) as bar:
                result = run.finish_epoch(source, bar)
                if held_out is not None:
                    scored = _mean_scores(run.state.model, held_out, objective, layout)
                    result |= {f"val_{name}": value for name, value in scored.items()}
                bar.set_postfix(_formatted(result), refresh=False)
            run.progress.end_epoch(result)
            steps = int(run.state.step)
            if run.saver and (epoch == epochs or run.saver.is_due(steps, ends_epoch=True)):
                run.saver.save(steps, run.state, run.progress)
        state = local(run.state.replace(model=local(run.state.model)), gather=False)
    return state, run.progress.history


def evaluate(
    model: nn.Layer,
    data: Data,
    *,
    batch_size: int = 256,
    loss: Metric = cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    mesh: Mesh | None = None,
) -> dict[str, float]:
    """The mean loss and metrics of `model` over `data`, in inference. Arguments are as in `fit`."""
    if not isinstance(model, nn.Layer):
        raise TypeError(f"evaluate: expected a layer, such as state.model, got {type(model)}")
    objective, layout = Objective.of(loss, metrics), Layout.of(mesh)
    with layout.active():
        source = feed(data, batch_size, layout)
        return _mean_scores(layout.place_model(model), source, objective, layout)


@dataclasses.dataclass
class _Run:
    """What changes in the course of `fit`, and the step that changes it."""

    state: TrainState
    step: Step
    objective: Objective
    progress: Progress = dataclasses.field(default_factory=Progress)
    saver: Saver | None = None

    def finish_epoch(self, source: SampleFeed | StreamFeed, bar: Any) -> dict[str, float]:
        """Train on the rest of the epoch under way, and give the means of all its scores."""
        steps = int(self.state.step)
        at_start = self.state.replace(
            step=steps - self.progress.batches, key_data=local(self.state.key_data)
        )
        # Dropout folds counts from 1 upwards into the step's key, which leaves 0 for this.
        shuffle = jax.random.fold_in(at_start.key, 0)
        # Scores are read one step late, so that reading them never idles the device.
        unread: deque[tuple[Batch, Scores]] = deque()

        def read(leave: int) -> None:
            while len(unread) > leave:
                self._count(*unread.popleft())
                bar.set_postfix(_formatted(self.progress.means.result()), refresh=False)
                bar.update()

        for batch in source.epoch(self.progress.start, shuffle):
            # Saving before a step leaves the last one to the end of the epoch, with its validation.
            if self.saver and self.saver.is_due(steps):
                read(leave=0)
                self.saver.save(steps, self.state, self.progress)
            self.state, scores = self.step(self.state, batch)
            steps += 1
            unread.append((batch, scores))
            read(leave=1)
        read(leave=0)
        return self.progress.means.result()

    def _count(self, batch: Batch, scores: Scores) -> None:
        done = self.progress
        done.batches += 1
        if not math.isfinite(value := float(scores["loss"])):
            where = f"the loss became {value} in step {done.batches} of epoch {done.epoch + 1}"
            explain_divergence(where, self.state.model, batch, self.objective)
        done.means.add(scores, int(batch.count))


def _mean_scores(
    model: nn.Layer, source: SampleFeed | StreamFeed, objective: Objective, layout: Layout
) -> dict[str, float]:
    score, means = evaluation_step(objective, layout), Means()
    for batch, scores in one_ahead((b, score(model, b)) for b in source.epoch(Start(), None)):
        if math.isnan(scores["loss"]):
            check_targets(model, batch, objective)
        means.add(scores, int(batch.count))
    return means.result()


def _check_resumed(found: Progress, epochs: int, steps_given: int, options: Checkpoints) -> None:
    if (found.epoch, found.batches) > (epochs, 0):
        raise ValueError(
            f"fit: the run in {options.folder} is already past epochs={epochs}, which counts from "
            "its start. Ask for more epochs, or give a new run a new folder"
        )
    if steps_given and found.epoch == epochs > 0:
        warnings.warn(
            f"fit: the run in {options.folder} has had its {epochs} epochs, so its result is "
            "returned and nothing is trained. To go on, ask for more epochs",
            stacklevel=3,
        )


def _formatted(scores: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.4f}" for name, value in scores.items()}
