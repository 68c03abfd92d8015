"""Which of a layer's attributes are leaves and which are static, decided once."""

import dataclasses
from typing import Any

from jnd.nn._base.static_values import same


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A layer's pytree aux data."""

    # Every attribute, in the order of assignment.
    names: tuple[str, ...] = ()
    # The arrays and layers among them.
    children: tuple[str, ...] = ()
    static: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Further names for a child layer, each with the first.
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    buffers: frozenset[str] = frozenset()
    # Buffers that the state dict leaves out.
    unsaved: frozenset[str] = frozenset()
    # Arrays that training must not change.
    fixed: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return hash(self.children)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and same(vars(self), vars(other)))
