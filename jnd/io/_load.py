"""Reading a file of any format."""

from typing import Any

from jnd._core.array import NDArray
from jnd.io import _idx
from jnd.io._errors import LoadError
from jnd.io._limits import DEFAULT_LIMITS, Limits
from jnd.io._source import File, open_source


def load(path: File, *, limits: Limits = DEFAULT_LIMITS) -> Any:
    """Read an IDX file, gzipped or not."""
    with open_source(path, limits) as source:
        head = source.peek(0, 4)
        if head.startswith(_idx.GZIP_MAGIC):
            stored = _idx.read_gzipped(source)
        elif _idx.matches(head):
            stored = _idx.read(source)
        else:
            raise LoadError("it is not an IDX file")
        source.check_expansion(stored.cost)
        return NDArray(stored.read())
