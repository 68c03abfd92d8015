"""A layer as a node in a tree: its children, their paths, and its form as a pytree."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import jax

from jnd._core.serialization import register_node
from jnd.nn._base.attribute_roles import Structure


class Node:
    """What the machinery behind `Layer` needs to know of one."""

    _structure: Structure
    # A wrapper names the child whose keys and paths it passes on as its own.
    _wrapped: ClassVar[str | None] = None


N = TypeVar("N", bound=Node)


def attributes(layer: Node) -> dict[str, Any]:
    """Every attribute, in the order of assignment."""
    return {name: vars(layer)[name] for name in layer._structure.names}


def children(layer: Node) -> dict[str, Any]:
    """The arrays and layers that the layer holds, each under its first name."""
    return {name: vars(layer)[name] for name in layer._structure.children}


def with_children(layer: N, changes: Mapping[str, Any], **structure: Any) -> N:
    """A copy with other values in the places of some children, unchecked. Ties are kept."""
    kept = dataclasses.replace(layer._structure, **structure) if structure else layer._structure
    return _assemble(type(layer), kept, [changes.get(k, v) for k, v in children(layer).items()])


def walk(model: Node) -> Iterator[tuple[str, Any]]:
    """`nn.named_layers`."""
    yield "", model
    for name, child in children(model).items():
        if isinstance(child, Node):
            for path, layer in walk(child):
                yield join(segment(model, name), path), layer


def segment(layer: Node, name: str) -> str:
    """What the child `name` adds to a path."""
    return "" if name == layer._wrapped else name


def join(*parts: str) -> str:
    """A dotted path."""
    return ".".join(filter(None, parts))


def _assemble(cls: type[N], structure: Structure, values: Any) -> N:
    layer = object.__new__(cls)
    state = vars(layer)
    state.update(structure.static, _structure=structure)
    state.update(zip(structure.children, values, strict=True))
    for alias, name in structure.aliases.items():
        state[alias] = state[name]
    return layer


def _flatten(layer: Node) -> tuple[list[Any], Structure]:
    state = vars(layer)
    if "_structure" not in state:
        raise TypeError(f"{type(layer).__name__} is not a pytree until its __init__ has returned")
    structure = state["_structure"]
    return [state[name] for name in structure.children], structure


def _flatten_with_keys(layer: Node) -> tuple[list[tuple[Any, Any]], Structure]:
    values, structure = _flatten(layer)
    keys = map(jax.tree_util.GetAttrKey, structure.children)
    return list(zip(keys, values, strict=True)), structure


def _to_flax_state(layer: Node) -> dict[str, Any]:
    from flax.serialization import to_state_dict

    return {name: to_state_dict(child) for name, child in children(layer).items()}


def _from_flax_state(layer: N, state: Mapping[str, Any]) -> N:
    from flax.serialization import from_state_dict

    held = children(layer)
    if held.keys() != state.keys():
        raise ValueError(f"{type(layer).__name__} has {list(held)}, but {list(state)} were saved")
    return with_children(layer, {k: from_state_dict(v, state[k], k) for k, v in held.items()})


def register(cls: type[Node]) -> None:
    """Make the class known to JAX and to `flax.serialization`."""
    unflatten = functools.partial(_assemble, cls)
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, unflatten, _flatten)
    register_node(cls, _to_flax_state, _from_flax_state)
