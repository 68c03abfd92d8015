"""The program of a layer from `from_torch`: what torch captured, called as the module was."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import jax

from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.tensor import tensors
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
        own_gradients: The `autograd.Function`s of which only the forward pass was captured.
    """

    inputs: Outline | None = None
    outputs: Outline | None = None
    pick: int | None = None
    own_gradients: tuple[str, ...] = ()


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
        if names := calling.own_gradients:
            output = [tensors(_watched(names, y.value.data)) if is_tensor(y) else y for y in output]
        if calling.outputs is not None:
            return put_together(calling.outputs, iter(output))
        return output if calling.pick is None else output[calling.pick]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _watched(names: tuple[str, ...], y: jax.Array) -> jax.Array:
    """`y`, with a warning if it is differentiated. Inference is right, and needs none."""
    return y


@_watched.defjvp
def _warn_of_gradient(names: tuple[str, ...], primals: Any, tangents: Any) -> Any:
    warnings.warn(
        f"porting.from_torch: torch does not export the backward of {', '.join(names)}, so this "
        "gradient is that of the forward code. If the two differ, write it with detach, as in "
        "`y.detach() + (x - x.detach())` for a straight-through gradient",
        stacklevel=2,
    )
    return primals[0], tangents[0]


def _flattened(expected: Outline, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    names = expected.detail
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or any(name in given or name not in names for name in kwargs):
        raise TypeError(
            f"the model was traced with the inputs ({', '.join(names)}), but got {len(args)} by "
            f"position and {list(kwargs)} by keyword"
        )
    given |= kwargs
    flat = []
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
        flat += found
    return flat
