"""Mistakes in the arguments of `fit` that can be found without tracing anything."""

import math
from typing import Any

import jax

from jnd import nn
from jnd.training._checkpoints.options import Checkpoints
from jnd.training._data.feed import Feed
from jnd.training._diagnosis import array_name
from jnd.training._loop.loop import LONGEST_ENTRY
from jnd.training._loop.optimizer_checks import check_optimizer
from jnd.training._progress import Progress
from jnd.training._state import TrainState, check_key, model_of


def check_for_own_step(state: object, key: object) -> None:
    """Raise unless jnd's own step can train this state."""
    if not isinstance(state, TrainState):
        raise TypeError(
            "fit: state must come from TrainState.create(model, optimizer, key=key), "
            f"got {type(state).__name__}. Any other state needs a step= of your own"
        )
    if key is not None:
        raise TypeError("fit: key= goes with step=. Give this one to TrainState.create")
    check_optimizer(state)


def check_for_users_step(state: object, key: object, parts: int, logs: tuple[str, ...]) -> None:
    """Raise unless the state and the options suit a step that the user has written."""
    if parts > 1 or logs:
        option = f"log={logs[0]!r}" if logs else f"accumulate={parts}"
        raise TypeError(f"fit: {option} is part of jnd's step, so with step= it is up to your own")
    if key is not None:
        check_key(key)
    for path, leaf in jax.tree.leaves_with_path(state):
        if not hasattr(leaf, "dtype") and not isinstance(leaf, int | float | complex):
            raise TypeError(
                f"fit: the state must be a pytree of arrays, but {array_name(path) or 'it'} is a "
                f"{type(leaf).__name__}. Use a dict or a NamedTuple, and keep the rest outside it"
            )


def check_has_model(state: object) -> None:
    """Raise unless a loss can be validated on this state."""
    if not isinstance(model_of(state), nn.Layer):
        raise TypeError(
            "fit: with step=, validation needs a state that has a `model`, or else an objective=, "
            "which is then given the whole state as its model"
        )


def check_same_classes(data: Any, validation: Any) -> None:
    """Raise if a label means two classes, as when one `ImageFolder` lacks a class."""
    ours, theirs = (getattr(getattr(d, "dataset", d), "classes", None) for d in (data, validation))
    if not isinstance(ours, list | tuple) or not isinstance(theirs, list | tuple):
        return
    for label, name in enumerate(theirs):
        if list(ours[label : label + 1]) != [name]:
            there = repr(ours[label]) if label < len(ours) else "no class"
            raise ValueError(
                f"fit: label {label} is {there} in the training data, but the class {name!r} in "
                "the validation data. Number them alike: ImageFolder(root, classes=train.classes)"
            )


def has_one_entry(source: Feed, epochs: float, steps: float, every: int | None) -> bool:
    """Whether the history is sure to get no more than one entry."""
    has_one_epoch = epochs <= 1 or source.is_single_use
    if every is not None:
        return steps <= every
    if source.steps is not None:
        return has_one_epoch or steps <= source.steps
    return has_one_epoch and (steps == math.inf or steps <= LONGEST_ENTRY)


def single_use_error(what: str, data: Any, why: str) -> ValueError:
    """The error for an iterator that would have to be read twice."""
    return ValueError(
        f"the {what} is a {type(data).__name__}, which can be read only once, but {why}. Pass a "
        "list, a loader, or a function of the epoch's number that makes the batches, such as "
        "`lambda epoch: generate()`"
    )


def check_not_past(reached: Progress, epochs: float, steps: float, options: Checkpoints) -> None:
    """Raise if the run that was resumed has had more training than is asked for."""
    for name, limit, is_past in [
        ("epochs", epochs, (reached.epoch, reached.batches) > (epochs, 0)),
        ("steps", steps, reached.step - reached.first_step > steps),
    ]:
        if is_past:
            raise ValueError(
                f"fit: the run in {options.folder} is already past {name}={limit}, which counts "
                f"from its start. Ask for more {name}, or give a new run a new folder"
            )
