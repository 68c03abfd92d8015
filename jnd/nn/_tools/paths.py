"""Finding the parts of a model by dotted paths, such as "layer1.0.conv1", and by globs."""

import difflib
import fnmatch
from collections.abc import Callable, Iterator
from typing import Any

from jnd.nn._base.attribute_roles import Route
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import attributes, children, follow, join, segment


def is_glob(path: str) -> bool:
    """Whether `path` has one of the wildcards `*`, `?` and `[`."""
    if not isinstance(path, str):
        raise TypeError(f'a path is a string such as "layer1.0" or "*.bias", got {path!r:.60}')
    return any(char in path for char in "*?[")


def find(
    model: Layer, pattern: str, wanted: Callable[[Layer, str], bool] = lambda owner, name: True
) -> dict[str, Route]:
    """The route to what a path names, or to the outermost parts that a glob matches.

    A glob sees only the attributes that are `wanted`.
    """
    if not is_glob(pattern):
        return {pattern: _resolve(model, pattern)}

    def search(layer: Layer, prefix: str, route: Route) -> Iterator[tuple[str, Route]]:
        for name, value in attributes(layer).items():
            path = join(prefix, segment(layer, name))
            matches = path != prefix and (path == pattern or fnmatch.fnmatchcase(path, pattern))
            if matches and wanted(layer, name) and (name[0] != "_" or is_child(layer, name)):
                yield path, (*route, name)
            elif isinstance(value, Layer):
                yield from search(value, path, (*route, name))

    if not (found := dict(search(model, "", ()))):
        parts = ", ".join(list(dict(find(model, "*", wanted) if pattern != "*" else {}))[:8])
        raise ValueError(f"the glob {pattern!r} matches nothing. Paths start with: {parts}")
    return found


def is_child(owner: Layer, name: str) -> bool:
    """Whether the attribute `name` is a layer or an array."""
    return name not in owner._structure.static and vars(owner)[name] is not None


def declared(layer: Layer, own: Callable[[Layer], list[Route]]) -> Iterator[Route]:
    """The routes that `own` gives for `layer` and for each layer inside it, all from `layer`."""
    yield from own(layer)
    for name, child in children(layer).items():
        if isinstance(child, Layer):
            yield from ((name, *rest) for rest in declared(child, own))


def own_place(model: Any, route: Route) -> Route:
    """The route to where a shared layer or a tied array is really kept."""
    if not route:
        return route
    ties: dict[Route, Route] = model._structure.ties
    first = ties.get(route[:1], route[:1])
    route = (*first, *own_place(follow(model, first), route[1:]))
    return ties.get(route, route)


def _resolve(model: Layer, path: str) -> Route:
    """The attribute names that lead to `path`, with those of wrappers put back."""
    names: list[str] = []
    node: Any = model
    walked = ""
    for name in path.split(".") if path else ():
        while isinstance(node, Layer) and node._wrapped and name not in node._structure.names:
            names.append(node._wrapped)
            node = vars(node)[node._wrapped]
        known = node._structure.names if isinstance(node, Layer) else ()
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {list(known)}"
            raise AttributeError(
                f"there is nothing at {path!r}: {walked or 'the model'} has no {name!r}. {hint}"
            )
        names.append(name)
        node, walked = vars(node)[name], join(walked, name)
    return tuple(names)
