"""The static attributes of a layer: keeping them unchanged, and looking inside them."""

import argparse
import collections
import copy
import dataclasses
import dis
import functools
import sys
from collections.abc import Iterator, Mapping, Set, ValuesView
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NoReturn

# Objects from these packages are not compared by content, since their caches change by themselves.
_LIBRARIES = {
    *["einops", "flax", "jax", "jaxlib", "jnd", "numpy", "optax", "torch"],
    *sys.stdlib_module_names,
}
# The flag of a class that is written in Python.
_HEAP_TYPE = 1 << 9
SEQUENCES = (list, tuple, collections.deque)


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


def frozen(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """`value` as it is now: containers and records are copied, and the plain ones cannot change.

    `inside` has the ids of those being copied, since a record may refer to its parent.
    """
    if isinstance(value, str | int | float) or id(value) in inside:
        return value
    each = functools.partial(frozen, inside=(*inside, id(value)))
    if type(value) is list:
        return FrozenList(map(each, value))
    if type(value) is dict:
        return FrozenDict({key: each(item) for key, item in value.items()})
    if type(value) is tuple:
        return tuple(map(each, value))
    if type(value) in (collections.OrderedDict, collections.defaultdict):
        value = copy.copy(value)
        value.update({key: each(item) for key, item in value.items()})
    elif is_record(value):
        value = copy.copy(value)
        for name, item in fields(value).items():
            object.__setattr__(value, name, each(item))
    return frozenset(value) if type(value) is set else value


def is_from_library(module: Any) -> bool:
    """Whether the module of this name belongs to Python or to the libraries that jnd works with."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_own_class(cls: type) -> bool:
    """Whether the program defined this class itself, or had it made, as by `make_dataclass`."""
    # Classes made at run time also claim these modules.
    if cls.__module__ in ("builtins", "types"):
        return bool(cls.__flags__ & _HEAP_TYPE)
    return not is_from_library(cls.__module__)


def is_record(value: Any) -> bool:
    """Whether `value` is a namespace, or an instance of one of the program's dataclasses."""
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return True
    return dataclasses.is_dataclass(type(value)) and is_own_class(type(value))


def fields(value: Any) -> dict[str, Any]:
    """The attributes of a record, a named tuple or an object of the program's own; else none."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if not is_own_class(type(value)) and not is_record(value):
        return {}
    state: Any = None
    with suppress(TypeError):  # An extension type has state that Python cannot see.
        state = object.__getstate__(value)
    # A class with slots gives a pair: its dict, and its slots.
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def contents(value: Any, stop: type[Any], seen: set[int] | None = None) -> Iterator[Any]:
    """`value` and all that its containers and objects hold, down to instances of `stop`."""
    seen = set() if seen is None else seen
    if isinstance(value, str | int | float | type | None) or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if not isinstance(value, stop):
        held = list(fields(value).values())
        if isinstance(value, (*SEQUENCES, Set, Mapping, ValuesView)):
            held += value.values() if isinstance(value, Mapping) else value
        for item in held:
            yield from contents(item, stop, seen)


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
        yield from (*bound_values(value), *global_values(value))
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__


def bound_values(f: FunctionType) -> list[Any]:
    """The defaults of `f`, and the variables that it closes over."""
    values = [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
    for cell in f.__closure__ or ():
        with suppress(ValueError):  # The variable is not yet assigned.
            values.append(cell.cell_contents)
    return values


def global_values(f: FunctionType) -> list[Any]:
    """The global variables that `f` reads."""
    return [f.__globals__.get(name) for name in _global_names(f.__code__)]


@functools.lru_cache
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    inner = [_global_names(c) for c in code.co_consts if isinstance(c, CodeType)]
    return (*own, *(name for names in inner for name in names))
