"""Drawing fresh weights."""

import math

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


def split(key: jax.Array, count: int) -> jax.Array:
    """`count` keys from a constructor's `key`."""
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must come from jnd.random.key(seed), got key={key!r}")
    return jax.random.split(key, count)


def uniform(key: jax.Array, shape: tuple[int, ...], fan_in: float, dtype: DTypeLike) -> NDArray:
    """Values within `1 / sqrt(fan_in)` of zero, which is what torch's Kaiming default comes to."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    return wrap(jax.random.uniform(key, shape, weight_dtype(dtype), -bound, bound))


def normal(key: jax.Array, shape: tuple[int, ...], std: float, dtype: DTypeLike) -> NDArray:
    """Normal values around zero."""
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
