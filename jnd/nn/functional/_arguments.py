"""Types and checks that the network ops share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, raw
from jnd._core.errors import check_floating, check_rank
from jnd._kernels.native import FLOATS
from jnd._ops.numerics import widened as widened
from jnd._ops.shaping import Ints as Ints

# The ranks of an op that takes one, two or three spatial axes, with or without a batch axis.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    R1d = TypeVar("R1d", bound=Literal[2, 3], default=Any)
    R2d = TypeVar("R2d", bound=Literal[3, 4], default=Any)
    R3d = TypeVar("R3d", bound=Literal[4, 5], default=Any)
else:
    from typing import TypeVar

    R1d, R2d, R3d = TypeVar("R1d"), TypeVar("R2d"), TypeVar("R3d")


def floating(name: str, value: ArrayLike) -> jax.Array:
    """The argument `name` as a bare array of floats."""
    x = raw(value)
    check_floating(name, x)
    return x


def inexact(name: str, value: ArrayLike) -> jax.Array:
    """The argument `name` as a bare array of real or complex floats."""
    x = raw(value)
    return x if jnp.iscomplexobj(x) else floating(name, x)


def integers(name: str, value: ArrayLike, hint: str = "") -> jax.Array:
    """The argument `name` as a bare array of integers."""
    x = raw(value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        hint = hint or f"Convert it with {name}.astype(jnd.int32)"
        raise TypeError(f"{name} must have an integer dtype, got {x.dtype}. {hint}")
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.int32)


def weights(name: str, value: ArrayLike, x: jax.Array) -> jax.Array:
    """The argument `name` in the dtype of `x`: the input's dtype is the one computed in."""
    return stored_weights(name, value, x).astype(x.dtype)


def stored_weights(
    name: str, value: ArrayLike, x: jax.Array, shape: tuple[int, ...] | None = None
) -> jax.Array:
    """`weights` for a kernel, of this shape if one is given."""
    w = inexact(name, value)
    if jnp.iscomplexobj(w) and not jnp.iscomplexobj(x):
        raise TypeError(f"{name} has dtype {w.dtype}, but the input has {x.dtype}")
    if shape is not None:
        check_shape(name, w, shape)
    return as_stored(w, x)


def as_stored(w: jax.Array, x: jax.Array) -> jax.Array:
    """`w` for a kernel whose input is `x`. Kernels read the usual floats without a cast."""
    return w if w.dtype in FLOATS and x.dtype in FLOATS else w.astype(x.dtype)


def shaped_weights(name: str, value: ArrayLike, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`weights`, which must have this shape."""
    return stored_weights(name, value, x, shape).astype(x.dtype)


def batched(x: jax.Array, dims: int) -> jax.Array:
    """An input with `dims` spatial axes, with a batch axis added if it has none."""
    check_rank("input", x.shape, (dims + 1, dims + 2))
    return x if x.ndim == dims + 2 else x[None]


def as_given(y: jax.Array, x: jax.Array) -> jax.Array:
    """Undo `batched`: `y` without its batch axis if the input `x` had none."""
    return y if y.ndim == x.ndim else y.squeeze(0)


def check_shape(name: str, x: jax.Array, shape: tuple[int, ...]) -> None:
    """Raise unless the argument `name` has this shape."""
    if x.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {x.shape}")


def check_min_rank(name: str, x: jax.Array, rank: int) -> None:
    """Raise unless the argument `name` has at least this rank."""
    if x.ndim < rank:
        raise ValueError(f"{name} must have rank {rank} or more, got shape {x.shape}")


def check_channels(shape: tuple[int, ...], axis: int, expected: int) -> None:
    """Raise unless an input of this shape has the expected number of channels."""
    if shape[axis] == expected:
        return
    message = f"expected {expected} channels on axis {axis}, got {shape[axis]} in shape {shape}"
    if shape[-1] == expected:
        order = (*range(axis), len(shape) - 1, *range(axis, len(shape) - 1))
        message += (
            f". It looks channels-last (NHWC), and jnd is channels-first (NCHW): x.permute{order}"
        )
    elif axis == 0 and expected == 1:
        message += ". If this is a batch with no channel axis, add one: x[:, None]"
    raise ValueError(message)


def numpy_for(lengths: Iterable[Any]) -> Any:
    """NumPy, to make tables for these lengths; or `jax.numpy`, if an export leaves one open."""
    return jnp if any(map(jax.export.is_symbolic_dim, lengths)) else np
