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
from jnd.nn._base.attribute_roles import Route, Structure
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import follow, with_children, with_ties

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

    def weights_of(self, op: str, position: int) -> list[str]:
        """The keys of the arrays that are this argument of an op, as far as the code shows them."""
        return []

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

    _can_untie = False  # The saved code reads a tied weight under its first name alone.

    def __init__(self, members: Mapping[str, Any], program: Program) -> None:
        super().__init__(members)
        self._program = program

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (keys := state.get("_tied_keys")) is not None:  # Older pickles list their ties apart.
            names = tuple(name for name in self._structure.names if name != "_tied_keys")
            rest = {"_program": self._program}
            plain = with_children(
                self,
                {},
                names=names,
                static=rest,
                snapshots={"_program": self._structure.snapshots["_program"]},
            )
            vars(self).clear()
            vars(self).update(vars(with_tied_keys(plain, keys)))

    def _linear_weights(self) -> list[Route]:
        return [tuple(key.split(".")) for key in self._program.weights_of("aten::linear", 1)]

    def _tables(self) -> list[Route]:
        return [tuple(key.split(".")) for key in self._program.weights_of("aten::embedding", 0)]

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


def with_tied_keys(model: SavedModel, keys: Mapping[str, str]) -> SavedModel:
    """`model` with further keys for some of its arrays: from each of those to its first."""
    ties = {tuple(key.split(".")): tuple(first.split(".")) for key, first in keys.items()}
    for place, source in ties.items():
        model = _with_slot(model, place, follow(model, source[:-1])._structure, source[-1])
    return with_ties(model, model._structure.ties | ties)


def _with_slot(layer: Any, route: Route, like: Structure, like_name: str) -> Any:
    """`layer` with an empty place at `route`, for an array with the roles of `like_name`."""
    (name, *rest), structure = route, layer._structure
    changes: dict[str, Any] = {}
    if name not in structure.names:
        changes = {"names": (*structure.names, name), "children": (*structure.children, name)}
    if rest:
        inner = _with_slot(vars(layer).get(name, Module({})), tuple(rest), like, like_name)
        return with_children(layer, {name: inner}, **changes)
    for role in ("buffers", "fixed"):
        if like_name in getattr(like, role):
            changes[role] = getattr(structure, role) | {name}
    return with_children(layer, {name: None}, **changes)


def _given_out(x: Any) -> Any:
    return narrowed(x, "an output of the model") if isinstance(x, Tensor) else x
