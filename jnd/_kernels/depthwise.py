"""Depthwise convolution on a CPU: shifted views of the input, multiplied and added in one loop."""

import functools
import math
import operator

import jax
import jax.numpy as jnp

from jnd._kernels import gather
from jnd._kernels.linear import transposed, with_backward
from jnd._kernels.window import Window


def depthwise(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """N...C input with `(O, 1, ...)` weights, where `O` is a multiple of `C`."""
    dtype, outputs = x.dtype, len(weight)
    # Half precision would round after every tap.
    wide = jnp.promote_types(dtype, jnp.float32)
    x = jnp.repeat(x, outputs // x.shape[-1], axis=-1).astype(wide)
    # Fused into the loop, the transpose would make each load of the weights a gather.
    rows = transposed(weight.reshape(outputs, -1).astype(wide))
    rows = rows.reshape(-1, *(1,) * (x.ndim - 1), outputs)
    # With a stride few taps share an element, so a padded copy costs more than it saves.
    gathers = min(window.stride) > 1 and math.prod(window.size) <= 9 and wide.kind == "f"
    forward = functools.partial(gather.taps, window=window) if gathers else window.taps
    taps = with_backward(forward, window.overlap_add)(x)
    total: jax.Array = functools.reduce(operator.add, map(operator.mul, taps, rows))
    return total.astype(dtype)
