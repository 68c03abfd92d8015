"""Making, growing and rearranging a model's cache, which may be any pytree."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jnd import nn
from jnd._core.dtypes import DType, DTypeLike, as_dtype
from jnd._core.mesh_axes import HEADS_AXIS
from jnd.nn._layers.self_attention import new_cache

Shape = tuple[int, int, int, int]
# For each leaf of a cache, the axis of its rows, or None if all rows share it.
Axes = tuple[int | None, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A cache as its leaves, so that the host need not rebuild its layers for every token."""

    leaves: list[Any]
    tree: Any = dataclasses.field(metadata={"static": True})

    def whole(self) -> Any:
        """The cache itself."""
        return jax.tree.unflatten(self.tree, self.leaves)


def flat(cache: Any) -> Flat:
    """The inverse of `Flat.whole`."""
    return Flat(*jax.tree.flatten(cache))


def empty_caches(
    model: Any, shape: Shape, windows: Sequence[int | None], dtype: DTypeLike | None
) -> tuple[Any, ...]:
    """A cache for each block. On a mesh, each device holds only its own heads."""
    floats = model._float_dtype() if dtype is None else as_dtype(dtype)
    mesh = getattr(getattr(jax.tree.leaves(model)[0], "sharding", None), "mesh", None)
    splits = isinstance(mesh, Mesh) and not shape[1] % mesh.shape.get(HEADS_AXIS, shape[1] + 1)
    return tuple(_maker(shape, window, floats, mesh if splits else None)() for window in windows)


@functools.lru_cache(maxsize=16)
def _maker(shape: Shape, window: int | None, dtype: DType, mesh: Any) -> Callable[[], Any]:
    make = functools.partial(new_cache, shape, window, dtype)
    if mesh is None:
        return make
    by_heads, whole = (NamedSharding(mesh, PartitionSpec(*x)) for x in ((None, HEADS_AXIS), ()))
    places = jax.tree.map(lambda x: by_heads if x.ndim == 4 else whole, jax.eval_shape(make))
    return jax.jit(make, out_shardings=places)


def parts(cache: Any) -> list[Any]:
    """The leaves of a cache, with jnd's own caches whole."""
    return jax.tree.leaves(cache, is_leaf=_has_slots)


def has_slots(cache: Any) -> bool:
    """Whether each token has a place of its own, so that writing it twice does no harm."""
    return all(map(_has_slots, parts(cache)))


def _has_slots(part: Any) -> bool:
    return isinstance(part, nn.KVCache | nn.WindowCache)


def shapes(model: Any, batch: int, length: int) -> list[tuple[int, ...]]:
    """Those of the leaves of the model's cache."""
    empty = jax.eval_shape(lambda: model.init_cache(batch, length))
    return [x.shape for x in jax.tree.leaves(empty)]


def row_axes(model: Any, cache: Any, length: int) -> Axes:
    """Where the rows are, as seen from how the cache grows with their number."""
    if has_slots(cache):
        return (0,) * len(jax.tree.leaves(cache))
    pairs = zip(shapes(model, 2, length), shapes(model, 3, length), strict=True)
    found = [[i for i in range(len(a)) if a[i] != b[i]] for a, b in pairs]
    if any(
        len(axes) > 1 or (axes and a[axes[0]] != 2)
        for axes, a in zip(found, shapes(model, 2, length), strict=True)
    ):
        raise ValueError("each array of the cache must have at most one axis for the batch alone")
    return tuple(axes[0] if axes else None for axes in found)


@functools.partial(jax.jit, static_argnums=2)
def taken(cache: Any, rows: jax.Array, axes: Axes) -> Any:
    """A new cache of these rows."""
    leaves, tree = jax.tree.flatten(cache)
    return jax.tree.unflatten(
        tree,
        [
            jnp.copy(x) if axis is None else jnp.take(x, rows, axis, mode="clip")
            for x, axis in zip(leaves, axes, strict=True)
        ],
    )


def where(is_new: jax.Array, new: Any, old: Any, axes: Axes) -> Any:
    """The rows of `new` at which `is_new` holds, and those of `old` elsewhere."""
    if None in axes:
        raise ValueError(
            "for prompts of unequal lengths, every array of the cache needs an axis for the batch"
        )
    leaves, tree = jax.tree.flatten(new)
    return jax.tree.unflatten(
        tree,
        [
            jnp.where(jnp.expand_dims(is_new, [i for i in range(a.ndim) if i != axis]), a, b)
            for a, b, axis in zip(leaves, jax.tree.leaves(old), axes, strict=True)
        ],
    )


@functools.partial(jax.jit, donate_argnums=0)
def filled(larger: Any, cache: Any) -> Any:
    """An empty cache with slots, which begins with those of a smaller one."""
    return jax.tree.map(lambda a, b: lax.dynamic_update_slice(a, b, (0,) * a.ndim), larger, cache)
