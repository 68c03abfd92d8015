"""Tensors that can be written to and can share memory, on top of immutable arrays."""

import collections
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, wrap
from jnd.io._base.lazy_array import Host
from jnd.io._programs.aten import wide


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share.

    Attributes:
        value: The contents. A write replaces them.
        layout: Untouched bytes in the shape and order that torch would give the contents. Views are
            taken of it too, so that NumPy works out their strides.
        static: Whether the contents follow from sizes and constants alone, and so are known under
            `jit`.
        fixed: Whether it is a weight that training must not change.
        viewed: Whether a view depends on the layout.
        unread: Whether no later call's result depends on what was written to it.
        small: Whether it holds int64 values that are sure to fit in 32 bits.
    """

    value: NDArray
    layout: Host
    static: bool = False
    fixed: bool = False
    viewed: bool = False
    unread: bool = False
    small: bool = False


@dataclass(eq=False)
class _Detached:
    """What a detached tensor and its views share: a gradient of their own, once they are written.

    Attributes:
        written: The memory's contents after that write, and the same values with that gradient.
    """

    written: tuple[NDArray, jax.Array] | None = None

    def of(self, whole: NDArray) -> jax.Array:
        if self.written is not None and self.written[0] is whole:
            return self.written[1]
        return jax.lax.stop_gradient(whole.data)


class Tensor:
    """A `Memory`, or the part of one that the function `window` picks."""

    def __init__(
        self,
        memory: Memory,
        layout: Host,
        window: Callable[[jax.Array], jax.Array] | None = None,
        detached: _Detached | None = None,
    ) -> None:
        self.memory, self.layout, self.window, self.detached = memory, layout, window, detached
        memory.viewed |= window is not None
        self._seen: tuple[NDArray, NDArray] | None = None

    @classmethod
    def of(cls, value: NDArray, static: bool = False, strides: Sequence[int] = ()) -> "Tensor":
        """A tensor with memory of its own, whose axes lie in the order of `strides`."""
        layout = _layout(value.shape, strides)
        return cls(Memory(value, layout, static), layout)

    def copy(self, strides: Sequence[int] = ()) -> "Tensor":
        """The same values in memory of their own."""
        copied = Tensor.of(self.value, self.memory.static, strides)
        copied.memory.small = self.memory.small
        return copied

    def widened(self) -> "Tensor":
        """As int64 if it is int32, which stands for that while JAX's 64-bit types are off."""
        if self.dtype != np.int32:
            return self
        result = Tensor.of(wrap(wide.cast(self.value.data, wide.INT64)), self.memory.static)
        result.memory.small, result.memory.fixed = True, self.memory.fixed
        return result

    def arrange(self, strides: Sequence[int]) -> None:
        """Put the axes of a whole tensor in the order of the strides that torch recorded for it."""
        if len(strides) == len(self.shape) and all(strides) and not self.memory.viewed:
            self.layout = self.memory.layout = _layout(self.shape, strides)

    # A number that was traced stays a tensor. Wherever code needs it as a number, JAX must object.
    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return self.value.__index__()

    def __float__(self) -> float:
        return float(self.value)

    def __eq__(self, other: Any) -> bool:
        return other is not None and self.value.item() == _number(other)

    __hash__ = object.__hash__

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self.memory.value.dtype

    @property
    def order(self) -> Sequence[int]:
        """The strides whose order a copy keeps: none, if this tensor is broadcast."""
        strides = self.layout.strides
        return strides if all(s or n == 1 for s, n in zip(strides, self.shape, strict=True)) else ()

    @property
    def offset(self) -> int:
        """Where the first element lies in the memory."""
        return self.layout.ctypes.data - self.memory.layout.ctypes.data

    @property
    def value(self) -> NDArray:
        """The contents, after all the writes so far."""
        whole = self.memory.value
        if (window := self.window) is None:
            return whole
        if self._seen is None or self._seen[0] is not whole:
            with _known_now(self.memory.static):
                self._seen = whole, wrap(self._run(lambda: window(self._source())))
        return self._seen[1]

    def view(self, pick: Callable[[Any], Any], layout: Host, detach: bool = False) -> "Tensor":
        """The part of this tensor that `pick` selects, in the same memory."""
        outer = self.window
        window = pick if outer is None else _Composed(outer, pick)
        return Tensor(self.memory, layout, window, _Detached() if detach else self.detached)

    def write(self, new: jax.Array, static: bool = False, recorded: bool = True) -> None:
        """Replace the contents, for every tensor that shares them.

        As in torch, the gradient passes straight through a write that autograd does not see: one
        that is not `recorded`, or that is made through a detached tensor.
        """
        whole = self._source()
        part = wide.cast(new, whole.dtype)
        new = self._run(lambda: self._placed(part, whole))
        new = new if recorded else _overwritten(whole, new)
        self.memory.value = wrap(
            _overwritten(self.memory.value.data, new) if self.detached else new
        )
        self.memory.static &= static
        self.memory.small = False
        if self.detached:
            self.detached.written = self.memory.value, new

    def _placed(self, part: jax.Array, whole: jax.Array) -> jax.Array:
        part = jnp.broadcast_to(part, self.shape)
        if self.window is None:
            return part
        # Applying the view to an array of positions shows where each element belongs.
        places = self.window(jnp.arange(whole.size).reshape(whole.shape))
        return whole.ravel().at[places].set(part, unique_indices=True).reshape(whole.shape)

    def _run(self, f: Callable[[], jax.Array]) -> jax.Array:
        return wide.call(f) if self.dtype == wide.INT64 else f()

    def _source(self) -> jax.Array:
        whole = self.memory.value
        return self.detached.of(whole) if self.detached else whole.data


