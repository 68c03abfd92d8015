"""Refusing to compute in a forked process, where JAX would wait for ever on threads it lacks."""

import os

import jax

_stranded = False


def check_not_forked() -> None:
    """Raise if this process is a copy of one in which JAX had started."""
    if _stranded:
        raise RuntimeError(
            "JAX cannot run in a forked process, such as a DataLoader's worker. Use NumPy and "
            "Pillow there, or give the DataLoader multiprocessing_context='spawn' or "
            "num_workers=0. With multiprocessing, use get_context('spawn')"
        )


def _note_fork() -> None:
    global _stranded
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:  # JAX refuses this change once it has started.
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        _stranded = True
    else:
        jax.config.update("jax_num_cpu_devices", count)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_note_fork)
