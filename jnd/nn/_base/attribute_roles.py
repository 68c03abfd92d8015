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
    # The arrays and layers among them, but for those that are tied to another.
    children: tuple[str, ...] = ()
    static: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # Copies of `static` from when the layer was built. Equality uses these.
    snapshots: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    buffers: frozenset[str] = frozenset()
    # Buffers that the state dict leaves out.
    unsaved: frozenset[str] = frozenset()
    # Arrays that training must not change.
    fixed: frozenset[str] = frozenset()
    # Arrays that are held as JAX's, and not as `NDArray`s.
    bare: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    # From each further name of an array or a layer to its source, which alone has leaves. Arrays
    # may be tied at any depth, and layers as attributes of one parent.
    ties: dict[Route, Route] = dataclasses.field(default_factory=dict)

    @property
    def slots(self) -> tuple[str, ...]:
        """The attributes that hold arrays or layers, tied ones too."""
        return tuple(name for name in self.names if name not in self.static)

    def tying(self, ties: dict[Route, Route]) -> "Structure":
        """The same with these ties in place of its own."""
        children = tuple(name for name in self.slots if (name,) not in ties)
        # A layer gets its further names last, when the ties that lead into it have been made.
        ordered = dict(sorted(ties.items(), key=lambda tie: len(tie[0]) == 1))
        return dataclasses.replace(self, children=children, ties=ordered)

    def __hash__(self) -> int:
        return hash(self.children)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "snapshots"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshots = {name: snapshot(value) for name, value in state["static"].items()}
        # Older pickles list the further names of layers apart.
        aliases = {(name,): (first,) for name, first in state.pop("aliases", {}).items()}
        own = Structure(**state, snapshots=snapshots)
        vars(self).update(vars(own.tying(own.ties | aliases)))
