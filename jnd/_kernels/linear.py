"""Linear layers. XLA multiplies large matrices well, so only two cases are taken from it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, Kernel, Slopes

_FEW_ROWS = 8
# Reading a weight takes about as long as this many multiply-adds.
_WEIGHT_WORK = 32


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T` in the dtype of `x`, for an `(out, in)` or `(in,)` weight of any dtype."""
    rows = math.prod(x.shape[:-1])
    if weight.ndim == 1 or not isinstance(rows * weight.size, int):
        return _product(x, weight)
    if rows <= _FEW_ROWS and weight.size * _WEIGHT_WORK >= native.LEAST_WORK:
        return _Linear()(x, weight)[0]
    large = rows * len(weight) * native.ELEMENT_WORK >= native.LEAST_WORK
    y: jax.Array = (_large_product if large else _product)(x, weight)
    return y


def weight_gradient(slope: jax.Array, x: jax.Array) -> jax.Array | None:
    """`slope.T @ x` over all leading axes. On a CPU, XLA takes long over the transposition."""
    if not native.suits(slope.size * native.ELEMENT_WORK, slope, x):
        return None
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return native.call("transposed", [slope], [(slope.shape[-1], len(rows))])[0] @ rows


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    axes = (((x.ndim - 1,), (weight.ndim - 1,)), ((), ()))
    return lax.dot_general(x, weight.astype(x.dtype), axes)


# The product stays one of JAX's own, which the policies of `jax.checkpoint` look for.
_large_product = jax.custom_jvp(_product)


@functools.partial(_large_product.defjvp, symbolic_zeros=True)
def _large_product_jvp(primals: Arrays, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, weight), (dx, dweight) = primals, tangents
    terms = [] if isinstance(dx, SymbolicZero) else [_product(dx, weight)]
    terms += [] if isinstance(dweight, SymbolicZero) else _Linear()(x, dweight)
    return _product(x, weight), functools.reduce(jnp.add, terms)


@dataclasses.dataclass(frozen=True)
class _Linear(Kernel):
    """Natively: a product of few rows, as in decoding, and the gradient of the weight."""

    def plain(self, x: jax.Array, weight: jax.Array) -> Arrays:
        return [_product(x, weight)]

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        return None if axes[1] == 0 else [linear(*operands)]

    def native(self, x: jax.Array, weight: jax.Array) -> Arrays | None:
        # The kernel skips the cast of the weights, so that must be one that changes nothing.
        exact = x.dtype in (weight.dtype, jnp.float32) and weight.dtype in (
            jnp.float32,
            jnp.bfloat16,
        )
        few = math.prod(x.shape[:-1]) <= _FEW_ROWS
        if not (exact and few and native.suits(weight.size * _WEIGHT_WORK, x, weight)):
            return None
        return native.call("few_rows", [x, weight], [(*x.shape[:-1], len(weight))], as_stored=[1])

    def native_backward(
        self, operands: Arrays, kept: Arrays, slopes: Slopes, wanted: Sequence[int]
    ) -> Slopes | None:
        found = None if 0 in wanted else weight_gradient(slopes[0], operands[0])
        return None if found is None else {1: found}
