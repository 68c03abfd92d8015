"""Registration with `jax.export` and `flax.serialization`.

Importing Flax takes longer than all of jnd, so the second waits until the program imports Flax.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax
import jax.export  # In older releases, importing jax alone leaves it out.

_FLAX = "flax.serialization"
# The classes that Flax has not been told of, each with its functions to save and to restore.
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
    """Note how `flax.serialization` is to save and restore `cls`."""
    _waiting.append((cls, to_state, from_state))
    if _FLAX in sys.modules:
        _tell(sys.modules[_FLAX])


def _tell(flax: ModuleType) -> None:
    while _waiting:
        flax.register_serialization_state(*_waiting.pop(), override=True)


class _Watcher:
    """Sees that one import, which it leaves to the usual finders."""

    is_finding = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _FLAX or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        run = spec.loader.exec_module

        def run_and_tell(module: ModuleType) -> None:
            run(module)
            if module.__name__ == _FLAX:  # One loader may serve many modules.
                _tell(module)

        spec.loader.exec_module = run_and_tell
        return spec  # type: ignore[no-any-return]


if _FLAX not in sys.modules:
    sys.meta_path.insert(0, _Watcher())
