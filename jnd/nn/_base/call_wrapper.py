"""What surrounds each call of a layer: its arguments, a named scope, an observer, error paths."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

from jnd._core.errors import has_plain_message
from jnd.nn._base.call_arguments import respeller
from jnd.nn._base.pytree import Node, join, walk

# While it is set, every call of a layer goes through it.
observer: ContextVar[Callable[[Any, Callable[[], Any]], Any] | None] = ContextVar(
    "observer", default=None
)


def surrounded(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `__call__`."""
    respell = respeller(call)

    @functools.wraps(call)
    def wrapper(self: Node, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = respell(args, kwargs)
        try:
            with jax.named_scope(type(self).__name__):
                if (observe := observer.get()) is None:
                    return call(self, *args, **kwargs)
                return observe(self, lambda: call(self, *args, **kwargs))
        except Exception as error:
            if has_plain_message(error):
                _prefix_path(error, self)
            raise

    return wrapper


def _prefix_path(error: Exception, layer: Node) -> None:
    """Start the message with the failing layer's path, which grows as the error travels out."""
    fresh = (id(layer), "", type(layer).__name__, error.args[0])
    inner, path, culprit, message = getattr(error, "_jnd_layer", fresh)
    above = next((at for at, part in walk(layer) if id(part) == inner), "")
    path = join(above, path)
    error._jnd_layer = (id(layer), path, culprit, message)  # type: ignore[attr-defined]
    error.args = (f"layer {path!r} ({culprit}): {message}" if path else f"{culprit}: {message}",)
