"""Freezing a layer: which attributes are children, buffers or static is settled here."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, NDArray, raw
from jnd._core.counter import Counter
from jnd._core.host import is_torch_tensor
from jnd.nn._base import static_values
from jnd.nn._base.attribute_roles import Structure
from jnd.nn._base.pytree import Node, has_weights
from jnd.nn._base.snapshots import snapshot

_ARRAYS = (NDArray, jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Marked:
    """What `buffer` returns, until it is assigned."""

    array: NDArray
    persistent: bool


def buffer(x: ArrayLike, *, persistent: bool = True) -> NDArray:
    """Mark an array as state rather than a parameter: `self.mean = nn.buffer(x)`, in `__init__`.

    A buffer gets no gradient and no weight decay, and changes only through `Context.update`.
    Arrays of integers or booleans are buffers without being marked.

    Args:
        x: The array.
        persistent: Whether it is part of the state dict.

    >>> class Centre(nn.Layer):
    ...     def __init__(self):
    ...         self.mean = nn.buffer(jnd.zeros(3))
    >>> list(nn.state_dict(Centre())), list(nn.state_dict(nn.parameters(Centre())))
    (['mean'], [])
    """
    array = x if isinstance(x, Counter) else NDArray(x)
    return Marked(array, persistent)  # type: ignore[return-value]  # Assignment unwraps it.


def check_unsealed(layer: Node, name: str) -> None:
    """Raise if the attribute `name` can no longer be set."""
    if "_structure" not in vars(layer):
        return
    advice = f"For a changed copy use layer.replace({name}=...) or nn.set_at"
    if name in layer._structure.buffers:
        advice += "; during nn.train or nn.run, use ctx.update"
    elif isinstance(vars(layer).get(name), _ARRAYS):
        advice = (
            'To share another layer\'s array, use nn.tie(model, "a.weight", "b.weight"), or '
            f"nn.tie(self, ...) in __init__. {advice}, which gives it an array of its own"
        )
    raise AttributeError(f"{type(layer).__name__} is frozen, so {name!r} cannot change. {advice}")


def seal(
    layer: Node, before: Structure, assigned: list[str], container: Callable[[Any], Node]
) -> None:
    """Sort the newly assigned attributes into children and static values, and freeze the layer.

    `container` makes a layer of a list, a dict or an object that holds children.
    """
    values = vars(layer)
    marked = values.pop("_marked", {})
    slots = set(before.slots)
    buffers, unsaved, fixed = set(before.buffers), set(before.unsaved), set(before.fixed)
    for name in assigned:
        if name not in values:
            continue
        value = values[name]
        if isinstance(value, Marked):
            marked[name], value = value.persistent, value.array
        if _holds_children(value):
            slots.add(name)
            value = _as_child(layer, name, value, container)
        elif callable(value) or name not in slots:  # A mask or a spec may stand in for a child.
            slots.discard(name)
            value = static_values.frozen(value)
        if value is None:  # Only `nn.parameters` leaves None in the place of these.
            buffers.discard(name)
            fixed.discard(name)
        if isinstance(value, _ARRAYS) and not jnp.issubdtype(value.dtype, jnp.inexact):
            buffers.add(name)
        values[name] = value
    buffers |= marked.keys()
    unsaved |= {name for name, persistent in marked.items() if not persistent}

    static = {name: value for name, value in values.items() if name not in slots}
    kept = {name: before.snapshots[name] for name in static.keys() - assigned}
    values["_structure"] = Structure(
        names=tuple(values),
        children=tuple(name for name in values if name in slots),
        static=static,
        snapshots=kept | {name: snapshot(static[name]) for name in static.keys() - kept},
        buffers=frozenset(buffers & slots),
        unsaved=frozenset(unsaved & slots),
        fixed=frozenset(fixed & slots),
        bare=frozenset(name for name in slots if isinstance(values[name], jax.Array)),
    )


def _holds_children(value: Any) -> bool:
    # Walked by hand, because `jax.tree` needs keys that can be sorted.
    if isinstance(value, (*static_values.SEQUENCES, Mapping)):
        return any(map(_holds_children, value.values() if isinstance(value, Mapping) else value))
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Node | NDArray))
    if any(isinstance(x, (Node, Marked, *_ARRAYS)) or is_torch_tensor(x) for x in leaves):
        return True
    # Any other object stays a setting, unless there are weights or marked buffers inside.
    return any(
        isinstance(part, Marked) or has_weights(part)
        for part in static_values.contents(value, Node)
    )


def _as_child(layer: Node, name: str, value: Any, container: Callable[[Any], Node]) -> Any:
    if isinstance(value, Node | NDArray | jax.Array):
        return value
    if isinstance(value, np.ndarray):
        return raw(value)
    if is_torch_tensor(value):
        return NDArray(value)
    if isinstance(value, (*static_values.SEQUENCES, Mapping)) or static_values.fields(value):
        return container(value)
    raise TypeError(
        f"{type(layer).__name__}.{name} is a {type(value).__name__} that holds arrays or layers. "
        "Keep them in a list, a dict or a Layer, so that each has a key in the state dict"
    )
