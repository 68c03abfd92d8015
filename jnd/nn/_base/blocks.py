"""Tracing the identical blocks of a model once.

Each block becomes a call of one jitted function, so that differentiating and lowering it is done
once too. Only blocks with no code of the user's qualify, since that may have effects of its own.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jnd._core.program_keys import source_key
from jnd.nn._base.context import Called, Context, adopt, call_within, inside_train
from jnd.nn._base.fusion import fused
from jnd.nn._base.pytree import Node, children

# With fewer alike, the inner `jit` costs more than it saves.
_LEAST = 3


class Blocks:
    """The repeated parts of one model, and their traces."""

    def __init__(self, model: Node) -> None:
        self._ids = set(map(id, _repeated(model)))
        self._jitted: dict[Hashable, Callable[..., Any] | None] = {}

    def call(
        self, method: Callable[..., Any], layer: Node, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The layer's result, or `NotImplemented` if it must be called as usual."""
        if id(layer) not in self._ids:
            return NotImplemented
        ctx = None
        if isinstance(given := kwargs.get("ctx"), Context) and given.stateful:
            ctx, kwargs = given, {name: x for name, x in kwargs.items() if name != "ctx"}
        # Whatever is wrong, the usual call raises it again, with the layer's path.
        with contextlib.suppress(Exception):
            if ctx is not None:
                ctx._check_usable("key")
            current = ctx.current(layer) if ctx else layer
            leaves, tree = jax.tree.flatten((current, args, kwargs))
            static = tuple(None if _is_array(x) else (type(x), x) for x in leaves)
            key: Any = method, tree, static, ctx and ctx.training, inside_train.get()
            if (run := self._jitted.get(key, key)) is key:
                is_pure = source_key(tree, [x and x[1] for x in static]) is not None
                run = self._jitted[key] = _jitted(*key[:4]) if is_pure else None
            if not callable(run):
                return NotImplemented
            self._jitted[key] = None  # Until it has worked.
            output, *rest = run(list(filter(_is_array, leaves)), ctx and ctx._traced())
            self._jitted[key] = run
            if ctx is None:
                return output
            changed, losses, draws = rest
            own, structure = jax.tree.flatten(current)
            updated = jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(own)])
            return adopt(ctx, layer, Called(output, updated, losses, draws))
        return NotImplemented


blocks: ContextVar[Blocks | None] = ContextVar("blocks", default=None)


def _jitted(method: Any, tree: Any, static: Any, training: bool | None) -> Callable[..., Any]:
    def block(arrays: list[Any], state: Any) -> Any:
        given = iter(arrays)
        layer, args, kwargs = tree.unflatten([x[1] if x else next(given) for x in static])
        if training is None:
            return [fused(lambda *a, **k: method(layer, *a, **k), args, kwargs, is_pure=True)]
        outer = Context()
        outer.training, (outer._key, outer._step, draws) = training, state
        called = call_within(outer, layer, args, kwargs, draws)
        pairs = zip(*map(jax.tree.leaves, (layer, called.model)), strict=True)
        changed = {i: new for i, (old, new) in enumerate(pairs) if new is not old}
        return called.output, changed, called.losses, called.draws

    return jax.jit(block)


def _repeated(layer: Node) -> Iterator[Node]:
    """The outermost layers that have layers inside, and siblings of their own class."""
    parts = [part for part in children(layer).values() if isinstance(part, Node)]
    counts = collections.Counter(map(type, parts))
    for part in parts:
        is_block = counts[type(part)] >= _LEAST and type(part).__module__.startswith("jnd.")
        if is_block and not part._wrapped and any(map(_is_layer, children(part).values())):
            yield part
        else:
            yield from _repeated(part)


def _is_layer(x: Any) -> bool:
    return isinstance(x, Node)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)
