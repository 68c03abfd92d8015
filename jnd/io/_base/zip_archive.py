"""Zip archives, read record by record."""

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import IO

from jnd.io._base.byte_reader import Source, drain
from jnd.io._base.errors import LoadError, cut_off, parsing
from jnd.io._base.lazy_array import Host
from jnd.io._base.limits import DEFLATE_MAX_RATIO

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_PIECE = 2**21
_BYTES_AN_ENTRY = 16  # Parsing costs far more a byte than inflating does.


class Archive:
    """A zip file. `zipfile` lists and inflates; plain records are read straight from the source."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with parsing("the zip archive"):
            self._zip = zipfile.ZipFile(source.file)
        self._records = {
            info.filename: info
            for info in self._zip.infolist()
            if not info.filename.endswith("/") and not info.filename.startswith("__MACOSX/")
        }
        self._locks: dict[str, threading.Lock] = {}
        self._verified: set[str] = set()

    @property
    def is_whole_file(self) -> bool:
        """Whether nothing lies before the archive. `zipfile` finds the last of several."""
        return min((info.header_offset for info in self._zip.infolist()), default=0) == 0

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def size(self, name: str) -> int:
        """The length of a record, once it is known that the file can hold it."""
        if name not in self._records:
            raise LoadError(f"it is damaged: the record {name!r:.120} is missing")
        info = self._records[name]
        if info.flag_bits & _ENCRYPTED:
            raise LoadError("the zip archive is encrypted: unpack it first")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise LoadError("the zip archive uses a compression other than deflate")
        what = f"the record {name!r:.120}"
        self.source.check_range(info.header_offset, info.compress_size, what)
        if info.file_size > info.compress_size * (DEFLATE_MAX_RATIO if info.compress_type else 1):
            raise cut_off(what, info.file_size, info.compress_size)
        return info.file_size

    def is_compressed(self, name: str) -> bool:
        """Whether any part of this record takes inflating all of it."""
        return self._records[name].compress_type != zipfile.ZIP_STORED

    def read(self, name: str) -> bytes:
        """A whole record that is to be parsed, such as a pickle."""
        size = self.size(name)
        self.source.check_work(size // _BYTES_AN_ENTRY)
        return self.buffer(name, 0, size).tobytes()

    def peek(self, name: str, count: int) -> bytes:
        """The start of a record."""
        count = min(count, self.size(name))
        if not self.is_compressed(name):
            return self.source.read(self._start(name), count, "a zip record")
        with self._inflated(name) as stream:
            return stream.read(count)

    def buffer(self, name: str, offset: int, count: int, *, header: bytes = b"") -> Host:
        """Part of a record, in aligned memory. The checksum of the whole record is checked.

        That takes no second read if the part, after the `header` already read, is all of it.
        """
        size, info = self.size(name), self._records[name]
        if offset + count > size:
            raise cut_off(f"the data in {name!r:.120}", count, size - offset)
        # With checksums turned off, torch writes 0.
        verify, whole = self.source.verify and info.CRC, len(header) + count == size
        if verify and not whole:
            self._verify_once(name)
        if self.is_compressed(name):
            with self._inflated(name) as stream:
                stream.seek(offset)
                return drain(stream, count)
        data = self.source.buffer(self._start(name) + offset, count)
        if verify and whole:
            self._check(name, zlib.crc32(data.data, zlib.crc32(header)))
        return data

    def part(self, name: str) -> Source:
        """A record that is a file in its own right, such as another archive."""
        if not self.is_compressed(name):
            return self.source.part(self._start(name), self.size(name))
        self.source.check_expansion(self.size(name))
        return self.source.within(BytesIO(self.buffer(name, 0, self.size(name)).data))

    def _verify_once(self, name: str) -> None:
        """Check a record that is read in parts, as a storage with many views is."""
        with self._locks.setdefault(name, threading.Lock()):
            if name in self._verified:
                return
            size, checksum = self.size(name), 0
            if self.is_compressed(name):
                with self._inflated(name) as stream:
                    stream.seek(size)  # `zipfile` verifies the checksum of the bytes it skips.
            else:
                start = self._start(name)
                for done in range(0, size, _PIECE):
                    piece = self.source.buffer(start + done, min(_PIECE, size - done))
                    checksum = zlib.crc32(piece.data, checksum)
                self._check(name, checksum)
            self._verified.add(name)

    def _check(self, name: str, checksum: int) -> None:
        if checksum != self._records[name].CRC:
            raise LoadError(
                f"it is damaged: the record {name!r:.120} fails its CRC checksum. Download or copy "
                "it again"
            )

    def _start(self, name: str) -> int:
        offset = self._records[name].header_offset
        magic, *lengths = LOCAL_HEADER.unpack(
            self.source.read(offset, LOCAL_HEADER.size, "a header")
        )
        if magic != MAGICS[0]:
            raise LoadError(f"it is damaged: the record {name!r:.120} is not where it is listed")
        return offset + LOCAL_HEADER.size + int(sum(lengths))

    @contextmanager
    def _inflated(self, name: str) -> Iterator[IO[bytes]]:
        info = self._records[name]
        if info.CRC == 0 or not self.source.verify:
            info.CRC = None  # type: ignore[assignment]  # `zipfile` then checks nothing.
        with self.source.lock, parsing(f"the record {name!r:.120}"), self._zip.open(info) as stream:
            yield stream
