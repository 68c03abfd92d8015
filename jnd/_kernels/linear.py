"""A few rows times a large matrix, as in decoding."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, Kernel

_MOST_ROWS = 8
# Reading a weight takes about as long as this many multiply-adds.
_WEIGHT_WORK = 32


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T` in the dtype of `x`, for an `(out, in)` or `(in,)` weight of any dtype."""
    rows = math.prod(x.shape[:-1])
    few = isinstance(rows, int) and rows <= _MOST_ROWS and weight.ndim == 2
    large = few and isinstance(weight.size, int) and weight.size * _WEIGHT_WORK >= native.LEAST_WORK
    return (_FewRows() if large else _FewRows().plain)(x, weight)[0]


@dataclasses.dataclass(frozen=True)
class _FewRows(Kernel):
    def plain(self, x: jax.Array, weight: jax.Array) -> Arrays:
        axes = (((x.ndim - 1,), (weight.ndim - 1,)), ((), ()))
        return [lax.dot_general(x, weight.astype(x.dtype), axes)]

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        return [linear(*operands)] if axes[1] is None else None

    def native(self, x: jax.Array, weight: jax.Array) -> Arrays | None:
        # The kernel skips the cast of the weights, so that must be one that changes nothing.
        exact = weight.dtype == x.dtype or x.dtype == jnp.float32
        exact &= weight.dtype in (jnp.float32, jnp.bfloat16)
        if not exact or not native.suits(weight.size * _WEIGHT_WORK, x):
            return None
        if weight.dtype == jnp.bfloat16:  # XLA's CPU backend would widen it on the way in.
            weight = lax.bitcast_convert_type(weight, jnp.uint16)
        return native.call("few_rows", [x, weight], [(*x.shape[:-1], len(weight))])
