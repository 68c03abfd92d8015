"""Telling one JAX transform from another."""

from typing import Any

import jax.core
import jax.extend.core

# Older releases have the function in `jax.core`.
_home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core


def trace_state() -> object:
    """A value that equals another only if both were taken inside the same transform."""
    return _home.get_opaque_trace_state()
