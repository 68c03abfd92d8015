"""A count that a model can hold without being refused by `jax.grad`, which takes only floats."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, restore, wrap
from jnd._core.dtypes import DType
from jnd._core.serialization import register_export, register_node
from jnd._core.shape import Shape

T = TypeVar("T")
# Seven bits to a digit are exact in bfloat16 too, should the whole model be cast.
_SHIFTS = np.arange(0, 32, 7, dtype=np.uint32)


class Counter(NDArray):
    """An integer array whose one leaf is `digits`, in floats. To all other code it is plain."""

    __slots__ = ("digits",)

    digits: Any

    def __init__(self, digits: Any) -> None:
        object.__setattr__(self, "digits", digits)

    @classmethod
    def of(cls, count: Any, like: "Counter | None" = None) -> "Counter":
        """That of a bare array of integers, with digits in the dtype that `like` has."""
        return cls(_digits(count, jnp.float32 if like is None else like.digits.dtype))

    @property
    def data(self) -> Any:  # type: ignore[override]
        """The integers. A tree map may have put anything in the place of the digits."""
        digits = self.digits
        if getattr(digits, "shape", ())[-1:] != _SHIFTS.shape:
            return digits
        if isinstance(digits, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(digits.shape[:-1], jnp.result_type(int))
        return _count(digits)

    @property
    def shape(self) -> Shape:
        shape = self.digits.shape
        return Shape(shape[:-1] if shape[-1:] == _SHIFTS.shape else shape)

    @property
    def dtype(self) -> DType:
        is_whole = self.digits.shape[-1:] == _SHIFTS.shape
        dtype: DType = jnp.result_type(int) if is_whole else self.digits.dtype
        return dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return Counter, (self.digits,)


def with_plain_counts(tree: T) -> T:
    """`tree` with its counters as arrays of integers, as files hold them."""
    plain: T = jax.tree.map(
        lambda x: wrap(x.data) if _is_counter(x) else x, tree, is_leaf=_is_counter
    )
    return plain


def with_counters(plain: Any, like: T) -> T:
    """The inverse of `with_plain_counts`, for a tree such as `like`."""

    def restored(old: Any, new: Any) -> Any:
        if not _is_counter(old):
            return new
        digits = Counter.of(new.data, old).digits
        is_placed = getattr(old.digits, "committed", False)
        return Counter(jax.device_put(digits, old.digits.sharding) if is_placed else digits)

    tree: T = jax.tree.map(restored, like, plain, is_leaf=_is_counter)
    return tree


def _is_counter(x: Any) -> bool:
    return isinstance(x, Counter)


@functools.partial(jax.jit, static_argnums=1)
def _digits(count: jax.Array, dtype: Any) -> jax.Array:
    return (count.astype(jnp.uint32)[..., None] >> _SHIFTS & 127).astype(dtype)


@jax.jit
def _count(digits: jax.Array) -> jax.Array:
    total = (digits.real.round().astype(jnp.uint32) << _SHIFTS).sum(-1, dtype=jnp.uint32)
    return total.astype(jnp.int32).astype(int)


_DATA = jax.tree_util.GetAttrKey("data")

jax.tree_util.register_pytree_with_keys(
    Counter,
    lambda count: (((_DATA, count.digits),), None),
    # `tree.map` with a jnd op hands back a leaf that is wrapped.
    lambda _, leaves: Counter(*(x.data if isinstance(x, NDArray) else x for x in leaves)),
    lambda count: ((count.digits,), None),
)
register_export(Counter, "jnd.Counter")
register_node(
    Counter,
    lambda count: count.data,
    lambda like, state: Counter.of(restore(like, state).data, like),
)
