"""Dropout masks. On CPU the random bits are the cost, so each element gets only sixteen."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels.layout import elementwise
from jnd._kernels.platform import by_platform, channels_first

_LEVELS = 1 << 16
# Sixteen bits round a rate nearer than this to 0 or 1 by more than a thousandth of itself.
_MARGIN = 1 / 128


def dropout(x: jax.Array, key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Zero elements of `x` at `0 < rate < 1`, by a mask of `shape`, and scale up the rest."""

    def plain(x: jax.Array, key: jax.Array) -> jax.Array:
        return _apply(x, jax.random.bernoulli(key, 1 - rate, shape), 1 - rate)

    def cpu(x: jax.Array, key: jax.Array) -> jax.Array:
        dropped = round(rate * _LEVELS)
        # The scale follows the rate really used, which keeps the mean exact.
        return _apply(x, _sixteen_bits(key, shape) >= dropped, 1 - dropped / _LEVELS)

    if not _MARGIN <= rate <= 1 - _MARGIN:
        return plain(x, key)
    return by_platform(x, key, cpu=cpu, plain=plain)


def _apply(x: jax.Array, keep: jax.Array, kept: float) -> jax.Array:
    # A product, as in torch: a dropped NaN stays NaN, so a diverged run is not masked.
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def scaled(x: jax.Array, keep: jax.Array) -> jax.Array:
        return (x.astype(wide) * jnp.where(keep, 1 / kept, 0).astype(wide)).astype(x.dtype)

    return elementwise(scaled, x, keep)


def _sixteen_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if not shape:
        return jax.random.bits(key, (), jnp.uint16)
    # Images are drawn channels-last, the order in which the CPU forms keep them.
    order = (shape[0], *shape[2:], shape[1]) if len(shape) > 3 else shape
    # Rows are drawn whole, so that a batch sharded by rows stays sharded.
    rows, width = (order[0], math.prod(order[1:])) if len(order) > 1 else (1, order[0])
    words = jax.random.bits(key, (rows, (width + 1) // 2), jnp.uint32)
    halves = lax.bitcast_convert_type(words, jnp.uint16).reshape(rows, 2 * words.shape[1])
    bits = halves[:, :width].reshape(order)
    return channels_first(bits) if len(shape) > 3 else bits
