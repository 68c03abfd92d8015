"""Naming the arrays of a model, a train state or any other pytree."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray
from jnd._core.host import to_numpy
from jnd.io._base.lazy_array import Host, is_numeric
from jnd.io._base.nested_containers import join
from jnd.nn import Layer, load_state_dict, state_dict

NUMBERS = (bool, int, float, complex)


def is_array(value: Any) -> bool:
    """Whether `value` is an array of any library, or the shape and dtype of one."""
    data = value.data if isinstance(value, NDArray) else value
    return hasattr(data, "shape") and hasattr(data, "dtype") and jax.tree_util.all_leaves([data])


def is_key(value: Any) -> bool:
    """Whether the array `value` holds typed PRNG keys."""
    typed = isinstance(value, NDArray | jax.Array | jax.ShapeDtypeStruct)
    return typed and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def members(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values of a container. A model's are its state dict. None for a leaf."""
    opened = unpack(node)
    return opened[0] if opened else None


def unpack(node: Any) -> tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]] | None:
    """A container's members, and a function that makes another from new values for them."""
    if is_array(node):
        return None
    # In an optimiser's state, a layer may hold other things where its arrays were.
    if isinstance(node, Layer) and all(map(is_array, (state := state_dict(node)).values())):
        return [*state.items()], lambda new: load_state_dict(node, _paired(state, new))
    if isinstance(node, Namespace | SimpleNamespace):
        return [*vars(node).items()], lambda new: type(node)(**_paired(vars(node), new))
    if isinstance(node, Mapping) and (isinstance(node, dict) or jax.tree_util.all_leaves([node])):
        # Not through JAX, which sorts the keys and does not know subclasses.
        return [*node.items()], lambda new: _updated(node, _paired(node, new))
    found, tree = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if found and not found[0][0]:
        return None
    named = [(jax.tree_util.keystr(path, simple=True), child) for path, child in found]
    return named, lambda new: jax.tree.unflatten(tree, new)


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] = is_array) -> dict[str, Any]:
    """Each leaf under its path, joined with dots."""

    def walk(node: Any, name: str) -> Iterator[tuple[str, Any]]:
        if is_leaf(node) or (inside := members(node)) is None:
            yield name, node
        else:
            for key, child in inside:
                yield from walk(child, join(name, key))

    named: dict[str, Any] = {}
    for name, leaf in walk(tree, ""):
        if name in named:
            raise ValueError(f"two entries would both be named {name!r}: rename one of them")
        named[name] = leaf
    return named


def on_host(value: Any, name: str = "") -> Host:
    """An array, or numbers, as a NumPy array of the same dtype. A PRNG key becomes its data."""
    data = value.data if isinstance(value, NDArray) else value
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: save its data and mask separately")
    if isinstance(data, Mapping | Layer):
        raise unsavable(name, value, "one array. For more, use .safetensors, .pt or .npz")
    values = to_numpy(jax.random.key_data(data) if is_key(data) else data)
    if not is_numeric(values.dtype):
        raise unsavable(name, value, "only arrays and numbers of up to 64 bits")
    return values


def unsavable(name: str, value: Any, allowed: str) -> TypeError:
    """The error for a value that a format has no place for."""
    what = f"{value.dtype} array" if is_array(value) else type(value).__name__
    return TypeError(
        f"cannot save the {what}{name and f' at {name!r}'}: this format holds {allowed}"
    )


def _paired(keys: Mapping[Any, Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _updated(old: Mapping[Any, Any], entries: dict[Any, Any]) -> dict[Any, Any]:
    new = copy.copy(old) if isinstance(old, dict) else {}
    dict.update(new, entries)
    return new
