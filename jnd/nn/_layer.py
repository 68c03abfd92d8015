"""`Layer`: a frozen pytree whose leaves are all arrays."""

import abc
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jnd.nn._calling import surrounded
from jnd.nn._sealing import Marked, check_unsealed, seal
from jnd.nn._structure import Structure
from jnd.nn._tree import Node, attributes, register, walk


class _LayerType(abc.ABCMeta):
    if not TYPE_CHECKING:  # A checker would take this for the signature of every constructor.

        def __call__(cls, *args, **kwargs):
            layer = super().__call__(*args, **kwargs)
            seal(layer, Structure(), list(vars(layer)))
            return layer

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Layer(Node, metaclass=_LayerType):
    """The base of every layer and model. Set attributes in `__init__`, and define `__call__`.

    Once `__init__` returns, the layer is frozen and is a pytree. Arrays and layers, alone or in
    lists and dicts, are its children. Anything else is static, and part of jit's cache key.

    >>> class Scale(nn.Layer):
    ...     def __init__(self, width: int):
    ...         self.weight = jnd.ones(width)
    ...
    ...     def __call__(self, x):
    ...         return x * self.weight
    >>> list(nn.state_dict(Scale(3)))
    ['weight']
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls)
        if inspect.isfunction(call := vars(cls).get("__call__")):
            cls.__call__ = surrounded(call)  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the layer. One that takes a `ctx` argument is handed it by `nn.train`."""
        hint = ": rename `forward` to it" if hasattr(self, "forward") else ""
        raise TypeError(f"{type(self).__name__} does not define __call__{hint}")

    def replace(self, /, **changes: Any) -> Self:
        """A copy with these attributes changed."""
        if unknown := [name for name in changes if name not in self._structure.names]:
            raise AttributeError(
                f"{type(self).__name__} has no attribute {unknown[0]!r} to replace; "
                f"it has {', '.join(self._structure.names)}"
            )
        layer = object.__new__(type(self))
        vars(layer).update(attributes(self) | changes)
        seal(layer, self._structure, list(changes))
        return layer

    def __repr__(self) -> str:
        from jnd.nn._display import layer_repr

        return layer_repr(self) if "_structure" in vars(self) else object.__repr__(self)

    def _repr_html_(self) -> str:
        from jnd.nn._display import layer_html

        return layer_html(self)

    if not TYPE_CHECKING:  # A checker would stop reporting misspelt attributes.

        def __setattr__(self, name, value):
            check_unsealed(self, name)
            if isinstance(value, Marked):
                vars(self).setdefault("_marked", {})[name] = value.persistent
                value = value.array
            super().__setattr__(name, value)

        def __delattr__(self, name):
            check_unsealed(self, name)
            super().__delattr__(name)


L = TypeVar("L", bound=Layer)


def named_layers(model: Layer) -> Iterator[tuple[str, Layer]]:
    """Every layer in `model` with its dotted path, parents first. The model's own path is ""."""
    return walk(model)


register(Layer)
