"""The program of a layer from `from_torch`: what torch captured, called as the module was."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax

from jnd._core.dtypes import is_floating
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.tensor import map_nested, tensors, tensors_in
from jnd.io._programs.outline import Outline, put_together, take_apart
from jnd.io._programs.pt2.backward import gradient_refusal
from jnd.io._programs.pt2.reader import Exported
from jnd.io._programs.pt2.signature import Misfit
from jnd.io._programs.saved_model import Program
from jnd.io._programs.state import State, is_tensor
from jnd.io._programs.weights import Weights


class Calling(NamedTuple):
    """How the module's inputs and outputs relate to those of the captured code.

    Attributes:
        inputs: If the code takes a flat list of tensors: the outline of the arguments, by name.
        outputs: If it returns one: the outline of the module's result.
        pick: If it returns a tuple of which the module returns one item: its position.
        own_gradients: The backward code that was not captured.
        smallest: Symbols of an export, each with the size below which the module branches.
        settled: Parameters and attributes whose writes a plain call may forget.
    """

    inputs: Outline | None = None
    outputs: Outline | None = None
    pick: int | None = None
    own_gradients: tuple[str, ...] = ()
    smallest: tuple[tuple[str, int], ...] = ()
    settled: tuple[str, ...] = ()


Version: TypeAlias = tuple[Program, Calling]


class Captured(Program):
    """The code for inference, and perhaps other code for training, on the same weights.

    Attributes:
        modes: The code of each mode.
        for_ones: For each mode, the code for inputs that have a size of 1 where that matters.
        untrainable: Why the training mode could not be captured, if it was wanted.
        unlike: The dtypes of input for which the module computes something else.
    """

    # Pickles from earlier releases lack these.
    for_ones: Sequence[Sequence[Version]] = ((),)
    untrainable = ""
    unlike: tuple[str, ...] = ()

    def __init__(
        self,
        modes: list[list[Version]],
        untrainable: str,
        unlike: tuple[str, ...],
        weights: Weights,
    ) -> None:
        self.modes, self.for_ones = [mode[0] for mode in modes], [mode[1:] for mode in modes]
        self.untrainable, self.unlike = untrainable, unlike
        weights.note([[calling for _, calling in mode] for mode in modes], untrainable, unlike)
        super().__init__(weights.digest(), weights.source.limits)

    def weights_of(self, op: str, position: int) -> list[str]:
        return self.modes[0][0].weights_of(op, position)

    def __call__(self, run: Run, state: State, args: Any, kwargs: dict[str, Any]) -> Any:
        if run.training and self.untrainable:
            raise ValueError(self.untrainable)
        for x in tensors_in((args, kwargs)):
            if x.dtype.name in self.unlike:
                raise TypeError(
                    f"the module computes something else for an input of dtype {x.dtype}. Convert "
                    "the input with astype, or give porting.from_torch an example of its dtype"
                )
        program, calling = self._version(-1 if run.training else 0, args, kwargs)
        if calling.inputs is not None:
            args, kwargs = _flattened(calling.inputs, args, kwargs), {}
        output = program(run, state, args, kwargs)
        state.unread.update(calling.settled)
        if calling.own_gradients:
            output = map_nested(partial(_without_backward, calling.own_gradients), output)
        if calling.outputs is not None:
            return put_together(calling.outputs, iter(output))
        return output if calling.pick is None else output[calling.pick]

    def _version(self, mode: int, args: Any, kwargs: dict[str, Any]) -> Version:
        """The first that is right for the sizes of these inputs."""
        misfits = []
        for program, calling in (self.modes[mode], *self.for_ones[mode]):
            try:
                if isinstance(program, Exported):
                    program.signature.flatten(args, kwargs, dict(calling.smallest))
                return program, calling
            except Misfit as misfit:
                misfits.append(misfit)
        raise misfits[0]


def _without_backward(names: tuple[str, ...], y: Any) -> Any:
    has_gradient = is_tensor(y) and is_floating(y.dtype)
    return tensors(_not_differentiable(names, y.value.data)) if has_gradient else y


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _not_differentiable(names: tuple[str, ...], y: jax.Array) -> jax.Array:
    return y


@_not_differentiable.defjvp
def _refuse(names: tuple[str, ...], primals: Any, tangents: Any) -> Any:
    raise ValueError(gradient_refusal(f"the captured code lacks {', '.join(names)}"))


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
