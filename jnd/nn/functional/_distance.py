"""Norms and distances between vectors."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, wrap
from jnd._core.errors import as_axis
from jnd._core.op import op
from jnd._ops.numerics import at_least, p_norm
from jnd.nn.functional._arguments import Ints, floating, widened


@op(static_argnames="p")
def normalize(input: Like[R], p: float = 2.0, dim: Ints = 1, eps: float = 1e-12) -> NDArray[R]:
    """Divide by the `p`-norm along `dim`, or by `eps` where that is larger."""
    given = floating("input", input)
    x = jnp.atleast_1d(widened(given))
    axes = tuple(as_axis("dim", d, x.ndim) for d in (dim if isinstance(dim, Sequence) else [dim]))
    y = x / at_least(p_norm(x, p, axes, keepdims=True), eps)
    return wrap(y.reshape(given.shape).astype(given.dtype))


@op
def cosine_similarity(x1: ArrayLike, x2: ArrayLike, dim: int = 1, eps: float = 1e-8) -> NDArray:
    """The cosine of the angle between vectors along `dim`. Norms count as at least `eps`."""
    a, b = jnp.broadcast_arrays(floating("x1", x1), floating("x2", x2))
    dtype = jnp.result_type(a, b)
    a, b = jnp.atleast_1d(widened(a)), jnp.atleast_1d(widened(b))
    axis = as_axis("dim", dim, a.ndim)

    def unit(x: jax.Array) -> jax.Array:
        norm = p_norm(x, 2, (axis,), keepdims=True)
        # torch raises a small norm to eps without telling autograd.
        return x / (norm + jax.lax.stop_gradient(at_least(eps - norm, 0)))

    return wrap((unit(a) * unit(b)).sum(axis).astype(dtype))


@op(static_argnames="p")
def pairwise_distance(
    x1: ArrayLike, x2: ArrayLike, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> NDArray:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    a, b = jnp.broadcast_arrays(floating("x1", x1), floating("x2", x2))
    norm = p_norm(jnp.atleast_1d(widened(a - b) + eps), p, (-1,), keepdim and a.ndim > 0)
    return wrap(norm.astype(jnp.result_type(a, b)))


@op(static_argnames="p")
def pdist(input: Like[Literal[2]], p: float = 2.0) -> Rank1:
    """The `p`-norm distance between each pair of rows: 0 to 1, 0 to 2, ..., 1 to 2, ...."""
    x = floating("input", input)
    if p < 0:
        raise ValueError(f"p cannot be negative, got p={p}")
    i, j = np.triu_indices(len(x), 1)
    return wrap(p_norm(widened(x[i] - x[j]), p, (1,)).astype(x.dtype))
