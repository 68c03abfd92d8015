"""Registration with `jax.export` and `flax.serialization`.

The second is put off until someone imports it: importing Flax takes longer than all of jnd.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax

_MODULE = "flax.serialization"
_waiting: list[tuple[type, Callable[[Any], Any], Callable[[Any, Any], Any]]] = []


def register_export(cls: type, name: str) -> None:
    """Let `jax.export` serialize functions of `cls`, a pytree without aux data."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=name,
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: None,
    )


def register_node(
    cls: type, to_state: Callable[[Any], Any], from_state: Callable[[Any, Any], Any]
) -> None:
    """Tell `flax.serialization` how to save and restore `cls`, now or once it is imported."""
    _waiting.append((cls, to_state, from_state))
    if _MODULE in sys.modules:
        _register_waiting(sys.modules[_MODULE])


def _register_waiting(module: ModuleType) -> None:
    while _waiting:
        module.register_serialization_state(*_waiting.pop(), override=True)


class _ImportWatcher:
    """A finder that leaves the finding to the others, and acts once the module has run."""

    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _MODULE or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE:
                _register_waiting(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if _MODULE not in sys.modules:
    sys.meta_path.insert(0, _ImportWatcher())
