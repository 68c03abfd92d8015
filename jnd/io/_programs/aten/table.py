"""The table of ops, and the ways to add to it.

An entry takes the arguments of the op's schema, in order and under their names. It serves every
overload, since TorchScript does not say which one it means, and the in-place form too.
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Kind(enum.Enum):
    """What an entry is given for each tensor, and what becomes of its result."""

    # Bare arrays in, new tensors out.
    PURE = enum.auto()
    # The same, and the result lies in memory as the input does.
    POINTWISE = enum.auto()
    # The very `NDArray`s that the model holds, which jnd's ops may recognise.
    HELD = enum.auto()
    # Shares memory with its first argument. It must work on a NumPy array too, where it shows by
    # returning a view or a copy which of the two torch gives.
    VIEW = enum.auto()
    # Bare arrays, after a function that draws a key.
    RANDOM = enum.auto()
    # The `Run`, and then `Tensor`s. It handles aliases and writes by itself.
    DIRECT = enum.auto()


class Op(NamedTuple):
    """An entry of the table."""

    function: Function
    kind: Kind


TABLE: dict[str, Op] = {}


def qualified(name: str) -> str:
    """`"aten::add"` for `"add"`, `"aten::add.Tensor"` or `"torch.ops.aten.add.Tensor"`."""
    space, *rest = name.removeprefix("torch.ops.").replace("::", ".").split(".")
    return f"{space}::{rest[0]}" if rest else f"aten::{space}"


def names(*lists: str) -> frozenset[str]:
    """The qualified form of each name in these lists, which have spaces between them."""
    return frozenset(map(qualified, " ".join(lists).split()))


def define(functions: Mapping[str, Function], kind: Kind = Kind.PURE) -> None:
    """Add entries. A key is one or more names, between spaces."""
    for key, function in functions.items():
        TABLE.update(dict.fromkeys(names(key), Op(function, kind)))


def aten(key: str, kind: Kind = Kind.PURE) -> Callable[[F], F]:
    """`define` as a decorator."""

    def add(function: F) -> F:
        define({key: function}, kind)
        return function

    return add


def register(name: str, function: Function) -> None:
    """Add a user's op."""
    TABLE[qualified(name)] = Op(function, Kind.HELD)
