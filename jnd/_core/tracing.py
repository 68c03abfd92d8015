"""Telling one JAX transform from another."""

from typing import Any

import jax.core
import jax.extend.core

# Older releases have the function in `jax.core`.
_home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core


def trace_state() -> object:
    """A value that equals another only if both were taken inside the same transform."""
    return _home.get_opaque_trace_state()


def current_trace() -> object:
    """The innermost transform. Its tracers keep it alive."""
    with _home.take_current_trace() as trace:
        return trace


def is_staging() -> bool:
    """Whether ops are being recorded into a program, as under `jit`, and not run."""
    here = trace_state()
    with jax.core.eval_context():
        if here == trace_state():
            return False
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
