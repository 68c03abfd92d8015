"""Filling a model, or any other pytree, from the entries of a file."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, unwrapped, wrap
from jnd._core.counter import Counter
from jnd._core.dtypes import DType, as_keys
from jnd._core.errors import printable
from jnd._kernels.packed import PackedWeight
from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, listing, naming
from jnd.io._base.lazy_array import Host, Stored, is_numeric
from jnd.io._base.leaf_names import NUMBERS, is_array, is_key, named_leaves, unpack
from jnd.io._base.materialize import cast, read_all
from jnd.io._base.nested_containers import join, leaves
from jnd.io._base.placement import Placement
from jnd.nn import Layer, load_state_dict, state_dict


def places_of(like: Layer) -> Placement:
    """Where to read a state dict to, so that a sharded model never lies whole on one device."""
    arrays = {name: unwrapped(x) for name, x in state_dict(like).items()}
    places = {(name, tuple(x.shape)): _place_of(x) for name, x in arrays.items()}
    return lambda name, shape: places.get((name, shape))


def restore_model(like: Layer, state: Any) -> Any:
    """`like` with the weights of a state dict that has been read."""

    def placed(new: Any, old: Any) -> Any:
        if isinstance(new, PackedWeight):  # Its parts were read to their places.
            return new
        if isinstance(new, Counter):
            return jax.tree.map(_placed, new, old)
        return wrap(_placed(new.data, old.data)) if isinstance(new, NDArray) else _placed(new, old)

    try:
        loaded = load_state_dict(like, state)
        return jax.tree.map(placed, loaded, like, is_leaf=lambda x: isinstance(x, NDArray))
    except (TypeError, ValueError) as error:
        elsewhere = isinstance(state, dict) and state_dict(like).keys().isdisjoint(state)
        hint = "\n  To fill like= from a part of the file, name it with key=" if elsewhere else ""
        raise LoadError(f"{error}{hint}") from None


def restore(like: Any, tree: Any, source: Source) -> Any:
    """`like` with each leaf replaced by the entry of `tree` that has its name."""
    wanted = named_leaves(like)
    saved = {name: leaf for name, leaf in leaves(tree, source) if leaf is not None}
    _check_fit(wanted, saved)
    stored = list(dict.fromkeys(leaf for leaf in saved.values() if isinstance(leaf, Stored)))
    arrays = dict(zip(stored, read_all(Stored.read, stored, source), strict=True))

    def fill(node: Any, name: str) -> Any:
        if opened := unpack(node):
            inside, remake = opened
            return remake([fill(child, join(name, key)) for key, child in inside])
        entry = saved[name]
        with naming(name or "the array"):
            return _converted(arrays[entry] if isinstance(entry, Stored) else entry, node)

    return fill(like, "")


def _check_fit(wanted: dict[str, Any], saved: dict[str, Any]) -> None:
    problems = []
    if missing := [name for name in wanted if name not in saved]:
        problems.append(f"{len(missing)} missing: {listing(missing)}")
    if unexpected := [name for name in saved if name not in wanted]:
        problems.append(f"{len(unexpected)} unexpected: {listing(unexpected)}")
    for name, leaf in wanted.items():
        if name in saved and (expected := _shape(leaf)) != (found := _shape(saved[name])):
            sides = ["no array" if s is None else f"shape {s}" for s in (expected, found)]
            problems.append(f"{printable(name)}: like= has {sides[0]}, the file has {sides[1]}")
    if problems:
        raise LoadError("\n  ".join(["its entries do not fit like=", *problems]))


def _shape(leaf: Any) -> tuple[int, ...] | None:
    if is_key(leaf):
        return tuple(jax.eval_shape(jax.random.key_data, unwrapped(leaf)).shape)
    if is_array(leaf):
        return tuple(leaf.shape)
    return () if isinstance(leaf, NUMBERS) else None


def _converted(entry: Any, like: Any) -> Any:
    """An entry of the file as the kind of thing that `like` is."""
    if type(like) in NUMBERS or not is_array(like):
        return entry.item() if isinstance(entry, np.ndarray) else entry
    if is_key(like):
        data = jnp.asarray(_as(entry, np.dtype(np.uint32)))
        return _placed(as_keys(data, like.dtype), unwrapped(like))
    values = _as(entry, like.dtype)
    if isinstance(like, np.ndarray | np.generic):
        return values if isinstance(like, np.ndarray) else values[()]
    return wrap(_placed(values, like.data)) if isinstance(like, NDArray) else _placed(values, like)


def _as(entry: Any, dtype: DType) -> Host:
    values = np.asarray(entry)
    inexact = [jnp.issubdtype(d, jnp.inexact) for d in (values.dtype, dtype)]
    if not is_numeric(values.dtype) or inexact == [True, False]:
        raise LoadError(f"like= has dtype {dtype}, the file has {values.dtype}")
    return cast(values, dtype, "give like= a wider dtype")


def _placed(new: Any, old: Any) -> Any:
    return jax.device_put(new, _place_of(old), may_alias=True)


def _place_of(x: Any) -> Any:
    """The sharding of `x`, if it was put there on purpose."""
    return getattr(x, "sharding", None) if getattr(x, "committed", True) else None
