"""Norms and distances between vectors."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank1, wrap
from jnd._core.errors import as_axis
from jnd._core.op import op
from jnd._kernels.rows import PairSums
from jnd._ops.numerics import at_least, p_norm, root
from jnd.nn.functional._arguments import Ints, floating, widened


@op(static_argnames="p")
def normalize(input: Like[R], p: float = 2.0, dim: Ints = 1, eps: float = 1e-12) -> NDArray[R]:
    """Scale vectors to a length of 1: `x / max(norm(x), eps)`.

    Args:
        input: Vectors along `dim`.
        p: Which norm: 2 is the Euclidean one.
        dim: The axis along which they lie.
        eps: The least divisor.

    Returns:
        An array of the same shape.

    >>> F.normalize(jnd.array([[1.0, 3.0]]), p=1).tolist()
    [[0.25, 0.75]]
    """
    given = floating("input", input)
    x = jnp.atleast_1d(widened(given))
    axes = tuple(as_axis("dim", d, x.ndim) for d in (dim if isinstance(dim, Sequence) else [dim]))
    y = x / at_least(p_norm(x, p, axes, keepdims=True), eps)
    return wrap(y.reshape(given.shape).astype(given.dtype))


@op
def cosine_similarity(x1: ArrayLike, x2: ArrayLike, dim: int = 1, eps: float = 1e-8) -> NDArray:
    """The cosine of the angle between vectors: `x1 · x2 / (norm(x1) * norm(x2))`.

    Args:
        x1: Vectors along `dim`.
        x2: Others, in a shape that broadcasts with theirs.
        dim: The axis along which they lie.
        eps: A smaller norm counts as this.

    Returns:
        The broadcast shape, without `dim`.

    >>> F.cosine_similarity(jnd.array([[2.0, 0.0]]), jnd.array([[4.0, 0.0], [0.0, 1.0]])).tolist()
    [1.0, 0.0]
    """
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
    """The distance between each vector and its partner: `norm(x1 - x2 + eps)`.

    Args:
        x1: `(..., D)`.
        x2: `(..., D)`, in a shape that broadcasts with that of `x1`.
        p: Which norm: 2 is the Euclidean one.
        eps: Keeps the gradient finite for equal vectors.
        keepdim: Whether the last axis stays, with length 1.

    Returns:
        `(...)`.

    >>> F.pairwise_distance(jnd.array([[3.0, 4.0]]), jnd.zeros((1, 2))).round().tolist()
    [5.0]
    """
    given = floating("x1", x1), floating("x2", x2)
    a, b = jnp.broadcast_arrays(*map(widened, given))
    norm = p_norm(jnp.atleast_1d(a - b + eps), p, (-1,), keepdim and a.ndim > 0)
    return wrap(norm.astype(jnp.result_type(*given)))


@op(static_argnames="p")
def pdist(input: Like[Literal[2]], p: float = 2.0) -> Rank1:
    """The distance between every two rows.

    Args:
        input: `(N, D)`.
        p: Which norm: 2 is the Euclidean one.

    Returns:
        `(N * (N - 1) / 2,)`: from row 0 to each later row, then from row 1, and so on.

    >>> F.pdist(jnd.array([[0.0], [1.0], [5.0]])).tolist()
    [1.0, 5.0, 4.0]
    """
    x = floating("input", input)
    if p < 0:
        raise ValueError(f"p cannot be negative, got p={p}")
    if p in (1, 2):
        (sums,) = PairSums(squares=p == 2)(widened(x))
        return wrap((root(sums) if p == 2 else sums).astype(x.dtype))
    i, j = np.triu_indices(len(x), 1)
    return wrap(p_norm(widened(x)[i] - widened(x)[j], p, (1,)).astype(x.dtype))
