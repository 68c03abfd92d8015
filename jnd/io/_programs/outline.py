"""Nested values taken apart into their tensors and a hashable outline of all the rest."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jnd.io._programs.aten.tensor import record


class Outline(NamedTuple):
    """A container, a plain value or the place of a tensor.

    Attributes:
        kind: "tensor", "value", "list", "tuple" or "dict".
        detail: The plain value, the keys of a dict, or the fields of a named tuple.
        parts: What a container holds.
    """

    kind: str
    detail: Any = None
    parts: tuple["Outline", ...] = ()


def take_apart(value: Any, is_tensor: Callable[[Any], bool]) -> tuple[Outline, list[Any]]:
    """The outline of `value`, and its tensors in order."""
    found = []

    def visit(node: Any) -> Outline:
        if is_tensor(node):
            found.append(node)
            return Outline("tensor")
        if isinstance(node, dict):
            return Outline("dict", tuple(node), tuple(map(visit, node.values())))
        if isinstance(node, list | tuple):
            kind = "list" if isinstance(node, list) else "tuple"
            return Outline(kind, getattr(node, "_fields", None), tuple(map(visit, node)))
        return Outline("value", node)

    return visit(value), found


def put_together(outline: Outline, tensors: Iterator[Any]) -> Any:
    """The inverse of `take_apart`."""
    if outline.kind in ("tensor", "value"):
        return next(tensors) if outline.kind == "tensor" else outline.detail
    items = [put_together(part, tensors) for part in outline.parts]
    if outline.kind == "dict":
        return dict(zip(outline.detail, items, strict=True))
    if outline.detail is not None:
        return record("Output", tuple(outline.detail))(*items)
    return items if outline.kind == "list" else tuple(items)
