"""The compiled steps of training and evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jnd import nn
from jnd._core.array import operand
from jnd._core.errors import as_int, check_choice
from jnd._core.faults import first_fault, is_range_error, or_unexplained
from jnd._core.programs import Program
from jnd.nn._base.parameters import overlay
from jnd.nn._layers.repacking import repacking
from jnd.nn.functional import cross_entropy
from jnd.training._data.batches import Batch, unpadded
from jnd.training._data.text import mask_of, without_strings
from jnd.training._data.trees import (
    FlatBatch,
    InOrder,
    is_list,
    leading_rows,
    map_arrays,
    ordered,
    row_count,
    take_rows,
    wrapped,
)
from jnd.training._gathering import call_gathered
from jnd.training._masters import Masters
from jnd.training._rules import Rules, check_rules
from jnd.training._sharding import Sharding, is_own_part, round_up
from jnd.training._state import AveragedTrainState, TrainState, with_new_average
from jnd.training._state_tree import masters_of
from jnd.training._steps.accumulate import parts_for
from jnd.training._steps.gradient import gradient
from jnd.training._steps.objective import (
    Criterion,
    Metric,
    ObjectiveFunction,
    as_function,
    criterion_of,
)
from jnd.training._steps.optimizer import descent_direction, learning_rates, updated
from jnd.training._steps.schedule_free import at_evaluation_point, at_training_point
from jnd.training._steps.scores import Scores
from jnd.training._steps.update import Update
from jnd.training._tracebacks import users_frames_only

# Called as `f(key, batch)`, it returns the batch to train on.
Augment: TypeAlias = Callable[[jax.Array, Any], Any]
STEP_LOGS = ("learning_rate", "grad_norm")
# Folded into the step's key for augmentation. The shuffle uses 0, and layers use 1 upwards.
_AUGMENT_DRAW = np.uint32(2**32 - 1)


class StepConfig(NamedTuple):
    """All that decides a training step."""

    criterion: Criterion
    sharding: Sharding
    augment: Augment | None
    logs: tuple[str, ...]


def make_step(
    loss: Metric = cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    *,
    mesh: Mesh | None = None,
    fsdp: bool = False,
    accumulate: int = 1,
    objective: ObjectiveFunction | None = None,
    augment: Augment | None = None,
    log: Collection[str] = (),
    rules: Rules | None = None,
) -> "Step":
    """The compiled training step: `state, scores = step(state, batch)`.

    The step reuses the memory of the state that it is given, which cannot be used again. A batch
    comes from `batches`, or is a pytree of arrays; among several processes, anything but a `Batch`
    is this process's part. `step.lower(state, batch)` gives the program.

    Like `jax.jit`, a step reads globals and attributes once for each shape of batch. If a batch has
    an index or a label out of range, its scores are NaN.

    Args:
        loss: Called as `loss(output, *targets)`, it returns a scalar.
        metrics: Further such functions to report, by name. With the default loss, `accuracy`.
        mesh: The devices among which to split each batch, along all axes that `rules` leave.
        fsdp: Whether to split the model and the optimiser's state among them too.
        accumulate: The number of parts in which a batch goes through the model, to save memory.
        objective: In place of `loss` and `metrics`, a function `objective(model, batch, ctx)` that
            returns the loss, or the loss and a dict of scalars to report.
        augment: Called as `augment(key, batch)` in the step, it returns the batch to train on.
        log: More to report, from "learning_rate" and "grad_norm".
        rules: Partition specs for tensor parallelism, as in `fit`.

    Returns:
        The step. Its `scores` are a dict of scalar arrays: "loss", the metrics and the logs.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> step = jnd.training.make_step()
    >>> for batch in jnd.training.batches(data, 2):
    ...     state, scores = step(state, batch)
    >>> int(state.step), list(scores)
    (1, ['loss', 'accuracy'])
    """
    sharding, parts = Sharding.of(mesh, fsdp, rules), as_int("accumulate", accumulate, 1)
    augment = None if augment is None else as_function("augment", augment)
    config = StepConfig(
        criterion_of(loss, metrics, objective, joins_batches=False),
        sharding,
        augment,
        log_names(log, STEP_LOGS),
    )
    return Step(Program(_plain_step, config, parts, donate=0), sharding, parts)


def log_names(log: Collection[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    """The argument `log` as a tuple of names."""
    names = (log,) if isinstance(log, str) else tuple(log)
    for name in names:
        check_choice("log", name, choices)
    return names


@dataclasses.dataclass(frozen=True)
class Step:
    """A compiled training step, which first moves its arguments to the mesh if there is one."""

    program: Program
    sharding: Sharding
    parts: int

    @users_frames_only
    def __call__(self, state: TrainState, batch: Any, /) -> tuple[TrainState, dict[str, jax.Array]]:
        """The next state, and the scores of the batch."""
        if isinstance(batch, Batch) and not isinstance(batch.count, jax.core.Tracer):
            # The size is known here, so the program need not branch on it.
            batch = batch.replace(count=None, short=int(batch.count) % row_count(batch.arrays))
        with self.sharding.active():
            state, scores = self.program(*self._placed(state, batch))
        return state, dict(scores)

    def lower(self, state: TrainState, batch: Any, /) -> jax.stages.Lowered:
        """The program, to be compiled or read."""
        with self.sharding.active():
            step = jax.jit(lambda state, batch: self.program(state, batch), donate_argnums=0)
            return step.lower(*self._placed(state, batch))

    def _placed(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        sharding, is_whole = self.sharding, isinstance(batch, Batch)
        batch = without_strings(batch)
        if sharding.mesh is None:
            return state, ordered(batch)
        tree = batch.arrays if is_whole else tuple(batch) if is_list(batch) else batch
        leaves, structure = jax.tree.flatten(map_arrays(_array, tree, is_list))
        rows = row_count(leaves)
        if is_whole or isinstance(tree, tuple) or sharding.processes > 1:
            is_part = not is_whole and is_own_part(leaves[0])
            sharding.check_divides(rows * (sharding.shares if is_part else 1), self.parts)
        elif rows % sharding.devices:  # The short last batch that `batches` gives of a dict.
            batch, is_whole = Batch((), None, rows), True
        if is_whole and (sharding.processes > 1 or rows % sharding.devices):
            leaves = take_rows(leaves, sharding.own_rows(round_up(rows, sharding.devices)) % rows)
        tree = jax.tree.unflatten(structure, sharding.place_own(leaves))
        return sharding.place(state), batch.replace(arrays=tree) if is_whole else tree


def _plain_step(
    config: StepConfig, parts: int, state: TrainState, batch: Any
) -> tuple[TrainState, InOrder]:
    if isinstance(batch, Batch) and batch.short and batch.count is not None:
        # In a scan over stacked batches, or compiled ahead of time, either size may come.
        sized = (batch.replace(count=None, short=short) for short in (batch.short, 0))
        branches = (functools.partial(_plain_step, config, parts, state, each) for each in sized)
        result: tuple[TrainState, InOrder] = jax.lax.cond(batch.count == batch.short, *branches)
        return result
    tree = unpadded(batch) if isinstance(batch, Batch) else batch
    whole = batch.arrays if isinstance(batch, Batch) else batch
    rows, full = (leading_rows(jax.tree.leaves(each)) for each in (tree, whole))
    if isinstance(whole, tuple | list):
        config.sharding.check_divides(full, parts)
    leaves, structure = jax.tree.flatten(config.sharding.split_along(tree, 0))
    flat = FlatBatch(leaves, structure, rows, parts_for(rows, full, parts))
    scores, grads, update = _gradient_step(config, state, flat)
    state, scores = _finished(config, update, scores, grads, rows, True)
    # The other faults are in the joining of scores, which a step does only for its parts.
    has_failed = first_fault()[0] != 0 if parts > 1 else is_range_error(first_fault())
    return state, InOrder(
        (name, jnp.where(has_failed | scores.is_empty(name), jnp.nan, scores.value(name)))
        for name in scores.names
    )


def train_step(
    config: StepConfig, state: TrainState, fault: jax.Array, batch: FlatBatch
) -> tuple[TrainState, jax.Array, Scores]:
    """The step of `fit`.

    From the first index out of range, or loss or update that is not finite, `fault` tells of it,
    the loss is not finite and the state stays as it is. So the host may read the scores late, and
    still has the state from before the fault.
    """
    scores, grads, update = _gradient_step(config, state, batch)
    found, is_spoilt = first_fault(), update.leaves_nan(grads)
    latest = or_unexplained(found, is_spoilt | ~jnp.isfinite(scores.value("loss")))
    fault = jnp.where(fault[0] != 0, fault, latest)
    state, scores = _finished(config, update, scores, grads, batch.rows, fault[0] == 0)
    table = jnp.where(is_spoilt | (found[0] != 0), jnp.nan, scores.table)
    return state, *config.sharding.replicated((fault, dataclasses.replace(scores, table=table)))


def loss_and_grads(config: StepConfig, state: TrainState, batch: FlatBatch) -> tuple[Any, Any]:
    """Those of the step that `state` would take."""
    criterion, arguments = _prepared(config, state, batch)
    with repacking(mask_of(arguments[0]), batch.packing):
        loss, _, _, grads = gradient(criterion, at_training_point(state).model, *arguments)
    return loss, grads


def evaluation_step(
    criterion: Criterion,
    sharding: Sharding,
    model: Any,
    batch: FlatBatch,
    key: jax.Array,
    number: jax.Array,
    step: jax.Array | None,
) -> tuple[Scores, jax.Array]:
    """The scores of the batch with this number, in inference, and any fault."""
    tree, key = wrapped(sharding.unflattened(batch)), jax.random.fold_in(key, number)
    criterion, tree = dataclasses.replace(criterion, step=step).for_batch(model, tree, sharding)
    scores = call_gathered(lambda model: criterion.score(model, tree, key), model, sharding)
    return sharding.replicated((scores, first_fault()))


def augmented(augment: Augment | None, step_key: jax.Array, batch: Any) -> Any:
    """The batch that the step with this key trains on."""
    if augment is None:
        return wrapped(batch)
    changed = augment(jax.random.fold_in(step_key, _AUGMENT_DRAW), wrapped(batch))
    if changed is None or (isinstance(batch, tuple) and hasattr(changed, "dtype")):
        raise TypeError(
            "augment must return the whole batch, as in `lambda key, batch: "
            f"(jnd.image.random_flip(key, batch[0]), batch[1])`, got {type(changed).__name__}"
        )
    return wrapped(changed)


def _prepared(config: StepConfig, state: TrainState, batch: FlatBatch) -> tuple[Criterion, Any]:
    """The criterion of this step, and the arguments that its `train` takes after the model."""
    sharding, criterion = config.sharding, dataclasses.replace(config.criterion, step=state.step)
    tree = augmented(config.augment, state.key, sharding.unflattened(batch))
    criterion, tree = criterion.for_batch(state.model, tree, sharding)
    return criterion, (tree, state.key, batch.parts, sharding)


def _gradient_step(
    config: StepConfig, state: TrainState, batch: FlatBatch
) -> tuple[Scores, Any, Update]:
    """The batch's scores, its gradients, and the update that follows from them."""
    sharding, (criterion, arguments) = config.sharding, _prepared(config, state, batch)
    check_rules(sharding.rules, state.model)
    before = state
    if Masters.of(masters_of(state).model).dtypes:  # Its leaves were cast, or read in by Flax.
        state = state.replace(model=Masters.of(state.model))
    state = at_training_point(state)
    masters = masters_of(state)

    def loss_of(parameters: nn.Layer) -> jax.Array:
        model = masters._replace(model=overlay(masters.model, parameters)).rounded()
        return criterion.train(sharding.gathered(model), *arguments)[0]

    with repacking(mask_of(arguments[0]), batch.packing):
        loss, scores, written, grads = gradient(criterion, state.model, *arguments)
    grads = descent_direction(grads)

    def trained() -> TrainState:
        model = sharding.scattered(overlay(masters.model, written))
        model, opt_state = updated(state.optimizer, state.opt_state, model, grads, loss, loss_of)
        model, opt_state = sharding.scattered((model, opt_state))
        new = state.replace(model=masters._replace(model=model), opt_state=opt_state)
        new = at_evaluation_point(new)
        return with_new_average(new) if isinstance(new, AveragedTrainState) else new

    return scores, grads, Update(trained, before, sharding.mesh is not None)


def _finished(
    config: StepConfig, update: Update, scores: Scores, grads: Any, rows: int, is_sound: Any
) -> tuple[TrainState, Scores]:
    """The state after the step, or the one before if it is not sound; and all the scores."""
    # A batch that counts no label must not move the model by momentum or weight decay.
    state = update.applied_if(is_sound & ~scores.is_empty("loss"))
    logs: dict[str, Any] = {}
    if "learning_rate" in config.logs:
        logs |= learning_rates(state.opt_state)
    if "grad_norm" in config.logs:
        logs["grad_norm"] = optax.tree.norm(grads)
    scores = config.sharding.replicated(scores.extended(logs, rows))
    return state.replace(step=state.step + is_sound), scores


def _array(x: Any) -> Any:
    return x if isinstance(x, jax.ShapeDtypeStruct) else operand(x)
