"""The spellings of a call that every layer accepts: `ctx` last or by name, and torch's `input=`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from jnd.nn._base.context import Context

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# torch's names for a layer's leading inputs, with their positions.
_TORCH_NAMES = (("input", 0), ("input1", 0), ("input2", 1))


def respeller(call: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], Arguments]:
    """A function that rewrites a caller's arguments into those that `call`, a method, declares.

    A context may come last among the positional arguments, or as `ctx=`, and is dropped for a layer
    that has no use for it. A call that `call` would take as it stands keeps its meaning.
    """
    parameters = list(inspect.signature(call).parameters.values())[1:]
    kinds = {p.kind for p in parameters}
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    most = math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else len(positional)
    any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
    ctx_position = positional.index("ctx") if "ctx" in positional else None

    def respell(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if args and isinstance(args[-1], Context) and "ctx" not in kwargs:
            if "ctx" in named and (ctx_position is None or len(args) <= ctx_position):
                args, kwargs = args[:-1], {**kwargs, "ctx": args[-1]}
            elif len(args) > most:
                args = args[:-1]
        if not kwargs:
            return args, kwargs
        for name, position in _TORCH_NAMES:
            unfilled = (
                len(args) == position < len(positional) and positional[position] not in kwargs
            )
            if name in kwargs and name not in named and unfilled:
                args = (*args, kwargs.pop(name))
        if "ctx" not in named and not any_keyword:
            kwargs.pop("ctx", None)
        return args, kwargs

    return respell
