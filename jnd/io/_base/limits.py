"""Limits that keep a small file from taking all memory or time."""

from dataclasses import dataclass, fields

from jnd._core.errors import as_int
from jnd.io._base.errors import LoadError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a file may ask for. Pass `limits=io.Limits(pixels=10**9)` to raise one.

    Attributes:
        rank: Axes of one array.
        nesting: Depth of containers inside containers.
        pixels: Height times width of one image.
        expanded_bytes: Bytes that the arrays read in one call may take, however small the file.
        expansion: Past `expanded_bytes`, how many times the file's own size they may take.
        steps: Work in one call of a saved model: 1 for a statement, 10 for an op on tensors.
        depth: Calls inside calls, in a saved model's code.
    """

    rank: int = 32
    nesting: int = 200
    pixels: int = 2**28
    expanded_bytes: int = 2**30
    expansion: int = 32
    steps: int = 10**6
    depth: int = 64

    def __post_init__(self) -> None:
        for field in fields(self):
            as_int(field.name, getattr(self, field.name), minimum=0)


DEFAULT_LIMITS = Limits()
# No deflate stream inflates by more, so a larger claim is false.
DEFLATE_MAX_RATIO = 1032


def check_limit(limits: Limits, name: str, amount: int, what: str) -> None:
    """Raise if `amount` is above the limit called `name`, and say how to raise the limit."""
    if amount > (limit := getattr(limits, name)):
        raise LoadError(
            f"{what} {amount:,}, above the limit of {limit:,}. If you trust the file, pass "
            f"limits=io.Limits({name}=...)"
        )


def check_expansion(limits: Limits, expanded: int, stored: int) -> None:
    """Raise if `stored` bytes on disk may not become `expanded` bytes in memory."""
    if expanded > limits.expansion * stored:
        check_limit(limits, "expanded_bytes", expanded, "its expanded size in bytes is")
