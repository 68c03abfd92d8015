"""Writing a file all at once or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from jnd.io._base.byte_reader import File


@contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """A binary file whose contents replace those at a path once the block has ended well.

    An open file, a pipe or a device cannot be replaced, and is written to as it is.
    """
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(file).expanduser()
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
        else:
            with _replacing(path.resolve()) as stream:  # Through a link, as `open` would write.
                yield stream
    except OSError as error:
        if error.errno is None:
            raise
        # Name the caller's file, not the temporary one.
        raise OSError(error.errno, error.strerror, os.fspath(file)) from error


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as stream:
            with suppress(OSError):  # There may be no old file, or no modes on this disk.
                shutil.copymode(path, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    with suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
