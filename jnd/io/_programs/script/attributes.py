"""The attributes of TorchScript's modules, which a call may change and the next must find."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jnd.io._programs.aten.tensor import Tensor, map_nested
from jnd.io._programs.outline import Outline, take_apart
from jnd.io._programs.script.code import Instance
from jnd.io._programs.state import State, is_tensor
from jnd.nn._base.pytree import join

# The key under which the dict that stands for an object has the name of its class.
_CLASS = "__class__"


class _Start(NamedTuple):
    """An attribute as the call found it."""

    owner: Instance
    name: str
    outline: Outline
    tensors: list[Tensor]
    contents: list[Any]


class Attributes:
    """Puts earlier calls' writes into the objects of this call, and then finds this call's."""

    def __init__(self, root: Instance, state: State, classes: dict[str, Any]) -> None:
        self._state, self._classes = state, classes
        self._starts: dict[str, _Start] = {}
        everything = list(_walk(root, "", set()))
        # Parts that were saved in eval mode beside others in training mode stay in it.
        parts = [owner for _, owner, name in everything if name == "training"]
        if not any(part.attributes["training"] for part in parts):
            for part in parts:
                part.attributes["training"] = True
        for key, owner, name in everything:
            saved = owner.attributes[name]
            if (value := state.attribute(key, saved)) is not saved:
                owner.attributes[name] = self._as_objects(value)
            outline, found = take_apart(_as_dicts(owner.attributes[name]), is_tensor)
            # Writes to the file's own tensors are tracked by `state`, so only others are listed.
            contents = [] if value is saved else [tensor.value for tensor in found]
            self._starts[key] = _Start(owner, name, outline, found, contents)

    def note_changes(self, read: set[str]) -> None:
        """Tell the state of each attribute that has changed, given the names that are ever read."""
        for key, (owner, name, before, tensors, contents) in self._starts.items():
            value = _as_dicts(owner.attributes[name])
            outline, found = take_apart(value, is_tensor)
            replaced = any(a is not b for a, b in zip(found, tensors, strict=False))
            written = any(a.value is not b for a, b in zip(tensors, contents, strict=False))
            if outline != before or replaced or written:
                self._state.assign(key, (before, tensors), value)
                # torchvision works out the same scales of its feature maps for every image.
                is_cache = owner.cls.name.endswith(".MultiScaleRoIAlign")
                if is_cache or name not in read:
                    self._state.unread.add(key)

    def _as_objects(self, value: Any) -> Any:
        if isinstance(value, dict):
            items = {key: self._as_objects(item) for key, item in value.items()}
            return Instance(self._classes[items.pop(_CLASS)], items) if _CLASS in items else items
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(self._as_objects, value))
        return value


def _as_dicts(value: Any) -> Any:
    def convert(x: Any) -> Any:
        return {_CLASS: x.cls.name} | _as_dicts(x.attributes) if isinstance(x, Instance) else x

    return map_nested(convert, value)


def _walk(owner: Instance, path: str, seen: set[Instance]) -> Iterator[tuple[str, Instance, str]]:
    seen.add(owner)
    for name, value in owner.attributes.items():
        if isinstance(value, Instance) and value.cls.base == "Module":
            yield from () if value in seen else _walk(value, join(path, name), seen)
        # torchvision's detectors note that they have given a warning, which changes no result.
        elif name != "_has_warned":
            yield join(path, name), owner, name
