"""Reaching into a model by dotted paths, such as "layer1.0.conv1"."""

import difflib
from collections.abc import Callable
from typing import Any

from jnd.nn._base.layer import L, Layer
from jnd.nn._base.pytree import children, join, with_children


def get_at(model: Layer, path: str) -> Any:
    """The layer, array or setting at `path`."""
    found: Any = model
    for name in _resolve(model, path):
        found = vars(found)[name]
    return found


def set_at(model: L, path: str, value: Any) -> L:
    """A copy of `model` with `value` in place of the layer, array or setting at `path`.

    >>> model = nn.Sequential(nn.Flatten(), nn.Dropout(0.5))
    >>> nn.set_at(model, "1.p", 0.1)[1]
    Dropout(p=0.1)
    """
    if not path:
        raise ValueError("nn.set_at: the path is empty")
    *parents, name = _resolve(model, path)
    # `replace` runs the checks that a constructor does, here on the model as a whole.
    return _edit(model, parents, lambda layer: layer.replace(**{name: value})).replace()


def set_trainable(model: L, trainable: bool, *paths: str, buffers: bool = True) -> L:
    """Freeze or thaw parts of a model, for fine-tuning.

    `nn.parameters` leaves frozen weights out, so they get no gradient, weight decay or optimiser
    state. Make the optimiser's state after this call. Dropout is not affected.

    Args:
        model: The model.
        trainable: Whether training may change the parts.
        *paths: The parts, each a layer or an array. With none, the whole model.
        buffers: Whether this applies to buffers too. A frozen batch norm then keeps its running
            statistics and normalises by them. False gives what `requires_grad_` does in torch.

    >>> model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    >>> model = nn.set_trainable(model, False, "0")
    >>> list(nn.state_dict(nn.parameters(model)))
    ['1.weight', '1.bias']
    """
    if not isinstance(trainable, bool):
        raise TypeError(f"nn.set_trainable: trainable must be a bool, got {trainable!r}")

    def mark(layer: Layer, names: list[str]) -> Layer:
        held = {name: children(layer)[name] for name in names}
        inner = {k: mark(v, list(children(v))) for k, v in held.items() if isinstance(v, Layer)}
        arrays = held.keys() - inner.keys() - (set() if buffers else layer._structure.buffers)
        fixed = layer._structure.fixed
        return with_children(layer, inner, fixed=fixed - arrays if trainable else fixed | arrays)

    def mark_one(layer: Layer, name: str) -> Layer:
        name = layer._structure.aliases.get(name, name)
        if name not in children(layer):
            raise ValueError(f"nn.set_trainable: {name!r} is a setting, not a layer or an array")
        return mark(layer, [name])

    for path in paths or ("",):
        if names := _resolve(model, path):
            model = _edit(model, names[:-1], lambda layer, name=names[-1]: mark_one(layer, name))
        else:
            model = _edit(model, [], lambda layer: mark(layer, list(children(layer))))
    return model


def map_layers(f: Callable[[Layer], Layer], model: Layer) -> Layer:
    """Rebuild `model` with `f` applied to every layer, children first."""
    inner = {k: map_layers(f, v) for k, v in children(model).items() if isinstance(v, Layer)}
    return f(with_children(model, inner))


def _edit(layer: L, names: list[str], change: Callable[..., Any]) -> L:
    if not names:
        changed: L = change(layer)
        return changed
    name = layer._structure.aliases.get(names[0], names[0])
    return with_children(layer, {name: _edit(vars(layer)[name], names[1:], change)})


def _resolve(model: Layer, path: str) -> list[str]:
    """The attribute names that lead to `path`, with those of wrappers put back."""
    names: list[str] = []
    node: Any = model
    walked = ""
    for name in path.split(".") if path else ():
        while isinstance(node, Layer) and node._wrapped and name not in node._structure.names:
            names.append(node._wrapped)
            node = vars(node)[node._wrapped]
        known = node._structure.names if isinstance(node, Layer) else ()
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {list(known)}"
            raise AttributeError(
                f"there is nothing at {path!r}: {walked or 'the model'} has no {name!r}. {hint}"
            )
        names.append(name)
        node, walked = vars(node)[name], join(walked, name)
    return names
