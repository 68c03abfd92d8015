"""Linear maps in the forms that XLA's CPU backend runs well."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from jnd._kernels.platform import unfused

T = TypeVar("T")


def with_backward(
    forward: Callable[[jax.Array], T], backward: Callable[[T, tuple[int, ...]], jax.Array]
) -> Callable[[jax.Array], T]:
    """The linear map `forward`, whose gradient is `backward(grad, input_shape)`.

    Autodiff turns strided slices into slow scatters. Here the tangent is the transpose of
    `backward`, and reverse mode transposes that back.
    """
    f = jax.custom_jvp(lambda x: forward(x))

    @f.defjvp
    def rule(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[T, T]:
        y = f(*primals)
        return y, jax.linear_transpose(lambda g: backward(g, primals[0].shape), y)(*tangents)[0]

    return f


def product(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """`rows @ weight.mT`. XLA repacks the right operand on every call, so that is the smaller."""
    axes = (((rows.ndim - 1,),) * 2, (tuple(range(rows.ndim - 2)),) * 2)
    count, terms = rows.shape[-2:]
    if 4 * count <= weight.shape[-2] and 8 * count <= terms:  # Or the transpose costs more.
        # Left in sight, the transpose would be folded back into the product.
        return transposed(lax.dot_general(weight, rows, axes))
    return lax.dot_general(rows, weight, axes)


def transposed(x: jax.Array) -> jax.Array:
    """`x.mT`, really laid out in memory."""
    axes = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    # Flat, or XLA gives the result a column-major layout and moves nothing.
    flat = unfused(lambda x: lax.reshape(x, (x.size,), axes), x)
    return flat.reshape([x.shape[axis] for axis in axes])
