"""`Layer`, a frozen pytree whose leaves are all arrays, and what its lists and dicts become."""

import abc
import inspect
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jnd.nn._base import ownership, sharing, static_values
from jnd.nn._base.attribute_roles import Structure
from jnd.nn._base.call_wrapper import fusing, is_asked_for_labels, surrounded
from jnd.nn._base.context import Context, call
from jnd.nn._base.display import layer_html, layer_repr
from jnd.nn._base.pytree import Node, attributes, register, walk
from jnd.nn._base.sealing import Marked, check_unsealed, seal


class _LayerType(abc.ABCMeta):
    # Hidden from type checkers, which would take it for every constructor's signature.
    if not TYPE_CHECKING:

        def __call__(cls, /, *args, **kwargs):
            layer = super().__call__(*args, **kwargs)
            edits = vars(layer).pop("_once_sealed", ())
            names = list(vars(layer))
            seal(layer, Structure(), names, _container)
            layer = sharing.tie_layers(layer)
            ownership.check_ownership(layer, names)
            for edit in edits:  # What `nn.tie(self, ...)` asked for.
                layer = edit(layer)
            return sharing.tie_parameters(layer)

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Layer(Node, metaclass=_LayerType):
    """The base of every layer and model. Set attributes in `__init__`, and define `__call__`.

    Once `__init__` returns, the layer is frozen and is a pytree. Arrays and layers, alone or in
    containers, are its children. Anything else is static, and part of jit's cache key.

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
        if inspect.isfunction(method := vars(cls).get("__call__")):
            cls.__call__ = surrounded(method)  # type: ignore[method-assign]
        for name in ("features", "encode", "decode"):  # The other ways in which models are run.
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, fusing(method))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the layer. One that takes a `ctx` argument is handed it by `nn.train`."""
        if is_asked_for_labels(self, args):
            return self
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
        seal(layer, self._structure, list(changes), _container)
        layer = sharing.tie_layers(layer)
        ownership.check_ownership(layer, changes)
        return sharing.carry_ties(self, layer, changes)

    def __repr__(self) -> str:
        return layer_repr(self) if "_structure" in vars(self) else object.__repr__(self)

    def _repr_html_(self) -> str:
        return layer_html(self)

    # Hidden from type checkers, which would otherwise accept any misspelt attribute.
    if not TYPE_CHECKING:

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


class ModuleList(Layer):
    """Layers or arrays under the keys 0, 1, 2, .... A list attribute becomes one by itself.

    Args:
        modules: The layers or arrays.

    >>> list(nn.state_dict(nn.ModuleList([nn.ReLU(), nn.PReLU()])))
    ['1.weight']
    """

    def __init__(self, modules: Iterable[Any] = ()) -> None:
        for i, module in enumerate(modules):
            setattr(self, str(i), module)

    def __len__(self) -> int:
        return len(self._structure.names)

    def __iter__(self) -> Iterator[Any]:
        return iter(attributes(self).values())

    def __getitem__(self, index: int | slice) -> Any:
        picked = list(self)[index]
        return ModuleList(picked) if isinstance(index, slice) else picked


class ModuleDict(Layer):
    """Layers or arrays by name, in order. A dict attribute becomes one by itself.

    Args:
        modules: A dict, or pairs of a name and a layer.

    >>> list(nn.state_dict(nn.ModuleDict({"act": nn.PReLU()})))
    ['act.weight']
    """

    def __init__(self, modules: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = ()) -> None:
        modules = dict(modules)
        self._keys = tuple(modules)
        vars(self).update(zip(checked_names(modules), modules.values(), strict=True))

    def __getitem__(self, key: Any) -> Any:
        return self._as_dict()[key]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    # Properties, because an item called "keys" or "values" would hide a method.
    @property
    def keys(self) -> Callable[[], KeysView[Any]]:
        """As `dict.keys`."""
        return self._as_dict().keys

    @property
    def values(self) -> Callable[[], ValuesView[Any]]:
        """As `dict.values`."""
        return self._as_dict().values

    @property
    def items(self) -> Callable[[], ItemsView[Any, Any]]:
        """As `dict.items`."""
        return self._as_dict().items

    def _as_dict(self) -> dict[Any, Any]:
        return {key: vars(self)[str(key)] for key in self._keys}


class Record(Layer):
    """What a dataclass, a namespace, a named tuple or another object becomes if it holds layers.

    It has the object's attributes, and its class's methods and properties.
    """

    def __init__(self, source: Any) -> None:
        self._class = type(source)
        vars(self).update(static_values.fields(source))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_class" not in vars(self):
            raise AttributeError(name)
        return self._inherited(name)

    def __call__(self, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        return call(self._inherited("__call__"), args, kwargs, ctx)

    def __len__(self) -> int:
        return len(self._values()) if self._is_tuple() else int(self._inherited("__len__")())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values() if self._is_tuple() else self._inherited("__iter__")())

    def __getitem__(self, index: Any) -> Any:
        return self._values()[index] if self._is_tuple() else self._inherited("__getitem__")(index)

    def _is_tuple(self) -> bool:
        return issubclass(self._class, tuple)

    def _values(self) -> tuple[Any, ...]:
        return tuple(attributes(self).values())[1:]

    def _inherited(self, name: str) -> Any:
        for owner in self._class.__mro__:
            if name in vars(owner):
                member = vars(owner)[name]
                return member.__get__(self, self._class) if hasattr(member, "__get__") else member
        raise AttributeError(f"{self._class.__name__} has no attribute {name!r}")


def named_layers(model: Layer) -> Iterator[tuple[str, Layer]]:
    """Every layer in `model` with its dotted path, parents first. The model's own path is "".

    Args:
        model: The model.

    >>> [path for path, _ in nn.named_layers(nn.Sequential(nn.ReLU(), nn.Sequential(nn.Tanh())))]
    ['', '0', '1', '1.0']
    """
    return walk(model)


def checked_names(keys: Iterable[Any]) -> list[str]:
    """The keys of a container as attribute names."""
    names = [str(key) for key in keys]
    for name in names:
        if not name or "." in name or name in ("_keys", "_structure") or names.count(name) > 1:
            raise ValueError(f"{name!r} cannot name a layer: names are distinct and have no dots")
    return names


def _container(value: Any) -> Layer:
    if isinstance(value, Mapping):
        return ModuleDict(value)
    is_list = isinstance(value, static_values.SEQUENCES) and not hasattr(value, "_fields")
    return ModuleList(value) if is_list else Record(value)


register(Layer)
