"""Tracebacks that show the user's lines, as JAX's own do."""

import functools
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

import jax

from jnd._core.errors import explain_mixed_kinds

P = ParamSpec("P")
T = TypeVar("T")
_HIDDEN_PACKAGES = ("jnd", "jax", "contextlib")


def users_frames_only(f: Callable[P, T]) -> Callable[P, T]:
    """Take jnd's frames out of the errors of `f`, unless JAX_TRACEBACK_FILTERING is "off"."""

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return f(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, TypeError):
                explain_mixed_kinds(error)
            if jax.config.values["jax_traceback_filtering"] != "off":
                error.__traceback__ = _filtered(error.__traceback__)
            raise

    return call


def _filtered(full: TracebackType | None) -> TracebackType | None:
    kept = None
    for frame, line in reversed(list(traceback.walk_tb(full))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _HIDDEN_PACKAGES:
            kept = TracebackType(kept, frame, frame.f_lasti, line)
    return kept
