"""What stands for an object of a class that jnd does not build."""

import reprlib
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, repr=False)
class Placeholder:
    """What a checkpoint says about an object whose class is neither imported nor called.

    Attributes:
        name: The class or function, as `"module.name"`.
        args: What it would have been called with; None if the file only mentions it.
        state: What would have been set on the object, usually a dict of its attributes.
        entries: Its contents, if it is a kind of dict.
        elements: Its contents, if it is a kind of list.
    """

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        parts = (f", {k}={reprlib.repr(v)}" for k, v in vars(self).items() if _shown(k, v))
        return f"Placeholder({self.name!r}{''.join(parts)})"


def _shown(attribute: str, value: object) -> bool:
    empty = value is None or (isinstance(value, tuple | list | dict) and not value)
    return attribute != "name" and not empty
