"""`Sequential`, which runs other layers in turn, and `Identity`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

from jnd.nn._base.context import Context, call
from jnd.nn._base.layer import Layer, ModuleDict, ModuleList, checked_names
from jnd.nn._base.pytree import attributes


class Sequential(Layer):
    """Layers and plain functions, applied in turn. Those that take `ctx` are given it.

    Args:
        *layers: The steps, or one list of them. They are numbered from 0, as in torch. To name
            them, pass one dict.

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
        for name, layer in zip(checked_names(named), named.values(), strict=True):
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
    """Returns its input, and so can stand in for a layer that is not wanted.

    Args:
        *args: Ignored.
        **kwargs: Ignored.

    >>> nn.Identity(64, eps=0.1)(jnd.ones(2)).tolist()
    [1.0, 1.0]
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, x: Any, ctx: Context | None = None) -> Any:
        return x


class ParameterList(ModuleList):
    """Arrays under the keys 0, 1, 2, .... A list attribute does the same by itself.

    Args:
        values: The arrays.

    >>> list(nn.state_dict(nn.ParameterList([jnd.ones(2), jnd.zeros(3)])))
    ['0', '1']
    """

    def __init__(self, values: Iterable[Any] = ()) -> None:
        super().__init__(values)


class ParameterDict(ModuleDict):
    """Arrays by name. As in torch, the keys of a plain dict are sorted.

    Args:
        parameters: A dict, or pairs of a name and an array.

    >>> list(nn.ParameterDict({"b": jnd.ones(2), "a": jnd.zeros(3)}))
    ['a', 'b']
    """

    def __init__(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(sorted(parameters.items()) if type(parameters) is dict else parameters)
