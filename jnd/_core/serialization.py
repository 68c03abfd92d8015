"""Registration with `jax.export` and `flax.serialization`.

Importing Flax takes longer than all of jnd, so the second waits: for the first layer to be built,
or for the first array that is made once the program has imported Flax itself.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.export  # In older releases, importing jax alone leaves it out.

FLAX = "flax.serialization"
# The classes that Flax has not been told of, each with its functions to save and to restore.
waiting: list[tuple[type, Callable[[Any], Any], Callable[[Any, Any], Any]]] = []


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
    waiting.append((cls, to_state, from_state))
    if FLAX in sys.modules:
        tell_flax()


def tell_flax() -> None:
    """Register the classes that are waiting, which imports Flax if there are any."""
    while waiting:
        from flax import serialization

        serialization.register_serialization_state(*waiting.pop(), override=True)
