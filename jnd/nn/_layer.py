"""`Layer`: a frozen pytree whose leaves are all arrays."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, NDArray, raw
from jnd._core.errors import has_plain_message
from jnd._core.serialization import register_node
from jnd.nn import _static
from jnd.nn._structure import Structure

_ARRAYS = (NDArray, jax.Array, np.ndarray)
# While it is set, every call of a layer goes through it.
observer: ContextVar[Callable[["Layer", Callable[[], Any]], Any] | None] = ContextVar(
    "observer", default=None
)


@dataclasses.dataclass(frozen=True)
class _Buffer:
    array: NDArray
    persistent: bool


def buffer(x: ArrayLike, *, persistent: bool = True) -> NDArray:
    """Mark an array as state rather than a parameter: `self.mean = nn.buffer(x)`, in `__init__`.

    A buffer gets no gradient and no weight decay, and changes only through `Context.update`.
    Arrays of integers or booleans are buffers without being marked.

    Args:
        x: The array.
        persistent: Whether it is part of the state dict.
    """
    return _Buffer(NDArray(x), persistent)  # type: ignore[return-value]  # Assignment unwraps it.


class _LayerType(abc.ABCMeta):
    if not TYPE_CHECKING:  # A checker would take this for the signature of every constructor.

        def __call__(cls, *args, **kwargs):
            layer = super().__call__(*args, **kwargs)
            _seal(layer, Structure(), list(vars(layer)))
            return layer

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Layer(metaclass=_LayerType):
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

    _structure: Structure
    # A wrapper names the child whose keys and paths it passes on as its own.
    _wrapped: ClassVar[str | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)
        if inspect.isfunction(call := vars(cls).get("__call__")):
            cls.__call__ = _with_path_in_errors(call)  # type: ignore[method-assign]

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
        _seal(layer, self._structure, list(changes))
        return layer

    def __repr__(self) -> str:
        from jnd.nn._display import layer_repr

        return layer_repr(self) if "_structure" in vars(self) else object.__repr__(self)

    def _repr_html_(self) -> str:
        from jnd.nn._display import layer_html

        return layer_html(self)

    if not TYPE_CHECKING:  # A checker would stop reporting misspelt attributes.

        def __setattr__(self, name, value):
            _check_unsealed(self, name)
            if isinstance(value, _Buffer):
                vars(self).setdefault("_marked", {})[name] = value.persistent
                value = value.array
            super().__setattr__(name, value)

        def __delattr__(self, name):
            _check_unsealed(self, name)
            super().__delattr__(name)


L = TypeVar("L", bound=Layer)


def attributes(layer: Layer) -> dict[str, Any]:
    """Every attribute, in the order of assignment."""
    return {name: vars(layer)[name] for name in layer._structure.names}


def children(layer: Layer) -> dict[str, Any]:
    """The arrays and layers that the layer holds, each under its first name."""
    return {name: vars(layer)[name] for name in layer._structure.children}


def with_children(layer: L, changes: Mapping[str, Any], **structure: Any) -> L:
    """A copy with other values in the places of some children, unchecked. Ties are kept."""
    kept = dataclasses.replace(layer._structure, **structure) if structure else layer._structure
    return _assemble(type(layer), kept, [changes.get(k, v) for k, v in children(layer).items()])


def named_layers(model: Layer) -> Iterator[tuple[str, Layer]]:
    """Every layer in `model` with its dotted path, parents first. The model's own path is ""."""
    yield "", model
    for name, child in children(model).items():
        if isinstance(child, Layer):
            for path, layer in named_layers(child):
                yield join(segment(model, name), path), layer


def segment(layer: Layer, name: str) -> str:
    """What the child `name` adds to a path."""
    return "" if name == layer._wrapped else name


def join(*parts: str) -> str:
    """A dotted path."""
    return ".".join(filter(None, parts))


def _check_unsealed(layer: Layer, name: str) -> None:
    if "_structure" in vars(layer):
        raise AttributeError(
            f"{type(layer).__name__} is frozen, so {name!r} cannot change. For a changed copy use "
            f"layer.replace({name}=...) or nn.set_at; in training, update a buffer with ctx.update"
        )


def _seal(layer: Layer, before: Structure, assigned: list[str]) -> None:
    """Sort the newly assigned attributes into children and static values, and freeze the layer."""
    values = vars(layer)
    marked = values.pop("_marked", {})
    slots = {*before.children, *before.aliases}
    buffers, unsaved = set(before.buffers), set(before.unsaved)
    for name in assigned:
        if name not in values:
            continue
        value = values[name]
        if isinstance(value, _Buffer):
            marked[name], value = value.persistent, value.array
        if _holds_children(value):
            slots.add(name)
            value = _as_child(layer, name, value)
        elif callable(value) or name not in slots:  # A mask or a spec may stand in for a child.
            slots.discard(name)
            value = _static.frozen(value)
        if isinstance(value, _ARRAYS) and not jnp.issubdtype(value.dtype, jnp.inexact):
            buffers.add(name)
        values[name] = value
    buffers |= marked.keys()
    unsaved |= {name for name, persistent in marked.items() if not persistent}

    first: dict[int, str] = {}
    aliases = {}
    for name, value in values.items():
        tied = isinstance(value, Layer) and first.setdefault(id(value), name) != name
        if tied and jax.tree.leaves(value):
            aliases[name] = first[id(value)]
    values["_structure"] = Structure(
        names=tuple(values),
        children=tuple(name for name in values if name in slots and name not in aliases),
        static={name: value for name, value in values.items() if name not in slots},
        aliases=aliases,
        buffers=frozenset(buffers & slots),
        unsaved=frozenset(unsaved & slots),
        fixed=before.fixed & slots,
    )
    _check_ownership(layer)


