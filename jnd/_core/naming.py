"""Making classes known by their public names."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Give the classes in a public module's `__all__` that module as their `__module__`.

    Pickles and reprs then name the public path, which stays when private files move.
    """
    for name in namespace["__all__"]:
        value = namespace.get(name)
        if isinstance(value, type) and value.__name__ == name and _is_private(value.__module__):
            value.__module__ = namespace["__name__"]


def _is_private(module: str) -> bool:
    return module.startswith("jnd.") and "._" in module
