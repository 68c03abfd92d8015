"""What a saved model reads and writes during a call, and how `nn.run` keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jnd._core.array import NDArray
from jnd._core.counter import Counter
from jnd._core.dtypes import is_floating
from jnd.io._base.lazy_array import Host
from jnd.io._programs.aten.integers import narrowed
from jnd.io._programs.aten.tensor import Tensor, taken_in, tensors
from jnd.io._programs.outline import Outline, put_together, take_apart
from jnd.nn._base.context import Context, in_training, set_state
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import follow
from jnd.nn._base.sealing import buffer

# The attribute under which a model holds its `Written`, once it has one.
WRITTEN = "_written"
# Batch norm's count of its steps, which stays small and does not change an output.
BATCHES = "num_batches_tracked"


@dataclass(frozen=True, eq=False)
class Slot:
    """Where a program finds a tensor: in the layer under `key`, or else right here.

    An int32 in the layer stands for an int64, unless `is_int32` says that torch had one too.
    """

    key: str
    static: Host | None = None
    is_int32: bool = False


class Written(Layer):
    """State that has no leaf in the model as it was loaded: numbers, lists, and new tensors."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.outline, arrays = take_apart(dict(sorted(values.items())), _is_array)
        for i, array in enumerate(arrays):
            setattr(self, str(i), buffer(jax.lax.stop_gradient(array), persistent=False))

    def values(self) -> dict[str, Any]:
        """Each value under its dotted name."""
        arrays = (vars(self)[name] for name in self._structure.children)
        return put_together(self.outline, arrays)  # type: ignore[no-any-return]


class State:
    """The model's tensors and attributes during one call.

    Attributes:
        unread: The keys of what may be written, but that no later call's result depends on.
    """

    def __init__(self, model: Layer, ctx: Context | None) -> None:
        self._model, self._ctx = model, ctx
        self._current = ctx.current(model) if isinstance(ctx, Context) else model
        kept = vars(self._current).get(WRITTEN)
        self._written: dict[str, Any] = {} if kept is None else kept.values()
        self._tensors: dict[str, tuple[Tensor, NDArray]] = {}
        self._leaves: dict[Tensor, str] = {}
        self._assigned: dict[str, Any] = {}
        self.unread: set[str] = set()

    def __getitem__(self, slot: Slot) -> Tensor:
        if slot.key not in self._tensors:
            if slot.static is None:
                owner, name = _locate(self._current, slot.key)
                if (value := follow(owner, (name,))) is None:
                    raise ValueError(f"the weight {slot.key!r} is None, as in nn.parameters(model)")
                tensor = tensors(value)
                tensor.memory.fixed = name in owner._structure.fixed
            elif _is_array(kept := self._written.get(slot.key)):
                tensor = tensors(kept)
            else:
                tensor = tensors(slot.static, static=True)
            tensor = tensor if slot.is_int32 else tensor.widened()
            self._tensors[slot.key] = tensor, tensor.value
            if slot.static is None:
                self._leaves[tensor] = slot.key
        return self._tensors[slot.key][0]

    def attribute(self, key: str, saved: Any) -> Any:
        """The attribute `key` as an earlier call left it, or else `saved`."""
        if key not in self._written:
            return saved
        outline, found = take_apart(self._written[key], lambda x: _is_array(x) or type(x) is _Leaf)
        made = (self[Slot(x.key)] if type(x) is _Leaf else taken_in(x) for x in found)
        return put_together(outline, made)

    def assign(self, key: str, old: tuple[Outline, list[Tensor]], value: Any) -> None:
        """Note that the attribute `key` ends the call as `value`, having begun it as `old`."""
        outline, found = take_apart(value, is_tensor)
        homes = [self._leaves.get(tensor, "") for tensor in old[1]]
        own = all(f"{home}.".startswith(f"{key}.") for home in homes)
        if outline == old[0] and own and key not in self._written:
            # Only tensors have changed, and each has a leaf, so the model keeps its structure.
            for home, tensor in zip(homes, found, strict=True):
                self._tensors[home] = tensor, self._tensors[home][1]
            return
        # A weight is stored by reference, so that the attribute sees its trained values.
        held = (_Leaf(self._leaves[x]) if self._is_weight(x) else _kept(key, x) for x in found)
        self._assigned[key] = put_together(outline, held)

    def keep_updates(self) -> None:
        """Hand what was written over to `nn.train` or `nn.run`. A plain call must lose nothing."""
        written = {key: x for key, (x, was) in self._tensors.items() if x.value is not was}
        if not (written or self._assigned):
            return
        if not ((ctx := in_training(self._ctx) or self._ctx) and ctx.stateful):
            read = [k for k, x in written.items() if not (x.memory.unread or k.endswith(BATCHES))]
            if lost := [key for key in (*read, *self._assigned) if key not in self.unread]:
                raise ValueError(
                    f"the model changes its state {lost[0]!r}, which a plain call would forget. "
                    "Write `y, model = nn.run(model, x)`, or `y, _ =` to start afresh each time"
                )
            return
        changed = {key: _kept(key, x) for key, x in written.items()}
        leaves = set(self._leaves.values())
        for key in changed.keys() & leaves:
            _update(ctx, *_locate(self._model, key), changed[key])
        if others := {k: v for k, v in changed.items() if k not in leaves} | self._assigned:
            set_state(ctx, self._model, WRITTEN, Written(self._written | others))

    def _is_weight(self, tensor: Tensor) -> bool:
        if tensor not in self._leaves:
            return False
        owner, name = _locate(self._current, self._leaves[tensor])
        return name not in owner._structure.buffers


@dataclass(frozen=True)
class _Leaf:
    """Stands for a parameter inside an attribute that was written."""

    key: str


def is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor of the running program."""
    return isinstance(value, Tensor)


def _kept(key: str, tensor: Tensor) -> NDArray:
    tensor.memory.small |= key.endswith(BATCHES)
    return narrowed(tensor, f"the state {key!r}")


def _is_array(value: Any) -> bool:
    return isinstance(value, NDArray)


def _update(ctx: Context, owner: Layer, name: str, new: NDArray) -> None:
    old = vars(ctx.current(owner))[name]
    if is_floating(old.dtype) and is_floating(new.dtype) and old.shape == new.shape:
        new = new.astype(old.dtype)  # Mixed precision must not change the model's dtypes.
    if not (ctx.training and name in owner._structure.fixed):
        new = Counter.of(new.data, old) if isinstance(old, Counter) else jax.lax.stop_gradient(new)
        set_state(ctx, owner, name, new if _is_array(old) else new.data)


def _locate(model: Layer, key: str) -> tuple[Any, str]:
    *path, name = key.split(".")
    owner: Any = model
    for step in path:
        owner = getattr(owner, step, None)
    return owner, name