def _number(x: Any) -> Any:
    return x.value.item() if isinstance(x, Tensor) else x


def _overwritten(old: jax.Array, new: jax.Array) -> jax.Array:
    """The values of `new`, with the gradient of `old`."""
    new = jax.lax.stop_gradient(new)
    has_gradient = isinstance(old, jax.core.Tracer) and jnp.issubdtype(old.dtype, jnp.inexact)
    return _second(old, new) if has_gradient else new


@jax.custom_jvp
def _second(old: jax.Array, new: jax.Array) -> jax.Array:
    return new


_second.defjvp(lambda values, tangents: (_second(*values), tangents[0]))


def _known_now(static: bool) -> AbstractContextManager[Any]:
    return jax.ensure_compile_time_eval() if static else nullcontext()


def _layout(shape: Sequence[int], strides: Sequence[int]) -> Host:
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis] if strides else 0)
    block = np.empty([shape[axis] for axis in order], np.uint8)
    return block.transpose([order.index(axis) for axis in range(len(shape))])


class _Composed:
    """Windows applied in turn. A loop, because a chain of views may be long."""

    def __init__(self, first: Callable[[Any], Any], last: Callable[[Any], Any]) -> None:
        self.steps: tuple[Callable[[Any], Any], ...] = (*getattr(first, "steps", [first]), last)

    def __call__(self, x: Any) -> Any:
        for step in self.steps:
            x = step(x)
        return x


def map_nested(f: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `f` applied to all that is not a list, tuple or dict. Dicts keep their order."""
    if isinstance(value, list | tuple):
        items = [map_nested(f, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_nested(f, item) for key, item in value.items()}
    return f(value)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in `value`, in order."""
    found: list[Any] = []
    map_nested(found.append, value)
    return [item for item in found if isinstance(item, Tensor)]


@functools.cache
def record(name: str, fields: tuple[str, ...]) -> Any:
    """A named tuple class: the same one for the same fields, so that tree structures agree."""
    return collections.namedtuple(name, fields, rename=True)


def held(value: Any) -> Any:
    """`value` with each tensor as its `NDArray`."""
    return map_nested(lambda x: x.value if isinstance(x, Tensor) else x, value)


def bare(value: Any) -> Any:
    """`value` with each tensor as a JAX array."""
    return map_nested(lambda x: x.value.data if isinstance(x, Tensor) else x, value)


def tensors(value: Any, static: bool = False, strides: Sequence[int] = ()) -> Any:
    """`value` with each array as a tensor in new memory."""

    def convert(x: Any) -> Any:
        if not isinstance(x, NDArray | jax.Array | np.ndarray | np.generic):
            return x
        with _known_now(static):
            array = x if isinstance(x, NDArray) else _array(x)
        return Tensor.of(array, static, strides if len(strides) == array.ndim else ())

    return map_nested(convert, value)


def taken_in(value: Any) -> Any:
    """`tensors`, for arrays from outside the program."""

    def widen(x: Any) -> Any:
        return x.widened() if isinstance(x, Tensor) and not wide.is_on() else x

    return map_nested(widen, tensors(value))


def as_input(value: Any) -> Any:
    """What a caller gave in the place of a tensor, such as a number or a list."""
    return value if isinstance(value, Tensor) else taken_in(_array(value))


def _array(x: Any) -> NDArray:
    """Integers from the host keep all their bits."""
    if isinstance(x, jax.Array):
        return wrap(x)
    is_wide = type(x) is int or str(getattr(x, "dtype", "")) in ("int64", "torch.int64")
    return wide.call(lambda: NDArray(x)) if is_wide else NDArray(x)
