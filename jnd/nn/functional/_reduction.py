"""What the losses share: their inputs, and their reduction."""

import warnings
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, raw, wrap
from jnd._core.errors import check_choice
from jnd.nn.functional._arguments import floating, widened

# What the docstring of every loss shares.
LOSS = """
Args:
    input: The predictions `x`, of any shape.
    target: The targets `t`, in the same shape.
    reduction: "mean" or "sum" of the losses, or "none" to keep them apart.

Returns:
    A bare JAX scalar, as `jax.grad` needs. With `reduction="none"`, an array of the losses.
"""

# A bare scalar, which `jax.grad` accepts; or with reduction="none", an `NDArray`.
Loss: TypeAlias = Any


def reduced(losses: jax.Array, reduction: str, count: jax.Array | int | None = None) -> Loss:
    """`losses` reduced. A mean divides by `count`, which is by default their number."""
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return wrap(losses)
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if count is None else losses.sum() / count


def prediction(name: str, value: ArrayLike) -> jax.Array:
    """The argument `name` as floats. Half precision is too coarse for a loss, and is widened."""
    return widened(floating(name, value))


def paired(input: ArrayLike, target: ArrayLike, warn: bool = False) -> tuple[jax.Array, jax.Array]:
    """An input and a target of one shape. One may be broadcast to the other, but not both."""
    x = prediction("input", input)
    t = raw(target)
    t = t.astype(jnp.result_type(x, t))
    try:
        shape = jnp.broadcast_shapes(x.shape, t.shape)
    except ValueError:
        shape = None
    if shape not in (x.shape, t.shape):
        raise ValueError(
            f"input has shape {x.shape} and target {t.shape}. Give them the same shape: "
            "broadcasting both would compare every prediction with every target"
        )
    if warn and t.ndim and x.size != t.size:
        message = f"the target, of shape {t.shape}, is broadcast against an input of {x.shape}"
        warnings.warn(message, stacklevel=2)
    x, t = jnp.broadcast_arrays(x, t)
    return x, t


def spread(name: str, value: ArrayLike, like: jax.Array) -> jax.Array:
    """The argument `name`, broadcast to the shape of `like`."""
    factor = raw(value).astype(like.dtype)
    try:
        return jnp.broadcast_to(factor, like.shape)
    except ValueError:
        raise ValueError(f"{name} {factor.shape} must broadcast to shape {like.shape}") from None
