"""What a static attribute was when its layer was built, in a form that jit's cache can compare.

The attribute itself will not do. If a config object changes between two models, both hold the one
object, and the second would be given the program that was compiled for the first.
"""

import functools
import zlib
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from jnd.nn._base import static_values
from jnd.nn._base.static_values import fields, is_from_library, is_own_class, is_record

# A longer container is data, such as a vocabulary. Its items are not looked into.
_MAX_ITEMS = 4096


class _Same:
    """Holds a value that is compared whole: by identity, or else by its own `==`."""

    def __init__(self, value: Any, by_identity: bool = False) -> None:
        self.value, self.by_identity = value, by_identity

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Same) or type(self.value) is not type(other.value):
            return False
        if self.value is other.value:
            return True
        return not self.by_identity and bool(self.value == other.value)


def snapshot(value: Any, inside: tuple[int, ...] = (), met: dict[Any, int] | None = None) -> Any:
    """A value that is equal for two attributes only if they would trace alike.

    Two lambdas from one line of code are alike if what they captured is, so that two models from
    one constructor share a tree structure and a compiled program. `inside` has the ids of what
    holds the value, and `met` numbers the functions that have been looked into.
    """
    if type(value) in (bool, int, str, type(None)):
        return type(value), value
    if type(value) is float:
        return repr(value)  # NaN equals NaN here, and -0.0 differs from 0.0.
    if id(value) in inside:
        return inside.index(id(value))
    met = {} if met is None else met
    if isinstance(value, FunctionType):
        if value in met:
            return FunctionType, met[value]
        met[value] = len(met)
    each = functools.partial(snapshot, inside=(*inside, id(value)), met=met)
    if isinstance(value, (*static_values.SEQUENCES, set, frozenset, Mapping)):
        if isinstance(value, set | frozenset):
            return frozenset(value)
        items = value.items() if isinstance(value, Mapping) else value
        if len(value) > _MAX_ITEMS:
            return type(value), list(items)
        return type(value), [*map(each, items), *map(each, fields(value).items())]
    if isinstance(value, functools.partial):
        return functools.partial, each((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return value.__func__, each(value.__self__)
    if isinstance(value, FunctionType) and (read := _read_by(value)) is not None:
        return _Same(value.__code__, True), _Same(value.__globals__, True), each(read)
    if isinstance(value, type):
        return value, [*map(each, _class_settings(value))]
    if isinstance(value, np.ndarray):
        return _Same(value, True), zlib.crc32(value.tobytes())
    if hasattr(type(value), "shape") and not isinstance(value, np.generic):
        return _Same(value, True)  # An array may be large, or traced.
    if hasattr(type(value), "_wrapped"):
        return _Same(value)  # A layer cannot change.
    whole = None if is_record(value) else _Same(value)
    return whole, each(type(value)), [*map(each, fields(value).items())]


def _read_by(f: FunctionType) -> list[Any] | None:
    """The values that a function depends on. None for one that a library has just one of."""
    if is_from_library(f.__globals__.get("__name__")):
        return static_values.bound_values(f) if "<" in f.__qualname__ else None
    return static_values.bound_values(f) + static_values.global_values(f)


def _class_settings(cls: type) -> list[tuple[str, Any]]:
    """The public data of a class, which some programs use as their config."""
    owners = [owner for owner in cls.__mro__ if is_own_class(owner)]
    return [
        (name, item)
        for owner in owners
        for name, item in vars(owner).items()
        if name[0] != "_" and not hasattr(item, "__get__") and not isinstance(item, owner)
    ]
