"""The layer that a saved program becomes, and the gathering of its weights."""

import abc
import enum
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jnd._core.array import NDArray
from jnd._core.dtypes import ENABLE_X64, narrow_dtype
from jnd.io._arrays import cast, materialise
from jnd.io._errors import LoadError, LoadOverflowError
from jnd.io._source import Source
from jnd.io._stored import Host, Stored
from jnd.io._torch.aten.promotion import keep_extreme
from jnd.io._torch.aten.run import Run
from jnd.io._torch.aten.tensor import Tensor, held, tensors
from jnd.nn._context import Context, in_training
from jnd.nn._layer import Layer, buffer

_RESERVED = ("", "_structure", "_marked", "_program", "_tied_keys")
_MAX_STATIC_SIZE = 2**16


class Role(enum.Enum):
    """What a tensor is to the model."""

    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    # A buffer that the state dict leaves out.
    TRANSIENT = enum.auto()


@dataclass(frozen=True, eq=False)
class Slot:
    """Where a program finds a tensor: in the layer under `key`, or else right here."""

    key: str
    static: Host | None = None


class Program(abc.ABC):
    """The code of a saved model. Those from files with the same code are equal, as jit needs."""

    def __init__(self, weights: "Weights") -> None:
        self.digest, self.limits = weights.digest(), weights.source.limits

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
        if args and isinstance(args[-1], Context):
            args, ctx = args[:-1], args[-1]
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

    def keep_updates(self) -> None:
        """Hand the buffers that were written to over to `nn.train`. Elsewhere nothing changes."""
        for key, (tensor, before) in self._tensors.items():
            if tensor.value is not before and (ctx := in_training(self._ctx)):
                owner, name = _locate(self._model, key)
                if owner is not None and name in owner._structure.buffers:
                    ctx.update(owner, **{name: tensor.value})


def _locate(model: Layer, key: str) -> tuple[Any, str]:
    *path, name = key.split(".")
    owner: Any = model
    for step in path:
        owner = getattr(owner, step, None)
    return owner, name


class Weights:
    """Collects a file's tensors, each once, and what makes its program differ from others."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._slots: dict[Stored, Slot] = {}
        self._roles: dict[str, tuple[Stored, Role]] = {}
        self._tied: dict[str, str] = {}
        self._unnamed: set[str] = set()
        self._hash = hashlib.sha256()

    def add(self, key: str, stored: Stored, role: Role) -> Slot:
        """Make `stored` a leaf under `key`, unless it is one already."""
        if not isinstance(stored, Stored):
            raise LoadError(f"the weight {key!r:.120} is not a plain tensor")
        if stored not in self._slots:
            self._slots[stored], self._roles[key] = Slot(key), (stored, role)
        elif role is not Role.TRANSIENT and self._slots[stored].key != key:
            self._tied[key] = self._slots[stored].key
        return self._slots[stored]

    def add_constant(self, key: str, stored: Stored, role: Role = Role.TRANSIENT) -> Slot:
        """Numbers and small integer tensors may give sizes, so they are part of the program."""
        whole = stored.dtype.kind in "iub" and np.prod(stored.shape) <= _MAX_STATIC_SIZE
        if stored in self._slots:
            return self._slots[stored]
        if stored.shape and not whole:
            self._unnamed.add(key)
            return self.add(key, stored, role)
        values, dtype = stored.read(), narrow_dtype(stored.dtype)
        if not stored.shape:
            values = np.asarray(keep_extreme(values.item(), dtype), values.dtype)
        values = cast(values, dtype, ENABLE_X64)
        self.note(key, values.dtype, values.shape, values.tobytes())
        return self._slots.setdefault(stored, Slot(key, values))

    def note(self, *facts: Any) -> None:
        """Make these part of the program's identity."""
        self._hash.update(repr(facts).encode())

    def digest(self) -> bytes:
        """The program's identity."""
        return self._hash.digest()

    def build(self, program: Program) -> SavedModel:
        """Read the tensors, and make the layer."""
        arrays = materialise(
            {k: stored for k, (stored, _) in self._roles.items()}, self.source, None
        )
        tree: dict[str, Any] = {}
        for key, (_, role) in self._roles.items():
            if not isinstance(array := arrays[key], NDArray):
                raise LoadOverflowError(f"{key!r:.120} does not fit in 32 bits: {ENABLE_X64}")
            *path, name = parts = key.split(".")
            if any(part in _RESERVED or part[:2] == part[-2:] == "__" for part in parts):
                raise LoadError(f"a layer cannot hold a weight under the name {key!r:.120}")
            members = tree
            for step in path:
                members = members.setdefault(step, {})
            if key in self._unnamed and role is Role.PARAMETER and np.isinf(array).any():
                role = Role.BUFFER  # A mask, which weight decay would turn into NaN.
            is_parameter = role is Role.PARAMETER
            members[name] = array if is_parameter else buffer(array, persistent=role is Role.BUFFER)
        return SavedModel(tree, program, self._tied)
