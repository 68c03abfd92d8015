"""Tracing a layer's call apart, so that `patterns.py` can rewrite it."""

import collections
import contextlib
import contextvars
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jnd._core.tracing import current_trace, is_staging, trace_state
from jnd._kernels.native import build
from jnd.nn._base.patterns import rewritten

# The trace in which a layer that is called need do nothing, since an outer call has seen to it.
_settled: contextvars.ContextVar[object] = contextvars.ContextVar("settled", default=None)
# While it is set, every call of a layer goes through it, and nothing is fused.
observer: contextvars.ContextVar[Callable[[Any, Callable[[], Any]], Any] | None] = (
    contextvars.ContextVar("observer", default=None)
)
_RESULT = object()


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Leave as they are the layers that are called here, outside any further transform."""
    token = _settled.set(trace_state())
    try:
        yield
    finally:
        _settled.reset(token)


def fused(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_pure: bool = False,
    is_training: bool = False,
) -> Any:
    """`f(*args, **kwargs)`. Inside `jit` or its kin on a CPU, its products get their epilogues.

    `is_pure` saves looking for effects that `f` may have. With `is_training`, only those steps are
    joined that a gradient would not take apart again.
    """
    if observer.get() or _settled.get() == trace_state():
        return f(*args, **kwargs)
    if not (is_staging() and build.is_wanted() and jax.default_backend() == "cpu"):
        return f(*args, **kwargs)
    trace: Any = None
    outputs: Any = None
    has_filled = False

    def traced() -> list[Any]:
        nonlocal trace, outputs, has_filled
        trace, copies = weakref.ref(current_trace()), _copied((args, kwargs))
        tracers: list[Any] = []
        with unfused():
            result = f(*copies[0], **copies[1])
        outputs = _mapped(functools.partial(_set_aside, tracers), result)
        has_filled = _copied(copies, id) != _copied((args, kwargs), id)
        return tracers

    program = jax.make_jaxpr(traced)()
    if not is_pure and (has_filled or _has_leaked(trace)):
        # It has kept a value or filled a list, which takes a call in the caller's own trace.
        with unfused():
            return f(*args, **kwargs)
    results = iter(jaxpr_as_fun(rewritten(program, is_training))())
    return _mapped(lambda x: next(results) if x is _RESULT else x, outputs)


def _has_leaked(trace: Any) -> bool:
    """Whether a tracer lives on. A custom derivative keeps the trace itself alive, harmlessly."""

    def has_tracers() -> bool:
        holders = [] if trace() is None else gc.get_referrers(trace())
        return any(isinstance(x, jax.core.Tracer) for x in holders)

    if has_tracers():
        gc.collect()
        return has_tracers()
    return False


def _set_aside(tracers: list[Any], x: Any) -> Any:
    if not isinstance(x, jax.core.Tracer):
        return x
    tracers.append(x)
    return _RESULT


def _mapped(f: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, but dicts keep their order."""

    def each(x: Any) -> Any:
        return {k: _mapped(f, v) for k, v in x.items()} if type(x) is dict else f(x)

    return jax.tree.map(each, tree, is_leaf=lambda x: type(x) in (dict, collections.defaultdict))


def _copied(x: Any, leaf: Callable[[Any], Any] = lambda x: x) -> Any:
    if type(x) is dict:
        return {key: _copied(item, leaf) for key, item in x.items()}
    return type(x)(_copied(item, leaf) for item in x) if type(x) in (list, tuple) else leaf(x)
