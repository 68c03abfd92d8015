"""From a batch to the arguments of the model's call."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jnd.training._data.text import LABELS
from jnd.training._data.traits import innermost, inputs_of

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Arguments(NamedTuple):
    """Those of a call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def arguments(model: Any, inputs: Any) -> Arguments:
    """A dict gives keyword arguments, unless the model takes it whole. All else is one argument."""
    if not isinstance(inputs, Mapping | tuple):
        return Arguments((inputs,), {})
    parameters = inputs_of(model)
    if isinstance(inputs, tuple):  # No model takes a tuple for its token ids.
        return Arguments(inputs if list(parameters)[:1] == ["input_ids"] else (inputs,), {})
    if not takes_keywords(model, inputs):
        return Arguments((inputs,), {})
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_any and (unknown := [name for name in inputs if name not in parameters]):
        raise TypeError(
            f"the batch has {', '.join(map(repr, unknown))}, but {type(innermost(model)).__name__} "
            f"takes ({', '.join(parameters)}). Rename or remove such entries, or write an "
            'objective=. The target of the loss is named "labels" or "label"'
        )
    return Arguments((), dict(inputs))


@contextlib.contextmanager
def explained(model: Any, given: Arguments) -> Iterator[None]:
    """Say why the model was given a dict whole, should it refuse that."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        if given.args and isinstance(inputs := given.args[0], Mapping):
            error.add_note(
                f"The model takes ({', '.join(inputs_of(model))}), and the batch has "
                f"{list(inputs)}, so it was given the dict whole. For keyword arguments, give the "
                "entries those names; or make each sample a tuple (inputs, target)"
            )
        raise


def takes_keywords(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether the entries are the model's arguments, and the dict is not its one input."""
    parameters = inputs_of(model)
    named = [name for name, p in parameters.items() if p.kind not in _VARIADIC]
    if not named:
        return any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if len(parameters) == 1:
        return named == ["input_ids"] or list(split_targets(inputs)[0]) == named
    required = [name for name in named if parameters[name].default is inspect.Parameter.empty]
    return len(required) != 1 or any(name in inputs for name in named) or named[0] == "input_ids"


def split_targets(batch: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """A dict's inputs, and its labels with their lengths if it has those."""
    if all(name in batch for name in LABELS):
        raise ValueError('the batch has both "label" and "labels". Keep the one that is the target')
    names = [name for label in LABELS for name in (label, f"{label}_lengths") if name in batch]
    return {k: x for k, x in batch.items() if k not in names}, tuple(batch[k] for k in names)


def with_decoder_inputs(model: Any, inputs: dict[str, Any], targets: Any) -> dict[str, Any]:
    """`inputs` with the labels, for a model that makes its decoder's input of them."""
    is_wanted = {"decoder_input_ids", "labels"} <= inputs_of(model).keys()
    return inputs | {"labels": targets[0]} if is_wanted and targets else inputs


def inputs_in_tuple(model: Any, batch: tuple[Any, ...]) -> int:
    """How many items of a tuple of host arrays are the model's arguments, and not targets."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [p for p in inputs_of(model).values() if p.kind in kinds]
    if not hasattr(batch[0], "shape"):
        return 1
    for count, (parameter, x) in enumerate(zip(parameters[1:], batch[1:], strict=False), 1):
        if parameter.default is parameter.empty:
            continue
        is_for_each_token = np.shape(x) == batch[0].shape[:2] and np.ndim(x) == 2
        if parameter.name == "attention_mask":
            if is_for_each_token and _is_padding_mask(np.asarray(x)):
                continue
            if not is_for_each_token or not np.isin(x, (0, 1)).all():
                return count
        elif parameters[0].name == "input_ids" and not is_for_each_token:
            return count
        raise TypeError(
            f"predict: item {count} of the tuple may be the model's {parameter.name!r} or a "
            f"target. To give it to the model, pass a dict with the keys "
            f"{[p.name for p in parameters[: count + 1]]}. If it is a target, leave it out"
        )
    return max(1, min(len(parameters), len(batch)))


def _is_padding_mask(x: Any) -> bool:
    """Whether each row is ones and then zeros, or each is zeros and then ones."""
    if not np.isin(x, (0, 1)).all() or not x.any(1).all():
        return False
    steps = np.diff(x.astype(np.int8))
    return bool((steps <= 0).all() or (steps >= 0).all())
