"""A layer as a node in a tree: its children, their paths, and its form as a pytree."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import jax

from jnd._core.array import NDArray
from jnd._core.serialization import register_node
from jnd.nn._base.attribute_roles import Route, Structure


class Node:
    """What the machinery behind `Layer` needs to know of one."""

    _structure: Structure
    # A wrapper names the child whose keys and paths it passes on as its own.
    _wrapped: ClassVar[str | None] = None
    _can_untie: ClassVar[bool] = True

    def _linear_weights(self) -> list[Route]:
        """The arrays that the layer's own code hands to `F.linear` as weights."""
        return []

    def _tables(self) -> list[Route]:
        """Those that it hands to `F.embedding` or `F.embedding_bag`."""
        return []


N = TypeVar("N", bound=Node)


def attributes(layer: Node) -> dict[str, Any]:
    """Every attribute, in the order of assignment."""
    return {name: vars(layer)[name] for name in layer._structure.names}


def children(layer: Node) -> dict[str, Any]:
    """The arrays and layers that the layer holds, each under its first name."""
    return {name: vars(layer)[name] for name in layer._structure.children}


def as_class(cls: type[N], layer: Node) -> N:
    """The attributes of `layer` in an instance of another class."""
    return _assemble(cls, layer._structure, children(layer).values())


def with_children(layer: N, changes: Mapping[str, Any], **structure: Any) -> N:
    """A copy with other values in the places of some children, unchecked. Ties are kept."""
    kept = dataclasses.replace(layer._structure, **structure) if structure else layer._structure
    values = vars(layer) | dict(changes)
    return _assemble(type(layer), kept, [values[name] for name in kept.children])


def with_ties(layer: N, ties: dict[Route, Route]) -> N:
    """A copy with these ties in place of its own, unchecked."""
    structure = layer._structure.tying(ties)
    return _assemble(type(layer), structure, [vars(layer)[name] for name in structure.children])


def walk(model: Node) -> Iterator[tuple[str, Any]]:
    """`nn.named_layers`."""
    yield "", model
    for name, child in children(model).items():
        if isinstance(child, Node):
            for path, layer in walk(child):
                yield join(segment(model, name), path), layer


def arrays(layer: Node) -> Iterator[tuple[Route, Any]]:
    """Every array in `layer`, once, with the route to its own place."""
    for name, child in children(layer).items():
        inner = arrays(child) if isinstance(child, Node) else [((), child)]
        for rest, array in inner:
            if array is not None and (name, *rest) not in layer._structure.ties:
                yield (name, *rest), array


def has_weights(value: Any) -> bool:
    """Whether `value` is a finished layer that holds an array."""
    return (
        isinstance(value, Node) and "_structure" in vars(value) and any(True for _ in arrays(value))
    )


def follow(layer: Any, route: Route) -> Any:
    """What lies at the end of `route`; None if it leads nowhere."""
    for name in route:
        layer = vars(layer).get(name) if isinstance(layer, Node) else None
    return layer


def with_child_at(layer: Any, route: Route, value: Any) -> Any:
    """`with_children` at any depth. A route that leads nowhere changes nothing."""
    if not route:
        return value
    if not isinstance(layer, Node) or follow(layer, route) is value:
        return layer
    return with_children(
        layer, {route[0]: with_child_at(follow(layer, route[:1]), route[1:], value)}
    )


def path_of(layer: Node, route: Route) -> str:
    """The dotted path, as in a state dict, of what lies at the end of `route`."""
    return join(*(segment(follow(layer, route[:i]), name) for i, name in enumerate(route)))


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
    for (first, *rest), source in structure.ties.items():
        state[first] = with_child_at(state.get(first), tuple(rest), follow(layer, source))
    return layer


def _unflatten(cls: type[N], structure: Structure, values: Any) -> N:
    if structure.bare:  # A jnd op in `tree.map` wraps such an array, which would change the tree.
        named = zip(structure.children, values, strict=True)
        values = [v.data if type(v) is NDArray and k in structure.bare else v for k, v in named]
    return _assemble(cls, structure, values)


def _flatten(layer: Node) -> tuple[list[Any], Structure]:
    state = vars(layer)
    if "_structure" not in state:
        raise TypeError(f"{type(layer).__name__} is not a pytree until its __init__ has returned")
    structure = state["_structure"]
    for first, *rest in structure.ties:
        state = state | {first: with_child_at(state[first], tuple(rest), None)}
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
    if not held.keys() <= state.keys() <= set(layer._structure.slots):
        raise ValueError(f"{type(layer).__name__} has {list(held)}, but {list(state)} were saved")
    return with_children(layer, {k: from_state_dict(v, state[k], k) for k, v in held.items()})


def register(cls: type[Node]) -> None:
    """Make the class known to JAX and to `flax.serialization`."""
    unflatten = functools.partial(_unflatten, cls)
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, unflatten, _flatten)
    register_node(cls, _to_flax_state, _from_flax_state)
