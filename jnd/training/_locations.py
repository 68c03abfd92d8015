"""Where a run writes: a path on a disk, or a gs:// URL."""

import itertools
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

from jnd.io._base.atomic import writing

# A `pathlib.Path` on a disk, and an `epath.Path` in a bucket.
Location: TypeAlias = Any


def located(path: str | os.PathLike[str]) -> Location:
    """`path`, or an error for a URL that would be taken for a local folder."""
    name = os.fspath(path)
    if re.match(r"gs://[^/]", name):
        from etils import epath

        return epath.Path(name)
    if name.startswith("gs:/"):
        raise ValueError(
            f'a bucket must be given as a string such as "gs://bucket/run", got {path!r}'
        )
    if re.match(r"\w\w+:/", name) or "://" in name:
        raise ValueError(f"a run writes to a disk or to a gs:// URL: mount {name} as a folder")
    return Path(name).expanduser()


def write_whole(path: Location, data: bytes) -> None:
    """Replace a file all at once, which is the only way that a bucket has."""
    if not isinstance(path, Path):
        path.write_bytes(data)
        return
    with writing(path) as file:
        file.write(data)


def set_aside(path: Location) -> None:
    """Rename a file that is in the way, as `log.1.csv` for `log.csv`."""
    names = (path.parent / f"{path.stem}.{n}{path.suffix}" for n in itertools.count(1))
    path.rename(next(name for name in names if not name.exists()))
