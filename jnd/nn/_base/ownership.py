"""Each weight has one place in the tree. These checks find those with two, or with none."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any

import jax

from jnd._core.array import NDArray
from jnd._core.host import is_torch_module, is_torch_tensor
from jnd.nn._base import static_values
from jnd.nn._base.attribute_roles import Route
from jnd.nn._base.pytree import Node, arrays, follow, has_weights, path_of, walk


def check_ownership(layer: Node, assigned: Collection[str]) -> None:
    """Raise if there is a second route to a layer, since it would not see the layer's updates."""
    owner = type(layer).__name__
    seen: dict[int, str] = {}
    for path, part in walk(layer):
        if seen.setdefault(id(part), path) != path and jax.tree.leaves(part):
            raise ValueError(
                f"{owner} holds one {type(part).__name__} at both {seen[id(part)]!r} and {path!r}, "
                "and training would pull the two apart. To share weights, keep the layer in one "
                "attribute and call it twice, or build two and join their arrays with nn.tie. "
                "For a separate copy, use copy.deepcopy(layer)"
            )
    for name, value in layer._structure.static.items():
        if name in assigned:
            _check_static(f"{owner}.{name}", value)


def _check_static(name: str, value: Any) -> None:
    for held in static_values.captured(value):
        if has_weights(held):
            raise ValueError(f"{name} is a function that {_stale(held)}")
    for part in static_values.contents(value, Node):
        if isinstance(part, NDArray | jax.Array) or is_torch_tensor(part) or is_torch_module(part):
            warnings.warn(
                f"{name} holds a {type(part).__name__} as a setting, so it is never trained or "
                "saved. If it should be, keep arrays and jnd layers in a list, a dict or a Layer",
                stacklevel=4,
            )
        # A layer that is reached only through other objects may never be called, so this only
        # warns.
        reached = static_values.contents(list(static_values.captured(part)), Node)
        if (held := next(filter(has_weights, (part, *reached)), None)) is not None:
            warnings.warn(f"{name} {_stale(held)}", stacklevel=4)
            return


def _stale(layer: Node) -> str:
    return (
        f"refers to a {type(layer).__name__}, whose weights it would keep using as they are now, "
        "untrained. Make that layer an attribute, and use it in __call__ or another method"
    )


def warn_of_twins(layer: Node, assigned: Collection[str]) -> None:
    """Warn if one array has just become two parameters, which is how torch would tie them."""
    first: dict[int, Route] = {}
    for route, array in _trained(layer):
        twin = first.setdefault(id(array.data if isinstance(array, NDArray) else array), route)
        if twin[0] != route[0] and (twin[0] in assigned or route[0] in assigned):
            paths = ", ".join(repr(path_of(layer, each)) for each in (twin, route))
            warnings.warn(
                f"{type(layer).__name__} holds one array as two parameters, which training will "
                f"pull apart. To keep them one, use nn.tie(model, {paths}); to start them equal, "
                "give the second jnd.copy(array)",
                stacklevel=3,
            )
            return


def _trained(layer: Node) -> Iterator[tuple[Route, Any]]:
    for route, array in arrays(layer):
        roles = follow(layer, route[:-1])._structure
        untrained = route[-1] in roles.buffers or route[-1] in roles.fixed
        if not untrained and isinstance(getattr(array, "data", array), jax.Array):
            yield route, array


def surviving_ties(old: Node, new: Node) -> dict[Route, Route]:
    """The ties of `old` that hold in `new`, a copy with other attributes. A broken one warns."""
    kept = {}
    for place, source in old._structure.ties.items():
        before, shown, origin = follow(old, source), follow(new, place), follow(new, source)
        shapes = [getattr(getattr(x, "data", x), "shape", None) for x in (shown, origin)]
        replaced_alone = shown is not before and origin is before
        if shapes[0] == shapes[1] and not replaced_alone:
            kept[place] = source
        elif shown is not None and origin is not None:
            names = path_of(old, place), path_of(old, source)
            warnings.warn(
                f"{names[0]!r} no longer holds the array of {names[1]!r}, so the two are untied. "
                f"To change both, use nn.set_at(model, {names[1]!r}, array)",
                stacklevel=3,
            )
    return kept
