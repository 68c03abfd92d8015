"""Keeping images channels-last from one CPU kernel to the next.

XLA's CPU backend stores every array row-major, so an NCHW step between two channels-last kernels
costs two real transposes. Done channels-last too, it lets them cancel. That would only slow other
arrays, such as attention scores, so while tracing we note which values came from such a kernel.
The notes decide the speed alone, never a result.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jnd._core.array import NDArray
from jnd._kernels.platform import by_platform, channels_first, channels_last

P = ParamSpec("P")
T = TypeVar("T")

_images: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Part of jit's cache key, so that an op is traced once for each layout.
_on_images = jax.make_user_context(False)


def makes_images(f: Callable[P, T]) -> Callable[P, T]:
    """Mark an op whose CPU form works channels-last."""

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result = f(*args, **kwargs)
        y: Any = result[0] if isinstance(result, tuple) else result
        if isinstance(y.data, jax.core.Tracer):
            _images[id(y.data)] = y.data
        return result

    return call


def keeps_images(f: Callable[P, T]) -> Callable[P, T]:
    """Mark an op that goes through `elementwise`, and so can follow its operands' layout."""
    noted = makes_images(f)

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _images or not any(map(_is_image, args)):
            return f(*args, **kwargs)
        with _on_images(True):
            return noted(*args, **kwargs)

    return call


def _is_image(x: object) -> bool:
    return id(x.data if isinstance(x, NDArray) else x) in _images


def elementwise(f: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """`f(*operands)`, inside an op that `keeps_images`."""
    if not _on_images.value or {x.ndim for x in operands} - {0} not in ({3}, {4}, {5}):
        return f(*operands)

    def cpu(*operands: jax.Array) -> jax.Array:
        return channels_first(f(*(channels_last(x) if x.ndim else x for x in operands)))

    return by_platform(*operands, cpu=cpu, plain=f)
