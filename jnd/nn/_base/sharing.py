"""Tying what a layer holds under several names, and keeping it tied through edits."""

from collections.abc import Collection, Iterator
from typing import Any

import jax

from jnd._core.array import NDArray
from jnd.nn._base.attribute_roles import Route
from jnd.nn._base.pytree import N, Node, arrays, children, follow, path_of, with_ties


def tie_layers(layer: N) -> N:
    """`layer`, newly sealed, with each layer that is in several of its attributes tied."""
    first: dict[int, str] = {}
    ties: dict[Route, Route] = {}
    for name, child in children(layer).items():
        seen = isinstance(child, Node) and first.setdefault(id(child), name) != name
        if seen and jax.tree.leaves(child):
            ties[name,] = (first[id(child)],)
    return with_ties(layer, ties) if ties else layer


def tie_parameters(layer: N) -> N:
    """`layer`, newly built, with each parameter that it holds in several places tied."""
    ties = dict(_twins(layer))
    return with_ties(layer, layer._structure.ties | ties) if ties else layer


def carry_ties(old: Node, new: N, assigned: Collection[str]) -> N:
    """`new`, an edited copy of `old`, with the same arrays tied. An edit cannot tie or untie."""
    before = {p: s for p, s in old._structure.ties.items() if not isinstance(follow(old, s), Node)}
    if kept := {place: source for place, source in before.items() if _holds(old, new, place)}:
        new = with_ties(new, new._structure.ties | kept)
    shared = {id(follow(old, source)) for source in before.values()}
    moved = {}
    for place, source in _twins(new):
        if id(follow(new, source)) in shared:  # One end has gone into a wrapper.
            moved[place] = source
        elif place[0] in assigned or source[0] in assigned:
            paths = ", ".join(repr(path_of(new, each)) for each in (source, place))
            raise ValueError(
                f"this puts one array at both {paths}. To make them one parameter, use "
                f"nn.tie(model, {paths}); to start them equal, give each jnd.copy(array)"
            )
    return with_ties(new, new._structure.ties | moved) if moved else new


def _holds(old: Node, new: Node, place: Route) -> bool:
    """Whether the tie at `place` has both its ends in `new`. The source may have a new value."""
    source = old._structure.ties[place]
    before, shown, origin = follow(old, source), follow(new, place), follow(new, source)
    if shown is None or origin is None:
        return shown is origin is before
    shapes = [
        [getattr(leaf, "shape", None) for leaf in jax.tree.leaves(x)] for x in (shown, origin)
    ]
    if shown is before or shown is origin or (origin is not before and shapes[0] == shapes[1]):
        return True
    names = path_of(old, place), path_of(old, source)
    raise ValueError(
        f"{names[0]!r} is tied to {names[1]!r}, and cannot change alone. To change both, use "
        f"nn.set_at(model, {names[1]!r}, array); to part them, first nn.untie(model, {names[0]!r})"
    )


def _twins(layer: Node) -> Iterator[tuple[Route, Route]]:
    """Each parameter that is the very object of an earlier one, with that one.

    Two `NDArray`s around the same data are not: loading one state dict twice makes those.
    """
    earlier: dict[tuple[int, bool], list[tuple[Route, Any]]] = {}
    for route, array in arrays(layer):
        roles, data = follow(layer, route[:-1])._structure, next(iter(jax.tree.leaves(array)), None)
        if route[-1] in roles.buffers or not isinstance(data, jax.Array):
            continue
        alike = earlier.setdefault((id(data), route[-1] in roles.fixed), [])
        for source, other in alike:
            same = other is array or not (isinstance(other, NDArray) and isinstance(array, NDArray))
            if same and source[0] != route[0]:
                yield route, source
                break
        else:
            alike.append((route, array))
