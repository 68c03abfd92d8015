"""What surrounds each call of a layer: its arguments, a named scope, an observer, error paths."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jnd._core.errors import explain_mixed_kinds, has_plain_message
from jnd._core.tracing import is_staging
from jnd.nn._base.blocks import Blocks, blocks
from jnd.nn._base.call_arguments import respeller
from jnd.nn._base.context import Context
from jnd.nn._base.fusion import fused, observer
from jnd.nn._base.pytree import Node, join, walk
from jnd.nn._base.static_values import is_from_library

_inside_call = ContextVar("inside_call", default=False)


def surrounded(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `__call__`."""
    respell, joined = respeller(call), fusing(call)
    may_bypass_ops = not is_from_library(call.__module__)  # jnd's ops copy host arrays themselves.

    @functools.wraps(call)
    def wrapper(self: Node, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = respell(args, kwargs)
        if may_bypass_ops:
            args, kwargs = tuple(map(_own, args)), {k: _own(v) for k, v in kwargs.items()}
        outermost = not _inside_call.get()
        if outermost:
            if is_asked_for_labels(self, args):
                return self
            _check_whole(self)
            token = _inside_call.set(True)
        try:
            with jax.named_scope(type(self).__name__):
                if (observe := observer.get()) is None:
                    return joined(self, *args, **kwargs)
                return observe(self, lambda: call(self, *args, **kwargs))
        except Exception as error:
            if has_plain_message(error):
                explain_mixed_kinds(error)
                _prefix_path(error, self)
            raise
        finally:
            if outermost:
                _inside_call.reset(token)

    return wrapper


def fusing(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that runs a layer: products get their epilogues, and like blocks a trace."""

    @functools.wraps(method)
    def wrapper(self: Node, /, *args: Any, **kwargs: Any) -> Any:
        if observer.get() or not is_staging():
            return method(self, *args, **kwargs)
        if (known := blocks.get()) is None:
            token = blocks.set(Blocks(self))
            try:
                return wrapper(self, *args, **kwargs)
            finally:
                blocks.reset(token)
        if (result := known.call(method, self, args, kwargs)) is not NotImplemented:
            return result
        given = (*args, *kwargs.values())
        if any(isinstance(x, Context) and x.stateful for x in given):  # `nn.run` fuses the whole.
            return method(self, *args, **kwargs)
        return fused(functools.partial(method, self), args, kwargs)

    return wrapper


def is_asked_for_labels(layer: Node, args: tuple[Any, ...]) -> bool:
    """Whether optax is calling a tree of labels with the parameters, as it does any callable."""
    if len(args) != 1 or type(args[0]) is not type(layer):
        return False
    leaves = jax.tree.leaves(layer)
    return bool(leaves) and not any(hasattr(leaf, "shape") for leaf in leaves)


def _check_whole(layer: Node) -> None:
    """Refuse `nn.parameters(model)`, whose batch norms, for one, would compute something else."""
    state = vars(layer)
    if (roles := state.get("_structure")) is None:
        return
    for name in roles.children:
        if isinstance(child := state[name], Node):
            _check_whole(child)
        elif child is None and (name in roles.buffers or name in roles.fixed):
            raise TypeError(
                f"{type(layer).__name__}.{name} is None, as in nn.parameters(model), which leaves "
                "out buffers and frozen weights. Call nn.merge(model, parameters) instead"
            )


def _own(x: Any) -> Any:
    """JAX reads a NumPy input after the call has returned, when its owner may have refilled it."""
    return x.copy() if type(x) is np.ndarray else x


def _prefix_path(error: Exception, layer: Node) -> None:
    """Start the message with the failing layer's path, which grows as the error travels out."""
    fresh = (id(layer), "", type(layer).__name__, error.args[0])
    inner, path, culprit, message = getattr(error, "_jnd_layer", fresh)
    above = next((at for at, part in walk(layer) if id(part) == inner), "")
    path = join(above, path)
    error._jnd_layer = (id(layer), path, culprit, message)  # type: ignore[attr-defined]
    error.args = (f"layer {path!r} ({culprit}): {message}" if path else f"{culprit}: {message}",)
