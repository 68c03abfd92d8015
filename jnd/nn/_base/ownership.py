"""Each weight has one place in the tree. These checks find those with two, or with none."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import NDArray
from jnd._core.host import is_torch_module, is_torch_tensor
from jnd.nn._base import static_values
from jnd.nn._base.pytree import Node, has_weights, walk


def check_ownership(layer: Node, assigned: Collection[str]) -> None:
    """Raise if there is a second route to a layer, since it would not see the layer's updates."""
    owner = type(layer).__name__
    seen: dict[int, str] = {}
    for path, part in walk(layer):
        if seen.setdefault(id(part), path) != path and jax.tree.leaves(part):
            raise ValueError(
                f"{owner} holds one {type(part).__name__} at both {seen[id(part)]!r} and {path!r}, "
                "and training would pull the two apart. To share weights, keep the layer in one "
                "attribute and call it twice, or build two and join their arrays with nn.tie. "
                "For a separate copy, use copy.deepcopy(layer)"
            )
    for name, value in layer._structure.static.items():
        if name in assigned:
            _check_static(f"{owner}.{name}", value)


def _check_static(name: str, value: Any) -> None:
    for held in static_values.captured(value):
        if has_weights(held):
            raise ValueError(f"{name} is a function that {_stale(held)}")
    for part in static_values.contents(value, Node):
        if _could_be_trained(part):
            raise TypeError(
                f"{name} is a {type(value).__name__} with floats that would never be trained or "
                f"saved, in a {type(part).__name__}. Keep weights in a list, a dict or an "
                "nn.Layer, and constants in nn.buffer or NumPy arrays. Convert a torch module "
                "with porting.from_torch"
            )
        reached = static_values.contents(list(static_values.captured(part)), Node)
        if (held := next(filter(has_weights, (part, *reached)), None)) is not None:
            raise ValueError(f"{name} {_stale(held)}")


def _could_be_trained(part: Any) -> bool:
    if is_torch_module(part):
        return any(True for _ in part.parameters())
    if is_torch_tensor(part):
        return bool(part.requires_grad)
    return isinstance(part, NDArray | jax.Array) and jnp.issubdtype(part.dtype, jnp.inexact)


def _stale(layer: Node) -> str:
    return (
        f"refers to a {type(layer).__name__}, whose weights it would keep using as they are now, "
        "untrained. Make that layer an attribute, and use it in __call__ or another method"
    )
