"""What a parameter's annotation tells `op`: static or traced, an array or not, and which ranks."""

import collections.abc
import enum
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import numpy as np

from jnd._core import array
from jnd._core.array import NDArray
from jnd._core.shape import Shape

_STATIC = (int, str, bytes, slice, type, Shape, np.dtype, enum.Enum, type(None), type(...))
_SEQUENCES = (tuple, list, collections.abc.Sequence)


def resolve(annotation: Any, f: Callable[..., Any]) -> Any:
    """An annotation of `f` as an object, even if it was written as a string."""
    # jnd's own names resolve even where they were imported only for the type checker.
    scope = {**vars(array), "jnd": sys.modules["jnd"], **getattr(f, "__globals__", {})}
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, scope)["value"]
    except NameError:
        return Any


def options(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the annotation alone."""
    is_union = get_origin(annotation) in (typing.Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


def is_array(annotation: Any) -> bool:
    """Whether an `NDArray` is among what the annotation allows."""
    return any(_class_of(option) is NDArray for option in options(annotation))


def is_only_array(annotation: Any) -> bool:
    """Whether the annotation allows nothing but an `NDArray`."""
    return all(_class_of(option) is NDArray for option in options(annotation))


def array_element(annotation: Any) -> Any:
    """For a sequence of arrays, the annotation of one; otherwise None."""
    for option in options(annotation):
        elements = [arg for arg in get_args(option) if arg is not ...]
        if get_origin(option) in _SEQUENCES and len(elements) == 1 and is_array(elements[0]):
            return elements[0]
    return None


def ranks(annotation: Any) -> frozenset[int] | None:
    """The ranks that an array annotation allows, or None for any."""
    allowed: set[int] = set()
    for option in options(annotation):
        if _class_of(option) is NDArray:
            for literal in options(get_args(option)[0]) if get_args(option) else (Any,):
                if get_origin(literal) is not Literal:
                    return None
                allowed.update(get_args(literal))
    return frozenset(allowed) or None


def is_static(annotation: Any) -> bool:
    """Whether the annotation allows only values that are known while tracing."""
    return all(map(_is_static_option, options(annotation)))


def _is_static_option(option: Any) -> bool:
    cls = _class_of(option)
    if cls is Literal or cls is collections.abc.Callable:
        return True
    if cls in _SEQUENCES:
        return bool(get_args(option)) and all(a is ... or is_static(a) for a in get_args(option))
    return isinstance(cls, type) and issubclass(cls, _STATIC)


def _class_of(option: Any) -> Any:
    return get_origin(option) or option
