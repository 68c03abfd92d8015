"""Products of vectors, matrices and tensors."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.errors import as_axes, as_axis, as_int, check_broadcast
from jnd._core.op import op
from jnd._core.overflow import watched
from jnd._ops.elementwise import multiply
from jnd._ops.numerics import wide_gradients


def _check_lengths(a: jax.Array, axis_a: int, b: jax.Array, axis_b: int) -> None:
    if a.shape[axis_a] != b.shape[axis_b]:
        raise ValueError(
            f"axis {axis_a} of shape {a.shape} and axis {axis_b} of shape {b.shape} are summed "
            "together, so their lengths must be equal"
        )


def _check_ranks(a: jax.Array, least_a: int, b: jax.Array) -> None:
    if a.ndim < least_a or b.ndim < 1:
        raise ValueError(
            f"x1 needs at least rank {least_a} and x2 rank 1, got shapes {a.shape} and {b.shape}"
        )


@watched("x1", "x2")
@op(inline=True)
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> NDArray:
    """`x1 @ x2`: the matrix product over the last two axes. The others broadcast."""
    a, b = raw(x1), raw(x2)
    _check_ranks(a, 1, b)
    _check_lengths(a, -1, b, -2 if b.ndim > 1 else -1)
    check_broadcast(**{"the batch of x1": a.shape[:-2], "the batch of x2": b.shape[:-2]})
    from jnd._kernels import product  # Only here, since it slows `import jnd`.

    return wrap(product.matmul(a, b))


@watched("x1", "x2")
@op
def matvec(x1: ArrayLike, x2: ArrayLike, /) -> NDArray:
    """Matrices `(..., m, n)` times vectors `(..., n)`. The leading axes broadcast."""
    a, b = raw(x1), raw(x2)
    _check_ranks(a, 2, b)
    _check_lengths(a, -1, b, -1)
    return wrap(jnp.matvec(a, b))


@watched("x1", "x2")
@op
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> NDArray:
    """The dot products along `axis`, with `x1` conjugated. The other axes broadcast."""
    a, b = raw(x1), raw(x2)
    _check_lengths(a, as_axis("axis", axis, a.ndim), b, as_axis("axis", axis, b.ndim))
    return wrap(jnp.vecdot(a, b, axis=axis))


@watched("a", "b")
@op
def outer(a: ArrayLike, b: ArrayLike) -> NDArray:
    """Every element of `a` times every element of `b`, in shape `(*a.shape, *b.shape)`.

    Args:
        a: The first array. Unlike in NumPy, neither is flattened.
    """
    left, right = raw(a), raw(b)
    return multiply(left.reshape(left.shape + (1,) * right.ndim), right[(None,) * left.ndim])


@watched("a", "b")
@op
def contract(a: ArrayLike, b: ArrayLike, axis_a: int, axis_b: int) -> NDArray:
    """The products summed over one axis of each. The other axes remain, those of `a` first.

    Args:
        axis_a: The axis of `a` to sum over.
        axis_b: The matching axis of `b`.
    """
    left, right = raw(a), raw(b)
    i, j = as_axis("axis_a", axis_a, left.ndim), as_axis("axis_b", axis_b, right.ndim)
    _check_lengths(left, i, right, j)
    return wrap(jnp.tensordot(left, right, axes=([i], [j])))


@watched("x1", "x2")
@op
def tensordot(
    x1: ArrayLike, x2: ArrayLike, /, axes: int | Sequence[int | Sequence[int]] = 2
) -> NDArray:
    """`contract` over several axes: two lists of them, or how many end `x1` and begin `x2`.

    Args:
        axes: A number of axes, or a list of them for each array.
    """
    a, b = raw(x1), raw(x2)
    if not isinstance(axes, Sequence):
        axes = (range(-as_int("axes", axes, 0), 0), range(axes))
    left, right = (as_axes("axes", side, x.ndim) for side, x in zip(axes, (a, b), strict=True))
    if len(left) != len(right):
        raise ValueError(f"axes={axes} must name as many axes of x1 as of x2")
    for i, j in zip(left, right, strict=True):
        _check_lengths(a, i, b, j)
    return wrap(jnp.tensordot(a, b, axes=(left, right)))


@watched("operands")
@op
def einsum(subscripts: str, /, *operands: ArrayLike) -> NDArray:
    """The sum of products that `subscripts` spells in Einstein's notation, such as "ij,jk->ik".

    Args:
        subscripts: A letter for each axis of each operand, and after `->` of the result.
        *operands: The arrays.
    """
    from jnd._kernels import product

    return wrap(product.einsum(subscripts, *map(raw, operands)))


@watched("a", "b")
@op
def dot(a: ArrayLike, b: ArrayLike) -> NDArray:
    """NumPy's product, over the last axis of `a` and the last but one of `b`, or a vector's only.

    >>> jnd.dot([1, 2], [3, 4]).item()
    11
    """
    left, right = raw(a), raw(b)
    if left.ndim and right.ndim:
        _check_lengths(left, -1, right, -2 if right.ndim > 1 else -1)
    return wrap(jnp.dot(left, right))


@watched("a", "b")
@op
def vdot(a: ArrayLike, b: ArrayLike) -> NDArray:
    """`vecdot` of the flattened arrays."""
    return vecdot(raw(a).ravel(), raw(b).ravel())


@watched("a", "b")
@op
def inner(a: ArrayLike, b: ArrayLike) -> NDArray:
    """The products summed over the last axis of each."""
    return wrap(jnp.inner(raw(a), raw(b)))


@watched("a", "b")
@op
@wide_gradients
def kron(a: ArrayLike, b: ArrayLike) -> NDArray:
    """The Kronecker product: a block of `b` times each element of `a`."""
    return wrap(jnp.kron(raw(a), raw(b)))
