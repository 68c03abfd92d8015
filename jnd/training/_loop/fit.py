"""`fit`: from its arguments to a run."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from jnd._core.errors import as_int
from jnd.nn.functional import cross_entropy
from jnd.training._callbacks.protocol import Callback
from jnd.training._checkpoints.options import Checkpoints
from jnd.training._data.batcher import Batcher
from jnd.training._data.batches import Data
from jnd.training._data.feed import DefaultSize, Needs, feed, home_of
from jnd.training._data.kinds import recognised
from jnd.training._data.traits import Traits
from jnd.training._history import History
from jnd.training._inference.evaluate import Evaluator
from jnd.training._loop import checks
from jnd.training._loop.bar import Bar
from jnd.training._loop.changes import Changes
from jnd.training._loop.hooks import Hooks
from jnd.training._loop.loop import Loop, LoopConfig
from jnd.training._loop.signals import Signals
from jnd.training._loop.steppers import OwnStepper, StepFunction, UserStepper
from jnd.training._processes import local, spans_processes
from jnd.training._progress import Progress
from jnd.training._rules import Rules, check_rules
from jnd.training._sharding import Sharding, donatable
from jnd.training._state import TrainState, run_key, weights_of
from jnd.training._steps.compiled import STEP_LOGS, Augment, StepConfig, log_names
from jnd.training._steps.objective import Metric, ObjectiveFunction, as_function, criterion_of
from jnd.training._tracebacks import users_frames_only

S = TypeVar("S")
_BATCH_SIZE = DefaultSize(64)


@users_frames_only
def fit(
    state: S,
    data: Data,
    *,
    epochs: int | None = None,
    batch_size: int = _BATCH_SIZE,
    loss: Metric = cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    validation: Data | None = None,
    progress: bool = True,
    mesh: Mesh | None = None,
    fsdp: bool = False,
    accumulate: int = 1,
    checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
    steps: int | None = None,
    validate_every: int | None = None,
    objective: ObjectiveFunction | None = None,
    augment: Augment | None = None,
    callbacks: Iterable[Callback] = (),
    log: Collection[str] = (),
    step: StepFunction | None = None,
    key: jax.Array | None = None,
    rules: Rules | None = None,
    donate: bool = False,
) -> tuple[S, History]:
    """Train for some passes over the data, or for some steps.

    Args:
        state: From `TrainState.create`, or from an earlier `fit`. It is not changed, unless
            `donate` is set.
        data: A tuple of arrays `(inputs, *targets)`, a dict of the model's arguments and "labels",
            `Samples`, or a `Dataset` of jnd, torch or `datasets`, which is shuffled anew for each
            pass. Or an iterable of batches, or a function that makes one from the epoch's number,
            counted from 0. With `objective` or `step`, a batch may be any pytree.
        epochs: The number of passes, including any that the checkpoints have seen. By default it is
            one, or with `steps` as many as those need.
        batch_size: The number of samples in a step, over all devices. An iterable sets its own.
        loss: Called as `loss(output, *targets)`, it returns a scalar.
        metrics: Further such functions to report, by name, or those of `over_all`. With the default
            loss, `accuracy`.
        validation: Data on which to score `state.model` for each entry of the history.
        progress: Whether to show a bar.
        mesh: The devices among which to split each batch, along all axes that `rules` leave.
        fsdp: Whether to split the model and the optimiser's state among them too.
        accumulate: The number of parts in which a batch goes through the model, to save memory.
        checkpoints: A folder, a `gs://` URL or a `Checkpoints`, in which to save the run and from
            which to resume it.
        steps: The number of steps, including any that the checkpoints have seen. If `epochs` is
            given too, the run ends with whichever comes first.
        validate_every: The number of steps between entries of the history. By default there is one
            for each epoch; and with `steps`, after at most 1000 steps of data that has no length.
        objective: In place of `loss` and `metrics`. Called as `objective(model, batch, ctx)`, it
            returns the loss, or the loss and a dict of scalars to report.
        augment: Called as `augment(key, batch)` in the compiled step, it returns the batch to train
            on. Validation data is left as it is.
        callbacks: `Callback`s, which are called in this order.
        log: More to report, from "learning_rate", "grad_norm" and "throughput" (samples a second).
        step: Your own step, in place of jnd's: `state, logs = step(state, batch)`. The state may
            then be any pytree of arrays. `loss`, `metrics` and `objective` serve for validation.
        key: With `step`, the source of the shuffling and of `augment`'s keys. By default it is the
            key of a `TrainState`, and `jnd.random.key(0)` for any other state.
        rules: For tensor parallelism, partition specs by globs of state dict keys, such as
            `transformer_rules()`. The first that matches an array splits it.
        donate: Whether to train in the memory of `state`, which then cannot be used again. By
            default `fit` works on a copy, so the devices hold the state twice.

    Returns:
        The new state, whose `model` is the trained one, and the history of the scores.

    Raises:
        FloatingPointError: The loss or the state became NaN or infinite.
        IndexError: An index or a label was out of range. It is a `FloatingPointError` too.
        ValueError: The checkpoints are of another run.
        KeyboardInterrupt: Like any error after the first step, it has the `state` and the `history`
            that were reached as attributes, and the checkpoints have them too.

    >>> import optax
    >>> x, key = np.float32([[0, 1], [1, 0]]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> state, history = jnd.training.fit(state, (x, [0, 1]), epochs=20, progress=False)
    >>> history["accuracy"][-1]
    1.0
    """
    criterion, sharding = criterion_of(loss, metrics, objective), Sharding.of(mesh, fsdp, rules)
    parts, logs = as_int("accumulate", accumulate, 1), log_names(log, (*STEP_LOGS, "throughput"))
    step_logs = tuple(name for name in logs if name in STEP_LOGS)
    augment = None if augment is None else as_function("augment", augment)
    if step is None:
        checks.check_for_own_step(state, key)
    else:
        checks.check_for_users_step(state, key, parts, step_logs)
        if validation is not None and objective is None:
            checks.check_has_model(state)
    check_rules(sharding.rules, weights_of(state))
    most_steps = math.inf if steps is None else as_int("steps", steps, 0)
    most_epochs = 1 if steps is None else math.inf
    most_epochs = most_epochs if epochs is None else as_int("epochs", epochs, 0)
    if validate_every is not None:
        validate_every = as_int("validate_every", validate_every, 1)

    home, traits = home_of(state), Traits.of(weights_of(state))
    if mesh is not None or parts > 1 or objective or augment or step:  # These may change the rows.
        traits = traits._replace(repacks=False)
    source = feed(data, batch_size, Needs(sharding, bool(objective or step), parts, home, traits))
    if source.is_single_use and steps is None and most_epochs > 1:
        raise checks.single_use_error("data", data, f"there are {epochs} epochs")
    evaluator = None
    if validation is not None:
        checks.check_same_classes(data, validation)
        if isinstance(source.dataset, Batcher):  # Beside samples, a list is hardly one of batches.
            validation = recognised(validation, batch_size)
        size = DefaultSize(-(-batch_size // parts))
        evaluator = Evaluator(criterion, validation, size, sharding, home, traits)
        if evaluator.feed.is_single_use and not checks.has_one_entry(
            source, most_epochs, most_steps, validate_every
        ):
            raise checks.single_use_error("validation data", validation, "may be needed again")
    hooks = Hooks(callbacks)

    # Signals come first, so that one ends the process only once all else has been closed.
    with Signals() as signals, sharding.active(), ExitStack() as stack:
        first = int(state.step) if isinstance(state, TrainState) else 0
        reached = Progress(first, first, first, first)
        keeps_shards = spans_processes(weights_of(state))
        state = sharding.place(state) if donate else sharding.place_copy(state)
        saver, memories = None, dict[str, Any]()
        if checkpoints is not None:
            from jnd.training._checkpoints.saver import Saver

            if not isinstance(checkpoints, Checkpoints):
                checkpoints = Checkpoints(checkpoints)
            if sharding.processes != jax.process_count():
                raise ValueError(
                    "with several processes, checkpoints need a mesh that spans them all"
                )
            settings = source.settings | {"accumulate": parts, "validation": evaluator is not None}
            settings |= criterion.settings() if step is None else {"loss": "a step", "metrics": []}
            saver = Saver(checkpoints, settings, stack)
            feeds = [source] if evaluator is None else [source, evaluator.feed]
            state, reached, memories = saver.resume(state, reached, key, feeds)
            checks.check_not_past(reached, most_epochs, most_steps, checkpoints)
        hooks.remember(memories)

        if key is None:
            key = _default_key(state)
        stepper = (
            OwnStepper(StepConfig(criterion, sharding, augment, step_logs))
            if step is None
            else UserStepper(step, sharding, augment, key)
        )
        changes = None
        if hooks.runs_users_code:
            programs = [each.program for each in (stepper, evaluator) if each is not None]
            functions = [*criterion.functions, augment, *(state.optimizer if step is None else ())]  # type: ignore[attr-defined]
            changes = Changes(programs, functions, weights_of(state))
        config = LoopConfig(
            stepper=stepper,
            changes=changes,
            source=source,
            validation=evaluator,
            sharding=sharding,
            hooks=hooks,
            bar=Bar(progress and jax.process_index() == 0),
            epochs=most_epochs,
            steps=most_steps,
            validate_every=validate_every,
            key=key,
            is_augmented=augment is not None,
            logs_throughput="throughput" in logs,
            keeps_shards=keeps_shards,
        )
        loop = Loop(config, state, reached, saver, signals)
        del state  # It may hold a copy of the model in half precision.
        loop.run(stack)
        state = loop.result()
    return state, loop.history


def _default_key(state: Any) -> jax.Array:
    if not isinstance(state, TrainState):
        return jax.random.key(0)
    # A copy, since the first step reuses the state's memory.
    return run_key(state.replace(key_data=donatable(local(state.key_data))))
