"""Watching the layers of a model as they are called."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jnd.nn._base.fusion import observer
from jnd.nn._base.layer import Layer, named_layers

# It gets a layer's path, the layer, and a function that runs the call and returns its output.
Watcher = Callable[[str, Layer, Callable[[], Any]], Any]


@contextlib.contextmanager
def watching(model: Layer, watcher: Watcher | None) -> Iterator[None]:
    """Hand each call of a layer of `model` to `watcher`. Copies, as in a scan, are not seen."""
    paths: dict[int, str] = {}
    for path, layer in named_layers(model):
        if path not in paths.values():  # A wrapper shares its path with the layer inside.
            paths.setdefault(id(layer), path)
    running: set[int] = set()

    def observe(layer: Layer, run: Callable[[], Any]) -> Any:
        # A layer that is running is seen again when it calls `super().__call__`.
        if watcher is None or id(layer) not in paths or id(layer) in running:
            return run()
        running.add(id(layer))
        try:
            return watcher(paths[id(layer)], layer, run)
        finally:
            running.remove(id(layer))

    token = observer.set(observe)
    try:
        yield
    finally:
        observer.reset(token)
