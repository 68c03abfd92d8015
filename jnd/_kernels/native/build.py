"""Compiling the C++ kernels with the system's compiler, once, and loading them."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib.version
import platformdirs

_SOURCES = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -fPIC -ffp-contract=fast -fno-math-errno -fvisibility=hidden -pthread"

_log = logging.getLogger("jnd")
_loading = threading.Lock()


@functools.cache
def target() -> str:
    """The library's name in XLA. A program that was compiled for other sources does not find it."""
    sources = sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])
    return f"jnd_kernel_{_digest(b''.join(path.read_bytes() for path in sources))}"


def is_wanted() -> bool:
    """Whether the user allows the library, and the system has the POSIX calls that it makes."""
    return os.environ.get("JND_NATIVE") != "0" and os.name == "posix"


def load_if_built() -> bool:
    """Register a library that is in the cache, as for executables that another process compiled."""
    has_tried = _load.cache_info().currsize > 0
    return is_wanted() and (has_tried or _is_whole(_path())) and load()


def load() -> bool:
    """Register the library with XLA, building it if need be. False, with a note, if that fails."""
    with _loading:
        return _load()


@functools.cache
def _load() -> bool:
    try:
        entry = ctypes.CDLL(str(built())).jnd_kernel
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        _log.warning(
            "jnd: using slower CPU kernels. The fast ones need a C++17 compiler and a writable "
            "cache folder; JND_NATIVE=0 hides this note. The cause: %.500s",
            cause.strip(),
        )
        return False
    jax.ffi.register_ffi_target(target(), jax.ffi.pycapsule(entry), platform="cpu")
    return True


def built() -> Path:
    """The library for these sources, this processor and this jaxlib."""
    if not _is_whole(library := _path()):
        import filelock

        library.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):  # Another process may have built it meanwhile.
                _build(_compiler(), library)
    return library


def _path() -> Path:
    identity = [target(), _compiler(), processor(), jaxlib.version.__version__]
    return platformdirs.user_cache_path("jnd") / f"kernels-{_digest(repr(identity).encode())}.so"


def processor() -> str:
    """Its instruction sets, since the machines of a cluster may share a cache folder."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if re.match("flags|Features", line)), "")
    return platform.node()


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut off would end the process."""
    try:
        return library.with_suffix(".sum").read_bytes() == _digest(library.read_bytes()).encode()
    except OSError:
        return False


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _compiler() -> list[str]:
    # NEON is part of every 64-bit Arm processor, and Apple's compiler assumes its dot products too.
    arm = ["-march=armv8.2-a+dotprod"] * ("asimddp" in processor().split())
    tuning = ["-march=native"] if platform.machine() == "x86_64" else arm
    more = shlex.split(os.environ.get("JND_CXXFLAGS", ""))
    return [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS.split(), *tuning, *more]


def _build(compiler: list[str], library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        _log.warning(
            "jnd: building fast CPU kernels, once for this machine (JND_NATIVE=0 skips it)"
        )

        def compiled(source: Path) -> str:
            output = f"{folder}/{source.stem}.o"
            _run(*compiler, "-isystem", jax.ffi.include_dir(), "-c", str(source), "-o", output)
            return output

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            objects = list(pool.map(compiled, sorted(_SOURCES.glob("*.cc"))))
        linked = Path(folder, library.name)
        _run(*compiler, "-shared", *objects, "-o", str(linked))
        library.with_suffix(".sum").write_text(_digest(linked.read_bytes()))
        linked.replace(library)


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
