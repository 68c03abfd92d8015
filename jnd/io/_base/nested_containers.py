"""Walking what a file holds. Containers may be shared, and may contain themselves."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any, TypeAlias

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, listing
from jnd.io._base.limits import Limits, check_limit
from jnd.io._base.placeholder import Placeholder

Key: TypeAlias = str | int | tuple[str | int, ...]
Children: TypeAlias = Callable[[Any], Iterable[tuple[Any, Any]] | None]

RECORDS = (Placeholder, Namespace, SimpleNamespace)


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a container, or None for anything else."""
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, list | tuple):
        return enumerate(node)
    if isinstance(node, Placeholder):
        state = node.state if isinstance(node.state, dict) else {"state": node.state}
        listed = (*(node.args or ()), *node.elements)
        return [*enumerate(listed), *node.entries.items(), *state.items()]
    return vars(node).items() if isinstance(node, RECORDS) else None


def join(prefix: str, key: object) -> str:
    """The name of the entry `key` of the container called `prefix`."""
    return f"{prefix}.{key}" if prefix else str(key)


def leaves(tree: Any, source: Source, children: Children = children) -> Iterator[tuple[str, Any]]:
    """Everything in `tree` that is not a container, in order, with its dotted name."""
    visited = 0
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", tree, ())]
    while pending:
        name, node, above = pending.pop()
        if (inside := children(node)) is None:
            yield name, node
        elif id(node) not in above:
            above = (*above, id(node))
            _check_depth(source.limits, len(above))
            found = [(join(name, key), child, above) for key, child in inside]
            visited += len(found)
            source.check_work(visited)
            pending += reversed(found)


def rebuild(tree: Any, replace: Callable[[Any], Any], limits: Limits) -> Any:
    """A copy of `tree` with `replace` applied to each node once, from the top down."""
    done: dict[int, tuple[Any, Any]] = {}  # Holds each original, so that its id is not reused.

    def visit(original: Any, depth: int) -> Any:
        if original is None or type(original) in (int, float, str, bool):
            return original
        if id(original) in done:
            return done[id(original)][1]
        node = replace(original)
        if type(node) is tuple:
            _check_depth(limits, depth)
            node = tuple([visit(child, depth + 1) for child in node])
        elif isinstance(node, (dict, list, *RECORDS)):
            _check_depth(limits, depth)
            node = _shallow_copy(node)
            done[id(original)] = original, node  # Before its contents, which may refer to it.
            slots: Any = vars(node) if isinstance(node, RECORDS) else node
            for key in list(slots) if isinstance(slots, dict) else range(len(slots)):
                slots[key] = visit(slots[key], depth + 1)
        done[id(original)] = original, node
        return node

    try:
        return visit(tree, 1)
    except RecursionError:
        raise LoadError("its nesting is deeper than sys.getrecursionlimit() allows") from None


def select(tree: Any, key: Key) -> Any:
    """The entry that `key` names: a key, a path such as "a.b" or "a/b", or a tuple of keys."""
    if key == "" and children(tree) is None:
        return tree
    for part in key if isinstance(key, tuple) else (key,):
        if not isinstance(part, str | int):
            raise TypeError(f"key must be a str, an int or a tuple of them, got key={key!r}")
        rest: str | int | None = part
        while rest is not None:
            tree, rest = _step(tree, rest, key)
    return tree


def _step(node: Any, rest: str | int, key: Key) -> tuple[Any, str | None]:
    """The child whose name is the longest start of `rest`, and what is left of `rest`."""
    if (inside := children(node)) is None:
        raise LoadError(f"there is no entry {key!r}: {rest!r} is asked of a single value")
    entries = dict(inside)
    if rest in entries:
        return entries[rest], None
    named, path = {str(name): child for name, child in entries.items()}, str(rest)
    for end in range(len(path), 0, -1):
        if path[end : end + 1] in ("", ".", "/") and path[:end] in named:
            return named[path[:end]], path[end + 1 :] if end < len(path) else None
    start = path.replace("/", ".") + "."
    if group := {k.removeprefix(start): v for k, v in named.items() if k.startswith(start)}:
        return group, None  # A part of a flat file, such as the model in a train state.
    close = get_close_matches(path, named, n=1)
    hint = f" Did you mean {close[0]!r:.120}?" if close else ""
    raise LoadError(f"there is no entry {key!r}.{hint} The keys there are {listing(entries)}")


def _shallow_copy(node: Any) -> Any:
    if not isinstance(node, RECORDS):
        return copy.copy(node)
    # Not `copy.copy`, which would call an attribute that the file named `__reduce_ex__`.
    twin = type(node).__new__(type(node))
    vars(twin).update(vars(node))
    return twin


def _check_depth(limits: Limits, depth: int) -> None:
    check_limit(limits, "nesting", depth, "its nesting reaches depth")
