"""The program of a layer from `from_torch`: what torch captured, called as the module was."""

from typing import Any, NamedTuple

from jnd.io._programs.aten.run import Run
from jnd.io._programs.outline import Outline, put_together, take_apart
from jnd.io._programs.saved_model import Program
from jnd.io._programs.state import State, is_tensor
from jnd.io._programs.weights import Weights


class Calling(NamedTuple):
    """How the module's inputs and outputs relate to those of the captured code.

    Attributes:
        inputs: If the code takes a flat list of tensors: the outline of the arguments, by name.
        outputs: If it returns one: the outline of the module's result.
        pick: If it returns a tuple of which the module returns one item: its position.
    """

    inputs: Outline | None = None
    outputs: Outline | None = None
    pick: int | None = None


class Captured(Program):
    """The code for inference, and perhaps other code for training, on the same weights."""

    def __init__(self, modes: list[tuple[Program, Calling]], weights: Weights) -> None:
        self.modes = modes
        weights.note([calling for _, calling in modes])
        super().__init__(weights.digest(), weights.source.limits)

    def __call__(self, run: Run, state: State, args: Any, kwargs: dict[str, Any]) -> Any:
        program, calling = self.modes[-1 if run.training else 0]
        if calling.inputs is not None:
            args, kwargs = _flattened(calling.inputs, args, kwargs), {}
        output = program(run, state, args, kwargs)
        if calling.outputs is not None:
            return put_together(calling.outputs, iter(output))
        return output if calling.pick is None else output[calling.pick]


def _flattened(expected: Outline, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    names = expected.detail
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or any(name in given or name not in names for name in kwargs):
        raise TypeError(
            f"the model was traced with the inputs ({', '.join(names)}), but got {len(args)} by "
            f"position and {list(kwargs)} by keyword"
        )
    given |= kwargs
    tensors = []
    for name, wanted in zip(names, expected.parts, strict=True):
        if name not in given and wanted.kind == "value":
            continue
        if name not in given:
            raise TypeError(f"the input {name} is missing")
        outline, found = take_apart(given[name], is_tensor)
        if outline != wanted:
            example = put_together(wanted, iter(lambda: ..., None))
            raise ValueError(
                f"the trace fixed the form of the input {name} at {example!r}, where each Ellipsis "
                "is an array. Under jit, anything else must be a static argument"
            )
        tensors += found
    return tensors
