"""The static attributes of a layer: keeping them unchanged, and comparing them."""

import dis
import functools
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

# Closures can refer to themselves, so comparing them has to stop somewhere.
_MAX_DEPTH = 8


def _refuse_change(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("a layer's attributes are frozen: use layer.replace(name=new_value)")


class FrozenList(list[Any]):
    """A list that cannot change behind the back of jit's cache."""

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse_change
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDict(dict[Any, Any]):
    """A dict that cannot change behind the back of jit's cache."""

    pop = popitem = clear = update = setdefault = _refuse_change
    __setitem__ = __delitem__ = __ior__ = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def frozen(value: Any) -> Any:
    """`value`, with its lists, dicts and sets made unchangeable."""
    if type(value) is list:
        return FrozenList(map(frozen, value))
    if type(value) is dict:
        return FrozenDict({key: frozen(item) for key, item in value.items()})
    if type(value) is tuple:
        return tuple(map(frozen, value))
    return frozenset(value) if type(value) is set else value


def same(a: Any, b: Any, depth: int = _MAX_DEPTH) -> bool:
    """Whether two static values would trace alike.

    Two lambdas from one line of code are the same if they captured the same, so that two models
    from one constructor share a tree structure and a compiled program.
    """
    if a is b:
        return True
    if type(a) is not type(b) or not depth:
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(same(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    if isinstance(a, dict):
        return same([*a, *a.values()], [*b, *b.values()], depth)
    if isinstance(a, functools.partial):
        return same((a.func, a.args, a.keywords), (b.func, b.args, b.keywords), depth)
    if isinstance(a, FunctionType):
        written_once = a.__code__ is b.__code__ and a.__globals__ is b.__globals__
        return written_once and same(_bound_values(a), _bound_values(b), depth)
    if hasattr(a, "shape") and not isinstance(a, np.generic):
        return False  # A captured array may be large, or traced.
    return bool(a == b)


def captured(value: Any) -> Iterator[Any]:
    """The objects that a static value holds on to, if it is a function or contains one."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from captured(item)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values(), *captured(value.func))
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, FunctionType):
        yield from _bound_values(value)
        for instruction in dis.get_instructions(value):
            if instruction.opname == "LOAD_GLOBAL":
                yield value.__globals__.get(instruction.argval)
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__


def _bound_values(f: FunctionType) -> list[Any]:
    values = [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
    for cell in f.__closure__ or ():
        with suppress(ValueError):  # The variable is not yet assigned.
            values.append(cell.cell_contents)
    return values
