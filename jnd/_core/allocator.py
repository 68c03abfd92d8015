"""Tuning glibc's allocator for XLA's scratch memory."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_is_tuned = False


def tune_cpu() -> bool:
    """Make the process keep the memory it frees, which speeds up XLA on CPU.

    XLA allocates its scratch memory on every call. By default glibc maps large blocks afresh each
    time, and faulting their pages in can cost more than the arithmetic.

    Call this first, before any array is made: threads that JAX has already started keep their own
    heaps. It affects the whole process, which no longer hands memory back to the system.

    Returns:
        Whether the allocator was tuned. Without glibc nothing happens, and this is False.
    """
    global _is_tuned
    if platform.libc_ver()[0] != "glibc":
        return False
    _is_tuned = True
    mallopt = ctypes.CDLL(None).mallopt
    settings = ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1))
    accepted = [mallopt(name, value) for name, value in settings]
    return all(accepted)


def release_freed() -> None:
    """Hand back the holes in glibc's heaps, which XLA's large blocks never reuse.

    Downloading and loading a model can leave more of those than the model takes.
    """
    if not _is_tuned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
