"""Freezing a layer: which attributes are children, buffers or static is settled here."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, NDArray, raw
from jnd.nn._base import static_values
from jnd.nn._base.attribute_roles import Structure
from jnd.nn._base.pytree import Node, walk

_ARRAYS = (NDArray, jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Marked:
    """What `buffer` returns, until it is assigned."""

    array: NDArray
    persistent: bool


def buffer(x: ArrayLike, *, persistent: bool = True) -> NDArray:
    """Mark an array as state rather than a parameter: `self.mean = nn.buffer(x)`, in `__init__`.

    A buffer gets no gradient and no weight decay, and changes only through `Context.update`.
    Arrays of integers or booleans are buffers without being marked.

    Args:
        x: The array.
        persistent: Whether it is part of the state dict.
    """
    return Marked(NDArray(x), persistent)  # type: ignore[return-value]  # Assignment unwraps it.


def check_unsealed(layer: Node, name: str) -> None:
    """Raise if the attribute `name` can no longer be set."""
    if "_structure" in vars(layer):
        raise AttributeError(
            f"{type(layer).__name__} is frozen, so {name!r} cannot change. For a changed copy use "
            f"layer.replace({name}=...) or nn.set_at; in training, update a buffer with ctx.update"
        )


def seal(
    layer: Node, before: Structure, assigned: list[str], container: Callable[[Any], Node]
) -> None:
    """Sort the newly assigned attributes into children and static values, and freeze the layer.

    `container` makes a layer of a list or a dict that holds children.
    """
    values = vars(layer)
    marked = values.pop("_marked", {})
    slots = {*before.children, *before.aliases}
    buffers, unsaved = set(before.buffers), set(before.unsaved)
    for name in assigned:
        if name not in values:
            continue
        value = values[name]
        if isinstance(value, Marked):
            marked[name], value = value.persistent, value.array
        if _holds_children(value):
            slots.add(name)
            value = _as_child(layer, name, value, container)
        elif callable(value) or name not in slots:  # A mask or a spec may stand in for a child.
            slots.discard(name)
            value = static_values.frozen(value)
        if isinstance(value, _ARRAYS) and not jnp.issubdtype(value.dtype, jnp.inexact):
            buffers.add(name)
        values[name] = value
    buffers |= marked.keys()
    unsaved |= {name for name, persistent in marked.items() if not persistent}

    first: dict[int, str] = {}
    aliases = {}
    for name, value in values.items():
        tied = isinstance(value, Node) and first.setdefault(id(value), name) != name
        if tied and jax.tree.leaves(value):
            aliases[name] = first[id(value)]
    values["_structure"] = Structure(
        names=tuple(values),
        children=tuple(name for name in values if name in slots and name not in aliases),
        static={name: value for name, value in values.items() if name not in slots},
        aliases=aliases,
        buffers=frozenset(buffers & slots),
        unsaved=frozenset(unsaved & slots),
        fixed=before.fixed & slots,
    )
    _check_ownership(layer)


def _holds_children(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):  # Not as a tree: dict keys need not sort.
        return any(map(_holds_children, value.values() if isinstance(value, Mapping) else value))
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Node | NDArray))
    return any(isinstance(leaf, (Node, Marked, *_ARRAYS)) for leaf in leaves)


def _as_child(layer: Node, name: str, value: Any, container: Callable[[Any], Node]) -> Any:
    if isinstance(value, Node | NDArray | jax.Array):
        return value
    if isinstance(value, np.ndarray):
        return jnp.array(raw(value))  # A copy, since NumPy's array can change.
    if isinstance(value, Mapping | list | tuple) and not hasattr(value, "_fields"):
        return container(value)
    raise TypeError(
        f"{type(layer).__name__}.{name} is a {type(value).__name__} that holds arrays or layers. "
        "Keep them in a list, a dict or a Layer, so that each has a key in the state dict"
    )


def _check_ownership(layer: Node) -> None:
    """Each weight has one place in the tree. A second route to it would not see its updates."""
    owner = type(layer).__name__
    seen: dict[int, str] = {}
    for path, part in walk(layer):
        if seen.setdefault(id(part), path) != path and jax.tree.leaves(part):
            raise ValueError(
                f"{owner} holds one {type(part).__name__} at both {seen[id(part)]!r} and {path!r}, "
                "and training would pull the two apart. To share weights, keep the layer in one "
                "attribute and call it twice. For a separate copy, use copy.deepcopy(layer)"
            )
    for name, value in layer._structure.static.items():
        for held in static_values.captured(value):
            if isinstance(held, Node) and jax.tree.leaves(held):
                raise ValueError(
                    f"{owner}.{name} is a function that refers to a {type(held).__name__}, whose "
                    "weights it would keep using as they are now, untrained. Make that layer an "
                    "attribute, and use it in __call__ or another method"
                )
