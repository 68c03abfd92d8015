"""Changed copies of a model. Wherever a path is taken, a glob such as "*.bias" is too."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._kernels.packed import PackedWeight
from jnd.nn._base.attribute_roles import Route
from jnd.nn._base.layer import L, Layer
from jnd.nn._base.parameters import parameters
from jnd.nn._base.pytree import (
    arrays,
    children,
    follow,
    path_of,
    with_child_at,
    with_children,
    with_ties,
)
from jnd.nn._tools.paths import find, is_child, is_glob, own_place


def get_at(model: Layer, path: str) -> Any:
    """The layer, array or setting at `path`. For a glob, a dict of all that it matches, by path.

    Args:
        model: The model.
        path: Attribute names with dots between them, as in a state dict, or a glob.

    >>> nn.get_at(nn.Sequential(nn.Flatten(), nn.Dropout(0.5)), "*.p")
    {'1.p': 0.5}
    """
    found = {each: follow(model, route) for each, route in find(model, path).items()}
    return found if is_glob(path) else found[path]


def set_at(model: L, path: str, value: Any) -> L:
    """A copy of `model` with `value` in place of the layer, array or setting at `path`.

    A glob gives all that it matches a copy each. A tied array changes under all its names.

    Args:
        model: The model.
        path: Attribute names with dots between them, as in a state dict, or a glob.
        value: The new layer, array or setting.

    >>> model = nn.Sequential(nn.Flatten(), nn.Dropout(0.5))
    >>> nn.set_at(model, "1.p", 0.1)[1]
    Dropout(p=0.1)
    """
    if not path:
        raise ValueError("nn.set_at: the path is empty")
    for i, route in enumerate(find(model, path).values()):
        is_layer = isinstance(follow(model, route), Layer)
        place = (*own_place(model, route[:-1]), route[-1]) if is_layer else own_place(model, route)
        model = replaced(model, place, _copied(value) if i else value)
    return model


def _copied(value: Any) -> Any:
    has_arrays = isinstance(value, Layer | NDArray | jax.Array)
    return jax.tree.map(jnp.copy, value) if has_arrays else value


def replaced(layer: L, route: Route, value: Any) -> L:
    """`replace` at any depth."""
    if len(route) == 1:
        return layer.replace(**{route[0]: value})
    return with_layers(layer, {route[0]: replaced(vars(layer)[route[0]], route[1:], value)})


def with_layers(layer: L, changes: dict[str, Any]) -> L:
    """`replace`, which runs a constructor's checks, under every name that these children have."""
    ties = layer._structure.ties.items()
    shared = {place[0]: changes[k] for place, (k, *rest) in ties if not rest and k in changes}
    return layer.replace(**changes, **shared) if changes else layer


def set_trainable(model: L, trainable: bool, *paths: str, buffers: bool = True) -> L:
    """Freeze or thaw parts of a model, for fine-tuning.

    `nn.parameters` leaves frozen weights out, so they get no gradient, weight decay or optimiser
    state. Make the optimiser's state after this call. Dropout is not affected.

    Args:
        model: The model.
        trainable: Whether training may change the parts.
        *paths: Paths or globs of the parts, each a layer or an array. With none, the whole model.
        buffers: Whether this applies to buffers too. A frozen batch norm then keeps its running
            statistics and normalises by them. False gives what `requires_grad_` does in torch.

    >>> model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    >>> model = nn.set_trainable(model, False, "0")
    >>> list(nn.state_dict(nn.parameters(model)))
    ['1.weight', '1.bias']
    """
    if not isinstance(trainable, bool):
        raise TypeError(f"nn.set_trainable: trainable must be a bool, got {trainable!r}")
    chosen = _arrays_under(model, paths or [""])

    def mark(layer: Any, route: Route) -> Any:
        inner = {
            k: mark(v, (*route, k)) for k, v in children(layer).items() if isinstance(v, Layer)
        }
        names = {k for k in layer._structure.slots if own_place(model, (*route, k)) in chosen}
        names -= set() if buffers else layer._structure.buffers
        fixed = layer._structure.fixed
        for name in names if trainable else ():  # An optimiser needs a packed weight's true shape.
            if type(weight := vars(layer)[name]) is PackedWeight:
                inner[name] = wrap(weight.data)
        return with_children(layer, inner, fixed=fixed - names if trainable else fixed | names)

    marked: L = mark(model, ())
    return marked


