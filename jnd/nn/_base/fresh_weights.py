"""Drawing fresh weights."""

import contextvars
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jnd._core.array import NDArray, wrap
from jnd._core.dtypes import DType, DTypeLike, as_dtype
from jnd._core.errors import as_int

# What the docstring of every layer with weights shares.
ARGUMENTS = """
Args:
    key: Draws the first weights, as from `jnd.random.key(seed)`.
    dtype: The dtype of the weights. A call computes in the dtype of its input.
"""

T = TypeVar("T")

only_shapes = contextvars.ContextVar("only_shapes", default=False)


def shapes_of(build: Callable[[jax.Array], T]) -> T:
    """`jax.eval_shape` of a function of a key. Its layers trace no draws, which halves the time."""
    token = only_shapes.set(True)
    try:
        blank: T = jax.eval_shape(lambda: build(jax.random.key(0)))
    finally:
        only_shapes.reset(token)
    return blank


def split(key: jax.Array, count: int) -> Any:
    """`count` keys from a constructor's `key`."""
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must come from jnd.random.key(seed), got key={key!r}")
    return [key] * count if only_shapes.get() else jax.random.split(key, count)


def uniform(key: jax.Array, shape: tuple[int, ...], fan_in: float, dtype: DTypeLike) -> NDArray:
    """Values within `1 / sqrt(fan_in)` of zero, which is what torch's Kaiming default comes to."""
    if only_shapes.get():
        return constant(0, shape, dtype)
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    return wrap(jax.random.uniform(key, shape, weight_dtype(dtype), -bound, bound))


def normal(key: jax.Array, shape: tuple[int, ...], std: float, dtype: DTypeLike) -> NDArray:
    """Normal values around zero."""
    if only_shapes.get():
        return constant(0, shape, dtype)
    return wrap(jax.random.normal(key, shape, weight_dtype(dtype)) * std)


def constant(value: float, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray:
    """One value throughout."""
    return wrap(jnp.full(shape, value, weight_dtype(dtype)))


def weight_dtype(dtype: DTypeLike) -> DType:
    """`dtype`, which must be one that can be trained."""
    resolved = as_dtype(dtype)
    if not jnp.issubdtype(resolved, jnp.floating):
        raise TypeError(f"dtype must be a floating dtype, got dtype={resolved}")
    return resolved


def count(name: str, value: int) -> int:
    """The constructor argument `name`, a number of features or channels."""
    return as_int(name, value, 0)
