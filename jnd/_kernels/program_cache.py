"""Keeping compiled programs between runs of the command line."""

import hashlib
import os
import platform
import warnings

import jax
import platformdirs

from jnd._kernels.native.build import processor

_MOST_BYTES = 2**30


def keep_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set that up or no folder can be made."""
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    # A program holds instructions for one processor, and machines may share a home folder.
    machine = hashlib.sha256(repr((platform.machine(), processor())).encode()).hexdigest()[:16]
    folder = platformdirs.user_cache_path("jnd") / f"programs-{machine}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    if not os.access(folder, os.W_OK):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX compiles whatever it cannot read or write, so nothing is wrong then.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