def _arrays_under(model: Layer, patterns: Iterable[str]) -> set[Route]:
    """The own places of the arrays that the patterns name, or that lie in layers that they name."""
    chosen = set()
    for pattern in patterns:
        for path, route in find(model, pattern, is_child).items():
            part = follow(model, route)
            if route and route[-1] in follow(model, route[:-1])._structure.static:
                raise ValueError(f"{path!r} is a setting, not a layer or an array")
            inside = [rest for rest, _ in arrays(part)] if isinstance(part, Layer) else [()]
            chosen |= {own_place(model, (*route, *rest)) for rest in inside}
    return chosen


def mask(model: L, *globs: str, exclude: str | Iterable[str] = ()) -> L:
    """Booleans in the shape of `nn.parameters(model)`, for optax's `mask=` and `optax.masked`.

    Args:
        model: The model.
        *globs: Paths or globs of the layers and arrays that are True. With none, all are.
        exclude: Paths or globs of parameters that are False even if `globs` match them.

    >>> model = nn.Sequential(nn.Linear(2, 2, key=jax.random.key(0)), nn.LayerNorm(2))
    >>> jax.tree.leaves(nn.mask(model, "*.weight", exclude="1"))
    [True, False, False, False]
    """
    chosen = _arrays_under(model, globs or [""])
    chosen -= _arrays_under(model, [exclude] if isinstance(exclude, str) else exclude)
    flags = parameters(model)
    for route, array in list(arrays(flags)):
        flag = route in chosen
        flags = with_child_at(flags, route, wrap(flag) if isinstance(array, NDArray) else flag)
    return flags


def map_layers(f: Callable[[Any], Any], model: L) -> L:
    """A copy of `model` with `f(layer)` in the place of every layer, children first.

    `f` returns the layers that it leaves alone. A shared layer is passed once, and stays shared.

    Args:
        f: From a layer to the one that takes its place.
        model: The model.

    >>> model = nn.Sequential(nn.Flatten(), nn.ReLU())
    >>> nn.map_layers(lambda m: nn.Tanh() if isinstance(m, nn.ReLU) else m, model)[1]
    Tanh()
    """
    if not isinstance(model, Layer):
        raise TypeError(f"nn.map_layers(f, model) needs an nn.Layer, got {type(model).__name__}")
    held = {name: child for name, child in children(model).items() if isinstance(child, Layer)}
    inner = {name: new for name, old in held.items() if (new := map_layers(f, old)) is not old}
    result: L | None = f(with_layers(model, inner))
    if result is None:
        raise TypeError(
            f"nn.map_layers: f returned None for a {type(model).__name__}. Layers cannot change in "
            "place: return layer.replace(...), or the layer itself"
        )
    return result


def map_parameters(f: Callable[[str, NDArray], ArrayLike], model: L) -> L:
    """A copy of `model` with `f(name, value)` in the place of every parameter, frozen ones too.

    `name` is the key in the state dict. Buffers stay, and a tied array is passed once.

    Args:
        f: From a name and an array to the new array.
        model: The model.

    >>> model = nn.Linear(2, 1, key=jax.random.key(0))
    >>> nn.map_parameters(lambda name, p: p * (name != "bias"), model).bias.abs().tolist()
    [0.0]
    """
    if not isinstance(model, Layer):
        raise TypeError(f"nn.map_parameters(f, model) needs a layer, got {type(model).__name__}")
    for route, old in list(arrays(model)):
        if route[-1] in follow(model, route[:-1])._structure.buffers:
            continue
        name, wrapped = path_of(model, route), isinstance(old, NDArray)
        if (new := f(name, old if wrapped else wrap(old))) is None:
            raise TypeError(f"nn.map_parameters: f returned None for {name!r}: return an array")
        model = with_child_at(model, route, wrap(raw(new)) if wrapped else raw(new))
    return model


