"""An open file, read by position and never past its end."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO, RawIOBase, TextIOBase
from pathlib import Path
from typing import IO, TypeAlias, cast

import numpy as np

from jnd.io._base.errors import LoadError, LoadMemoryError, cut_off, naming
from jnd.io._base.lazy_array import Host, allocate
from jnd.io._base.limits import Limits, check_expansion

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

# Each repeat of an entry counts as this many bytes, so an endless file hits the limit in a second.
_REPEAT_COST = 2**15


class Source:
    """The bytes of one file. Several threads may read at once."""

    def __init__(self, file: File, limits: Limits, stack: ExitStack, verify: bool = True) -> None:
        self.name = name_of(file)
        self.limits, self.verify = limits, verify
        self.path: Path | None = None
        if isinstance(file, str | os.PathLike):
            self.path = Path(file).expanduser()
            file = stack.enter_context(self.path.open("rb"))
        self.file = _seekable(file)
        self.size = self.file.seek(0, os.SEEK_END)
        self.lock = threading.Lock()
        self._stack = stack
        self._positional = bool(self.path) and self.file is file and hasattr(os, "preadv")
        self._size_with_siblings = self.size

    def sibling(self, name: str) -> "Source":
        """Open another file of the same folder, for as long as this one is open."""
        if self.path is None:
            raise LoadError("it refers to files beside it, so pass its path, not an open file")
        other = Source(self.path.parent / name, self.limits, self._stack, self.verify)
        self._size_with_siblings += other.size
        return other

    def within(self, contents: IO[bytes]) -> "Source":
        """A source for bytes that were read from this one, under the same limits."""
        return Source(contents, self.limits, self._stack, self.verify)

    def part(self, offset: int, count: int) -> "Source":
        """A run of these bytes as a source of its own."""
        self.check_range(offset, count, "a part of it")
        return self.within(cast(IO[bytes], _Window(self, offset, count)))

    def check_range(self, offset: int, count: int, what: str) -> None:
        """Raise unless the file has `count` bytes at `offset`."""
        if offset < 0 or count < 0 or offset + count > self.size:
            raise cut_off(what, count, self.size - offset)

    def check_expansion(self, expanded: int) -> None:
        """Raise unless the limits let this file take `expanded` bytes of memory."""
        check_expansion(self.limits, expanded, self._size_with_siblings)

    def check_work(self, entries: int) -> None:
        """Raise if handling this many container entries is out of proportion to the file.

        A pickle can mention one container any number of times, so a few bytes can stand for
        billions of entries.
        """
        self.check_expansion((entries - 2 * self.size) * _REPEAT_COST)

    def peek(self, offset: int, count: int) -> bytes:
        """The `count` bytes at `offset`, or as many as there are."""
        with self.lock:
            self.file.seek(min(offset, self.size))
            return self.file.read(max(0, min(count, self.size - offset)))

    def read(self, offset: int, count: int, what: str) -> bytes:
        """Exactly `count` bytes from `offset`."""
        self.check_range(offset, count, what)
        return self.peek(offset, count)

    def buffer(self, offset: int, count: int) -> Host:
        """Exactly `count` bytes from `offset`, in memory that JAX adopts without a copy."""
        self.check_range(offset, count, "the data")
        if not self._positional:
            with self.lock:
                self.file.seek(offset)
                return drain(self.file, count)
        out, done = allocate((count,), np.dtype(np.uint8)), 0
        while done < count:
            got = os.preadv(self.file.fileno(), [out[done : done + 2**30].data], offset + done)
            if not got:
                raise cut_off("the data", count, done)
            done += got
        return out


class _Window(RawIOBase):
    """A run of a source's bytes as a file."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self._source, self._start, self._size, self._position = source, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        data = self._source.peek(
            self._start + self._position, left if size < 0 else min(size, left)
        )
        self._position += len(data)
        return data


def drain(stream: IO[bytes], count: int) -> Host:
    """The next `count` bytes of a stream, taken in pieces so that they are never held twice."""
    out, done = allocate((count,), np.dtype(np.uint8)), 0
    while done < count:
        piece = stream.read(min(count - done, 2**20))
        if not piece:
            raise cut_off("the data", count, done)
        out.data[done : done + len(piece)] = piece
        done += len(piece)
    return out


@contextmanager
def open_source(file: File, limits: Limits, verify: bool = True) -> Iterator[Source]:
    """Open `file`, and put its name in any `LoadError` from the block.

    Without `verify`, the checksums of arrays are not to be checked.
    """
    with ExitStack() as stack, naming(name_of(file)):
        try:
            yield Source(file, limits, stack, verify)
        except LoadError:
            raise
        except MemoryError as error:
            raise LoadMemoryError("there is not enough memory to read it") from error


def name_of(file: File) -> str:
    """What messages call a file."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    named = isinstance(name, str | os.PathLike)
    return os.fspath(name) if named else f"<{type(file).__name__}>"  # type: ignore[arg-type]


def name_to_write(file: File, format: str | None) -> str:
    """Lower-case text whose end tells what to write: the file's name, or else `format`."""
    if not isinstance(file, str | os.PathLike):
        _check_binary(file, "write")
    return (Path(name_of(file)).name if format is None else f".{format.lstrip('.')}").lower()


def _check_binary(file: object, method: str) -> None:
    """Raise unless `file` is a binary file that has the method `read` or `write`."""
    if isinstance(file, TextIOBase):
        raise TypeError(f'the file is open in text mode: open it with "{method[0]}b"')
    if not hasattr(file, method):
        hint = ". Wrap bytes in io.BytesIO" if isinstance(file, bytes | bytearray) else ""
        raise TypeError(f"expected a path or a binary file, got {type(file).__name__}{hint}")


def _seekable(file: IO[bytes]) -> IO[bytes]:
    """The file from its position on, as one that starts at 0 and can seek."""
    _check_binary(file, "read")
    if hasattr(file, "seekable") and file.seekable() and file.tell() == 0:
        return file
    return BytesIO(file.read())