def _holds_children(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):  # Not as a tree: dict keys need not sort.
        return any(map(_holds_children, value.values() if isinstance(value, Mapping) else value))
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Layer | NDArray))
    return any(isinstance(leaf, (Layer, _Buffer, *_ARRAYS)) for leaf in leaves)


def _as_child(layer: Layer, name: str, value: Any) -> Any:
    from jnd.nn._containers import ModuleDict, ModuleList

    if isinstance(value, Layer | NDArray | jax.Array):
        return value
    if isinstance(value, np.ndarray):
        return jnp.array(raw(value))  # A copy, since NumPy's array can change.
    if isinstance(value, Mapping):
        return ModuleDict(value)
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return ModuleList(value)
    raise TypeError(
        f"{type(layer).__name__}.{name} is a {type(value).__name__} that holds arrays or layers. "
        "Keep them in a list, a dict or a Layer, so that each has a key in the state dict"
    )


def _check_ownership(layer: Layer) -> None:
    """Each weight has one place in the tree. A second route to it would not see its updates."""
    owner = type(layer).__name__
    seen: dict[int, str] = {}
    for path, part in named_layers(layer):
        if seen.setdefault(id(part), path) != path and jax.tree.leaves(part):
            raise ValueError(
                f"{owner} holds one {type(part).__name__} at both {seen[id(part)]!r} and {path!r}, "
                "and training would pull the two apart. To share weights, keep the layer in one "
                "attribute and call it twice. For a separate copy, use copy.deepcopy(layer)"
            )
    for name, value in layer._structure.static.items():
        for held in _static.captured(value):
            if isinstance(held, Layer) and jax.tree.leaves(held):
                raise ValueError(
                    f"{owner}.{name} is a function that refers to a {type(held).__name__}, whose "
                    "weights it would keep using as they are now, untrained. Make that layer an "
                    "attribute, and use it in __call__ or another method"
                )


def _with_path_in_errors(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(self: Layer, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with jax.named_scope(type(self).__name__):
                if (observe := observer.get()) is None:
                    return call(self, *args, **kwargs)
                return observe(self, lambda: call(self, *args, **kwargs))
        except Exception as error:
            if has_plain_message(error):
                _prefix_path(error, self)
            raise

    return wrapper


def _prefix_path(error: Exception, layer: Layer) -> None:
    """Start the message with the failing layer's path, which grows as the error travels out."""
    fresh = (id(layer), "", type(layer).__name__, error.args[0])
    inner, path, culprit, message = getattr(error, "_jnd_layer", fresh)
    above = next((at for at, part in named_layers(layer) if id(part) == inner), "")
    path = join(above, path)
    error._jnd_layer = (id(layer), path, culprit, message)  # type: ignore[attr-defined]
    error.args = (f"layer {path!r} ({culprit}): {message}" if path else f"{culprit}: {message}",)


def _assemble(cls: type[L], structure: Structure, values: Any) -> L:
    layer = object.__new__(cls)
    state = vars(layer)
    state.update(structure.static, _structure=structure)
    state.update(zip(structure.children, values, strict=True))
    for alias, name in structure.aliases.items():
        state[alias] = state[name]
    return layer


def _flatten(layer: Layer) -> tuple[list[Any], Structure]:
    state = vars(layer)
    if "_structure" not in state:
        raise TypeError(f"{type(layer).__name__} is not a pytree until its __init__ has returned")
    structure = state["_structure"]
    return [state[name] for name in structure.children], structure


def _flatten_with_keys(layer: Layer) -> tuple[list[tuple[Any, Any]], Structure]:
    values, structure = _flatten(layer)
    keys = map(jax.tree_util.GetAttrKey, structure.children)
    return list(zip(keys, values, strict=True)), structure


def _to_flax_state(layer: Layer) -> dict[str, Any]:
    from flax.serialization import to_state_dict

    return {name: to_state_dict(child) for name, child in children(layer).items()}


def _from_flax_state(layer: L, state: Mapping[str, Any]) -> L:
    from flax.serialization import from_state_dict

    held = children(layer)
    if held.keys() != state.keys():
        raise ValueError(f"{type(layer).__name__} has {list(held)}, but {list(state)} were saved")
    return with_children(layer, {k: from_state_dict(v, state[k], k) for k, v in held.items()})


def _register(cls: type[Layer]) -> None:
    unflatten = functools.partial(_assemble, cls)
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, unflatten, _flatten)
    register_node(cls, _to_flax_state, _from_flax_state)


_register(Layer)
