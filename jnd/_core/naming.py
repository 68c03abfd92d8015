"""Making classes known by their public names."""

import sys
from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Give each class in a public module's `__all__` its public path as its `__module__`.

    Pickles then name that path, which stays when private files move. In `sys.modules` it stands for
    the file that has the class, which is where `inspect.getsource` looks.
    """
    for name in namespace["__all__"]:
        value: Any = namespace.get(name)
        if isinstance(value, type) and value.__name__ == name and _is_private(value.__module__):
            # A traceback prints the module before an exception's name.
            path = namespace["__name__"] + f".{name}" * (not issubclass(value, BaseException))
            sys.modules.setdefault(path, sys.modules[value.__module__])
            line = vars(value).get("__firstlineno__")
            value.__module__ = path
            if line is not None:  # Python 3.13 has just dropped it.
                value.__firstlineno__ = line  # type: ignore[attr-defined]


def _is_private(module: str) -> bool:
    return module.startswith("jnd.") and "._" in module
