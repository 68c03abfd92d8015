"""The layer that a saved program becomes."""

import abc
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jnd._core.array import NDArray
from jnd.io._base.errors import LoadError
from jnd.io._base.lazy_array import Host
from jnd.io._base.limits import Limits
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.tensor import Tensor, held, tensors
from jnd.nn._base.context import Context, in_training
from jnd.nn._base.layer import Layer


@dataclass(frozen=True, eq=False)
class Slot:
    """Where a program finds a tensor: in the layer under `key`, or else right here."""

    key: str
    static: Host | None = None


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
    def __call__(self, run: Run, state: "State", args: Any, kwargs: dict[str, Any]) -> Any:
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
            # torch's rules are applied by the ops, whatever JAX has been told to allow.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                output = held(self._program(run, state, *tensors((args, kwargs))))
        except RecursionError:
            raise LoadError("the model's code nests beyond the depth that Python allows") from None
        state.keep_updates()
        return output


class State:
    """The model's tensors during one call."""

    def __init__(self, model: Layer, ctx: Context | None) -> None:
        self._model, self._ctx = model, ctx
        self._current = ctx.current(model) if isinstance(ctx, Context) else model
        self._tensors: dict[str, tuple[Tensor, NDArray]] = {}

    def __getitem__(self, slot: Slot) -> Tensor:
        if slot.key not in self._tensors:
            if slot.static is None:
                owner, name = _locate(self._current, slot.key)
                if (value := vars(owner).get(name)) is None:
                    raise ValueError(f"the weight {slot.key!r} is None, as in nn.parameters(model)")
                tensor = tensors(value)
                tensor.memory.fixed = name in owner._structure.fixed
            else:
                tensor = tensors(slot.static, static=True)
            self._tensors[slot.key] = tensor, tensor.value
        return self._tensors[slot.key][0]

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Note that the code has put `new` in the place of the buffer `old`."""
        for key, (tensor, before) in self._tensors.items():
            if tensor is old:
                self._tensors[key] = new, before

    def assign(self, name: str, old: Any, new: Any) -> None:
        """Note that the code has set a module's plain attribute, whose value was `old`."""
        keys = [key for key, (tensor, _) in self._tensors.items() if tensor is old]
        alike = (
            isinstance(new, Tensor) and keys and (new.shape, new.dtype) == (old.shape, old.dtype)
        )
        if alike and keys[0].rpartition(".")[2] == name:
            self.replace(old, new)
        elif not isinstance(new, int | float | str | None) or isinstance(old, Tensor) or new != old:
            warnings.warn(
                f"the model sets its attribute {name!r}, which is forgotten after the call. "
                "nn.run keeps only tensors whose shape and dtype stay as they were saved",
                stacklevel=2,
            )

    def keep_updates(self) -> None:
        """Hand the buffers that were written to over to `nn.train` or `nn.run`."""
        for key, (tensor, before) in self._tensors.items():
            if tensor.value is before:
                continue
            owner, name = _locate(self._model, key)
            if owner is None or name not in owner._structure.buffers:
                continue
            if (ctx := in_training(self._ctx) or self._ctx) and ctx.stateful:
                ctx.update(owner, **{name: tensor.value})
            else:
                warnings.warn(
                    f"the model changed its state {key!r}, which a plain call forgets. To keep "
                    "it, write `y, model = nn.run(model, x)`",
                    stacklevel=4,
                )
                return


def _locate(model: Layer, key: str) -> tuple[Any, str]:
    *path, name = key.split(".")
    owner: Any = model
    for step in path:
        owner = getattr(owner, step, None)
    return owner, name
