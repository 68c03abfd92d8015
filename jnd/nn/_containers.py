"""Layers that hold other layers."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, overload

from jnd.nn._context import Context, call
from jnd.nn._layer import Layer
from jnd.nn._tree import attributes


class ModuleList(Layer):
    """Layers or arrays under the keys 0, 1, 2, .... A list attribute becomes one by itself."""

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
    """Layers or arrays by name, in order. A dict attribute becomes one by itself."""

    def __init__(self, modules: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = ()) -> None:
        modules = dict(modules)
        self._keys = tuple(modules)
        vars(self).update(zip(_checked_names(modules), modules.values(), strict=True))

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


class Sequential(Layer):
    """Layers and plain functions, applied in turn. Those that take `ctx` are given it.

    They are numbered from 0, as in torch. To name them, pass one dict.

    >>> model = nn.Sequential(nn.Linear(4, 2, key=jax.random.key(0)), F.relu)
    >>> list(nn.state_dict(model))
    ['0.weight', '0.bias']
    """

    def __init__(
        self,
        *layers: Callable[..., Any] | list[Any] | Mapping[str, Callable[..., Any]],
    ) -> None:
        given: Any = layers
        if len(layers) == 1 and isinstance(layers[0], Mapping | list | tuple | ModuleList):
            given = layers[0]
        named = given if isinstance(given, Mapping) else dict(enumerate(given))
        for name, layer in zip(_checked_names(named), named.values(), strict=True):
            if isinstance(layer, type) and issubclass(layer, Layer):
                raise TypeError(f"item {name} is a class: write {layer.__name__}() to make a layer")
            if not callable(layer):
                raise TypeError(f"item {name} must be a layer or a function, got {layer!r:.60}")
            setattr(self, name, layer)

    def __call__(self, x: Any, ctx: Context | None = None) -> Any:
        for layer in self:
            x = call(layer, (x,), {}, ctx)
        return x

    def __iter__(self) -> Iterator[Any]:
        return iter(self._steps().values())

    def __len__(self) -> int:
        return len(self._steps())

    @overload
    def __getitem__(self, index: int | str) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._steps().items())[index]))
        return self._steps()[index] if isinstance(index, str) else list(self)[index]

    def _steps(self) -> dict[str, Any]:
        # A subclass may keep settings beside the steps.
        return {name: step for name, step in attributes(self).items() if callable(step)}


class Identity(Layer):
    """Returns its input. It takes and ignores any arguments, so it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, x: Any, ctx: Context | None = None) -> Any:
        return x


def _checked_names(keys: Iterable[Any]) -> list[str]:
    names = [str(key) for key in keys]
    for name in names:
        if not name or "." in name or name in ("_keys", "_structure") or names.count(name) > 1:
            raise ValueError(f"{name!r} cannot name a layer: names are distinct and have no dots")
    return names
