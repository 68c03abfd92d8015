"""Which of a layer's attributes are leaves and which are static, decided once."""

import dataclasses
from typing import Any, TypeAlias

from jnd.nn._base.snapshots import snapshot

# The attribute names that lead from a layer to something inside it.
Route: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Structure:
    """A layer's pytree aux data."""

    # Every attribute, in the order of assignment.
    names: tuple[str, ...] = ()
    # The arrays and layers among them.
    children: tuple[str, ...] = ()
    static: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # Copies of `static` from when the layer was built. Equality uses these.
    snapshots: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    # From each alias of a child layer to the attribute that holds it.
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    buffers: frozenset[str] = frozenset()
    # Buffers that the state dict leaves out.
    unsaved: frozenset[str] = frozenset()
    # Arrays that training must not change.
    fixed: frozenset[str] = frozenset()
    # Arrays that are held as JAX's, and not as `NDArray`s.
    bare: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    # From each tied array, at any depth, to its source. Only the source is a leaf.
    ties: dict[Route, Route] = dataclasses.field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.children)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "snapshots"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshots = {name: snapshot(value) for name, value in state["static"].items()}
        vars(self).update(vars(Structure()) | state, snapshots=snapshots)
