"""`LoadError`, which is what reading a file raises, and its kinds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from jnd._core.errors import printable

_REGISTER = "Give each a JAX function with io.register_op(name, function)"
_DECOMPOSE = ", or save the model with torch.export after run_decompositions()"


class LoadError(ValueError):
    """A file cannot be read, or does not hold what was asked for.

    The message names the file and the cause. What the system refuses, such as a file that does not
    exist, stays an `OSError`.
    """


class UnsupportedOps(LoadError):
    """A saved model uses ops that jnd does not have. `io.register_op` adds one.

    Attributes:
        ops: Their names, such as `"aten::mode"`, sorted.
    """

    def __init__(self, ops: Iterable[str], remedy: str | None = None) -> None:
        self.ops = tuple(sorted(set(ops)))
        names = ", ".join(repr(name)[1:-1][:120] for name in self.ops)
        if remedy is None:  # Only torch's own ops have decompositions.
            remedy = _REGISTER + _DECOMPOSE * any(op.startswith("aten::") for op in self.ops)
        super().__init__(f"it uses {len(self.ops)} unsupported op(s): {names}. {remedy}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.ops,), {"args": self.args}


class LoadOverflowError(LoadError, OverflowError):
    """A value does not fit in the dtype that it must take; an `OverflowError`, as everywhere."""


class NeedsInt64(OverflowError):
    """An exported program would have to narrow a value that may not fit, and cannot raise."""


class LoadMemoryError(LoadError, MemoryError):
    """The file is within the limits, but the memory ran out."""


def cut_off(what: str, needed: int, present: int) -> LoadError:
    """The error for a file that ends too soon."""
    return LoadError(
        f"the file is cut off or damaged: {what} needs {needed:,} bytes, but there are only "
        f"{max(present, 0):,}. Download or copy it again"
    )


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Start the message of a `LoadError` from this block with the file or entry it is about."""
    try:
        yield
    except LoadError as error:
        error.args = (f"{printable(name)}: {error}",)
        raise


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Blame the file for whatever a parser raises in this block; libraries raise all sorts."""
    try:
        yield
    except (LoadError, MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        cause = printable(str(error)[:300]) or type(error).__name__
        raise LoadError(f"{what} is cut off, damaged or unsupported: {cause}") from error


def listing(names: Iterable[object], most: int = 12) -> str:
    """The first few names, quoted for a message."""
    shown = [f"{name!r:.120}" for name in islice(names, most + 1)]
    return ", ".join([*shown[:most], "..."] if len(shown) > most else shown) or "nothing"