def tie(model: L, source: str, *others: str) -> L:
    """A copy of `model` in which the parameters at `others` are the one at `source`.

    It is one leaf of the tree, with one gradient and one optimiser state, and the state dict has it
    under every name. In `__init__`, call `nn.tie(self, ...)` and drop the result.

    Args:
        model: The model, which holds all the places.
        source: The path of the array that stays.
        *others: Paths or globs of arrays of the same shape.

    >>> key = jax.random.key(0)
    >>> model = nn.Sequential(nn.Embedding(9, 4, key=key), nn.Linear(4, 9, False, key=key))
    >>> model = nn.tie(model, "0.weight", "1.weight")
    >>> len(jax.tree.leaves(model)), list(nn.state_dict(model))
    (1, ['0.weight', '1.weight'])
    """
    if not others:
        raise TypeError("nn.tie needs the path of the source, and at least one other")
    if "_structure" not in vars(model):
        vars(model).setdefault("_once_sealed", []).append(lambda layer: tie(layer, source, *others))
        return model
    (origin, *more), ties = _parameters_at(model, source), dict(model._structure.ties)
    if more:
        raise ValueError(f"nn.tie: the source must be one array, but {source!r} matches several")
    for place in (place for other in others for place in _parameters_at(model, other)):
        shapes = [tuple(follow(model, route).shape) for route in (place, origin)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"nn.tie: {path_of(model, place)!r} has shape {shapes[0]}, and {source!r} has "
                f"{shapes[1]}. To use an array in another shape, reshape it in __call__"
            )
        if place != origin:
            ties = {k: origin if v == place else v for k, v in ties.items()} | {place: origin}
    return with_ties(model, ties)


def untie(model: L, *paths: str) -> L:
    """A copy of `model` in which tied arrays are separate parameters, with equal values.

    Args:
        model: The model.
        *paths: Paths or globs of arrays or layers. A tie is cut if either of its ends lies there.
            With none, every tie between arrays is.

    >>> weight = jnd.ones(2)
    >>> tied = nn.ParameterList([weight, weight])
    >>> len(jax.tree.leaves(tied)), len(jax.tree.leaves(nn.untie(tied, "1")))
    (1, 2)
    """
    chosen = [route for path in paths or [""] for route in find(model, path, is_child).values()]

    def is_cut(*ends: Route) -> bool:
        named = any(end[: len(route)] == route for end in ends for route in chosen)
        return named and not isinstance(follow(model, ends[0]), Layer)

    def part(layer: Any, at: Route) -> Any:
        inner = {k: part(v, (*at, k)) for k, v in children(layer).items() if isinstance(v, Layer)}
        ties = layer._structure.ties
        kept = {p: source for p, source in ties.items() if not is_cut(at + p, at + source)}
        if kept != ties and not layer._can_untie:
            raise ValueError(
                "nn.untie: a saved model's code reads its tied weights as one. Untie them in "
                "torch, before converting or saving it"
            )
        layer = with_ties(with_children(layer, inner), kept)
        for place in ties.keys() - kept:
            layer = with_child_at(layer, place, _copied(follow(layer, place)))
        return layer

    parted: L = part(model, ())
    return parted


def _parameters_at(model: Layer, pattern: str) -> list[Route]:
    def is_parameter(owner: Layer, name: str) -> bool:
        is_array = isinstance(vars(owner)[name], NDArray | jax.Array)
        return is_array and name not in owner._structure.buffers

    found = find(model, pattern, is_parameter)
    for path, route in found.items():
        if not route or not is_parameter(follow(model, route[:-1]), route[-1]):
            raise ValueError(f'nn.tie: {path!r} is not a parameter, such as "head.weight"')
    return list(dict.fromkeys(own_place(model, route) for route in found.values()))
