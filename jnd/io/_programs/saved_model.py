"""The layer that a saved program becomes."""

import abc
from collections.abc import Mapping
from typing import Any

from jnd.io._base.errors import LoadError
from jnd.io._base.limits import Limits
from jnd.io._programs.aten.integers import narrowed
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.tensor import Tensor, map_nested, taken_in
from jnd.io._programs.state import Slot, State
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer

__all__ = ["Program", "SavedModel", "Slot"]  # Older pickles find `Slot` here.


class Program(abc.ABC):
    """The code of a saved model. Those from files with the same code are equal, as jit needs."""

    def __init__(self, digest: bytes, limits: Limits) -> None:
        self.digest, self.limits = digest, limits

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and (self.digest, self.limits) == (
            other.digest,
            other.limits,
        )

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    @abc.abstractmethod
    def __call__(self, run: Run, state: State, args: Any, kwargs: dict[str, Any]) -> Any:
        """The outputs, for inputs whose arrays are `Tensor`s."""


class Module(Layer):
    """The weights of one of the torch modules inside a saved model."""

    def __init__(self, members: Mapping[str, Any]) -> None:
        for name, member in members.items():
            setattr(self, name, Module(member) if isinstance(member, dict) else member)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("this part of a saved model only holds weights: call the whole model")


class SavedModel(Module):
    """A model from `io.load_model`. It is called as the torch module was."""

    def __init__(self, members: Mapping[str, Any], program: Program, tied: dict[str, str]) -> None:
        super().__init__(members)
        self._program = program
        self._tied_keys = tied

    def __call__(self, /, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        state = State(self, ctx)
        run = Run(ctx, self._program.limits)
        try:
            with run.as_in_torch():
                output = self._program(run, state, *taken_in((args, kwargs)))
                output = map_nested(_given_out, output)
                state.keep_updates()
        except RecursionError:
            raise LoadError("the model's code nests beyond the depth that Python allows") from None
        return output


def _given_out(x: Any) -> Any:
    return narrowed(x, "an output of the model") if isinstance(x, Tensor) else x
