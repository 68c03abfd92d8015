"""Compiling the C++ kernels with the system's compiler, once, and loading them."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib.version

TARGET = "jnd_kernel"

_SOURCES = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -fPIC -ffp-contract=fast -fno-math-errno -fvisibility=hidden -pthread"

_log = logging.getLogger("jnd")
_loading = threading.Lock()


def load() -> bool:
    """Register the library with XLA, building it if need be. False, with a note, if that fails."""
    with _loading:
        return _load()


@functools.cache
def _load() -> bool:
    try:
        entry = ctypes.CDLL(str(built()))[TARGET]
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        _log.warning(
            "jnd: using slower CPU kernels. The fast ones need a C++17 compiler and a writable "
            "cache folder; JND_NATIVE=0 hides this note. The cause: %.500s",
            cause.strip(),
        )
        return False
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(entry), platform="cpu")
    return True


def built() -> Path:
    """The library for these sources, this processor and this jaxlib."""
    import filelock
    import platformdirs

    compiler = _compiler()
    # The compiler's macros name its version, and the instruction sets that it will use.
    macros = _run(*compiler, "-dM", "-E", "-x", "c++", os.devnull)
    sources = sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])
    identity = [*compiler, *sorted(macros.splitlines()), jaxlib.version.__version__]
    digest = hashlib.sha256(repr([identity, [path.read_bytes() for path in sources]]).encode())
    library = platformdirs.user_cache_path("jnd") / f"kernels-{digest.hexdigest()[:20]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(library.with_suffix(".lock")):
            if not library.exists():  # Another process may have built it meanwhile.
                _build(compiler, library)
    return library


def _compiler() -> list[str]:
    # NEON is part of every 64-bit Arm processor, so only x86 needs to be told.
    processor = ["-march=native"] if platform.machine() == "x86_64" else []
    more = shlex.split(os.environ.get("JND_CXXFLAGS", ""))
    return [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS.split(), *processor, *more]


def _build(compiler: list[str], library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        _log.warning(
            "jnd: building fast CPU kernels, once for this machine (JND_NATIVE=0 skips it)"
        )

        def compiled(source: Path) -> str:
            target = f"{folder}/{source.stem}.o"
            _run(*compiler, "-isystem", jax.ffi.include_dir(), "-c", str(source), "-o", target)
            return target

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            objects = list(pool.map(compiled, sorted(_SOURCES.glob("*.cc"))))
        linked = Path(folder, library.name)
        _run(*compiler, "-shared", *objects, "-o", str(linked))
        with linked.open("rb") as file:
            os.fsync(file.fileno())
        linked.replace(library)


def _run(*command: str) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout
